"""Applies a formula on lists of scalars along the last axis of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .launch import Buffer, allocate, can_compile, launch
from .trace import Scalar, loop

# Takes one list of scalars for each argument, and returns one for each result. Results may hold constants.
Formula = Callable[..., tuple[list[Any], ...]]


def evaluate(formula: Formula, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The formula's results for every row. Leading axes broadcast.

    Float64 CPU tensors that need no gradient go through compiled code, which is looked up by `formula`:
    pass the same function, or a method of an equal object, each time.
    """
    if not can_compile(*tensors) or any(map(_needs_gradient, tensors)):
        return _evaluate_in_torch(formula, *tensors)
    shapes = {t.shape[:-1] for t in tensors}
    batch = shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
    count = math.prod(batch)
    widths = _result_widths(formula, tuple(t.shape[-1] for t in tensors))
    results = tuple(allocate(1, count, 1, width) for width in widths)
    rows = tuple(t.expand(*batch, -1).reshape(1, count, 1, t.shape[-1]) for t in tensors)
    launch(_map_rows, 1, count, formula, rows, results)
    return tuple(result.view(*batch, width) for result, width in zip(results, widths, strict=True))


def _needs_gradient(tensor: Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None


def _evaluate_in_torch(formula: Formula, *tensors: Tensor) -> tuple[Tensor, ...]:
    batch = torch.broadcast_shapes(*(t.shape[:-1] for t in tensors))

    def column(entry: Any) -> Tensor:
        return (entry if isinstance(entry, Tensor) else tensors[0].new_full((), entry)).expand(batch)

    results = formula(*(list(t.unbind(-1)) for t in tensors))
    return tuple(torch.stack([column(entry) for entry in result], -1) for result in results)


@cache
def _result_widths(formula: Formula, widths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(len, formula(*([torch.ones((), device="cpu")] * width for width in widths))))


def _map_rows(count: Scalar, formula: Formula, rows: tuple[Buffer, ...], results: tuple[Buffer, ...]) -> None:
    for k in loop(0, count):
        arguments = [[row[k].item(0, j) for j in range(row.shape[1])] for row in rows]
        for result, entries in zip(results, formula(*arguments), strict=True):
            target = result[k]
            for j, entry in enumerate(entries):
                target.put(0, j, entry)
