"""How well a model predicts each of its own readings from all the others."""

from __future__ import annotations

import torch
from torch import Tensor

from ..compiled.algebra import solve
from ..inference import Linearisation


def squared_distance(error: Tensor, covariance: Tensor) -> Tensor:
    """The Mahalanobis distance (...) of errors (..., n), squared."""
    return (error * solve(covariance, error.unsqueeze(-1))[0].squeeze(-1)).sum(-1)


@torch.no_grad()
def left_out_distances(solution: Linearisation) -> Tensor:
    """The squared distance (B, K) of each knot's reading from its leave-one-out prediction. NaN without one.

    Under the model each is a chi-square, with as many degrees of freedom as the reading has.
    """
    weighted, precision = solution.chain.residuals()
    distances = squared_distance(weighted.squeeze(-1), precision).nan_to_num(0.0).clamp(min=0)
    return distances.masked_fill(solution.problem.knots.sensor < 0, torch.nan)
