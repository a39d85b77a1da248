"""Traces a program for the shapes at hand, and runs its machine code over a batch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from torch import Tensor

from .. import settings
from .matrix import Matrix
from .store import ENTRY, SIGNATURE, machine_code
from .trace import INTEGER, REAL, Recording, Scalar, builder, loop, lower, recording

_STEPS_WORTH_A_THREAD = 5000
_programs: dict[Hashable, Callable[[np.ndarray], None]] = {}
_compiling = threading.Lock()


class Buffer:
    """One batch member of a tensor inside a program: `buffer[k]` is the matrix of step k."""

    def __init__(self, address: Scalar, stride: Scalar, shape: tuple[int, int]) -> None:
        self._address = builder().inttoptr(address.value, REAL.as_pointer())
        self._stride = stride
        self.shape = shape

    def __getitem__(self, k: Any) -> Matrix:
        offset = lower(self._stride * k, INTEGER)
        return Matrix(builder().gep(self._address, [offset], inbounds=True), self.shape)

    def __setitem__(self, k: Any, value: Any) -> None:
        self[k][...] = value

    def add(self, k: Any, value: Any) -> None:
        target = self[k]
        target += value


def can_compile(*tensors: Tensor) -> bool:
    """Whether compiled code can read these: float64 on the sweep schedule, outside any `torch.func` transform."""
    try:
        return all(
            settings.sweeps(t.device) and t.dtype == torch.float64 and t.data_ptr() != 0 for t in tensors
        )
    except RuntimeError:
        return False


def launch(
    program: Callable[..., None], batch: int, count: int, *arguments: Any, stepwise: bool = False
) -> None:
    """Runs `program(count, *arguments)` for each member of the batch.

    Arguments may nest in tuples. Each tensor has shape (batch or 1, count or 1, rows, columns) and
    reaches the program as a `Buffer`. Anything else is a constant of the compiled code, and is hashable.
    Tensors that the program writes to have contiguous matrices and the full batch axis.

    Threads share out the batch or, if the program is `stepwise` and treats each step alone, the steps.
    """
    tensors: list[Tensor] = []
    key = (program, _describe(arguments, tensors))
    if key not in _programs:
        with _compiling:
            if key not in _programs:
                _programs[key] = machine_code(key, lambda: _trace(program, arguments, len(tensors)))
    table = [0, batch, count]
    for tensor in tensors:
        (members, steps, _, _), strides = tensor.shape, tensor.stride()
        if members not in (1, batch) or steps not in (1, count):
            raise ValueError(f"Expected {batch} series of {count} steps, got shape {tuple(tensor.shape)}.")
        table += (tensor.data_ptr(), 8 * strides[0] * (members > 1), strides[1] * (steps > 1))
    run, extent = _programs[key], count if stepwise else batch
    threads = max(min(torch.get_num_threads(), extent, batch * count // _STEPS_WORTH_A_THREAD), 1)
    if threads == 1:
        run(np.array(table))
        return
    shares = np.array([table] * threads)
    for share, (first, last) in zip(
        shares, pairwise(extent * i // threads for i in range(threads + 1)), strict=True
    ):
        if stepwise:
            share[2] = last - first
            share[3::3] += 8 * first * share[5::3]
        else:
            share[:2] = first, last
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run, shares[1:])
        run(shares[0])
        list(others)


def _describe(argument: Any, tensors: list[Tensor]) -> Hashable:
    """What the compiled code depends on. Collects the tensors on the way."""
    if isinstance(argument, Tensor):
        if argument.dtype != torch.float64 or not argument.is_cpu:
            raise TypeError(f"Compiled code needs float64 on the CPU, got {argument.type()}.")
        _, _, rows, columns = argument.shape
        _, _, row_stride, column_stride = argument.stride()
        packed = (rows == 1 or row_stride == columns) and (columns == 1 or column_stride == 1)
        tensors.append(argument if packed else argument.contiguous())
        return rows, columns
    if isinstance(argument, tuple):
        return type(argument), *(_describe(part, tensors) for part in argument)
    return argument


def _bind(argument: Any, table: Iterator[Scalar], member: Scalar) -> Any:
    if isinstance(argument, Tensor):
        address = next(table) + member * next(table)
        return Buffer(address, next(table), (argument.shape[2], argument.shape[3]))
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)([_bind(part, table, member) for part in argument])
    return argument


def _trace(program: Callable[..., None], arguments: tuple[Any, ...], tensor_count: int) -> ir.Module:
    module = ir.Module("gplie")
    module.triple = binding.get_process_triple()
    function = ir.Function(module, SIGNATURE, ENTRY)
    token = recording.set(Recording(function))
    try:
        addresses = [builder().gep(function.args[0], [INTEGER(i)]) for i in range(3 + 3 * tensor_count)]
        first, last, count, *table = (Scalar(builder().load(address)) for address in addresses)
        for member in loop(first, last):
            program(count, *_bind(arguments, iter(table), member))
        recording.get().finish()
    finally:
        recording.reset(token)
    return module
