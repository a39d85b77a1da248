"""Applies a formula on lists of scalars along the last axis of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .algebra import broadcast_shapes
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
    if not _are_plain(*tensors):
        return _evaluate_in_torch(formula, *tensors)
    batch = broadcast_shapes(*(t.shape[:-1] for t in tensors))
    rows = [t.expand(*batch, -1).reshape(1, math.prod(batch), 1, t.shape[-1]) for t in tensors]
    needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    results = _Compiled.apply(formula, *rows) if needs_gradient else _run(formula, *rows)
    return tuple(result.view(*batch, result.shape[-1]) for result in results)


def _are_plain(*tensors: Tensor) -> bool:
    # Inside a torch.func transform, even a view of a plain tensor has no memory to read.
    # And torch's own tracers would not see compiled code.
    if torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    is_readable = can_compile(*tensors, dtypes=(torch.float64, torch.float32))
    return is_readable and all(unpack_dual(t).tangent is None for t in tensors)


def _run(formula: Formula, *rows: Tensor) -> tuple[Tensor, ...]:
    count, widths = rows[0].shape[1], _result_widths(formula, tuple(row.shape[-1] for row in rows))
    dtype = max((row.dtype for row in rows), key=lambda dtype: dtype.itemsize)
    results = tuple(allocate(1, count, 1, width, dtype=dtype) for width in widths)
    launch(_map_rows, 1, count, formula, _is_simple(rows, results), rows, results, stepwise=True)
    return results


class _Compiled(torch.autograd.Function):
    """Keeps only its inputs: the backward pass works each row out again, which is cheaper than a tape."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, *rows: Tensor) -> tuple[Tensor, ...]:
        ctx.formula = formula
        ctx.save_for_backward(*rows)
        ctx.set_materialize_grads(False)
        return _run(formula, *rows)

    @staticmethod
    def backward(ctx: Any, *to_results: Tensor | None) -> tuple[Tensor | None, ...]:
        rows, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        given = {i: gradient for i, gradient in enumerate(to_results) if gradient is not None}
        if not torch.is_grad_enabled() and _are_plain(*given.values()):
            to_rows = tuple(
                allocate(*r.shape, dtype=r.dtype) if want else None
                for r, want in zip(rows, wanted, strict=True)
            )
            to_results = tuple(None if part is None else part.contiguous() for part in to_results)
            arguments = ctx.formula, _is_simple(rows, given.values()), rows, to_results, to_rows
            launch(_pull_rows, 1, rows[0].shape[1], *arguments, stepwise=True)
            return None, *to_rows
        # Higher derivatives and batched gradients need torch's own operations.
        with torch.enable_grad():
            results = _evaluate_in_torch(ctx.formula, *rows)
        given = {i: gradient for i, gradient in given.items() if results[i].requires_grad}
        sources = [row for row, want in zip(rows, wanted, strict=True) if want]
        found = iter(
            torch.autograd.grad(
                [results[i] for i in given],
                sources,
                list(given.values()),
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, *(next(found) if want else None for want in wanted)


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
