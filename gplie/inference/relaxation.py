"""Speeds up fixed-point iterations along a path, whose stretches converge each at their own rate."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

_WINDOW = 17
_SHORTEST, _LONGEST = 0.05, 6.0
_TOLERANCE = 1e-3
_MOST_ITERATIONS = 60


def secant_length(previous: Tensor, step: Tensor, length: Tensor) -> Tensor:
    """The part (B, K) of a step (B, K, dim) to take: less where steps swing back, more where they creep on.

    `length` is the part that was taken of the previous step.
    """
    change = previous - step
    sums = torch.stack([(previous * change).sum(-1) * length, change.square().sum(-1)], 1)
    along, size = avg_pool1d(sums, _WINDOW, 1, _WINDOW // 2).unbind(1)
    return torch.where(along > 0, along / size, 1.0).clamp(_SHORTEST, _LONGEST)


def solve_fixed_point(operator: Callable[[Tensor], Tensor], offset: Tensor, scale: Tensor) -> Tensor:
    """The w (B, K, dim) with w = offset + operator(w), for a linear operator. `scale` makes w unit-free."""
    solution, previous, length = offset, None, torch.ones_like(offset[..., 0])
    enough = _TOLERANCE**2 * (offset * scale).square().sum((1, 2))
    for _ in range(_MOST_ITERATIONS):
        step = offset + operator(solution) - solution
        is_moving = (step * scale).square().sum((1, 2)) > enough
        if not is_moving.any():
            break
        if previous is not None:
            length = secant_length(previous, step * scale, length)
        solution, previous = solution + step * (length * is_moving[:, None]).unsqueeze(-1), step * scale
    return solution
