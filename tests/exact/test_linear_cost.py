import subprocess
import sys
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from linear_operator.utils.warnings import NumericalWarning, PerformanceWarning
from torch.testing import assert_close

from gplie import kernels, settings
from gplie.mlls.exact import ExactMarginalLogLikelihood
from gplie.mlls.leave_one_out import LeaveOneOutPseudoLikelihood

from .guard import NotLinear, stays_linear
from .models import GP, assert_same, data, matern, moments, objective, twins

N, M = 1500, 1200
MODELS = {
    "matern": lambda x, y: GP(x, y, matern(kernels)),
    "stock scale": lambda x, y: GP(x, y, gpytorch.kernels.ScaleKernel(kernels.MaternKernel(nu=1.5))),
    "fixed noise": lambda x, y: GP(x, y, matern(kernels), FixedNoiseGaussianLikelihood(0.1 + torch.rand(N))),
    "missing": lambda x, y: GP(x, y.where(y < 1, torch.nan), matern(kernels)),
    "batch": lambda x, y: GP(x, y, matern(kernels, batch_shape=torch.Size([2]))),
    "sum": lambda x, y: GP(x, y, matern(kernels, 0.5) + kernels.BrownianKernel()),
    "product": lambda x, y: GP(x, y, matern(kernels, 0.5) * kernels.CosineKernel()),
}


@pytest.mark.parametrize("name", MODELS)
def test_everything_stays_linear(name):
    (x, y), (queries, values) = data(N), data(M)
    model = MODELS[name](x, y)
    noise = {"noise": torch.full((M,), 0.1)} if name == "fixed noise" else {}
    with stays_linear(N + M):
        for kind in (gpytorch.mlls.ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood):
            objective(model, kind).sum().backward()
        posterior = model.eval()(queries.requires_grad_())
        held_out = model.likelihood(posterior, **noise)
        results = posterior.mean, posterior.variance, posterior.rsample(torch.Size([3])), held_out.rsample()
        total = sum(result.sum() for result in (*results, held_out.log_prob(values)))
        assert torch.autograd.grad(total, queries)[0].isfinite().all()
        with torch.no_grad():
            assert model.get_fantasy_model(queries, values, **noise)(queries).variance.isfinite().all()


def test_the_prior_stays_linear(schedule):
    x, y = data(N)
    prior = GP(x, y, matern(kernels))(x)
    with stays_linear(N):
        prior.rsample()
        noisy = prior.lazy_covariance_matrix.add_jitter(0.1)
        assert_close(noisy @ noisy.solve(y), y)
        gpytorch.likelihoods.GaussianLikelihood()(prior).log_prob(torch.randn(3, N))


def test_batches_of_queries_share_one_smoother():
    model = GP(*data(N), matern(kernels)).eval()
    # GPyTorch itself joins the training inputs to each of the 50 batches.
    with stays_linear(N, doubles_per_point=52):
        model(data(2, 50)[0]).covariance_matrix.sum().backward()


def test_our_loss_stays_linear_under_any_settings():
    model = MODELS["stock scale"](*data(N))
    expected = objective(model)
    with gpytorch.settings.fast_computations(False, False, False):
        with stays_linear(N):
            assert_close(objective(model, ExactMarginalLogLikelihood), expected)
        with pytest.warns(PerformanceWarning, match="gplie.mlls.ExactMarginalLogLikelihood"), torch.no_grad():
            assert_close(objective(model), expected)


def test_exact_where_gpytorch_turns_approximate():
    x, y = data(900)
    models = twins(lambda k: GP(x, y, matern(k)))
    assert_same(*models, objective)
    assert_same(*models, moments(data(10)[0]))


@torch.no_grad()
def test_a_stock_sum_trains_exactly_and_announces_its_predictions():
    model = GP(*data(N), gpytorch.kernels.AdditiveKernel(matern(kernels, 0.5), matern(kernels, 0.5)))
    with stays_linear(N):
        objective(model)
    with pytest.warns(NumericalWarning, match="gplie.kernels.convert"):
        model.eval()(data(2)[0])


@pytest.mark.parametrize(
    "attempt, layer",
    [
        (lambda x: matern(kernels)(x).to_dense(), "to_dense"),
        (lambda x: gpytorch.kernels.ScaleKernel(kernels.MaternKernel())(x).solve(x), "CG"),
        (lambda x: gpytorch.kernels.ScaleKernel(kernels.MaternKernel())(x).root_decomposition(), "Lanczos"),
        (lambda x: matern(gpytorch.kernels)(x).to_dense(), "made a tensor"),
    ],
)
def test_each_layer_of_the_guard_can_fail(attempt, layer):
    with pytest.raises(NotLinear, match=layer), settings.schedule("scan"), stays_linear(N):
        attempt(data(N)[0])


def test_botorch():
    """In its own process, because importing BoTorch changes GPyTorch's settings for good."""
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("with_botorch.py"))]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
