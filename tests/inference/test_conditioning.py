"""Priors and data that are far apart in scale."""

import gpytorch
import pytest
import torch
from torch.testing import assert_close

import gplie

from ..exact.models import GP
from ..paths import lie_gp, matern, nees, observe, simulate, travelling


def driving(group, count):
    """A vehicle at about 8 m/s that weaves, and so travels hundreds of times further than a unit kernel allows."""
    times = 0.1 * torch.arange(count)
    velocity = 0.2 * torch.sin(times[:-1, None] * torch.linspace(0.2, 0.7, group.dim))
    velocity[:, 0] += 8
    return times, observe(group, group.develop(0.1 * velocity), 0.02)


@pytest.mark.parametrize("group", [gplie.SE2(), gplie.SE3()], ids=repr)
def test_the_mode_is_found_under_a_prior_that_is_far_too_narrow(group):
    (times, poses), noise = driving(group, 300), 1e-2
    mode = lie_gp(group, times, poses, matern(), noise).predict(times).mean
    stock = gpytorch.kernels.MaternKernel(nu=1.5)
    stock.lengthscale = 1.0
    increments = stock(times).to_dense().detach().diff(dim=0).diff(dim=1)

    def slope(path):
        shift = torch.zeros(len(times), group.dim, requires_grad=True)
        path = group.retract(path, shift)
        moves, misses = group.difference(path[:-1], path[1:]), group.difference(path, poses)
        energy = (moves * torch.linalg.solve(increments, moves)).sum() + misses.square().sum() / noise
        return torch.autograd.grad(energy, shift)[0].norm()

    assert slope(mode) < 1e-4 * slope(poses)


def test_precise_poses_under_a_far_wider_velocity_keep_honest_error_bars():
    group, times = gplie.SE2(), 0.01 * torch.arange(300)
    truth = group.exp(times[:, None] * torch.tensor([2.0, 0.5, 1.0]))
    kernel = travelling(
        2.5, torch.tensor([43.0, 1.0, 3.0])[:, None, None], torch.tensor([3e10, 3e4, 3e4]), (3,)
    )
    posterior = lie_gp(group, times, observe(group, truth, 2e-6), kernel, 4e-12).predict(times)
    assert 0.5 < nees(group.difference(posterior.mean, truth), posterior.covariance).mean() < 1.3


@torch.no_grad()
@pytest.mark.parametrize("noise", [1e-10, 1e-12])
def test_a_kernel_with_no_process_noise_has_the_variances_of_its_regression(noise):
    times, queries, kernel = 10 * torch.rand(500), torch.linspace(-2, 12, 50), gplie.kernels.PeriodicKernel()
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    likelihood.noise = torch.tensor(noise)
    found = GP(times, torch.zeros(500), kernel, likelihood).eval()(queries).lazy_covariance_matrix.diagonal()
    space = kernel.state_space()
    known, asked = (
        space.readout
        @ torch.matrix_exp(space.drift * t[:, None, None])
        @ torch.linalg.cholesky(space.initial)
        for t in (times, queries)
    )
    root = torch.linalg.qr(torch.cat([known / noise**0.5, torch.eye(space.size)])).R
    assert_close(found, (asked @ root.inverse()).square().sum(1), rtol=0.02, atol=0)


def with_sensor(model, times, readings, likelihood, deviation):
    likelihood.noise = deviation**2
    model.add_sensor(times, readings, likelihood)
    return model


@pytest.mark.parametrize("deviation", [1e-2, 1e-5])
def test_error_bars_hold_long_before_the_first_precise_pose(deviation, schedule):
    group, times = gplie.SE3(), 0.05 * torch.arange(120)
    truth, velocities = simulate(group, travelling(), times, (40,))
    model = lie_gp(group, times[80::5], observe(group, truth[:, 80::5], deviation), noise=deviation**2)
    rates = velocities[..., 3:] + 0.01 * torch.randn(40, 120, 3)
    with_sensor(model, times, rates, gplie.likelihoods.GyroscopeLikelihood(group), 0.01)
    posterior = model.predict(times[:1])
    error = group.difference(posterior.mean, truth[:, :1])
    assert nees(error, posterior.covariance).mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(("coarse", "fine"), [(0.3, 2e-3), (0.1, 1e-4)])
def test_a_precise_landmark_before_the_first_coarse_pose(coarse, fine):
    group, times, landmark = gplie.SE3(), 0.02 * torch.arange(80), torch.tensor([0.5, -1.0, 0.3])
    truth = simulate(group, travelling(1.5), times)[0]
    poses = observe(group, truth[5::20], coarse)
    seen = group.act(group.inverse(truth), landmark) + fine * torch.randn(80, 3)

    def solve(schedule, direction):
        """Reversed in time the model is the same, and a pose comes before any sighting."""
        own = slice(66)
        likelihood = gplie.likelihoods.PointLikelihood(group, landmark, "world")
        model = lie_gp(group, direction * times[5::20], poses, travelling(1.5), coarse**2)
        with gplie.settings.schedule(schedule), torch.no_grad():
            posterior = with_sensor(model, direction * times[own], seen[own], likelihood, fine).predict(
                direction * times[own]
            )
            return posterior.mean, posterior.stddev, model.log_evidence()[0]

    mean, deviation, evidence = solve("sweep", -1)
    for schedule in ("sweep", "scan"):
        found = solve(schedule, 1)
        assert (group.difference(mean, found[0]) / deviation).abs().max() < 0.01
        assert_close(found[1], deviation, rtol=0.01, atol=0)
        assert_close(found[2], evidence, rtol=0, atol=0.01)
