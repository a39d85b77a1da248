"""A chain whose axes fall into equal, independent blocks, solved as a batch of small ones."""

from __future__ import annotations

import torch
from torch import Tensor

from .coupled import CoupledSteps
from .engine import Chain
from .model import Sites, Smoothed, Start


class BlockChain:
    """Answers as the `Chain` of the same arguments does, at a cost that is linear in the number of blocks.

    The sites observe the lead coordinates. Their design and noise, and the steps' `carry` and `mix`, must be block
    diagonal with blocks of `width` axes. Tensors have one batch axis.
    """

    def __init__(self, steps: CoupledSteps, sites: Sites, start: Start | None, width: int) -> None:
        self._shape = (-1, steps.mix.shape[-1] // width, width)
        carry, mix, *per_axis = steps
        self._chain = Chain(
            CoupledSteps(self._blocks(carry), self._blocks(mix), *map(self._rows, per_axis)),
            Sites(self._blocks(sites.design), self._rows(sites.value), self._blocks(sites.noise)),
            start and Start(self._rows(start.mean), self._blocks(start.covariance)),
        )

    def log_likelihood(self) -> Tensor:
        return self._chain.log_likelihood().sum(1)

    def means(self) -> Tensor:
        return self._join_rows(self._chain.means())

    def covariances(self) -> Smoothed:
        return Smoothed(*map(self._join_blocks, self._chain.covariances()))

    def marginals_at(self, members: Tensor, knots: Tensor) -> Tensor:
        return self._join_flat(self._chain.marginals_at(*self._each_block(members, knots)))

    def links_at(self, members: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
        gain, residual = self._chain.links_at(*self._each_block(members, knots))
        return self._join_flat(gain), self._join_flat(residual)

    def residuals(self) -> tuple[Tensor, Tensor]:
        residual, precision = self._chain.residuals()
        return self._join_rows(residual), self._join_blocks(precision)

    def filtered_at(self, members: Tensor, knots: Tensor) -> Start:
        mean, covariance = self._chain.filtered_at(*self._each_block(members, knots))
        return Start(
            self._join_rows(mean.unflatten(0, (1, self._shape[1], -1)))[0], self._join_flat(covariance)
        )

    def lead_variances(self, count: int) -> Tensor:
        return self._join_rows(self._chain.lead_variances(self._shape[2]).unsqueeze(-1)).squeeze(-1)

    def _each_block(self, members: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
        blocks = torch.arange(self._shape[1], device=members.device)
        return (members * len(blocks) + blocks[:, None]).flatten(), knots.repeat(len(blocks))

    def _join_flat(self, parts: Tensor) -> Tensor:
        return self._join_blocks(parts.unflatten(0, (1, self._shape[1], -1)))[0]

    def _rows(self, matrices: Tensor) -> Tensor:
        """(B, K, m · axes, c) as (B, blocks, K, m · width, c)."""
        return matrices.unflatten(2, self._shape).movedim(3, 1).flatten(3, 4)

    def _blocks(self, matrices: Tensor) -> Tensor:
        """The diagonal blocks (B, blocks, K, m · width, m · width) of matrices (B, K, m · axes, m · axes)."""
        split = matrices.unflatten(3, self._shape).unflatten(2, self._shape)
        return split.diagonal(dim1=3, dim2=6).movedim(-1, 1).flatten(5).flatten(3, 4)

    def _join_rows(self, parts: Tensor) -> Tensor:
        return parts.unflatten(3, self._shape[::2]).movedim(1, 3).flatten(2, 4)

    def _join_blocks(self, parts: Tensor) -> Tensor:
        split = parts.unflatten(4, self._shape[::2]).unflatten(3, self._shape[::2])
        return torch.diag_embed(split.movedim(1, -1), dim1=3, dim2=6).flatten(5).flatten(2, 4)
