"""What calling a kernel returns, before it has been evaluated."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import LinearOperator


def _delegate(name: str) -> Callable[..., Any]:
    def method(self: LazyKernelOperator, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.evaluate_kernel(), name)(*args, **kwargs)

    method.__name__ = name
    return method


class LazyKernelOperator(LazyEvaluatedKernelTensor):
    """GPyTorch asks a kernel for its prediction strategy only through a lazy tensor.

    The stock one answers with iterative solvers of its own. This one passes each request on.
    """

    __add__ = _delegate("__add__")
    _diagonal = _delegate("_diagonal")
    _expand_batch = _delegate("_expand_batch")
    _get_indices = _delegate("_get_indices")
    _matmul = _delegate("_matmul")
    _permute_batch = _delegate("_permute_batch")
    _unsqueeze_batch = _delegate("_unsqueeze_batch")
    add_diagonal = _delegate("add_diagonal")
    inv_quad = _delegate("inv_quad")
    inv_quad_logdet = _delegate("inv_quad_logdet")
    matmul = _delegate("matmul")
    mul = _delegate("mul")
    root_decomposition = _delegate("root_decomposition")
    root_inv_decomposition = _delegate("root_inv_decomposition")
    solve = _delegate("solve")
    zero_mean_mvn_samples = _delegate("zero_mean_mvn_samples")

    def evaluate_kernel(self) -> LinearOperator:
        return self._evaluated

    @cached_property
    def _evaluated(self) -> LinearOperator:
        with torch.set_grad_enabled(self._is_grad_enabled):
            return self.kernel.forward(
                self.x1, self.x2, last_dim_is_batch=self.last_dim_is_batch, **self.params
            )

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        # To index a batch, the default copies the kernel, and gradients would go to the copy.
        if all(isinstance(index, slice) and index == slice(None) for index in batch_indices):
            return super()._getitem(row_index, col_index, *batch_indices)
        return self.evaluate_kernel()._getitem(row_index, col_index, *batch_indices)
