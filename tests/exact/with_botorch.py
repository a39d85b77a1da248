"""Run by test_linear_cost.py, in a process of its own."""

import gpytorch
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from linear_operator.utils.warnings import PerformanceWarning
from torch.testing import assert_close

from gplie import kernels

from .guard import stays_linear
from .models import matern


def fitted(k, length):
    torch.manual_seed(0)
    x = torch.rand(length, 1)
    y = (6 * x).sin() + 0.1 * torch.randn_like(x)
    model = SingleTaskGP(x, y, covar_module=matern(k))
    fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def best(acquisition, q):
    return optimize_acqf(acquisition, torch.tensor([[0.0], [1.0]]), q=q, num_restarts=2, raw_samples=16)[0]


def test_fit_and_acquisitions_equal_gpytorch():
    ours, stock = fitted(kernels, 40), fitted(gpytorch.kernels, 40)
    assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-3)
    stock.load_state_dict(ours.state_dict())

    def sampler():
        return SobolQMCNormalSampler(torch.Size([16]), seed=0)

    for q, acquire in [
        (1, lambda model: LogExpectedImprovement(model, 1.0)),
        (2, lambda model: qLogExpectedImprovement(model, 1.0, sampler())),
        (
            2,
            lambda model: qLogNoisyExpectedImprovement(
                model, model.train_inputs[0][:5], sampler(), prune_baseline=False
            ),
        ),
        (1, lambda model: LogExpectedImprovement(model.fantasize(torch.tensor([[0.3]]), sampler()), 1.0)),
    ]:
        x = torch.rand(5, 1, q, 1, requires_grad=True)
        values = [acquire(model)(x) for model in (ours, stock)]
        assert_close(*values, rtol=1e-6, atol=1e-6)
        assert_close(*(torch.autograd.grad(value.sum(), x) for value in values), rtol=1e-5, atol=1e-5)


def test_large_problem_stays_linear():
    with stays_linear(5000):
        model = fitted(kernels, 5000)
        single = best(LogExpectedImprovement(model, 1.0), q=1)
        pair = best(qLogExpectedImprovement(model, 1.0, SobolQMCNormalSampler(torch.Size([16]))), q=2)
        assert model.posterior(torch.rand(5000, 1)).variance.isfinite().all()
    assert abs(single - torch.pi / 12) < 0.05 and (pair - torch.pi / 12).abs().min() < 0.05
    with pytest.warns(PerformanceWarning, match="outcome transform"), torch.no_grad():
        model.posterior(torch.rand(1001, 1)).rsample()


@pytest.mark.parametrize("name", ["MaternKernel", "RBFKernel"])
@torch.no_grad()
def test_matheron_paths_have_the_posterior(name):
    x, queries = torch.rand(30, 1), torch.linspace(0, 1, 7)[:, None]
    kernel = gpytorch.kernels.ScaleKernel(getattr(kernels, name)())
    model = SingleTaskGP(x, (6 * x).sin(), torch.full_like(x, 0.05), covar_module=kernel).eval()
    draws, posterior = draw_matheron_paths(model, torch.Size([2000]))(queries), model.posterior(queries)
    deviation = posterior.variance[:, 0].sqrt()
    assert ((draws.mean(0) - posterior.mean[:, 0]).abs() < 0.15 * deviation).all()
    assert_close(draws.std(0), deviation, rtol=0.15, atol=0)
