"""A chain whose axes fall into equal, independent blocks, folded into a batch of small chains."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..chain import CoupledSteps, Sites


@dataclass(frozen=True)
class Blocks:
    """`count` blocks of `width` axes. Folding takes B series to B · count, and with one block does nothing.

    Tensors are (B, K, rows, columns), where a dimension that runs over axes is a multiple of them all.
    """

    count: int
    width: int

    def steps(self, steps: CoupledSteps) -> CoupledSteps:
        carry, mix, *per_axis = steps
        return CoupledSteps(self.diagonal(carry), self.diagonal(mix), *map(self.rows, per_axis))

    def sites(self, sites: Sites) -> Sites:
        return Sites(self.diagonal(sites.design), self.rows(sites.value), self.diagonal(sites.noise))

    def members(self, members: Tensor) -> Tensor:
        """The folded series (Q · count,) of the series (Q,)."""
        if self.count == 1:
            return members
        return (members[:, None] * self.count + torch.arange(self.count, device=members.device)).flatten()

    def rows(self, matrices: Tensor) -> Tensor:
        """Each block's rows."""
        if self.count == 1:
            return matrices
        return matrices.unflatten(2, self._shape).movedim(3, 1).flatten(3, 4).flatten(0, 1)

    def diagonal(self, matrices: Tensor) -> Tensor:
        """Each block's rows and columns."""
        if self.count == 1:
            return matrices
        split = matrices.unflatten(3, self._shape).unflatten(2, self._shape)
        return split.diagonal(dim1=3, dim2=6).movedim(-1, 1).flatten(5).flatten(3, 4).flatten(0, 1)

    def join_rows(self, parts: Tensor) -> Tensor:
        if self.count == 1:
            return parts
        return parts.unflatten(0, (-1, self.count)).unflatten(3, self._shape[::2]).movedim(1, 3).flatten(2, 4)

    def join_diagonal(self, parts: Tensor) -> Tensor:
        if self.count == 1:
            return parts
        split = (
            parts.unflatten(0, (-1, self.count)).unflatten(4, self._shape[::2]).unflatten(3, self._shape[::2])
        )
        return torch.diag_embed(split.movedim(1, -1), dim1=3, dim2=6).flatten(5).flatten(2, 4)

    def total(self, parts: Tensor) -> Tensor:
        return parts.view(-1, self.count).sum(1)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return -1, self.count, self.width
