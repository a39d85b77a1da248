"""Predictions that are Student's t: the density, the regions, the samples and the covariance follow one law."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch.testing import assert_close

import gplie
from gplie.models import Dispersion

from ..paths import lie_gp, observe, simulate, travelling

SO3, SE3, PLANE = gplie.SO3(), gplie.SE3(), gplie.Euclidean(2)
ASKED = [-0.05, 0.43, 1.0, 2.05]


def dispersed(group, scale=0.7, deg_free=5.0, batch=()):
    times = torch.arange(20) / 10
    poses = observe(group, simulate(group, travelling(), times)[0].expand(*batch, -1, -1), 0.01)
    model = lie_gp(group, times, poses).eval()
    plain = model.predict(ASKED, True).covariance
    model.dispersion = Dispersion(torch.tensor(scale), torch.tensor(deg_free))
    return model, plain


def test_density_and_regions_are_those_of_scipys_t():
    model, plain = dispersed(PLANE, [0.7, 2.0], [3.0, 40.0], (2,))
    posterior = model.predict(ASKED, True)
    poses = posterior.mean + posterior.stddev * torch.tensor([0.1, 1.0, 3.0, 300.0])[:, None]
    for k, (scale, freedom) in enumerate([(0.7, 3.0), (2.0, 40.0)]):
        assert_close(posterior.covariance[k], plain[k] * scale * freedom / (freedom - 2))
        for j in range(len(ASKED)):
            law = stats.multivariate_t(posterior.mean[k, j], scale * plain[k, j], freedom)
            assert posterior.marginal_log_prob(poses)[k, j] == pytest.approx(
                law.logpdf(poses[k, j]), rel=1e-9
            )
    assert posterior.contains(poses).tolist() == [[True, True, False, False]] * 2
    with pytest.raises(ValueError, match="between 0 and 1"):
        posterior.contains(poses, 95)


def test_a_wide_density_on_the_circle_sums_over_windings():
    model, _ = dispersed(gplie.Circle())
    posterior, angles = model.predict([8.0]), torch.linspace(-torch.pi, torch.pi, 101)
    scale = float(posterior.stddev) * (3 / 5) ** 0.5
    assert scale > 0.5
    branches = (angles - posterior.mean[0]).numpy()[:, None] + 2 * np.pi * np.arange(-200, 201)
    density = posterior.marginal_log_prob(angles[:, None, None])[:, 0].exp()
    assert np.allclose(density, stats.t.pdf(branches, 5, scale=scale).sum(1), rtol=5e-3)
    assert integrate.trapezoid(density, angles) == pytest.approx(1, abs=5e-3)


@pytest.mark.parametrize("is_reading", [False, True])
@pytest.mark.parametrize("is_dispersed", [False, True])
def test_samples_fill_the_regions(is_reading, is_dispersed):
    model = dispersed(SE3, [0.7, 2.0], [4.0, 9.0], (2,))[0]
    if not is_dispersed:
        model.dispersion = None
    posterior = model.predict(ASKED, is_reading)
    paths = posterior.sample([6000])
    for level in (0.5, 0.95):
        assert (posterior.contains(paths, level).double().mean(0) - level).abs().max() < 0.025


def test_rates_relative_motions_and_streams_widen_alike():
    model = dispersed(SO3)[0]
    model.update(2.0, model.predict(2.0).mean[0])

    def covariances():
        newest, motion = model.predict(2.0), model.relative(0.2, 0.9)
        return torch.stack([newest.covariance[0], newest.velocity_covariance[0], motion.covariance])

    wide, model.dispersion = covariances(), None
    assert_close(wide, covariances() * 0.7 * 5 / 3)


def test_it_is_saved(tmp_path):
    model = dispersed(SO3)[0]
    gplie.save(model, tmp_path / "model.gplie")
    assert_close(
        gplie.load(tmp_path / "model.gplie").predict(ASKED).covariance, model.predict(ASKED).covariance
    )
