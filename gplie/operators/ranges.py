"""The one step that does the work of a run of a chain's steps."""

from __future__ import annotations

import torch
from torch import Tensor

from ..chain.ranges import aligned_runs
from ..compiled.algebra import eye

# A transition and a noise covariance.
Step = tuple[Tensor, Tensor]


def compose_ranges(steps: Step, first: Tensor, stop: Tensor) -> Step:
    """Composes steps first, …, stop − 1 for each pair of indices, in O(L + M log L) for L steps and M pairs.

    The steps are (..., m, m), with their leading axes read as one long series. That is sound for a batch
    of chains, because each begins with a transition of zero. The result is (*first.shape, m, m).
    """
    size, shape = steps[0].shape[-1], first.shape
    level = steps[0].reshape(-1, size, size), steps[1].reshape(-1, size, size)
    first, stop = first.flatten(), stop.flatten()
    identity = eye(level[0], size).expand(len(first), size, size)
    ends, height = [(identity, torch.zeros_like(identity))] * 2, 0
    for depth, side, at, places in aligned_runs(first, stop):
        if depth > height:
            level, height = _compose(_take(level, slice(0, -1, 2)), _take(level, slice(1, None, 2))), depth
        pair = _take(ends[side], at), _take(level, places)
        ends[side] = _put(ends[side], at, _compose(*(pair[::-1] if side else pair)))
    transition, noise = _compose(*ends)
    return transition.view(*shape, size, size), noise.view(*shape, size, size)


def _compose(earlier: Step, later: Step) -> Step:
    return later[0] @ earlier[0], later[0] @ earlier[1] @ later[0].mT + later[1]


def _take(steps: Step, at: Tensor | slice) -> Step:
    return steps[0][at], steps[1][at]


def _put(steps: Step, at: Tensor, new: Step) -> Step:
    return steps[0].index_copy(0, at, new[0]), steps[1].index_copy(0, at, new[1])
