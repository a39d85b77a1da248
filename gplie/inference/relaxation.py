"""Speeds up fixed-point iterations along a path, whose stretches converge each at their own rate."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

_WINDOW = 17
_SHORTEST, _LONGEST = 0.01, 6.0
_TOLERANCE = 1e-3
_MOST_ITERATIONS = 60


class Pace(NamedTuple):
    """The last step (B, K, dim), the part (B, K) of it that was taken, and the most that may be taken."""

    step: Tensor
    length: Tensor
    ceiling: Tensor

    @classmethod
    def fresh(cls, like: Tensor) -> Pace:
        return cls(
            torch.zeros_like(like), torch.ones_like(like[..., 0]), torch.full_like(like[..., 0], _LONGEST)
        )

    def next(self, step: Tensor) -> Pace:
        """The secant rule, knot by knot: go less far where steps swing back, and further where they creep on."""
        products = [(a * b).sum(-1) for a, b in ((self.step, self.step), (self.step, step), (step, step))]
        products.append((products[0] - products[1]) * self.length)
        old, mixed, new, along = avg_pool1d(torch.stack(products, 1), _WINDOW, 1, _WINDOW // 2).unbind(1)
        length = torch.where(along > 0, along / (old - 2 * mixed + new), 1.0)
        # Far from linear, the rule alone can cycle for ever. Each swing that does not die down reins it in.
        swings = (mixed < 0) & (new > 0.25 * old)
        ceiling = torch.where(swings, 0.7 * self.ceiling.minimum(2 * self.length), 1.15 * self.ceiling)
        ceiling = ceiling.clamp(_SHORTEST, _LONGEST)
        return Pace(step, length.clamp(min=_SHORTEST).minimum(ceiling), ceiling)


def solve_fixed_point(operator: Callable[[Tensor], Tensor], offset: Tensor, scale: Tensor) -> Tensor:
    """The w (B, K, dim) with w = offset + operator(w), for a linear operator. `scale` makes w unit-free."""
    solution, pace = offset, Pace.fresh(offset)
    enough = _TOLERANCE**2 * (offset * scale).square().sum((1, 2))
    for _ in range(_MOST_ITERATIONS):
        step = offset + operator(solution) - solution
        is_moving = (step * scale).square().sum((1, 2)) > enough
        if not is_moving.any():
            break
        pace = pace.next(step * scale)
        solution = solution + step * (pace.length * is_moving[:, None]).unsqueeze(-1)
    return solution
