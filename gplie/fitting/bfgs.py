"""Quasi-Newton minimisation of many small, independent problems at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..inference.indexing import apply, outer

_LONGEST_STEP = 2.0
_SHORTEST_FRACTION = 1e-2

#: From points (B, P), and which of them (B,) are wanted, to their losses (B,) and gradients (B, P).
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Minimum(NamedTuple):
    point: Tensor
    loss: Tensor
    #: The method's estimate of the inverse Hessian, a good start for a similar problem.
    curvature: Tensor


def minimise(
    objective: Objective,
    start: Tensor,
    curvature: Tensor,
    bounds: tuple[Tensor, Tensor],
    tolerance: Tensor | float,
    most_evaluations: int,
) -> Minimum:
    """BFGS within a box, from points (B, P) and inverse Hessians (B, P, P).

    A loss that is not finite rejects its point. Each problem runs its own line search, and stops when it
    expects to gain less than `tolerance`.
    """
    point = start.clamp(*bounds)
    loss, gradient = objective(point, torch.ones_like(point[:, 0], dtype=torch.bool))
    fraction, gain = torch.ones_like(loss), torch.full_like(loss, torch.inf)
    identity = torch.eye(point.shape[1], dtype=point.dtype, device=point.device)
    for _ in range(most_evaluations):
        is_free = ~(((point <= bounds[0]) & (gradient > 0)) | ((point >= bounds[1]) & (gradient < 0)))
        direction = -apply(curvature, gradient * is_free) * is_free
        expected = -0.5 * (direction * gradient).sum(1)
        is_settled = (expected < tolerance) & ((gain < 10 * tolerance) | (expected < tolerance / 10))
        is_moving = ~is_settled & (fraction > _SHORTEST_FRACTION) & expected.isfinite()
        if not is_moving.any():
            break
        length = fraction * (_LONGEST_STEP / direction.abs().amax(1)).clamp(max=1.0)
        trial = torch.where(is_moving[:, None], (point + length[:, None] * direction).clamp(*bounds), point)
        trial_loss, trial_gradient = objective(trial, is_moving)
        step, change = trial - point, (trial_gradient - gradient) * is_free
        # A rejected trial still tells the curvature along its direction.
        bend = (step * change).sum(1)[:, None, None]
        projector = identity - step[:, :, None] * change[:, None, :] / bend
        updated = projector @ curvature @ projector.mT + outer(step) / bend
        is_better = is_moving & (trial_loss < loss) & trial_loss.isfinite()
        is_informative = (bend > 0) & (is_moving & trial_loss.isfinite())[:, None, None]
        is_informative &= updated.isfinite().all((1, 2), keepdim=True)
        curvature = torch.where(
            is_informative, updated, torch.where(is_better[:, None, None], 2 * curvature, curvature)
        )
        gain = torch.where(is_better, loss - trial_loss, torch.where(is_moving, 0.0, gain))
        point, gradient = (
            torch.where(is_better[:, None], *pair) for pair in ((trial, point), (trial_gradient, gradient))
        )
        loss = torch.where(is_better, trial_loss, loss)
        fraction = torch.where(is_better, 1.0, torch.where(is_moving, 0.4 * fraction, fraction))
    return Minimum(point, loss, curvature)
