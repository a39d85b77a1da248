"""Linear recurrences, with no Python loop over time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..compiled.algebra import broadcast_shapes, symmetric
from ..compiled.derivatives import needs_gradient
from ..compiled.launch import can_compile, launch
from ..compiled.matrix import Matrix
from ..compiled.memory import allocate
from ..compiled.prefix import prefix_scan
from ..compiled.trace import Scalar, loop


def recur(transition: Tensor, shift: Tensor, reverse: bool = False) -> Tensor:
    """Solves xₖ = Fₖ xₖ₋₁ + bₖ from zero, for F (..., N, n, n) and b (..., N, n, columns).

    With `reverse`, xₖ = Fₖ xₖ₊₁ + bₖ.
    """
    batch = broadcast_shapes(transition.shape[:-2], shift.shape[:-2])
    # The scan's products of matrices pay only if they serve many columns.
    if (
        shift.shape[-1] <= shift.shape[-2]
        and can_compile(transition, shift)
        and not needs_gradient(transition, shift)
    ):
        return _sweep(transition.expand(*batch, -1, -1), shift.expand(*batch, -1, -1), reverse)
    if reverse:
        return recur(transition.flip(-3), shift.flip(-3)).flip(-3)

    def compose(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
        return later[0] @ earlier[0], later[0] @ earlier[1] + later[1]

    return prefix_scan(compose, (transition, shift.expand(*batch, -1, -1)), -3)[1]


def spread(transition: Tensor, source: Tensor, reverse: bool = False) -> Tensor:
    """Solves Xₖ = Fₖ Xₖ₋₁ Fₖᵀ + Sₖ from zero, for matrices (..., N, n, n)."""
    if reverse:
        return spread(transition.flip(-3), source.flip(-3)).flip(-3)

    def compose(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
        return later[0] @ earlier[0], later[0] @ earlier[1] @ later[0].mT + later[1]

    return symmetric(prefix_scan(compose, (transition, source), -3)[1])


def _sweep(transition: Tensor, shift: Tensor, reverse: bool) -> Tensor:
    """One column at a time, so that their number needs no compiled code of its own."""
    length, size, columns = shift.shape[-3:]
    matrices, shifts = transition.reshape(-1, length, size, size), shift.reshape(-1, length, size, columns)
    result = allocate(columns, len(shifts), length, size, 1)
    for column, own in zip(shifts.split(1, -1), result, strict=True):
        launch(_recur, len(shifts), length, reverse, matrices, column, own)
    return result[..., 0].movedim(0, -1).view(shift.shape)


def _recur(length: Scalar, reverse: bool, transition: Any, shift: Any, result: Any) -> None:
    state = Matrix.zeros(*shift.shape)
    for k in loop(0, length, reverse=reverse):
        result[k] = state[...] = transition[k] @ state + shift[k]
