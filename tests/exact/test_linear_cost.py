import pickle
import subprocess
import sys
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from linear_operator.operators import DiagLinearOperator
from linear_operator.utils.warnings import NumericalWarning, PerformanceWarning
from torch.testing import assert_close

from gplie import kernels, settings
from gplie.mlls.exact import ExactMarginalLogLikelihood
from gplie.mlls.leave_one_out import LeaveOneOutPseudoLikelihood

from .guard import NotLinear, stays_linear
from .models import GP, assert_same, cholesky, data, matern, moments, objective, twins

N, M = 1500, 1200


def stock_scale(nu, k=kernels):
    return gpytorch.kernels.ScaleKernel(k.MaternKernel(nu=nu))


class Unknown(gpytorch.kernels.Kernel):
    """Keeps a sum stock, and takes no memory."""

    def forward(self, x1, x2, **params):
        return DiagLinearOperator(torch.ones(len(x1)))


class Changed(GP):
    def forward(self, x):
        return (super().forward(x) * 2).add_jitter(0.01)


MODELS = {
    "matern": lambda x, y: GP(x, y, matern(kernels)),
    "stock scale": lambda x, y: GP(x, y, gpytorch.kernels.ScaleKernel(kernels.MaternKernel(nu=1.5))),
    "stock sum": lambda x, y: GP(x, y, stock_scale(0.5) + stock_scale(0.5)),
    "stock product": lambda x, y: GP(
        x, y, gpytorch.kernels.ProductKernel(stock_scale(0.5), kernels.CosineKernel())
    ),
    "changed in forward": lambda x, y: Changed(x, y, matern(kernels)),
    "linear": lambda x, y: GP(x - 3, y, matern(kernels, 0.5) + kernels.LinearKernel()),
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


def test_losses_stay_linear_under_any_settings():
    model, (queries, values) = MODELS["stock scale"](*data(N)), data(M)
    expected = objective(model)
    with gpytorch.settings.fast_computations(False, False, False), stays_linear(N + M):
        assert_close(objective(model), expected)
        model.likelihood(model.eval()(queries)).log_prob(values)
        with gpytorch.settings.observation_nan_policy("mask"):
            assert_close(objective(model, ExactMarginalLogLikelihood), expected)
    with pytest.warns(PerformanceWarning, match="gplie.mlls.LeaveOneOut"), torch.no_grad():
        objective(model, gpytorch.mlls.LeaveOneOutPseudoLikelihood)


def test_exact_where_gpytorch_turns_approximate():
    x, y = data(900)
    models = twins(lambda k: GP(x, y, matern(k)))
    assert_same(*models, objective)
    assert_same(*models, moments(data(10)[0]))


@pytest.mark.parametrize(
    "build",
    [
        lambda k, x, y: GP(x, y, stock_scale(0.5, k) + stock_scale(0.5, k)),
        lambda k, x, y: GP(x, y, stock_scale(0.5, k) * gpytorch.kernels.ScaleKernel(k.CosineKernel())),
        lambda k, x, y: Changed(x, y, matern(k)),
    ],
)
@torch.no_grad()
def test_stock_wrappers_predict_exactly_where_gpytorch_turns_approximate(build):
    (x, y), queries = data(900), data(10)[0]
    ours, stock = twins(lambda k: build(k, x, y))
    with cholesky():
        expected = moments(queries)(stock)
    assert_close(moments(queries)(pickle.loads(pickle.dumps(ours))), expected)
    with gpytorch.settings.lazily_evaluate_kernels(False), stays_linear(N):
        assert_close(moments(queries)(ours), expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda k: sum(
            (gpytorch.kernels.ScaleKernel(k.MaternKernel(1.5, active_dims=[i])) for i in (0, 1)),
            stock_scale(0.5, gpytorch.kernels),
        ),
        lambda k: (
            gpytorch.kernels.ScaleKernel(k.MaternKernel(1.5, active_dims=[0])) + matern(k, active_dims=[1])
        ),
        lambda k: gpytorch.kernels.ScaleKernel(matern(k, active_dims=[0]) * gpytorch.kernels.RQKernel()),
    ],
)
def test_a_stock_wrapper_that_is_no_chain_does_what_gpytorch_does(build):
    x, y = torch.rand(20, 2), torch.randn(20)
    models = twins(lambda k: GP(x, y, build(k)))
    with cholesky():
        assert_same(*models, objective)
        assert_same(*models, moments(torch.rand(4, 2)))


@torch.no_grad()
def test_a_sum_with_a_dense_kernel_is_announced():
    model = GP(*data(900), matern(kernels) + gpytorch.kernels.RQKernel())
    with pytest.warns(NumericalWarning, match="gplie.kernels.convert"):
        objective(model)


def test_a_prediction_that_cannot_find_its_model_is_an_error():
    model, queries = GP(*data(10), matern(kernels)).eval(), data(3)[0]
    model(queries)
    blocks = model._get_test_prior_mean_and_covariances(model.train_inputs, [queries])[:3]
    with pytest.raises(RuntimeError, match="gplie cannot find the model"):
        model.prediction_strategy.exact_prediction(*blocks)


@pytest.mark.parametrize(
    "attempt, layer",
    [
        (lambda x: matern(kernels)(x).to_dense(), "to_dense"),
        (lambda x: gpytorch.kernels.AdditiveKernel(kernels.MaternKernel(), Unknown())(x).solve(x), "CG"),
        (
            lambda x: gpytorch.kernels.AdditiveKernel(kernels.MaternKernel(), Unknown())(
                x
            ).root_decomposition(),
            "Lanczos",
        ),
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
