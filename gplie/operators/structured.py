"""Shapes, indexing and arithmetic that keep an operator's structure, where the defaults would wrap it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from linear_operator.operators import (
    BlockDiagLinearOperator,
    ConstantDiagLinearOperator,
    DiagLinearOperator,
    KroneckerProductLinearOperator,
    LinearOperator,
)
from torch import Tensor

from ..compiled.algebra import broadcast_shapes
from ..statespace import Role, StateSpace
from .inputs import may_vary, take_rows, whole_runs
from .observations import tile

#: From times (..., M) and (..., N), their covariance (..., M, N).
Formula = Callable[[Tensor, Tensor], Tensor]
_SIDES = [("rows", "columns"), ("row_outputs", "column_outputs")]
_SAME_PROCESS = {"rows", "columns", "noise"}


class StructuredOperator(LinearOperator):
    """Holds times `rows` (..., M) and `columns` (..., N), a state space and diagonal `noise` (..., 1, T or N).

    `start` is the time at which the state has the covariance `initial`, or None if it has it at all times.
    Batch axes broadcast and are never expanded without need, so work that a batch shares is done once.

    With several outputs, output p reads the state by `readout` times row p of `mixing` (..., P, m), and
    `row_outputs` and `column_outputs` say which output each row and column is. Each input then has a run of
    T = `tasks` rows, whose noise may also have the full covariance `task_noise` (..., T, T).
    """

    #: How many axes of each tensor follow its batch axes.
    _EVENT_AXES: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("rows", "columns", "row_outputs", "column_outputs", "readout", "noise"), 1),
        **dict.fromkeys(("drift", "diffusion", "initial", "mixing", "task_noise"), 2),
        "rate": 0,
    }
    #: The covariance without the noise as a closed form of the rows and columns, if the kernel gave one.
    formula: Formula | None = None

    def __init__(self, rows: Tensor, **fields: Any) -> None:
        super().__init__(rows, **fields)
        self.fields = {"rows": rows, **fields}
        self.rows: Tensor = rows
        self.columns: Tensor = fields["columns"]
        self.noise: Tensor | None = fields.get("noise")
        self.task_noise: Tensor | None = fields.get("task_noise")
        self.tasks: int = fields.get("tasks", 1)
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
        return StateSpace(drift, diffusion, initial, readout, rate, fields["depth"], roles, fields["blocks"])

    @cached_property
    def is_symmetric(self) -> bool:
        return same_times(self.rows, self.columns) and (
            not self.is_mixed or same_times(self.fields["row_outputs"], self.fields["column_outputs"])
        )

    @property
    def is_mixed(self) -> bool:
        return "mixing" in self.fields

    @property
    def row_noise(self) -> Tensor | None:
        """`noise` as (..., 1 or N)."""
        return (
            self.noise
            if self.noise is None or self.noise.shape[-1] == 1
            else tile(self.noise, self.shape[-1])
        )

    @property
    def noises(self) -> list[LinearOperator]:
        """Each kind of noise that it has, as a stock operator."""
        found = [] if self.noise is None else [DiagLinearOperator(tile(self.noise, self.shape[-1]))]
        if self.task_noise is not None:
            blocks = self.task_noise.unsqueeze(-3).expand(
                *self.batch_shape, self.shape[-1] // self.tasks, -1, -1
            )
            found.append(BlockDiagLinearOperator(blocks))
        return [part.expand(self.shape) for part in found]

    def readouts(self, side: str) -> Tensor:
        """How the rows or the columns read the state: (..., M or 1, m), for the side "row", "column" or "train"."""
        readout = self.fields["readout"].double().unsqueeze(-2)
        if not self.is_mixed:
            return readout
        return take_rows(self.fields["mixing"].double() * readout, self.fields[f"{side}_outputs"].long())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"formula": None}

    @property
    def times(self) -> Tensor:
        """The times of a symmetric operator. If rows and columns are two tensors, each gets its gradient."""
        if self.rows is self.columns or not may_vary(self.rows, self.columns):
            return self.rows
        return (self.rows + self.columns) / 2

    def evaluate_kernel(self) -> Self:
        return self

    def __add__(self, other: Any) -> LinearOperator:
        if not (
            isinstance(other, LinearOperator) and other.shape[-2:] == self.shape[-2:] and self.is_symmetric
        ):
            return super().__add__(other)
        if isinstance(other, ConstantDiagLinearOperator):
            return self.add_diagonal(other.diag_values)
        shared = noise_of_tasks(other, self.tasks)
        if isinstance(other, DiagLinearOperator):
            return self.add_diagonal(other._diag if shared is None else shared.diagonal(dim1=-2, dim2=-1))
        if shared is not None:
            return self._with_noise(
                task_noise=shared if self.task_noise is None else self.task_noise + shared
            )
        return super().__add__(other)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        """`diag` may also hold one variance for each task."""
        if not self.is_symmetric or diag.shape[-1:] not in ((), (1,), (self.tasks,), self.shape[-1:]):
            return super().add_diagonal(diag)
        diag = diag if diag.ndim else diag[None]
        if self.noise is not None:
            length = max(diag.shape[-1], self.noise.shape[-1])
            diag = tile(diag, length) + tile(self.noise, length)
        return self._with_noise(noise=diag)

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
        outputs = self._tensors("row_outputs", "column_outputs")
        swapped = dict(zip(outputs, reversed(outputs.values()), strict=True))
        return self._replace(rows=self.columns, columns=self.rows, **swapped)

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
        on_diagonal = isinstance(row_index, slice) and isinstance(col_index, slice) and row_index == col_index
        changes: dict[str, Any] = {}
        for row, column in _SIDES if self.is_mixed else _SIDES[:1]:
            first, second = result.fields[row], result.fields[column]
            changes[row] = first[..., row_index]
            changes[column] = changes[row] if on_diagonal and first is second else second[..., col_index]
        sizes = zip((row_index, col_index), self.matrix_shape, strict=True)
        is_cut = any(whole_runs(index, size, self.tasks) is None for index, size in sizes)
        if is_cut:
            changes["tasks"] = 1
        noise = result.row_noise
        if on_diagonal and not (is_cut and result.task_noise is not None):
            return result._replace(
                **changes, noise=noise if noise is None or noise.shape[-1] == 1 else noise[..., row_index]
            )
        block = result._replace(**changes, **dict.fromkeys(result._tensors("noise", "task_noise")))
        if _are_apart(row_index, col_index, self.shape[-1], self.tasks if self.task_noise is not None else 1):
            return block
        whole = [slice(None)] * len(result.batch_shape)
        return sum((part._getitem(row_index, col_index, *whole) for part in result.noises), block)

    def _scaled(self, factor: Tensor, *variances: str) -> Self:
        """The operator with the process's variance, and that of the named noises, times `factor` (...)."""
        noises = {
            name: part * factor[(..., *[None] * self._EVENT_AXES[name])]
            for name, part in self._tensors(*variances).items()
        }
        return self._replace(**vars(self.space.scaled(factor)), **noises)

    def _with_noise(self, **noises: Tensor) -> Self:
        return self._replace(**noises)

    def _replace(self, **changes: Any) -> Self:
        result = type(self)(**(self.fields | changes))
        if changes.keys() <= _SAME_PROCESS:
            result.formula = self.formula
        return result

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
        for first, second in _SIDES:
            if first in changed and self.fields[first] is self.fields[second]:
                changed[second] = changed[first]
        return self._replace(**changed)


def noise_of_tasks(noise: LinearOperator, tasks: int) -> Tensor | None:
    """The covariance (..., T, T), if this is the noise that a multitask likelihood adds to every input."""
    factors = noise.linear_ops if isinstance(noise, KroneckerProductLinearOperator) else []
    if (
        len(factors) != 2
        or not isinstance(factors[0], ConstantDiagLinearOperator)
        or factors[1].shape[-1] != tasks
    ):
        return None
    return factors[1].to_dense() * factors[0].diag_values[..., None]


def _are_apart(rows: Any, columns: Any, size: int, run: int) -> bool:
    """Whether two slices have no run of rows in common."""
    if not (isinstance(rows, slice) and isinstance(columns, slice)):
        return False
    (top, bottom, _), (left, right, _) = rows.indices(size), columns.indices(size)
    return max(top, left) // run * run >= min(bottom, right)


def same_times(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    return first.shape[-1] == second.shape[-1] and bool((first == second).all())
