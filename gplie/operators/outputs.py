"""Several outputs, as mixtures of copies of one process. An output is a task, a site, or a pair of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..compiled.algebra import block
from ..statespace import StateSpace
from ..statespace.blocks import Block, kronecker
from ..statespace.model import constants


class Outputs(NamedTuple):
    """P outputs, which are `weights` (..., P, C) times C channels of the `covariance` (..., C, C).

    `rows` (..., M) and `columns` (..., N) say which output each row and column of a matrix is.
    """

    covariance: Tensor
    weights: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, covariance: Tensor, rows: Tensor, columns: Tensor, cross: Tensor | None = None) -> Outputs:
        """From the covariance (..., C, C) of the outputs themselves.

        Further outputs, of the covariance `cross` (..., Q, C) with those, follow them. They hold only the part
        of themselves that the first C determine.
        """
        rounding = covariance.shape[-1] * torch.finfo(covariance.dtype).eps
        covariance, fixed = covariance.double(), covariance.detach().double()
        if not fixed.isfinite().all():
            raise NotPSDError("The covariance of the tasks or sites has a NaN or an infinite entry.")
        scales = fixed.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
        scales = torch.where(scales > 0, scales, torch.finfo(torch.float32).tiny).sqrt()
        # Close sites are nearly dependent, and only on these axes does a smoother keep the digits of that.
        variances, axes = torch.linalg.eigh(fixed / (scales * scales.mT))
        floor = rounding * variances[..., -1:].clamp(min=1.0)
        if (variances < -floor.sqrt()).any():
            raise NotPSDError("The covariance of the tasks or sites is not positive semidefinite.")
        # The axes are held fixed. Unlike eigenvectors, the covariance on them has a gradient where variances tie.
        turned = (axes / scales).mT @ covariance @ (axes / scales)
        channels, weights = variances.maximum(floor).diag_embed() + (turned - turned.detach()), axes * scales
        if cross is not None:
            weights = block([[weights], [cross.double() @ (axes / scales) @ channels.inverse()]])
        return cls(channels, weights, rows, columns)

    def with_tasks(self, covariance: Tensor) -> Outputs:
        """Each output becomes a run of T, with the covariance (..., T, T)."""
        each = torch.arange(covariance.shape[-1], device=covariance.device)
        tasks = Outputs.of(covariance, each, each)
        rows = (self.rows[..., None] * len(each) + each).flatten(-2)
        columns = (
            rows if self.columns is self.rows else (self.columns[..., None] * len(each) + each).flatten(-2)
        )
        return Outputs(
            kronecker(self.covariance, tasks.covariance),
            kronecker(self.weights, tasks.weights),
            rows,
            columns,
        )

    def fields(self, space: StateSpace) -> dict[str, Any]:
        """Those of the operator in which every channel follows the process."""
        return vars(constants(self.covariance) * space) | {
            "mixing": self.weights.repeat_interleave(space.size, -1),
            "row_outputs": self.rows,
            "column_outputs": self.columns,
            "blocks": (Block(self.covariance.shape[-1], space.size),),
        }


def label(features: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Numbers the distinct points, given each of their coordinates as (N,). Also gives one point of each number."""
    labels = None
    for feature in features:
        distinct, own = feature.detach().unique(return_inverse=True)
        if labels is not None:
            distinct, own = (labels * len(distinct) + own).unique(return_inverse=True)
        labels = own
    assert labels is not None
    index = torch.arange(len(labels), device=labels.device)
    return labels, index.new_zeros(len(distinct)).scatter_reduce(0, labels, index, "amin", include_self=False)


def join_outputs(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The mixing of a sum, from the fields of its two terms. An output of it is a pair of theirs."""
    is_same = first["rows"] is first["columns"] and all(
        part.get("row_outputs") is part.get("column_outputs") for part in (first, second)
    )
    sides = ["row"] if is_same else ["row", "column"]
    pairs = [torch.broadcast_tensors(_outputs(first, side), _outputs(second, side)) for side in sides]
    each = [torch.cat([pair[term].flatten() for pair in pairs]) for term in (0, 1)]
    tables = [part["readout"].new_ones(1, part["readout"].shape[-1]) for part in (first, second)]
    tables = [part.get("mixing", ones) for part, ones in zip((first, second), tables, strict=True)]
    labels, examples = label([each[0] * tables[1].shape[-2] + each[1]])
    pieces = labels.split([pair[0].numel() for pair in pairs])
    outputs = [piece.view(pair[0].shape) for piece, pair in zip(pieces, pairs, strict=True)]
    return {
        "mixing": block([[t.double()[..., own[examples], :] for t, own in zip(tables, each, strict=True)]]),
        "row_outputs": outputs[0],
        "column_outputs": outputs[-1],
        "tasks": min(part.get("tasks", 1) for part in (first, second)),
        "is_projected": any(part.get("is_projected") for part in (first, second)),
    }


def _outputs(fields: dict[str, Any], side: str) -> Tensor:
    times, outputs = fields[f"{side}s"], fields.get(f"{side}_outputs")
    return times.new_zeros(times.shape[-1], dtype=torch.long) if outputs is None else outputs.long()
