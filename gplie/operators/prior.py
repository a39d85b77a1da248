"""The covariance that a state-space kernel gives."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import LinearOperator
from torch import Tensor

from ..chain import Steps
from ..compiled.algebra import broadcast_shapes
from ..compiled.derivatives import Differentiable, is_transformed
from ..statespace import StateSpace
from .base import MarkovOperator, variance_of
from .inputs import may_vary, sort_times, take_rows
from .lazy import LazyKernelOperator
from .observations import step_noise
from .outputs import Outputs, join_outputs
from .rotation import as_grid, rotated_terms, split_channels
from .structured import same_times


class PriorOperator(MarkovOperator):
    """k(rows, columns) + diag(noise). Sums and products at the same times are again of this kind."""

    def __add__(self, other: Any) -> LinearOperator:
        other = _evaluated(other)
        return self.plus(other) if self._can_merge(other) else super().__add__(other)

    def plus(self, other: PriorOperator) -> PriorOperator:
        """The sum with an operator that is known to be at the same times."""
        if self.shape[-2:] != other.shape[-2:]:
            raise ValueError("The terms of a sum must have the same number of outputs for each input.")
        is_mixed = self.is_mixed or other.is_mixed
        outputs = join_outputs(self.fields, other.fields) if is_mixed else {}
        total = self._merged(other, self.space + other.space, noise=self.row_noise, **outputs)
        return total if other.row_noise is None else total.add_diagonal(other.row_noise)

    def mixed(self, outputs: Outputs, tasks: int = 1, is_projected: bool = False) -> PriorOperator:
        """The covariance of these outputs, each of which follows this process. Each time gets `tasks` rows."""
        rows = self.rows.repeat_interleave(tasks, -1)
        columns = rows if self.rows is self.columns else self.columns.repeat_interleave(tasks, -1)
        fields = outputs.fields(self.space) | {"tasks": tasks, "is_projected": is_projected}
        return self._replace(rows=rows, columns=columns, noise=None, **fields)

    def as_tasks(self, weights: Tensor) -> PriorOperator:
        """The covariance of T tasks at each time, which are the process times the weights (T, 1)."""
        rows, columns = (
            torch.arange(len(weights), device=self.device).tile(size) for size in self.matrix_shape
        )
        columns = rows if self.rows is self.columns else columns
        return self.mixed(Outputs(weights.new_ones(1, 1), weights, rows, columns), len(weights))

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        other = _evaluated(other)
        if self._can_merge(other) and all(
            part.start is None and part.noise is None and not part.is_mixed for part in (self, other)
        ):
            return self._merged(other, self.space * other.space)
        return super()._mul_matrix(other)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self._scaled(other, "noise", "task_noise")

    def _chain_through(self, times: Tensor) -> tuple[Steps, Tensor | None]:
        times, order = sort_times(times)
        return self.space.steps_since(self.start, times), order

    def _variances(self) -> Tensor:
        space, readouts = self.space, self.readouts("row")
        if self.start is None:
            return ((readouts @ space.initial) * readouts).sum(-1)
        return variance_of(readouts, space.covariance_after(self.times.double() - self.start))

    def _terms(self, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tensors = self._tensors(*self._EVENT_AXES)
        is_plain = (
            self.is_mixed and len(self.fields["blocks"]) == 1 and not is_transformed(right, *tensors.values())
        )
        fast = self._rotated_terms(right) if is_plain and right.shape[-1] == 1 else None
        if fast is None:
            return super()._terms(right)

        def twin(
            _quadratic: Tensor, _determinant: Tensor, right: Tensor, *parts: Tensor
        ) -> tuple[Tensor, ...]:
            return MarkovOperator._terms(self._replace(**dict(zip(tensors, parts, strict=True))), right)[:2]

        # First derivatives pass into the graph of the fast terms, and all others come from the twin.
        quadratic, determinant = Differentiable(
            lambda first, second, *_: (first.clone(), second.clone()),
            twin,
            lambda arguments, to_terms, _: (*to_terms, *[None] * (len(arguments) - 2)),
        )(*fast, right, *tensors.values())
        return quadratic, determinant, torch.full_like(determinant, self.shape[-1])

    def _rotated_terms(self, right: Tensor) -> tuple[Tensor, ...] | None:
        grid = as_grid(self._pack(self.times, self.tasks), self.fields["row_outputs"].long())
        if grid is None or right.isnan().any():
            return None
        (packing, outputs), (covariance, space) = grid, split_channels(self.space)
        weights = take_rows(self.fields["mixing"].double()[..., :: space.size], outputs)
        noise = step_noise(packing, self.tasks, self.noise, self.task_noise)
        values = packing.place(right.double(), 0.0).squeeze(-1)
        terms = rotated_terms(
            space, self.start, packing.times, weights @ covariance @ weights.mT, noise, values
        )
        batch = broadcast_shapes(right.shape[:-2], self.batch_shape)
        return terms and tuple(term.expand(batch) for term in terms)

    def _can_merge(self, other: Any) -> bool:
        return (
            isinstance(other, PriorOperator)
            and self.task_noise is other.task_noise is None
            and len({self.start, other.start} - {None}) < 2
            and _interchangeable(self.rows, other.rows)
            and _interchangeable(self.columns, other.columns)
        )

    def _merged(self, other: PriorOperator, space: StateSpace, **more: Any) -> PriorOperator:
        merged = self._replace(**vars(space), **more, start=other.start if self.start is None else self.start)
        return merged._expand_batch(broadcast_shapes(merged.batch_shape, other.batch_shape))


def _interchangeable(first: Tensor, second: Tensor) -> bool:
    """Whether either can stand for both. Two warps that agree for now still need a gradient each."""
    if may_vary(first, second):
        return may_vary(first) == may_vary(second) and (first is second or first.is_set_to(second))
    return same_times(first, second)


def _evaluated(other: Any) -> Any:
    if isinstance(other, LazyKernelOperator):
        return other.operator
    return other.evaluate_kernel() if isinstance(other, LazyEvaluatedKernelTensor) else other
