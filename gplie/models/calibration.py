"""How well a model predicts each of its own readings from all the others."""

from __future__ import annotations

import torch
from torch import Tensor

from ..compiled.algebra import solve
from ..inference import Linearisation


@torch.no_grad()
def left_out(solution: Linearisation) -> tuple[Tensor, Tensor]:
    """How far each knot's reading is from its leave-one-out prediction: the error, and its squared distance.

    Under the model each distance (B, K) is a chi-square with the reading's dimension. It is NaN without one.
    """
    weighted, precision = solution.chain.residuals()
    error = solve(precision, weighted)[0]
    distances = (weighted * error).sum((-2, -1)).nan_to_num(0.0).clamp(min=0)
    return error.squeeze(-1), distances.masked_fill(solution.problem.knots.sensor < 0, torch.nan)
