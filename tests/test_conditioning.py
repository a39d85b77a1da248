"""Priors and data that are far apart in scale."""

import gpytorch
import pytest
import torch
from torch.testing import assert_close

import gplie

from .exact.models import GP
from .paths import lie_gp, matern, nees, observe, travelling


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
