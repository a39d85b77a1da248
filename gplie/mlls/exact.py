"""The exact marginal likelihood, whatever GPyTorch's global settings are."""

from __future__ import annotations

from typing import Any

import gpytorch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ..operators import evaluate, is_linear


class ExactMarginalLogLikelihood(gpytorch.mlls.ExactMarginalLogLikelihood):
    """GPyTorch's loss, kept O(N) under the settings that would make a state-space covariance dense.

    `observation_nan_policy("mask")` is one such. Other kernels are treated as GPyTorch treats them.
    """

    def forward(
        self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        evaluated = evaluate(function_dist)
        if not is_linear(getattr(evaluated, "lazy_covariance_matrix", None)):
            return super().forward(function_dist, target, *params, **kwargs)
        # The operator skips NaN targets itself, and a mask would hide it.
        with (
            gpytorch.settings.fast_computations.log_prob(True),
            gpytorch.settings.observation_nan_policy("ignore"),
        ):
            return super().forward(evaluated, target, *params, **kwargs)
