"""The three places where GPyTorch has no hook, and would give an inexact answer for one of gplie's kernels.

Each wrapper first asks whether gplie's kernels are involved. If they are not, GPyTorch's own code runs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from torch import Tensor

from ..operators import LazyKernelOperator, MarkovOperator, PredictionStrategy
from .conversion import CONTAINERS, view_as_state_space

_stock_variance, _stock_call = MultivariateNormal.variance, ExactGP.__call__


def install() -> None:
    """Importing `gplie.kernels` calls this."""
    for container in CONTAINERS:
        container.__call__ = _container_call(container)
    MultivariateNormal.variance = property(_variance, doc=_stock_variance.__doc__)
    ExactGP.__call__ = _call_model


def _container_call(container: Any) -> Callable[..., Any]:
    """GPyTorch lets only the outermost kernel choose the solver, and its own choose iterative ones."""

    def call(self: Kernel, x1: Tensor, *args: Any, **kwargs: Any) -> Any:
        view = view_as_state_space(self, x1)
        return (super(container, self).__call__ if view is None else view)(x1, *args, **kwargs)

    return call


def _variance(self: MultivariateNormal) -> Tensor:
    """GPyTorch's floor hides a subtraction's rounding error. These variances are sums of positive terms."""
    if not (self.islazy and isinstance(self.lazy_covariance_matrix, MarkovOperator | LazyKernelOperator)):
        return _stock_variance.fget(self)
    variance = self.lazy_covariance_matrix.diagonal().expand(*self.batch_shape, -1)
    # Zero would be no valid scale for a Normal, and its root has no gradient.
    return variance.clamp(min=torch.finfo(variance.dtype).tiny)


@wraps(_stock_call)
def _call_model(self: ExactGP, *args: Any, **kwargs: Any) -> Any:
    """GPyTorch keeps a strategy when a mean, an input warp or a dtype changes. Ours costs nothing to remake."""
    if isinstance(self.prediction_strategy, PredictionStrategy) and settings.prior_mode.off():
        self.prediction_strategy = None
    return _stock_call(self, *args, **kwargs)
