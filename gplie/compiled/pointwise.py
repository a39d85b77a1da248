"""Applies a formula on lists of scalars along the last axis of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .algebra import broadcast_shapes
from .derivatives import Differentiable
from .launch import Buffer, can_compile, launch
from .memory import allocate
from .reverse import pull_back
from .trace import Scalar, builder, loop

# Takes one list of scalars for each argument, and returns one for each result. Results may hold constants.
Formula = Callable[..., tuple[list[Any], ...]]
_SHORT_ROW = 9


def evaluate(formula: Formula, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The formula's results for every row. Leading axes broadcast.

    CPU tensors go through compiled code in float64, as do their first derivatives in reverse mode. The code
    is looked up by `formula`: pass the same function, or a method of an equal object, each time.
    """
    if not can_compile(*tensors, dtypes=(torch.float64, torch.float32)):
        return _evaluate_in_torch(formula, *tensors)
    batch = broadcast_shapes(*(t.shape[:-1] for t in tensors))
    rows = [t.expand(*batch, -1).reshape(1, math.prod(batch), 1, t.shape[-1]) for t in tensors]
    results = Differentiable(_run, _evaluate_in_torch, _pull)(formula, *rows)
    return tuple(result.view(*batch, result.shape[-1]) for result in results)


def _run(formula: Formula, *rows: Tensor) -> tuple[Tensor, ...]:
    count, widths = rows[0].shape[1], _result_widths(formula, tuple(row.shape[-1] for row in rows))
    dtype = max((row.dtype for row in rows), key=lambda dtype: dtype.itemsize)
    results = tuple(allocate(1, count, 1, width, dtype=dtype) for width in widths)
    launch(_map_rows, 1, count, formula, _is_simple(rows, results), rows, results, stepwise=True)
    return results


def _pull(arguments: Any, to_results: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Works each row out again, which is cheaper than a tape."""
    formula, *rows = arguments
    to_rows = tuple(
        allocate(*r.shape, dtype=r.dtype) if want else None for r, want in zip(rows, wanted[1:], strict=True)
    )
    to_results = tuple(None if part is None else part.contiguous() for part in to_results)
    is_simple = _is_simple(rows, (part for part in to_results if part is not None))
    launch(
        _pull_rows, 1, rows[0].shape[1], formula, is_simple, tuple(rows), to_results, to_rows, stepwise=True
    )
    return [None, *to_rows]


def _evaluate_in_torch(formula: Formula, *tensors: Tensor) -> tuple[Tensor, ...]:
    batch = broadcast_shapes(*(t.shape[:-1] for t in tensors))

    def column(entry: Any) -> Tensor:
        return (entry if isinstance(entry, Tensor) else tensors[0].new_full((), entry)).expand(batch)

    results = formula(*(list(t.unbind(-1)) for t in tensors))
    return tuple(torch.stack([column(entry) for entry in result], -1) for result in results)


@cache
def _result_widths(formula: Formula, widths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(len, formula(*([torch.ones((), device="cpu")] * width for width in widths))))


def _is_simple(rows: Sequence[Tensor], results: Iterable[Tensor]) -> bool:
    """Whether the formula maps short, packed rows to others, which LLVM can do for several rows at once."""
    return all(row.is_contiguous() for row in rows) and all(
        t.shape[-1] <= _SHORT_ROW for t in (*rows, *results)
    )


def _each_row(count: Scalar, is_simple: bool, *buffers: Buffer | None) -> Iterator[Scalar]:
    for buffer in filter(None, buffers if is_simple else ()):
        buffer.assume_contiguous()
    return loop(0, count, vectorise=is_simple)


def _map_rows(count: Scalar, formula: Formula, is_simple: bool, rows: Any, results: Any) -> None:
    for k in _each_row(count, is_simple, *rows, *results):
        for result, entries in zip(results, formula(*(row.read(k) for row in rows)), strict=True):
            result.write(k, entries)


def _pull_rows(
    count: Scalar, formula: Formula, is_simple: bool, rows: Any, to_results: Any, to_rows: Any
) -> None:
    for k in _each_row(count, is_simple, *rows, *to_results, *to_rows):
        arguments = [row.read(k) for row in rows]
        recorded = builder().block.instructions
        first = len(recorded)
        results = formula(*arguments)
        instructions, seeds = recorded[first:], list[Any]()
        for entries, to_result in zip(results, to_results, strict=True):
            if to_result is not None:
                seeds += zip(entries, to_result.read(k), strict=True)
        gradient = pull_back(instructions, seeds)
        for argument, to_row in zip(arguments, to_rows, strict=True):
            if to_row is not None:
                to_row.write(k, list(map(gradient, argument)))
