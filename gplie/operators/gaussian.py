"""GPyTorch's Gaussian laws and likelihoods, kept from wrapping a state-space covariance out of its reach."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import gpytorch
from gpytorch import distributions, likelihoods
from linear_operator.operators import BlockInterleavedLinearOperator, LinearOperator
from torch import Tensor

from .base import MarkovOperator
from .independent import IndependentOperator
from .lazy import LazyKernelOperator
from .new_sites import NewSitesOperator


def is_linear(covariance: Any) -> bool:
    """Whether this is an operator whose algebra takes linear time."""
    return isinstance(covariance, MarkovOperator | IndependentOperator | NewSitesOperator)


def unwrap(covariance: LinearOperator) -> LinearOperator:
    """The covariance with its kernels evaluated, so that no stock wrapper hides a state-space operator."""
    if type(covariance) is BlockInterleavedLinearOperator:
        batch = unwrap(covariance.base_linear_op)
        return IndependentOperator(batch) if isinstance(batch, MarkovOperator) else covariance
    return covariance.operator if isinstance(covariance, LazyKernelOperator) else covariance.evaluate_kernel()


def evaluate(distribution: Any) -> Any:
    """The distribution with its covariance unwrapped, if that is linear."""
    if not (isinstance(distribution, distributions.MultivariateNormal) and distribution.islazy):
        return distribution
    covariance = unwrap(distribution.lazy_covariance_matrix)
    if not is_linear(covariance) or covariance is distribution.lazy_covariance_matrix:
        return distribution
    if isinstance(distribution, distributions.MultitaskMultivariateNormal):
        return type(distribution)(distribution.mean, covariance, interleaved=distribution._interleaved)
    return type(distribution)(distribution.mean, covariance)


class _ExactDensity(distributions.MultivariateNormal):
    def log_prob(self, value: Tensor) -> Tensor:
        """With this setting off, as BoTorch leaves it, GPyTorch would ask for a dense Cholesky factor."""
        is_ours = is_linear(self.lazy_covariance_matrix)
        with gpytorch.settings.fast_computations.log_prob(True) if is_ours else nullcontext():
            return super().log_prob(value)


class MultivariateNormal(_ExactDensity):
    """GPyTorch's class, with a `log_prob` that is linear under any settings."""


class MultitaskMultivariateNormal(_ExactDensity, distributions.MultitaskMultivariateNormal):
    """GPyTorch's class, with a `log_prob` that is linear under any settings."""


_LAWS = {
    distributions.MultivariateNormal: MultivariateNormal,
    distributions.MultitaskMultivariateNormal: MultitaskMultivariateNormal,
}


class _LinearMarginal(likelihoods._GaussianLikelihoodBase):
    def marginal(self, function_dist: Any, *args: Any, **kwargs: Any) -> Any:
        observed = super().marginal(evaluate(function_dist), *args, **kwargs)
        if is_linear(observed.lazy_covariance_matrix):
            observed.__class__ = _LAWS.get(type(observed), type(observed))
        return observed


class GaussianLikelihood(_LinearMarginal, likelihoods.GaussianLikelihood):
    pass


class FixedNoiseGaussianLikelihood(_LinearMarginal, likelihoods.FixedNoiseGaussianLikelihood):
    pass


class HadamardGaussianLikelihood(_LinearMarginal, likelihoods.HadamardGaussianLikelihood):
    pass


class MultitaskGaussianLikelihood(_LinearMarginal, likelihoods.MultitaskGaussianLikelihood):
    pass


#: For each of GPyTorch's likelihoods, the subclass that it becomes in a model with a state-space kernel.
LIKELIHOODS = {kind.__bases__[1]: kind for kind in _LinearMarginal.__subclasses__()}
