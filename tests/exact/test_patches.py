"""What gplie's wrappers around GPyTorch must leave as it was, and the edges of what they change."""

import copy
import pickle

import gpytorch
import pytest
import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator.utils.warnings import NumericalWarning
from torch.testing import assert_close

from gplie import kernels

from .models import GP, assert_same, data, matern, moments, objective, stock_scaled, twins


def stock_sum(k, first=None, second=None):
    return stock_scaled(k, active_dims=first) + stock_scaled(k, 0.5, active_dims=second)


def test_a_model_with_no_gplie_kernel_is_untouched():
    (x, y), queries = data(10), data(3)[0]
    model = GP(x, y, stock_sum(gpytorch.kernels)).eval()
    lazy = model.covar_module(x)
    assert type(lazy) is LazyEvaluatedKernelTensor and lazy.kernel is model.covar_module
    model(queries)
    strategy = model.prediction_strategy
    model(queries)
    assert model.prediction_strategy is strategy and type(strategy) is DefaultPredictionStrategy
    narrow = gpytorch.distributions.MultivariateNormal(torch.zeros(10), 1e-14 * lazy)
    with pytest.warns(NumericalWarning, match="Rounding negative variances"):
        assert (narrow.variance == 1e-10).all()


@pytest.mark.parametrize("columns", [([1], [1]), ([0], [1])], ids=["one column", "two columns"])
def test_a_stock_sum_with_active_dims_equals_gpytorch(columns):
    x, y, queries = 6 * torch.rand(20, 2), torch.randn(20), torch.rand(5, 2, requires_grad=True)
    models = twins(lambda k: GP(x, y, stock_sum(k, *columns)))
    assert_same(*models, objective)
    with gpytorch.settings.detach_test_caches(False):
        assert_same(*models, moments(queries), [queries])


@pytest.mark.parametrize("other", [kernels.MaternKernel, kernels.CosineKernel])
def test_a_stock_product_with_brownian_motion_is_the_product_of_the_matrices(other):
    x, factor = data(6)[0], other()
    product = gpytorch.kernels.ProductKernel(kernels.BrownianKernel(), factor)
    assert_close(product(x).to_dense(), x.minimum(x.T) * factor(x).to_dense())


def test_a_subclass_of_a_container_keeps_its_own_forward():
    class Doubled(gpytorch.kernels.ScaleKernel):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    x = data(6)[0]
    assert_close(Doubled(kernels.MaternKernel(nu=1.5))(x).to_dense(), 2 * matern(kernels)(x).to_dense())


@torch.no_grad()
def test_a_stock_sum_stays_gpytorchs_and_its_copies_are_independent():
    (x, y), queries = data(20), data(5)[0]
    ours, stock = twins(lambda k: GP(x, y, stock_sum(k)))
    before = ours.eval()(queries).variance
    assert type(ours.covar_module) is gpytorch.kernels.AdditiveKernel
    assert type(ours.covar_module.kernels[0]) is gpytorch.kernels.ScaleKernel
    stock.covar_module.kernels[0].outputscale = 5.0
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        other.covar_module.kernels[0].outputscale = 5.0
        assert_close(other(queries).variance, stock.eval()(queries).variance)
        assert_close(ours(queries).variance, before)


def test_a_variance_of_zero_has_a_finite_gradient():
    kernel = kernels.ScaleKernel(kernels.BrownianKernel())
    stddev = gpytorch.distributions.MultivariateNormal(torch.zeros(2), kernel(torch.arange(2.0))).stddev
    assert 0 < stddev[0] < 1e-100
    assert torch.autograd.grad(stddev.sum(), kernel.raw_outputscale)[0].isfinite()


@pytest.mark.parametrize("means, scales", [((4,), ()), ((), (3,)), ((4, 1), (3,))])
def test_variances_have_the_whole_batch_shape(means, scales):
    x = data(5)[0]
    actual, expected = (
        gpytorch.distributions.MultivariateNormal(torch.zeros(*means, 5), kernel(x)).variance
        for kernel in twins(lambda k: matern(k, batch_shape=torch.Size(scales)))
    )
    assert_close(actual, expected)


@torch.no_grad()
def test_fantasies_can_follow_a_call_in_prior_mode():
    (x, y), queries = data(20), data(5)[0]
    model = GP(x[:15], y[:15], matern(kernels)).eval()
    model(queries)
    with gpytorch.settings.prior_mode():
        model(queries)
    expected = GP(x, y, matern(gpytorch.kernels)).eval()(queries).mean
    assert_close(model.get_fantasy_model(x[15:], y[15:])(queries).mean, expected)
