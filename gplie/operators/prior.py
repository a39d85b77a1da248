"""The covariance that a state-space kernel gives."""

from __future__ import annotations

from typing import Any

from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import LinearOperator
from torch import Tensor

from ..chain import Steps
from ..compiled.algebra import broadcast_shapes
from ..statespace import StateSpace
from .base import MarkovOperator
from .inputs import may_vary, sort_times
from .structured import same_times


class PriorOperator(MarkovOperator):
    """k(rows, columns) + diag(noise). Sums and products at the same times are again of this kind."""

    def __add__(self, other: Any) -> LinearOperator:
        other = _evaluated(other)
        if not self._can_merge(other):
            return super().__add__(other)
        total = self._merged(other, self.space + other.space)
        return total if other.noise is None else total.add_diagonal(other.noise)

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        other = _evaluated(other)
        if self._can_merge(other) and all(
            part.start is None and part.noise is None for part in (self, other)
        ):
            return self._merged(other, self.space * other.space)
        return super()._mul_matrix(other)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self._scaled(other, "noise")

    def _chain_through(self, times: Tensor) -> tuple[Steps, Tensor | None]:
        times, order = sort_times(times)
        return steps_from(self.space, self.start, times), order

    def _variances(self) -> Tensor:
        space = self.space
        if self.start is None:
            return self._variance_of(space.initial.unsqueeze(-3))
        return self._variance_of(space.covariance_after(self.times.double() - self.start))

    def _can_merge(self, other: Any) -> bool:
        return (
            isinstance(other, PriorOperator)
            and len({self.start, other.start} - {None}) < 2
            and _interchangeable(self.rows, other.rows)
            and _interchangeable(self.columns, other.columns)
        )

    def _merged(self, other: PriorOperator, space: StateSpace) -> PriorOperator:
        merged = self._replace(**vars(space), start=other.start if self.start is None else self.start)
        return merged._expand_batch(broadcast_shapes(merged.batch_shape, other.batch_shape))


def steps_from(space: StateSpace, start: float | None, times: Tensor) -> Steps:
    """The chain through sorted times, for a state that has its initial covariance at `start`."""
    if start is not None:
        space = space.advanced(times[..., 0] - start)
    return space.steps(times)


def _interchangeable(first: Tensor, second: Tensor) -> bool:
    """Whether either can stand for both. Two warps that agree for now still need a gradient each."""
    if may_vary(first, second):
        return may_vary(first) == may_vary(second) and first.is_set_to(second)
    return same_times(first, second)


def _evaluated(other: Any) -> Any:
    return other.evaluate_kernel() if isinstance(other, LazyEvaluatedKernelTensor) else other
