"""Each tutorial runs, draws, and shows what its prose says, measured against the truth that made its data."""

import runpy

import matplotlib.pyplot as plt
import pytest

from .manual import ROOT, run_apart

# Expressions in the tutorial's own variables.
CLAIMS = {
    "01_swap_a_kernel": ["difference < 1e-8", "abs(noise - 0.2) < 0.01"],
    "02_fit_lengthscales": [
        "torch.allclose(lengthscales_of(model), true_lengthscales, rtol=0.25)",
        "torch.allclose(lengthscales_of(fitted), true_lengthscales, rtol=0.25)",
    ],
    "03_euclidean_or_lie": [
        "0.9 < errors.loc['quaternion'].iloc[0] / errors.loc['automatic'].iloc[0] < 1.1",
        "errors.loc['automatic'].iloc[0] < 1.2 * np.degrees(0.02 * 3**0.5)",
        "errors.iloc[0, 2] < 0.8 * errors.iloc[1:, 2].min()",
    ],
    "04_matern_to_autoregression": [
        "np.allclose(curves['ARMA(2, 1)'], wanted)",
        "np.allclose(curves['best AR(4)'][:5], wanted[:5])",
        "curves['its AR part alone'][0] < 0.7",
        "abs(shortfalls.iloc[-1, 0]) < 0.01",
        "shortfalls.iloc[-1, 1] > 0.1 > 3 * shortfalls.iloc[-1, 2]",
    ],
    "05_variational_model": [
        "torch.allclose(learned_slip, slip, rtol=0.25)",
        "(velocity.mean - response(grid))[grid[:, 0].abs() < 0.9].abs().max() < 0.1",
    ],
    "06_batches_and_gpu": ["torch.allclose(each_noise, true_noise, rtol=0.15)", "difference < 1e-8"],
    "07_gyroscope_and_poses": [
        "torch.allclose(gyroscope.bias, true_bias, atol=0.005)",
        "10 * errors['both'].mean() < min(errors['poses'].mean(), errors['gyroscope'].mean())",
    ],
    "08_head_direction": ["rms(posterior.mean) < vector_error", "0.9 < coverage < 0.99"],
    "09_prior_as_a_loss": ["errors['labels and prior'] < 0.9 * errors['labels']"],
    "10_count_events": ["0.9 < coverage < 0.99", "error < 0.5 * spread"],
}


def run_tutorial(path):
    names = runpy.run_path(str(path), run_name="__main__")
    for claim in CLAIMS[path.stem]:
        assert eval(claim, names), claim
    assert plt.get_fignums()
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()


@pytest.mark.parametrize("path", sorted((ROOT / "tutorials").glob("*.py")), ids=lambda path: path.stem)
def test_tutorial(path, tmp_path):
    assert "# With your own file" in path.read_text(encoding="utf-8")
    run_apart(tmp_path, run_tutorial, path)
