"""What the property suite does not reach in Sim(3): small log-scales, windings and inference."""

import math

import mpmath
import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import gplie
from gplie.distributions import WrappedNormal
from gplie.plotting.coordinates import PlottedCoordinates
from gplie.testing import check_gradients

from ..paths import lie_gp, nees, observe, simulate, travelling
from .test_groups import AXIS, close, every_dtype

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}

G = gplie.Sim3()
SIZES = [0.0, 1e-9, 1e-4, 0.3, 0.707, 0.708, 0.999, 1.001, 3.0]


def grid():
    """Tangents with every pair of an angle and a log-scale, on both sides of each branch."""
    angle, growth = torch.cartesian_prod(torch.tensor(SIZES), torch.tensor([*SIZES, -1e-4, -0.9, -4.0])).T
    return torch.cat([torch.randn(len(angle), 3), angle[:, None] * AXIS, growth[:, None]], -1)


def hat(v):
    x, y, z, a, b, c, s = v.unbind()
    return torch.stack([s, -c, b, x, c, s, -a, y, -b, a, s, z, *torch.zeros(4)]).view(4, 4)


def exponential(matrix):
    return torch.tensor(
        mpmath.expm(mpmath.matrix(matrix.tolist())).apply(float).tolist(), dtype=torch.float64
    )


def series_jacobian(v):
    """Σ (−ad v)ᵏ / (k + 1)!, with ad from the commutators of the generators."""
    brackets = torch.stack([hat(v) @ hat(e) - hat(e) @ hat(v) for e in torch.eye(7)], -1)
    ad = brackets[[0, 1, 2, 2, 0, 1, 0], [3, 3, 3, 1, 2, 0, 0]]
    return torch.linalg.matrix_exp(torch.cat([torch.cat([-ad, torch.eye(7)], 1), torch.zeros(7, 14)]))[:7, 7:]


@every_dtype
def test_values_at_every_size_of_angle_and_log_scale(dtype):
    v, tolerance = grid(), TOLERANCE[dtype]
    close(G.to_matrix(G.exp(v.to(dtype))), torch.stack([exponential(hat(row)) for row in v]), tolerance)
    close(G.log(G.exp(v).to(dtype)), v, tolerance)
    expected = torch.stack([series_jacobian(row) for row in v])
    close(G.right_jacobian(v.to(dtype)), expected, tolerance)
    close(G.inverse_right_jacobian(v.to(dtype)), expected.inverse(), tolerance)
    close(G.log_det_jacobian(v.to(dtype)), expected.logdet(), tolerance)


@every_dtype
def test_gradients_at_every_size_of_angle_and_log_scale(dtype):
    for function, reference in [
        (lambda v: G.to_matrix(G.exp(v)), lambda v: torch.linalg.matrix_exp(hat(v))),
        (G.right_jacobian, series_jacobian),
        (lambda v: G.log(G.exp(v)), lambda v: v),
    ]:
        v = grid().requires_grad_()
        expected = torch.stack([reference(row) for row in v])
        weights = torch.randn_like(expected)
        (found,) = torch.autograd.grad(function(v.to(dtype)), v, weights.to(dtype))
        close(found, torch.autograd.grad(expected, v, weights)[0], 50 * TOLERANCE[dtype])


def test_an_element_scales_then_turns_then_moves():
    g = torch.tensor([1, 2, 3, 0, 0, math.sqrt(0.5), math.sqrt(0.5), 2])
    close(G.act(g, torch.tensor([1.0, 0, 0])), [1, 4, 3])


def branch_sum(g, covariance):
    """The wrapped normal's log-density, with each branch's translation found by a linear solve."""
    v, terms = G.log(g).detach(), []
    for k in range(-6, 7):
        rest = torch.cat([v[3:6] * (1 + k * math.tau / v[3:6].norm()), v[6:]])
        linear = jacobian(
            lambda u, rest=rest: torch.linalg.matrix_exp(hat(torch.cat([u, rest])))[:3, 3], v[:3]
        )
        branch = torch.cat([torch.linalg.solve(linear, g[:3]), rest])
        normal = torch.distributions.MultivariateNormal(torch.zeros(7), covariance)
        terms.append(normal.log_prob(branch) - series_jacobian(branch).slogdet()[1])
    return torch.stack(terms).logsumexp(0)


@pytest.mark.parametrize("growth", [0.0, 0.4, -2.0])
@pytest.mark.parametrize("angle", [0.5, 3.0])
def test_wrapped_normal_sums_over_the_branches(angle, growth):
    root = (2 * torch.eye(7) + 0.4 * torch.randn(7, 7)).requires_grad_()
    g = G.exp(torch.cat([0.3 * torch.randn(3), angle * AXIS, torch.tensor([growth])]))
    found, expected = WrappedNormal(G, G.identity(), root @ root.T).log_prob(g), branch_sum(g, root @ root.T)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, root), torch.autograd.grad(expected, root))
    law = WrappedNormal(G, G.identity(), (root @ root.T).detach())
    assert torch.autograd.gradcheck(lambda v: law.log_prob(G.exp(v)), G.log(g).requires_grad_())


def test_wrapped_normal_is_a_density_against_one_measure():
    """Importance weights between two laws with different centres and scales have mean one."""
    wide = WrappedNormal(G, G.identity(), 0.5 * torch.eye(7))
    narrow = WrappedNormal(G, G.exp(torch.tensor([0.1, 0, 0, 0, 0.2, 0, 0.3])), 0.25 * torch.eye(7))
    draws = wide.sample((20_000,))
    assert (narrow.log_prob(draws) - wide.log_prob(draws)).exp().mean() == pytest.approx(1, abs=0.06)


def test_the_posterior_is_calibrated():
    kernel, times = travelling(variance=0.2), 0.05 * torch.arange(80)
    truth, velocity = simulate(G, kernel, times, (40,))
    posterior = lie_gp(G, times[::2], observe(G, truth[:, ::2], 0.01), kernel).predict(times)
    assert nees(G.difference(posterior.mean, truth), posterior.covariance).mean() == pytest.approx(1, abs=0.1)
    assert nees(posterior.velocity - velocity, posterior.velocity_covariance).mean() == pytest.approx(
        1, abs=0.1
    )


def test_the_evidence_has_the_right_gradients():
    times = 0.1 * torch.arange(40)
    truth, _ = simulate(G, travelling(variance=0.2), times)
    check_gradients(lie_gp(G, times, observe(G, truth, 0.01), travelling(0.5, 2.0, 0.5), 2e-4), 5e-3)


def test_the_scale_is_named_and_checked():
    group, times = gplie.Sim3(), torch.arange(6.0)
    poses = group.exp(0.1 * torch.randn(6, 7))
    frame = lie_gp(group, times, poses).predict(times).to_dataframe()
    assert list(frame.columns[:8]) == ["x", "y", "z", "qx", "qy", "qz", "qw", "scale"]
    plotted = PlottedCoordinates(group, poses.numpy())
    assert plotted.labels[3:] == ["yaw (°)", "pitch (°)", "roll (°)", "log_scale"]
    assert plotted.path[:, 6] == pytest.approx(poses[:, 7].log().numpy())
    poses[2, 7] = -1.0
    with pytest.raises(ValueError, match="Row 2 has a scale"):
        lie_gp(group, times, poses)
