"""Linear recurrences without a loop over time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..compiled.algebra import symmetric
from ..compiled.prefix import prefix_scan


def recur(transition: Tensor, shift: Tensor, reverse: bool = False) -> Tensor:
    """Solves xₖ = Fₖ xₖ₋₁ + bₖ from zero, for F (..., N, n, n) and b (..., N, n, columns).

    With `reverse`, xₖ = Fₖ xₖ₊₁ + bₖ.
    """
    if reverse:
        return recur(transition.flip(-3), shift.flip(-3)).flip(-3)

    def compose(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
        return later[0] @ earlier[0], later[0] @ earlier[1] + later[1]

    batch = torch.broadcast_shapes(transition.shape[:-2], shift.shape[:-2])
    return prefix_scan(compose, (transition, shift.expand(*batch, -1, -1)), -3)[1]


def spread(transition: Tensor, source: Tensor, reverse: bool = False) -> Tensor:
    """Solves Xₖ = Fₖ Xₖ₋₁ Fₖᵀ + Sₖ from zero, for matrices (..., N, n, n)."""
    if reverse:
        return spread(transition.flip(-3), source.flip(-3)).flip(-3)

    def compose(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
        return later[0] @ earlier[0], later[0] @ earlier[1] @ later[0].mT + later[1]

    return symmetric(prefix_scan(compose, (transition, source), -3)[1])
