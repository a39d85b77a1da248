"""The posterior covariance at sites that the training data do not have."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Self

import torch
from linear_operator.operators import (
    CholLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
)
from torch import Tensor

from ..statespace.model import TooManyStates
from .inputs import join_times
from .lazy import Delegating, LazyKernelOperator
from .posterior import PosteriorOperator
from .prior import PriorOperator


class NewSitesOperator(Delegating):
    """A new site is a mixture of the known ones, plus a part that the data say nothing of.

    So means, variances and the dense matrix need no state for it, however many there are. Samples and densities
    do: they take the new sites into the state where those fit, and a dense Cholesky factor otherwise.
    """

    def __init__(
        self,
        known: PosteriorOperator,
        prior: LazyKernelOperator,
        train_inputs: Tensor,
        *noises: LinearOperator,
    ) -> None:
        super().__init__(known, prior, train_inputs, *noises)
        self.known, self.prior, self.train_inputs, self.noises = known, prior, train_inputs, noises

    @cached_property
    def operator(self) -> LinearOperator:
        prior, count = self.prior, self.known.fields["train_times"].shape[-1]
        both = join_times(self.train_inputs.mT, prior.x1.mT).mT
        try:
            joint = type(prior)(both, both, prior.kernel, **prior.params).operator
        except TooManyStates:
            return CholLinearOperator(DenseLinearOperator(self.to_dense()).cholesky())
        return sum(self.noises, self.known.in_states_of(joint[..., count:, :count]))

    def evaluate_kernel(self) -> Self:
        return self

    def __add__(self, other: Any) -> LinearOperator:
        if not isinstance(other, LinearOperator):
            return self.operator + other
        return type(self)(*self._args, other)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return self + DiagLinearOperator(torch.atleast_1d(diag).expand(self.shape[:-1]))

    def to_dense(self) -> Tensor:
        return sum(part.to_dense() for part in self._added) - self._mixture.to_dense()

    def _diagonal(self) -> Tensor:
        unknown = (self.prior.diagonal() - self._mixture.diagonal()).clamp(min=0.0)
        return sum((part.diagonal() for part in (self.known, *self.noises)), unknown)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        return self.operator._getitem(row_index, col_index, *batch_indices)

    def _size(self) -> torch.Size:
        return torch.broadcast_shapes(*(part.shape for part in self._added))

    def _transpose_nonbatch(self) -> Self:
        return self

    @property
    def _added(self) -> tuple[LinearOperator, ...]:
        return self.known, self.prior, *self.noises

    @property
    def _mixture(self) -> PriorOperator:
        """The prior of the part that the known sites determine."""
        return PriorOperator(**{k: v for k, v in self.known.fields.items() if not k.startswith("train_")})
