"""The smoothed chain's covariances, at and between chosen knots."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..chain import CoupledSteps
from ..chain.coupled import coupled_step
from ..chain.formulas import reverse
from ..chain.ranges import aligned_runs
from ..compiled.algebra import symmetric
from ..compiled.matrixwise import Lookup, map_matrices
from .blocks import Blocks

#: Bounds the working memory of a query, whatever the number of times or samples.
NUMBERS_AT_ONCE = 2**22


class Smoother:
    """Holds the filter's and the smoother's covariances (B · blocks, K, n, n), folded as the steps are.

    The posterior is a chain that runs backwards, sₖ − m̂ₖ = gain (sₖ₊₁ − m̂ₖ₊₁) + N(0, residual), whose links are worked
    out when asked for. Each method takes indices of series and of knots that broadcast.
    """

    def __init__(self, steps: CoupledSteps, filtered: Tensor, smoothed: Tensor, blocks: Blocks) -> None:
        self._fields = [part.detach() for part in (steps.carry, steps.mix, steps.restart)]
        self._fields += steps.transition, steps.noise
        self._filtered, self._smoothed, self._blocks = filtered, smoothed, blocks
        #: Entry j holds the products of aligned runs of 2ʲ⁺¹ gains. Entries are added as they are needed.
        self._tree: list[Tensor] = []

    def covariance(self, members: Tensor, knots: Tensor) -> Tensor:
        shape, members, knots = self._fold(members, knots)
        return self._join(_at(self._smoothed, members, knots).gathered(), shape)

    def links(self, members: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
        """The gain and the residual. At the last knot the gain is zero."""
        shape, members, knots = self._fold(members, knots)
        gain, residual = self._links(members, knots)
        return self._join(gain, shape), self._join(residual, shape)

    def carry_back(
        self, members: Tensor, start: Tensor, stop: Tensor, rows: Tensor, columns: Tensor
    ) -> Tensor:
        """rows · (the gains from start up to stop) · columns, for flat indices (Q,), in O(log K)."""
        blocks = self._blocks
        sides = [blocks.diagonal(side[:, None])[:, 0].contiguous() for side in (rows, columns.mT)]
        members, start, stop = (
            blocks.members(members),
            *(end.repeat_interleave(blocks.count) for end in (start, stop)),
        )
        for depth, side, pairs, places in aligned_runs(start, stop):
            gains = self._gain_products(depth, members[pairs], places)
            (product,) = map_matrices((_times, _times_transpose)[side], sides[side][pairs], gains)
            sides[side] = sides[side].index_put((pairs,), product)
        return self._join(sides[0] @ sides[1].mT, rows.shape[:1])

    def _links(self, members: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
        length = self._filtered.shape[1]
        # Close times share their knots, so each link is worked out once.
        places, repeats = (members * length + knots).unique_consecutive(return_inverse=True)
        members, knots = places // length, places % length
        filtered = _at(self._filtered, members, knots).gathered()
        following = (_at(field, members, (knots + 1).clamp(max=length - 1)) for field in self._fields)
        gain, residual = map_matrices(_link, filtered, *following)
        is_last = (knots == length - 1)[:, None, None]
        if is_last.any():
            gain, residual = (
                gain.masked_fill(is_last, 0.0),
                torch.where(is_last, symmetric(filtered), residual),
            )
        return (gain, residual) if len(places) == len(repeats) else (gain[repeats], residual[repeats])

    def _gain_products(self, depth: int, members: Tensor, places: Tensor) -> Tensor:
        """Those of the aligned runs of 2^depth gains."""
        if depth == 0:
            return self._links(members, places)[0]
        if depth > len(self._tree):
            batch, length, size, _ = self._filtered.shape
            runs = torch.arange(batch * (length >> depth), device=places.device)
            level: list[Tensor] = []
            for own in runs.split(max(NUMBERS_AT_ONCE // size**2, 1)):
                series, run = own // (length >> depth), own % (length >> depth)
                level += map_matrices(
                    _times, *(self._gain_products(depth - 1, series, 2 * run + i) for i in (0, 1))
                )
            self._tree.append(torch.cat(level).view(batch, -1, size, size))
        return _at(self._tree[depth - 1], members, places).gathered()

    def _fold(self, members: Tensor, knots: Tensor) -> tuple[torch.Size, Tensor, Tensor]:
        members, knots = torch.broadcast_tensors(members, knots)
        return (
            knots.shape,
            self._blocks.members(members.flatten()),
            knots.flatten().repeat_interleave(self._blocks.count),
        )

    def _join(self, parts: Tensor, shape: torch.Size) -> Tensor:
        joined = self._blocks.join_diagonal(parts[:, None])
        return joined.view(*shape, *joined.shape[2:])


def _at(table: Tensor, members: Tensor, knots: Tensor) -> Lookup:
    return Lookup(table.flatten(0, 1), members * table.shape[1] + knots)


def _link(filtered: Any, *step: Any) -> tuple[Any, Any]:
    return reverse(filtered, *coupled_step(*step))


def _times(left: Any, right: Any) -> tuple[Any]:
    return (left @ right,)


def _times_transpose(left: Any, right: Any) -> tuple[Any]:
    return (left @ right.mT,)
