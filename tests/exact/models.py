"""An ordinary ExactGP, and pairs of them that differ only in where the kernel comes from."""

from contextlib import contextmanager

import gpytorch
import torch
from torch.testing import assert_close

from gplie import kernels


class GP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood=None, mean=None, warp=None):
        super().__init__(x, y, likelihood or gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = mean or gpytorch.means.ConstantMean(), kernel
        self.warp = warp or torch.nn.Identity()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(self.warp(x)))


def matern(k, nu=1.5, **options):
    """`k` is gplie.kernels or gpytorch.kernels."""
    return k.ScaleKernel(k.MaternKernel(nu=nu, **options))


def data(length, *batch):
    x = 6 * torch.rand(*batch, length)
    return x[..., None], x.sin() + 0.3 * torch.randn_like(x)


def jiggle(module, scale=0.3):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return module


def twins(build):
    """`build(k)` for gplie's kernels and for GPyTorch's, with the same random hyperparameters."""
    ours, stock = jiggle(build(kernels)), build(gpytorch.kernels)
    stock.load_state_dict(ours.state_dict())
    ours.load_state_dict(stock.state_dict())
    return ours, stock


@contextmanager
def cholesky():
    """Makes GPyTorch exact, with complete gradients of its predictions."""
    with gpytorch.settings.max_cholesky_size(10**6), gpytorch.settings.detach_test_caches(False):
        yield


def objective(model, kind=gpytorch.mlls.ExactMarginalLogLikelihood):
    return kind(model.likelihood, model.train())(model(*model.train_inputs), model.train_targets)


def assert_same(ours, stock, compute, leaves=(), value=1e-8, gradient=1e-6):
    """Compares `compute(model)` and its gradients to the parameters and to `leaves`."""
    actual = compute(ours)
    with cholesky():
        expected = compute(stock)
    assert_close(actual, expected, rtol=value, atol=value)
    weights = torch.randn_like(expected)
    with cholesky():
        both = [
            torch.autograd.grad(result, [*model.parameters(), *leaves], weights, materialize_grads=True)
            for result, model in ((actual, ours), (expected, stock))
        ]
    assert_close(*both, rtol=gradient, atol=gradient)


def moments(x):
    """A function that gives a model's posterior mean, variance and covariance at x, side by side."""

    def compute(model):
        posterior = model.eval()(x)
        model.train()
        parts = posterior.mean, posterior.variance, posterior.covariance_matrix
        return torch.cat([part.flatten() for part in parts])

    return compute
