"""The checks that ship pass what is right, and name what is wrong."""

from dataclasses import dataclass, replace

import pytest
import torch

import gplie
from gplie.kernels import BrownianKernel, MaternKernel, ScaleKernel
from gplie.likelihoods import RangeLikelihood
from gplie.testing import check_group, check_kernel, check_likelihood


@dataclass(frozen=True)
class Careless(gplie.SE2):
    def jacobian_formula(self, v):
        return super().jacobian_formula([-entry for entry in v])


def test_a_left_jacobian_is_caught():
    with gplie.settings.schedule("scan"), pytest.raises(AssertionError, match="right_jacobian|exp"):
        check_group(Careless())


def matern_formula(first, second):
    distance = 3**0.5 * (first - second).abs() / 0.8
    return (1 + distance) * (-distance).exp()


def test_kernels():
    class Forgetful(MaternKernel):
        def state_space(self, start=None):
            space = super().state_space(start)
            return replace(space, roles=space.roles[:1] * 2)

    right, wrong = MaternKernel(1.5), Forgetful(1.5)
    right.lengthscale = wrong.lengthscale = 0.8
    check_kernel(right, matern_formula)
    walk = ScaleKernel(BrownianKernel())
    check_kernel(walk, lambda first, second: walk.outputscale * torch.minimum(first, second))
    with pytest.raises(AssertionError, match="parities"):
        check_kernel(wrong, matern_formula)
    with pytest.raises(AssertionError, match="formula"):
        check_kernel(MaternKernel(2.5), matern_formula)


def test_likelihoods():
    beacon = torch.tensor([6.0, -5.0])
    likelihood = RangeLikelihood(gplie.SE2(), beacon)
    likelihood.noise = 0.02**2

    def ranges(deviation):
        return lambda state: torch.normal(
            (state.pose[..., :2] - beacon).norm(dim=-1, keepdim=True), deviation
        )

    check_likelihood(likelihood, ranges(0.02))
    with pytest.raises(AssertionError, match="times what their error bars say"):
        check_likelihood(likelihood, ranges(0.04))
