"""The smoothed chain's matrices at chosen knots: from tables, or for a long series worked out when asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from .. import settings
from ..chain import BlockChain, Chain, Smoothed
from ..compiled.matrixwise import Rows

#: Tables are kept if each has at most this many numbers.
MOST_STORED = 2**24


class StoredSmoother:
    """Each method takes indices of series and of knots that broadcast, and gives fields of `Smoothed` there."""

    def __init__(self, smooth: Callable[[], Smoothed]) -> None:
        self._smooth = smooth

    def covariance(self, members: Tensor, knots: Tensor) -> Rows:
        return at_knots(self._tables.covariance, members, knots)

    def links(self, members: Tensor, knots: Tensor) -> tuple[Rows, Rows]:
        """The gain and the residual."""
        return at_knots(self._tables.gain, members, knots), at_knots(self._tables.residual, members, knots)

    @cached_property
    def _tables(self) -> Smoothed:
        return self._smooth()


class LazySmoother:
    """The same in a third of the memory or less, at about twice the cost of a query."""

    def __init__(self, chain: Chain | BlockChain) -> None:
        self._chain = chain

    def covariance(self, members: Tensor, knots: Tensor) -> Rows:
        members, knots = torch.broadcast_tensors(members, knots)
        return _in_order(self._chain.marginals_at(members.flatten(), knots.flatten()), knots)

    def links(self, members: Tensor, knots: Tensor) -> tuple[Rows, Rows]:
        members, knots = torch.broadcast_tensors(members, knots)
        gain, residual = self._chain.links_at(members.flatten(), knots.flatten())
        return _in_order(gain, knots), _in_order(residual, knots)


def smoother_of(chain: Chain | BlockChain, states: Tensor) -> StoredSmoother | LazySmoother:
    """For a chain with these smoothed states (B, K, n). Gradients and the scan need the tables."""
    is_large = states.numel() * states.shape[-1] > MOST_STORED
    if is_large and settings.sweeps(states.device) and not states.requires_grad:
        return LazySmoother(chain)
    return StoredSmoother(chain.covariances)


def at_knots(table: Tensor, members: Tensor, knots: Tensor) -> Rows:
    """table[members, knots], for a table (B, K, rows, columns), without copying the matrices."""
    return Rows(table.flatten(0, 1), members * table.shape[1] + knots)


def _in_order(matrices: Tensor, like: Tensor) -> Rows:
    return Rows(matrices, torch.arange(like.numel(), device=like.device).view(like.shape))
