"""The leave-one-out pseudo-likelihood in linear time."""

from __future__ import annotations

import math
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ..operators import evaluate, is_linear


class LeaveOneOutPseudoLikelihood(gpytorch.mlls.LeaveOneOutPseudoLikelihood):
    """Σ log p(yᵢ | all other y) / N, as GPyTorch's class gives it. NaN targets add nothing to the sum.

    Other kernels are treated as GPyTorch treats them.
    """

    def forward(self, function_dist: MultivariateNormal, target: Tensor, *params: Any) -> Tensor:
        observed = self.likelihood(evaluate(function_dist), *params)
        covariance = observed.lazy_covariance_matrix
        if not is_linear(covariance):
            return super().forward(function_dist, target, *params)
        difference = (target - observed.mean).flatten(-len(observed.event_shape)).unsqueeze(-1)
        # Left out, a target misses its prediction by weighted / precision, with variance 1 / precision.
        weighted, precision = covariance.solve_with_diagonal(difference)
        precision = torch.where(difference.isnan(), math.tau, precision)
        total = 0.5 * ((precision / math.tau).log() - weighted.square() / precision).sum((-2, -1))
        return self._add_other_terms(total, params) / difference.shape[-2]
