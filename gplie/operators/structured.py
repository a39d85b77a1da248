"""Shapes, indexing and arithmetic that keep an operator's structure, where the defaults would wrap it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from linear_operator.operators import ConstantDiagLinearOperator, DiagLinearOperator, LinearOperator
from torch import Tensor

from ..compiled.algebra import broadcast_shapes
from ..statespace import Role, StateSpace
from .inputs import may_vary


class StructuredOperator(LinearOperator):
    """Holds times `rows` (..., M) and `columns` (..., N), a state space and diagonal `noise` (..., N or 1).

    `start` is the time at which the state has the covariance `initial`, or None if it has it at all times.
    Batch axes broadcast and are never expanded without need, so work that a batch shares is done once.
    """

    #: How many axes of each tensor follow its batch axes.
    _EVENT_AXES: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("rows", "columns", "readout", "noise"), 1),
        **dict.fromkeys(("drift", "diffusion", "initial"), 2),
        "rate": 0,
    }

    def __init__(self, rows: Tensor, **fields: Any) -> None:
        super().__init__(rows, **fields)
        self.fields = {"rows": rows, **fields}
        self.rows: Tensor = rows
        self.columns: Tensor = fields["columns"]
        self.noise: Tensor | None = fields.get("noise")
        self.start: float | None = fields["start"]
        self._shape = self._batch_of(*self._EVENT_AXES) + (rows.shape[-1], self.columns.shape[-1])

    @classmethod
    def of(cls, space: StateSpace, start: float | None, rows: Tensor, columns: Tensor, **more: Any) -> Self:
        return cls(rows, columns=columns, start=start, **vars(space), **more)

    @property
    def space(self) -> StateSpace:
        fields = self.fields
        drift, diffusion, initial, readout, rate = (
            fields[name].double() for name in ("drift", "diffusion", "initial", "readout", "rate")
        )
        roles: tuple[Role, ...] = fields["roles"]
        rate = rate.detach() if rate.requires_grad else rate
        return StateSpace(drift, diffusion, initial, readout, rate, fields["depth"], roles)

    @cached_property
    def is_symmetric(self) -> bool:
        return same_times(self.rows, self.columns)

    @property
    def times(self) -> Tensor:
        """The times of a symmetric operator. If rows and columns are two tensors, each gets its gradient."""
        if self.rows is self.columns or not may_vary(self.rows, self.columns):
            return self.rows
        return (self.rows + self.columns) / 2

    def evaluate_kernel(self) -> Self:
        return self

    def __add__(self, other: Any) -> LinearOperator:
        if (
            isinstance(other, DiagLinearOperator)
            and other.shape[-2:] == self.shape[-2:]
            and self.is_symmetric
        ):
            is_constant = isinstance(other, ConstantDiagLinearOperator)
            return self.add_diagonal(other.diag_values if is_constant else other._diag)
        return super().__add__(other)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        if not self.is_symmetric or diag.shape[-1:] not in ((), (1,), self.shape[-1:]):
            return super().add_diagonal(diag)
        diag = diag if diag.ndim else diag[None]
        return self._with_noise(diag if self.noise is None else self.noise + diag)

    def mul(self, other: Any) -> LinearOperator:
        # The default goes dense if the factor has batch axes that the operator lacks.
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):
            return self._mul_constant(other[..., 0, 0])
        return super().mul(other)

    def repeat(self, *sizes: Any) -> LinearOperator:
        *counts, rows, columns = sizes[0] if len(sizes) == 1 else sizes
        batch = (1,) * (len(counts) - len(self.batch_shape)) + self.batch_shape
        if (rows, columns) != (1, 1) or len(counts) < len(batch):
            return super().repeat(*sizes)
        if all(1 in pair for pair in zip(counts, batch, strict=True)):
            return self._expand_batch(broadcast_shapes(counts, batch))
        return self._map_batch(lambda part, axes: part.repeat(*counts, *[1] * axes), expand=True)

    def _size(self) -> torch.Size:
        return self._shape

    def _transpose_nonbatch(self) -> Self:
        return self._replace(rows=self.columns, columns=self.rows)

    def _expand_batch(self, batch_shape: Any) -> Self:
        rows = self.rows.expand(*self.batch_shape, -1).expand(*batch_shape, -1)
        return self._replace(rows=rows, columns=rows if self.rows is self.columns else self.columns)

    def _unsqueeze_batch(self, dim: int) -> Self:
        return self._map_batch(lambda part, _: part.unsqueeze(dim), expand=False)

    def _permute_batch(self, *dims: int) -> Self:
        return self._map_batch(
            lambda part, _: part.permute(*dims, *range(len(dims), part.ndim)), expand=False
        )

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        result = self
        if not all(isinstance(index, slice) and index == slice(None) for index in batch_indices):
            result = self._map_batch(lambda part, _: part[batch_indices], expand=True)
        rows, noise = result.rows[..., row_index], result.noise
        on_diagonal = isinstance(row_index, slice) and isinstance(col_index, slice) and row_index == col_index
        columns = rows if on_diagonal and result.rows is result.columns else result.columns[..., col_index]
        if noise is not None and not on_diagonal:
            diagonal = DiagLinearOperator(noise.expand(result.shape[:-1]))
            whole = [slice(None)] * len(result.batch_shape)
            block = result._replace(rows=rows, columns=columns, noise=None)
            return block + diagonal._getitem(row_index, col_index, *whole)
        if noise is not None and noise.shape[-1] > 1:
            noise = noise[..., row_index]
        return result._replace(rows=rows, columns=columns, noise=noise)

    def _scaled(self, factor: Tensor, *variances: str) -> Self:
        """The operator with the process's variance, and that of the named noises, times `factor` (...)."""
        noises = {n: self.fields[n] * factor[..., None] for n in variances if self.fields.get(n) is not None}
        return self._replace(**vars(self.space.scaled(factor)), **noises)

    def _with_noise(self, noise: Tensor) -> Self:
        return self._replace(noise=noise)

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**(self.fields | changes))

    def _tensors(self, *names: str) -> dict[str, Tensor]:
        return {name: self.fields[name] for name in names if self.fields.get(name) is not None}

    def _batch_of(self, *names: str) -> torch.Size:
        tensors = self._tensors(*names).items()
        return broadcast_shapes(*(part.shape[: part.ndim - self._EVENT_AXES[name]] for name, part in tensors))

    def _map_batch(self, change: Callable[[Tensor, int], Tensor], expand: bool) -> Self:
        """Applies `change(tensor, event axes)` to each tensor, once it has all the batch axes."""
        changed = {}
        for name, part in self._tensors(*self._EVENT_AXES).items():
            axes = self._EVENT_AXES[name]
            part = part[(None,) * (len(self.batch_shape) + axes - part.ndim)]
            changed[name] = change(part.expand((*self.batch_shape, *[-1] * axes)) if expand else part, axes)
        if self.rows is self.columns:
            changed["columns"] = changed["rows"]
        return self._replace(**changed)


def same_times(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    return first.shape[-1] == second.shape[-1] and bool((first == second).all())
