"""Speeds up fixed-point iterations along a path, whose stretches may converge each at their own rate."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

_WINDOW = 17
_SHORTEST, _LONGEST = 0.01, 6.0
_REMEMBERED = 8
_LEAST_BEND = 1e-3
_SETBACK = 3.0
_LONGEST_UNSEEN = 1.5
_TOLERANCE = 1e-3
_MOST_ITERATIONS = 60


class Secant(NamedTuple):
    """The last step (B, K, dim), the part (B, K or 1) of it that was taken, and the most that may be taken."""

    step: Tensor
    length: Tensor
    ceiling: Tensor

    @classmethod
    def after(cls, step: Tensor, is_local: bool) -> Secant:
        """That of a first step. A local one has a length for each knot, and another one for each series."""
        length = torch.ones_like(step[..., 0] if is_local else step[:, :1, 0])
        return cls(step, length, _LONGEST * length)

    def next(self, step: Tensor) -> Secant:
        """The secant rule: go less far where steps swing back, and further where they creep on."""
        pairs = (self.step, self.step), (self.step, step), (step, step)
        if self.length.shape[1] == 1:
            old, mixed, new = ((a * b).sum((1, 2)).unsqueeze(-1) for a, b in pairs)
            along = (old - mixed) * self.length
        else:
            products = [(a * b).sum(-1) for a, b in pairs]
            products.append((products[0] - products[1]) * self.length)
            old, mixed, new, along = avg_pool1d(torch.stack(products, 1), _WINDOW, 1, _WINDOW // 2).unbind(1)
        length = torch.where(along > 0, along / (old - 2 * mixed + new), 1.0)
        # Far from linear, the rule alone can cycle for ever. Each swing that does not die down reins it in.
        swings = (mixed < 0) & (new > 0.25 * old)
        ceiling = torch.where(swings, 0.7 * self.ceiling.minimum(2 * self.length), 1.15 * self.ceiling)
        ceiling = ceiling.clamp(_SHORTEST, _LONGEST)
        return Secant(step, length.clamp(min=_SHORTEST).minimum(ceiling), ceiling)

    def forget(self, is_reset: Tensor) -> Secant:
        """The next length is one for the marked series (B,)."""
        return self._replace(step=self.step * ~is_reset[:, None, None])

    def select(self, members: Tensor) -> Secant:
        return Secant(*(field[members] for field in self))


class LimitedBfgs(NamedTuple):
    """Limited-memory BFGS, with a step (B, K, dim) as the downhill slope. It follows valleys that no length suits.

    A prior that is far narrower than the distance travelled makes such valleys: the path buckles under it.
    """

    step: Tensor
    move: Tensor
    #: Each earlier move, how much it shortened the step, and one over the product of the two, or zero.
    pairs: tuple[tuple[Tensor, Tensor, Tensor], ...] = ()

    def next(self, step: Tensor) -> LimitedBfgs:
        change = self.step - step
        bend, size = _dot(self.move, change), _dot(change, change)
        is_convex = bend > _LEAST_BEND * (size * _dot(self.move, self.move)).sqrt()
        # A move that made the step far longer shows that what is remembered no longer holds.
        holds = _dot(step, step) < _SETBACK**2 * _dot(self.step, self.step)
        pairs = tuple((old, shortening, inverse * holds) for old, shortening, inverse in self.pairs)
        pairs = (*pairs, (self.move, change, torch.where(is_convex, 1 / bend, 0.0)))[-_REMEMBERED:]
        move, weights = step, []
        for old, shortening, inverse in reversed(pairs):
            weights.append(inverse * _dot(old, move))
            move = move.addcmul(weights[-1], shortening, value=-1)
        move = move * torch.where(is_convex, bend / size, 1.0).clamp(max=_LONGEST_UNSEEN)
        for old, shortening, inverse in pairs:
            move = move.addcmul(weights.pop() - inverse * _dot(shortening, move), old)
        # The objective is looked at only now and then, so a move stays within the step's size or one deviation.
        allowed, wanted = (part.abs().amax((1, 2), keepdim=True) for part in (step, move))
        return LimitedBfgs(step, move * (allowed.clamp(min=1.0) / wanted).clamp(max=1.0), pairs)

    def forget(self, is_reset: Tensor) -> LimitedBfgs:
        """The next move is the step itself for the marked series (B,)."""
        is_kept = ~is_reset[:, None, None]
        return LimitedBfgs(
            self.step, self.move * is_kept, tuple((a, b, c * is_kept) for a, b, c in self.pairs)
        )

    def select(self, members: Tensor) -> LimitedBfgs:
        pairs = tuple((a[members], b[members], c[members]) for a, b, c in self.pairs)
        return LimitedBfgs(self.step[members], self.move[members], pairs)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2), keepdim=True)


def solve_fixed_point(operator: Callable[[Tensor], Tensor], offset: Tensor, scale: Tensor) -> Tensor:
    """The w (B, K, dim) with w = offset + operator(w), for a linear operator. `scale` makes w unit-free."""
    solution, secant = offset, None
    enough = _TOLERANCE**2 * (offset * scale).square().sum((1, 2))
    for _ in range(_MOST_ITERATIONS):
        step = offset + operator(solution) - solution
        is_moving = (step * scale).square().sum((1, 2)) > enough
        if not is_moving.any():
            break
        secant = secant.next(step * scale) if secant else Secant.after(step * scale, is_local=True)
        solution = solution + step * (secant.length * is_moving[:, None]).unsqueeze(-1)
    return solution
