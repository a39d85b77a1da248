"""What calling a kernel returns, before it has been evaluated."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import to_linear_operator
from linear_operator.operators import LinearOperator
from torch import Tensor

from .inputs import whole_runs


def delegate(name: str) -> Callable[..., Any]:
    """A method that passes the call on to `self.operator`."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.operator, name)(*args, **kwargs)

    method.__name__ = name
    return method


class Delegating(LinearOperator):
    """Leaves to `operator` each request that the stock class would answer with an iterative solver."""

    __add__ = delegate("__add__")
    _expand_batch = delegate("_expand_batch")
    _get_indices = delegate("_get_indices")
    _matmul = delegate("_matmul")
    _permute_batch = delegate("_permute_batch")
    _unsqueeze_batch = delegate("_unsqueeze_batch")
    add_diagonal = delegate("add_diagonal")
    inv_quad = delegate("inv_quad")
    inv_quad_logdet = delegate("inv_quad_logdet")
    matmul = delegate("matmul")
    mul = delegate("mul")
    representation = delegate("representation")
    representation_tree = delegate("representation_tree")
    root_decomposition = delegate("root_decomposition")
    root_inv_decomposition = delegate("root_inv_decomposition")
    solve = delegate("solve")
    zero_mean_mvn_samples = delegate("zero_mean_mvn_samples")


class LazyKernelOperator(Delegating, LazyEvaluatedKernelTensor):
    """GPyTorch asks a kernel for its prediction strategy only through a lazy tensor."""

    @cached_property
    def operator(self) -> LinearOperator:
        return to_linear_operator(self._ask(self.kernel.forward))

    def evaluate_kernel(self) -> LinearOperator:
        # `ExactGP` evaluates the test points' block, whose sites may be too many for any state.
        return self if self.kernel.has_sites(self.x1) else self.operator

    def to_dense(self) -> Tensor:
        return self._ask(self.kernel.write_out)

    def _diagonal(self) -> Tensor:
        return self._ask(self.kernel.write_out, diag=True)

    def mul(self, other: Any) -> LinearOperator:
        product = (
            self.kernel.times_outputs(self, other) if isinstance(other, LazyEvaluatedKernelTensor) else None
        )
        return self.operator.mul(other) if product is None else product

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        # To index a batch, the default copies the kernel, and gradients would go to the copy.
        if not all(isinstance(index, slice) and index == slice(None) for index in batch_indices):
            return self.operator._getitem(row_index, col_index, *batch_indices)
        tasks = self.kernel.num_outputs_per_input(self.x1, self.x2)
        inputs = [
            whole_runs(index, size, tasks)
            for index, size in zip((row_index, col_index), self.shape[-2:], strict=True)
        ]
        if any(index is None for index in inputs):
            return self.operator._getitem(row_index, col_index, *batch_indices)
        with torch.set_grad_enabled(self._is_grad_enabled):
            x1, x2 = self.x1[..., inputs[0], :], self.x2[..., inputs[1], :]
            if self.x1 is self.x2 and isinstance(row_index, slice) and row_index == col_index:
                x2 = x1
            return type(self)(x1, x2, self.kernel, self.last_dim_is_batch, **self.params)

    def _ask(self, method: Callable[..., Any], **options: Any) -> Any:
        with torch.set_grad_enabled(self._is_grad_enabled):
            return method(
                self.x1, self.x2, last_dim_is_batch=self.last_dim_is_batch, **options, **self.params
            )
