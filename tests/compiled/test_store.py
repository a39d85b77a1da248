"""Machine code on disk: never stale, and never trusted when it is damaged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gplie
from gplie.compiled import launch, store


def run(code, folder, **environment):
    environment = os.environ | {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"} | environment
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_an_upgrade_that_keeps_file_times_runs_the_new_code(tmp_path):
    package = tmp_path / "gplie"
    package.mkdir()
    (package / "__init__.py").touch()
    for part in ("compiled", "settings.py"):
        source = Path(gplie.__file__).parent / part
        copy = shutil.copytree if source.is_dir() else shutil.copy
        copy(source, package / part, **({"ignore": lambda *_: ["__pycache__"]} if source.is_dir() else {}))
    code = (
        "import torch, gplie.law, gplie.compiled.pointwise as p;"
        "print(p.evaluate(gplie.law.formula, torch.ones(1))[0].item())"
    )
    for factor in ("2.0", "3.0"):
        (package / "law.py").write_text(f"def formula(x):\n    return ([{factor} * x[0]],)\n")
        os.utime(package / "law.py", (0, 0))
        assert run(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")) == factor


@pytest.mark.parametrize("kind", ["nbi", "nbc", "txt"])
def test_a_file_cut_short_is_made_again(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_folder", store._folder.__wrapped__)

    def turn():
        monkeypatch.setattr(launch, "_programs", {})
        return gplie.Circle().exp(torch.tensor([0.5])).item()

    assert turn() == 0.5
    (path,) = tmp_path.rglob(f"*.{kind}")
    size = path.stat().st_size
    os.truncate(path, size // 2)
    assert turn() == 0.5
    assert path.stat().st_size > 0.9 * size


def test_everything_runs_in_torch_with_numba_off():
    code = (
        "import torch, gplie; G = gplie.SO3(); t = torch.arange(9.0).double();"
        "poses = G.exp(0.1 * t[:, None] * torch.ones(3));"
        "model = gplie.models.LieGP(t, poses, gplie.likelihoods.WrappedGaussianLikelihood(G),"
        "gplie.kernels.MaternKernel(1.5)).double();"
        "result = model.predict([2.5, 12.0]).covariance.sum().item()"
    )
    expected = {}
    torch.set_default_dtype(torch.float32)
    exec(code, expected)
    found = run(f"{code}; print(result)", Path(gplie.__file__).parents[1], NUMBA_DISABLE_JIT="1")
    assert float(found) == pytest.approx(expected["result"], rel=1e-6)
