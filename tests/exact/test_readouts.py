"""The posterior of one term and of the derivative, against dense algebra and finite differences."""

import gpytorch
import pytest
import torch
from torch.testing import assert_close

from gplie import kernels, settings
from gplie.kernels import derivative_posterior, term_posterior

from .guard import stays_linear
from .models import GP, data, jiggle, matern


@pytest.fixture
def scan():
    with settings.schedule("scan"):
        yield


def test_a_term_equals_dense_algebra(scan):
    (x, y), queries = data(20), data(5)[0]
    first, second, wave = matern(kernels), matern(kernels, 0.5), kernels.CosineKernel()
    scaled = kernels.ScaleKernel(wave * (first + second))
    model = jiggle(GP(x, y, kernels.LinearKernel() + scaled)).eval()
    joint = torch.cat([queries, x])
    own = scaled.outputscale * wave(joint).to_dense() * second(joint).to_dense()
    gain = own[:5, 5:] @ model.likelihood(model.forward(x)).covariance_matrix.inverse()
    posterior = term_posterior(model, queries, second)
    assert_close(posterior.mean, gain @ (y - model.mean_module.constant))
    assert_close(posterior.covariance_matrix, own[:5, :5] - gain @ own[5:, :5])
    assert_close(posterior.variance, posterior.covariance_matrix.diagonal())


@pytest.mark.parametrize("build", [lambda: matern(kernels, 2.5) + kernels.LinearKernel(), kernels.RBFKernel])
@torch.no_grad()
def test_the_derivative_equals_finite_differences(build, scan):
    warp = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Softplus())
    model = jiggle(GP(*data(20), build(), mean=gpytorch.means.LinearMean(1), warp=warp)).eval()
    queries, step = data(4)[0], 1e-3
    around, posterior = (
        model(torch.cat([queries + step, queries - step])),
        derivative_posterior(model, queries),
    )
    difference = torch.cat([torch.eye(4), -torch.eye(4)], 1) / (2 * step)
    assert_close(posterior.mean, difference @ around.mean, rtol=1e-5, atol=1e-6)
    assert_close(
        posterior.covariance_matrix,
        difference @ around.covariance_matrix @ difference.T,
        rtol=1e-4,
        atol=1e-6,
    )


def test_both_stay_linear():
    model, queries = GP(*data(1500), matern(kernels)).eval(), data(1200)[0]
    with stays_linear(2700):
        for posterior in (
            derivative_posterior(model, queries),
            term_posterior(model, queries, model.covar_module),
        ):
            assert (posterior.mean + posterior.variance + posterior.rsample()).isfinite().all()


def test_refusals_name_the_cause(scan):
    model, queries = GP(*data(5), matern(kernels, 0.5)), data(2)[0]
    with pytest.raises(ValueError, match="eval"):
        derivative_posterior(model, queries)
    with pytest.raises(ValueError, match="no derivative"):
        derivative_posterior(model.eval(), queries)
    with pytest.raises(ValueError, match="a part of model.covar_module"):
        term_posterior(model, queries, matern(kernels))
