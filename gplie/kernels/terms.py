"""A kernel as a sum of separable terms: a process in time, times a covariance of sites, times one of tasks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from operator import mul
from typing import Any, NamedTuple

import torch
from gpytorch import kernels as stock
from torch import Tensor

from ..operators import PriorOperator
from ..operators.inputs import check_precision, may_vary, require_finite
from ..operators.outputs import Outputs, label
from ..operators.structured import Formula
from ..statespace import StateSpace
from ..statespace.blocks import kronecker
from ..statespace.model import check_size

_FEWER_OUTPUTS = (
    "Use fewer sites or tasks, or a time kernel with fewer states, such as a MaternKernel of low order. Time is the "
    "column that the product's first gplie kernel reads. Inputs that are scattered, and not on a fixed set of "
    "sites, need GPyTorch's kernel for time too."
)


class NoStateSpace(ValueError):
    """A tree of kernels is a valid covariance, but no chain in time."""


class Factor(NamedTuple):
    """Any kernel over sites, and the columns of the input that it is given."""

    kernel: stock.Kernel
    columns: list[int]

    def __call__(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
        first = x1[..., self.columns]
        return self.kernel(first, first if x2 is x1 else x2[..., self.columns], diag=diag).to_dense()

    def reads(self) -> set[int]:
        """The columns that its values depend on."""
        kernel, columns = self.kernel, active_columns(self.kernel, self.columns)
        while isinstance(kernel, stock.ScaleKernel):
            kernel = kernel.base_kernel
        if isinstance(kernel, stock.AdditiveKernel | stock.ProductKernel):
            return {column for part in kernel.kernels for column in Factor(part, columns).reads()}
        return set(columns)


class Term(NamedTuple):
    """The product of kernels over the `column` of time, of `factors`, and of a covariance (..., T, T) of tasks.

    A scale is the covariance of one task.
    """

    column: int
    kernels: tuple[Any, ...]
    factors: tuple[Factor, ...] = ()
    tasks: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return not self.factors and self.tasks is None

    @property
    def has_sites(self) -> bool:
        """Whether a prediction may ask for outputs that the data do not have. An index knows all of its own."""
        forwards = [type(factor.kernel).forward for factor in self.factors]
        return forwards not in ([], [stock.IndexKernel.forward])

    def scaled(self, tasks: Tensor | None) -> Term:
        if tasks is None:
            return self
        return self._replace(tasks=tasks if self.tasks is None else self.tasks * tasks)

    def times(self, other: Term) -> Term:
        product = self._replace(kernels=self.kernels + other.kernels, factors=self.factors + other.factors)
        return product.scaled(other.tasks)

    def operator(self, x1: Tensor, x2: Tensor) -> PriorOperator:
        process = self._in_time(x1, x2)
        if self.is_plain:
            return process
        tasks = 1 if self.tasks is None else self.tasks.shape[-1]
        outputs = self._sites(x1, x2, tasks, process.space.size)
        is_projected = outputs.weights.shape[-2] > outputs.weights.shape[-1]
        return process.mixed(
            outputs if self.tasks is None else outputs.with_tasks(self.tasks), tasks, is_projected
        )

    def write_out(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        """The matrix or its diagonal, for any number of sites."""
        process = self._in_time(x1, x2)
        result = process.diagonal() if diag else process.to_dense()
        result = reduce(mul, (factor(x1, x2, diag) for factor in self.factors), result)
        if self.tasks is None:
            return result
        if diag:
            return (result[..., None] * self.tasks.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)).flatten(-2)
        return kronecker(result, self.tasks)

    def _in_time(self, x1: Tensor, x2: Tensor) -> PriorOperator:
        rows = _times(x1, self.column)
        columns = rows if x2 is x1 else _times(x2, self.column)
        start = None if all(kernel.is_stationary for kernel in self.kernels) else _earliest(rows, columns)
        space = multiply(self.kernels, start)
        check_precision(rows, space.rate)
        operator = PriorOperator.of(space, None if start is None else start.item(), rows, columns)
        operator.formula = combined_formula(mul, self.kernels)
        return operator

    def _sites(self, x1: Tensor, x2: Tensor, tasks: int, size: int) -> Outputs:
        """The state holds the sites of x2. Any other site of x1 is a mixture of those."""
        if not self.has_sites:
            covariance, rows, columns = self._indexed(x1, x2)
            count = covariance.shape[-1] * tasks
            check_size(
                count * size, f"A kernel over {count} tasks, with {size} states for each,", _FEWER_OUTPUTS
            )
            return Outputs.of(covariance, rows, columns)
        first, second = x1.flatten(0, -2), x2.flatten(0, -2)
        is_moving = x1 is not x2 and may_vary(x1)
        points = second if x1 is x2 or is_moving else torch.cat([second, first])
        labels, examples = label(points[:, c] for c in {c for factor in self.factors for c in factor.reads()})
        examples, order = examples.sort()
        labels, count = order.argsort()[labels], int((examples < len(second)).sum())
        check_size(
            count * tasks * size,
            f"A kernel over {count} sites, with {tasks * size} states for each,",
            _FEWER_OUTPUTS,
        )
        columns = labels[: len(second)]
        rows, sites, new = (
            labels[len(points) - len(first) :],
            points[examples[:count]],
            points[examples[count:]],
        )
        if may_vary(x2):
            # The rows at one site move together, so they share its gradient.
            shares = (second - second.detach()) / columns.bincount()[columns, None]
            sites = sites.detach().index_add(0, columns, shares)
        if is_moving:
            rows, new = count + torch.arange(len(first), device=x1.device), first
        columns = columns.view(x2.shape[:-1])
        rows = columns if x1 is x2 else rows.view(x1.shape[:-1])
        covariance = reduce(mul, (factor(sites, sites) for factor in self.factors))
        cross = reduce(mul, (factor(new, sites) for factor in self.factors)) if len(new) else None
        return Outputs.of(covariance, rows, columns, cross)

    def _indexed(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The covariance of all values of the index, and the value in each row and column. No index has one value."""
        if not self.factors:
            rows, columns = (x.new_zeros(x.shape[-2], dtype=torch.long) for x in (x1, x2))
            return x1.new_ones(1, 1, dtype=torch.float64), rows, rows if x1 is x2 else columns
        (factor,), count = self.factors, self.factors[0].kernel.raw_var.shape[-1]
        if len(factor.reads()) > 1:
            raise ValueError("An IndexKernel takes one column. Pick it with active_dims=[i].")
        rows, columns = (x[..., min(factor.reads())].long() for x in (x1, x2))
        for index in (rows, columns):
            if ((index < 0) | (index >= count)).any():
                raise ValueError(
                    f"A task index is from 0 to {count - 1}, got {index.min()} to {index.max()}."
                )
        return factor.kernel._eval_covar_matrix(), rows, rows if x1 is x2 else columns


def multiply(kernels: Sequence[Any], start: Tensor | None) -> StateSpace:
    """The process of a product of kernels over time."""
    spaces = [kernel.state_space(start) for kernel in kernels]
    if len(kernels) > 1 and not all(kernel.is_stationary for kernel in kernels):
        is_noisy = [bool(space.diffusion.any()) for space in spaces]
        moving = [k for k, noisy in zip(kernels, is_noisy, strict=True) if noisy or not k.is_stationary]
        if len(moving) > 1 and any(is_noisy):
            raise NoStateSpace(
                f"The product of {' and '.join(type(kernel).__name__ for kernel in moving)} has no "
                "state-space form. A kernel that is not stationary can be multiplied only by Constant, "
                "Cosine and Periodic kernels. Take the product inside the IntegratedKernel, or use a sum."
            )
    return reduce(mul, spaces)


def combined_formula(operation: Any, kernels: Iterable[Any]) -> Formula | None:
    formulas = [kernel.formula() for kernel in kernels]
    return partial(_combine, operation, formulas) if all(formulas) else None


def _combine(operation: Any, formulas: list[Formula], rows: Tensor, columns: Tensor) -> Tensor:
    return reduce(operation, (formula(rows, columns) for formula in formulas))


def active_columns(kernel: stock.Kernel, columns: list[int]) -> list[int]:
    """Those of the columns that the kernel's `active_dims` pick."""
    if kernel.active_dims is None:
        return columns
    wanted = kernel.active_dims.flatten().tolist()
    if max(wanted) >= len(columns):
        raise IndexError(f"active_dims={wanted} is out of range for inputs with {len(columns)} columns.")
    return [columns[i] for i in wanted]


def _times(inputs: Tensor, column: int) -> Tensor:
    times = inputs.squeeze(-1) if inputs.shape[-1] == 1 else inputs[..., column]
    return times if times.is_floating_point() else times.double()


def _earliest(rows: Tensor, columns: Tensor) -> Tensor | None:
    firsts = [times.detach().min().double() for times in (rows, columns) if times.numel()]
    if not firsts:
        return None
    start = torch.minimum(firsts[0], firsts[-1])
    require_finite(start)
    return start
