"""Accelerations, many close times, and noise that wanders."""

import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.inference import query

from ..paths import lie_gp, matern, nees, observe, simulate, travelling

SE3, LINE = gplie.SE3(), gplie.Euclidean(1)


@pytest.mark.parametrize("kernel", [travelling, lambda: matern(2.5)])
@pytest.mark.parametrize("prior_group", [SE3, SE3.decoupled], ids=["coupled", "decoupled"])
def test_acceleration_is_the_derivative_of_the_velocity(kernel, prior_group):
    times = 0.15 * torch.arange(20)
    poses = observe(SE3, simulate(SE3, travelling(), times)[0], 0.03)
    times[10:] += 60
    model = lie_gp(SE3, times, poses, kernel(), 1e-3, prior_group=prior_group)
    t = torch.tensor([-1.234, 0.4321, 3.21, 22.22, 44.44, 61.7, 70.01])
    slope = (model.predict(t + 1e-6).velocity - model.predict(t - 1e-6).velocity) / 2e-6
    assert_close(model.predict(t).acceleration, slope, atol=1e-5, rtol=1e-5)
    variances = model.predict(t).acceleration_covariance.diagonal(dim1=-2, dim2=-1)
    assert variances.isinf().all() if kernel is travelling else variances.isfinite().all()


@pytest.mark.parametrize("prior_group", [SE3, SE3.decoupled], ids=["coupled", "decoupled"])
def test_the_acceleration_has_the_spread_of_sampled_paths(prior_group):
    times, kernel = 0.05 * torch.arange(30), travelling(2.5)
    poses = observe(SE3, simulate(prior_group, kernel, times)[0], 0.01)
    model = lie_gp(SE3, times, poses, kernel, prior_group=prior_group)
    early, middle, late = model.predict(0.725 + 1e-3 * torch.arange(-1, 2)).sample([4000]).unbind(1)
    sampled = (SE3.difference(middle, late) - SE3.difference(early, middle)) / 1e-6
    posterior = model.predict(0.725)
    assert nees(sampled - posterior.acceleration, posterior.acceleration_covariance).mean() == pytest.approx(
        1, abs=0.06
    )


@pytest.mark.parametrize("kernel", [travelling, lambda: matern(0.5), lambda: travelling(2.5, 0.3)])
def test_many_close_times_get_the_bridges_own_answer(kernel, monkeypatch):
    times = 1.7e9 + (0.02 + 0.05 * torch.rand(2, 30)).cumsum(1)
    model = lie_gp(
        SE3, times, observe(SE3, simulate(SE3, travelling(), times[0] - 1.7e9, (2,))[0], 0.01), kernel()
    )
    asked, used, fast = times[:, -4:-3] + 0.12 * torch.rand(2, 3000), [], query.poses_by_polynomials
    monkeypatch.setattr(query, "poses_by_polynomials", lambda points: used.append(fast(points)) or used[-1])
    found = model.predict(asked).mean
    assert used[0] is not None
    monkeypatch.setattr(query, "poses_by_polynomials", lambda points: None)
    assert_close(found, model.predict(asked).mean, rtol=0, atol=1e-11)


def wandering(group, times, poses, **options):
    likelihood = gplie.likelihoods.WrappedGaussianLikelihood(group, wander=matern(0.5, 0.4, 1e-3))
    likelihood.noise = 1e-4
    return gplie.models.LieGP(times, poses, likelihood, matern(2.5), **options)


def test_wander_equals_the_dense_sum_of_kernels(schedule):
    times, values, asked = 3 * torch.rand(25), 0.3 * torch.randn(25), torch.tensor([-0.2, 0.7, 1.9, 3.3])
    model, both = wandering(LINE, times, values), torch.cat([asked, times])
    lag = (both[:, None] - both).abs()
    path = (1 + 5**0.5 * lag + 5 / 3 * lag**2) * (-(5**0.5) * lag).exp() + 1e5
    sensor = path + 1e-3 * (-lag / 0.4).exp() + 1e-4 * torch.eye(29)
    for prior, is_reading in ((path, False), (sensor, True)):
        gain, posterior = (
            torch.linalg.solve(sensor[4:, 4:], prior[4:, :4]).T,
            model.predict(asked, is_reading),
        )
        assert_close(posterior.mean[:, 0], gain @ values, rtol=0, atol=1e-4)
        assert_close(
            posterior.covariance[:, 0, 0], (prior[:4, :4] - gain @ prior[4:, :4]).diag(), rtol=1e-3, atol=0
        )


def test_samples_of_readings_follow_the_wander():
    times = 0.1 * torch.arange(20)
    model = wandering(SE3, times, simulate(SE3, matern(2.5, 2.0, 0.3), times)[0], prior_group=SE3.decoupled)
    posterior = model.predict(torch.tensor([-0.05, 0.3, 0.71, 0.72, 2.0]), observation_noise=True)
    errors = SE3.difference(posterior.mean, posterior.sample([4000]))
    assert_close(nees(errors, posterior.covariance).mean(0), torch.ones(5), atol=0.06, rtol=0)
    assert torch.corrcoef(errors[:, 2:4, 4].T)[0, 1] > 0.3
