"""Covers ranges of a chain's steps with the nodes of a binary tree over them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor


def aligned_runs(start: Tensor, stop: Tensor) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Cuts each range (Q,) into O(log length) runs of 2^depth steps that start at a multiple of their length.

    Gives the depth, the side, which ranges have a run there, and each run's place at that depth. On side 0 the
    runs come in order from the start, and on side 1 backwards from the stop.
    """
    depth = 0
    while (start < stop).any():
        for side, (end, place) in enumerate(((start, start), (stop, stop - 1))):
            (ranges,) = ((start < stop) & (end % 2 == 1)).nonzero(as_tuple=True)
            yield depth, side, ranges, place[ranges]
        depth, start, stop = depth + 1, (start + 1) // 2, stop // 2
