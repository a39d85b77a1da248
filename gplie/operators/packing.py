"""Rows that share a time, packed into one step of a chain."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..compiled.algebra import broadcast_shapes
from .inputs import invert, may_vary, sort_times, take_rows


class Packing(NamedTuple):
    """K steps at `times` (..., K), each with `width` places. Row i has the place `slots[..., i]` of all K · width.

    With no slots, the rows fill the places in their own order.
    """

    times: Tensor
    width: int = 1
    slots: Tensor | None = None

    def place(self, rows: Tensor, blank: float) -> Tensor:
        """Rows (..., N, k) as (..., K, width, k), with `blank` in the places left over."""
        if self.slots is not None:
            batch, length = broadcast_shapes(rows.shape[:-2], self.slots.shape[:-1]), self.times.shape[-1]
            rows = rows.expand(*batch, -1, -1)
            empty = rows.new_full((*batch, length * self.width, rows.shape[-1]), blank)
            rows = empty.scatter(-2, self.slots[..., None].expand_as(rows), rows)
        return rows.unflatten(-2, (-1, self.width))

    def take(self, packed: Tensor) -> Tensor:
        """Undoes `place`."""
        return take_rows(packed.flatten(-3, -2), self.slots)


def pack(times: Tensor, tasks: int, widest: int) -> Packing:
    """Packs up to `widest` rows to a step. They come in runs of `tasks` that have one input, and stay so."""
    runs = times[..., ::tasks] if tasks > 1 else times
    # Times that can move apart need a step each, or one would get the gradient of all.
    if widest < 2 * tasks or not times.numel() or may_vary(times):
        return Packing(runs, tasks)
    ordered, order = sort_times(runs)
    index = torch.arange(runs.shape[-1], device=times.device)
    is_new = pad(ordered.diff() != 0, (1, 0), value=True)
    # Wide steps that are mostly blank would cost more than they save.
    if 3 * int(is_new.sum()) > 2 * is_new.numel():
        return Packing(runs, tasks)
    rank = index - (index * is_new).cummax(-1).values
    width = min(int(rank.max()) + 1, widest // tasks)
    rank = rank % width
    steps = (rank == 0).cumsum(-1) - 1
    blank = ordered[..., -1:].expand(*ordered.shape[:-1], int(steps.max()) + 1)
    slots = take_rows((steps * width + rank)[..., None], invert(order))
    slots = (slots * tasks + torch.arange(tasks, device=times.device)).flatten(-2)
    return Packing(blank.scatter(-1, steps, ordered), width * tasks, slots)
