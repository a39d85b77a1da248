"""Applies a formula on small matrices along the leading axes of tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .derivatives import needs_gradient
from .launch import Buffer, can_compile, launch
from .memory import allocate
from .trace import Scalar, loop


class Lookup(NamedTuple):
    """Stands for `table[index]`, which compiled code reads in place. The table is (K, rows, columns)."""

    table: Any
    index: Any

    def gathered(self) -> Tensor:
        return self.table.index_select(0, self.index.flatten()).view(*self.index.shape, *self.table.shape[1:])


def map_matrices(formula: Callable[..., Any], *arguments: Tensor | Lookup) -> tuple[Tensor, ...]:
    """`formula(*arguments)`, compiled where no gradient is needed. Leading axes broadcast to the first's."""
    tensors = [a.table if isinstance(a, Lookup) else a for a in arguments]
    if not can_compile(*tensors) or needs_gradient(*tensors):
        return formula(*(a.gathered() if isinstance(a, Lookup) else a for a in arguments))
    batch = tensors[0].shape[:-2]

    def flat(argument: Tensor | Lookup) -> Any:
        if isinstance(argument, Lookup):
            # As a single step, so that the launcher neither checks its length nor shares it out.
            return _Table(argument.table.contiguous()[None, :1], argument.index.reshape(1, -1, 1, 1).double())
        return argument.expand(*batch, -1, -1).reshape(1, batch.numel(), *argument.shape[-2:])

    shapes = _result_shapes(formula, tuple(t.shape[-2:] for t in tensors))
    results = tuple(allocate(1, batch.numel(), *shape) for shape in shapes)
    launch(_map_matrices, 1, batch.numel(), formula, tuple(map(flat, arguments)), results, stepwise=True)
    return tuple(result.view(*batch, *result.shape[2:]) for result in results)


class _Table(NamedTuple):
    first: Any
    index: Any


@cache
def _result_shapes(formula: Callable[..., Any], shapes: tuple[torch.Size, ...]) -> list[torch.Size]:
    return [result.shape for result in formula(*(torch.ones(shape, device="cpu") for shape in shapes))]


def _map_matrices(
    count: Scalar, formula: Any, arguments: tuple[Any, ...], results: tuple[Buffer, ...]
) -> None:
    def read(argument: Any, k: Scalar) -> Any:
        if not isinstance(argument, _Table):
            return argument[k]
        rows, columns = argument.first.shape
        return argument.first[0].view(rows, columns, argument.index[k].item().long() * (rows * columns))

    for k in loop(0, count):
        for result, value in zip(
            results, formula(*(read(argument, k) for argument in arguments)), strict=True
        ):
            result[k] = value
