"""Kernels over several tasks, with the arguments and parameters of GPyTorch's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gpytorch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import LinearOperator
from torch import Tensor

from ..operators import LazyKernelOperator
from ..statespace import StateSpace
from .base import StateSpaceKernel, require_state_space, sum_of_terms, terms_of
from .terms import Term


class _SeveralOutputs(StateSpaceKernel):
    def state_space(self, start: Tensor | None = None) -> StateSpace:
        raise ValueError(
            f"A {type(self).__name__} has several outputs, and here one process is needed. On a group, give each "
            "axis its own kernel with batch_shape=."
        )


class MultitaskKernel(_SeveralOutputs, gpytorch.kernels.MultitaskKernel):
    """`data_covar_module` times a learned covariance of `num_tasks` outputs, all of which each input has."""

    def __init__(self, data_covar_module: StateSpaceKernel, *args: Any, **kwargs: Any) -> None:
        super().__init__(require_state_space(data_covar_module), *args, **kwargs)

    def _parts(self) -> Iterator[Any]:
        return (part for part in self.children() if isinstance(part, gpytorch.kernels.Kernel))

    def _terms(self, columns: list[int]) -> list[Term]:
        tasks = self.task_covar_module._eval_covar_matrix()
        return [term.scaled(tasks) for term in terms_of(self.data_covar_module, columns)]


class LCMKernel(_SeveralOutputs, gpytorch.kernels.LCMKernel):
    """The linear model of coregionalisation: a sum of one `MultitaskKernel` for each of `base_kernels`."""

    def __init__(self, base_kernels: list[StateSpaceKernel], *args: Any, **kwargs: Any) -> None:
        super().__init__(list(map(require_state_space, base_kernels)), *args, **kwargs)

    def _parts(self) -> Iterator[Any]:
        return iter(self.covar_module_list)

    def _terms(self, columns: list[int]) -> list[Term]:
        return sum_of_terms(self._parts(), columns)


class IndexKernel(gpytorch.kernels.IndexKernel):
    """A learned covariance of tasks, looked up by their numbers. Multiply it by a kernel over time."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if type(result) is LazyEvaluatedKernelTensor:
            result.__class__ = _LazyIndex
        return result


class _LazyIndex(LazyEvaluatedKernelTensor):
    def mul(self, other: Any) -> LinearOperator:
        return other.mul(self) if isinstance(other, LazyKernelOperator) else super().mul(other)
