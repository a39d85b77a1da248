"""A batch of series as the tasks of one model, as `MultitaskMultivariateNormal.from_batch_mvn` lays them out."""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any, Self

import torch
from linear_operator.operators import BlockInterleavedLinearOperator, DiagLinearOperator, LinearOperator
from torch import Tensor

from .prior import PriorOperator
from .structured import noise_of_tasks


class IndependentOperator(BlockInterleavedLinearOperator):
    """Hands noise and solves down to the batch, where the stock class would turn to conjugate gradients."""

    def evaluate_kernel(self) -> Self:
        return self

    def __add__(self, other: Any) -> LinearOperator:
        if not isinstance(other, LinearOperator) or other.shape[-2:] != self.shape[-2:]:
            return super().__add__(other)
        shared = noise_of_tasks(other, self.num_blocks)
        if isinstance(other, DiagLinearOperator):
            return self.add_diagonal(
                other.diagonal() if shared is None else shared.diagonal(dim1=-2, dim2=-1)
            )
        if shared is not None and isinstance(self.base_linear_op, PriorOperator):
            return self.as_one_chain() + other
        return super().__add__(other)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        diag = torch.atleast_1d(diag)
        each = diag.unflatten(-1, (-1, min(self.num_blocks, diag.shape[-1]))).mT
        return type(self)(self.base_linear_op.add_diagonal(each))

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        right = right_tensor[:, None] if right_tensor.ndim == 1 else right_tensor
        solution = self._remove_batch_dim(self.base_linear_op.solve(self._add_batch_dim(right.contiguous())))
        solution = solution.squeeze(-1) if right_tensor.ndim == 1 else solution
        return solution if left_tensor is None else left_tensor @ solution

    def solve_with_diagonal(self, right: Tensor) -> tuple[Tensor, ...]:
        results = self.base_linear_op.solve_with_diagonal(self._add_batch_dim(right.contiguous()))
        return tuple(map(self._remove_batch_dim, results))

    def to_dense(self) -> Tensor:
        blocks = self.base_linear_op.to_dense().movedim(-3, -1)
        return torch.diag_embed(blocks, dim1=-3, dim2=-1).flatten(-4, -3).flatten(-2)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return type(self)(self.base_linear_op._mul_constant(other[..., None]))

    def as_one_chain(self) -> PriorOperator:
        """The same prior with all the series in one state, which noise that ties them together needs."""
        batch, tasks = self.base_linear_op, self.num_blocks
        only = torch.eye(tasks, dtype=torch.float64, device=self.device).unsqueeze(-1)
        total = reduce(add, (batch[..., task, :, :].as_tasks(only[task]) for task in range(tasks)))
        if batch.noise is None:
            return total
        return total.add_diagonal(batch.noise.expand(batch.shape[:-1]).mT.flatten(-2))
