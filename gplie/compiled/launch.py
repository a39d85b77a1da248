"""Traces a program for the shapes at hand, and runs its machine code over a batch."""

from __future__ import annotations

import gc
import math
import os
import threading
from collections.abc import Callable, Container, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from copy import copy
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from torch import Tensor

from .. import settings
from .derivatives import has_memory, is_transformed, require_reverse_mode
from .matrix import Matrix
from .store import ENTRY, SIGNATURE, machine_code
from .trace import INTEGER, REAL, Recording, Scalar, builder, loop, lower, recording

_STEPS_WORTH_A_THREAD = 5000
_KINDS = {torch.float64: REAL, torch.float32: ir.FloatType()}
_programs: dict[Hashable, Callable[[np.ndarray], None]] = {}
_compiling = threading.Lock()


class Buffer:
    """One batch member of a tensor inside a program: `buffer[k]` is the matrix of step k.

    A float32 tensor is read and written only through `read` and `write`.
    """

    def __init__(self, address: Scalar, stride: Scalar, shape: tuple[int, int], dtype: torch.dtype) -> None:
        self._kind = _KINDS[dtype]
        self._address = builder().inttoptr(address.value, self._kind.as_pointer())
        self._stride: Scalar | int = stride
        self.shape = shape

    def __getitem__(self, k: Any) -> Matrix:
        if self._kind != REAL:
            raise TypeError("Compiled matrices need float64, got float32.")
        return Matrix(self._at(k), self.shape)

    def __setitem__(self, k: Any, value: Any) -> None:
        self[k][...] = value

    def shifted(self, steps: Any) -> Buffer:
        """The same memory, with step 0 where this one has `steps`."""
        result = copy(self)
        result._address = self._at(steps)
        return result

    def assume_contiguous(self) -> None:
        self._stride = math.prod(self.shape)

    def read(self, k: Any) -> list[Scalar]:
        """The entries of step k, as float64."""
        values = (builder().load(self._at(k, j)) for j in range(math.prod(self.shape)))
        return [Scalar(value if self._kind == REAL else builder().fpext(value, REAL)) for value in values]

    def write(self, k: Any, entries: list[Any]) -> None:
        for j, value in enumerate(map(lower, entries)):
            builder().store(
                value if self._kind == REAL else builder().fptrunc(value, self._kind), self._at(k, j)
            )

    def add(self, k: Any, value: Any) -> None:
        target = self[k]
        target += value

    def _at(self, k: Any, entry: int = 0) -> ir.Value:
        return builder().gep(self._address, [lower(self._stride * k + entry, INTEGER)], inbounds=True)


def can_compile(*tensors: Tensor, dtypes: Container[torch.dtype] = (torch.float64,)) -> bool:
    """Whether compiled code may read these: on the sweep schedule, and with torch not following the operations."""
    if is_transformed(*tensors):
        return False
    return all(settings.sweeps(t.device) and t.dtype in dtypes for t in tensors) and has_memory(*tensors)


class Program:
    """`function(count, *arguments)` for each member of the batch, tied to its tensors so that a call costs little.

    Arguments may nest in tuples. Each tensor has shape (batch or 1, count or 1, rows, columns) and
    reaches the function as a `Buffer`. Anything else is a constant of the compiled code, and is hashable.
    Tensors that it writes to, or that change between calls, have contiguous matrices. The former have the
    full batch axis.

    Threads share out the batch or, if the function is `stepwise` and treats each step alone, the steps.
    """

    def __init__(
        self, function: Callable[..., None], batch: int, count: int, *arguments: Any, stepwise: bool = False
    ) -> None:
        self._tensors: list[Tensor] = []
        key = (function, _describe(arguments, self._tensors))
        require_reverse_mode("compiled code", *self._tensors)
        if (run := _programs.get(key)) is None:
            with _compiling:
                if key not in _programs:
                    _programs[key] = machine_code(
                        key, lambda: _trace(function, arguments, len(self._tensors))
                    )
            run = _programs[key]
        table = [0, batch, count]
        for tensor in self._tensors:
            (members, steps, _, _), strides = tensor.shape, tensor.stride()
            if members not in (1, batch) or steps not in (1, count):
                raise ValueError(
                    f"Expected {batch} series of {count} steps, got shape {tuple(tensor.shape)}."
                )
            table += (
                tensor.data_ptr(),
                tensor.itemsize * strides[0] * (members > 1),
                strides[1] * (steps > 1),
            )
        self._run, self._shares = run, [np.array(table)]
        extent = count if stepwise else batch
        threads = min(torch.get_num_threads(), extent, batch * count // _STEPS_WORTH_A_THREAD)
        if threads > 1:
            self._shares = [np.array(table) for _ in range(threads)]
            ends = pairwise(extent * i // threads for i in range(threads + 1))
            for share, (first, last) in zip(self._shares, ends, strict=True):
                if stepwise:
                    share[2] = last - first
                    share[3::3] += first * share[5::3] * [tensor.itemsize for tensor in self._tensors]
                else:
                    share[:2] = first, last

    def __call__(self) -> None:
        if len(self._shares) == 1:
            self._run(self._shares[0])
            return
        others = [_pool(os.getpid()).submit(self._run, share) for share in self._shares[1:]]
        try:
            self._run(self._shares[0])
        finally:
            _finish(others)


def launch(
    function: Callable[..., None], batch: int, count: int, *arguments: Any, stepwise: bool = False
) -> None:
    """Runs a `Program` once."""
    Program(function, batch, count, *arguments, stepwise=stepwise)()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "gplie")


def _finish(runs: list[Future[None]]) -> None:
    """Waits even through Ctrl-C, which would otherwise free the memory that they are writing to."""
    try:
        for run in runs:
            run.result()
    finally:
        wait(runs)


def _describe(argument: Any, tensors: list[Tensor]) -> Hashable:
    """What the compiled code depends on. Collects the tensors on the way."""
    if isinstance(argument, Tensor):
        if argument.dtype not in _KINDS or not argument.is_cpu:
            raise TypeError(f"Compiled code needs floats on the CPU, got {argument.type()}.")
        _, _, rows, columns = argument.shape
        _, _, row_stride, column_stride = argument.stride()
        packed = (rows == 1 or row_stride == columns) and (columns == 1 or column_stride == 1)
        tensors.append(argument if packed else argument.contiguous())
        return rows, columns, argument.itemsize
    if isinstance(argument, tuple):
        return type(argument), *[_describe(part, tensors) for part in argument]
    return argument


def _bind(argument: Any, table: Iterator[Scalar], member: Scalar) -> Any:
    if isinstance(argument, Tensor):
        address = next(table) + member * next(table)
        return Buffer(address, next(table), (argument.shape[2], argument.shape[3]), argument.dtype)
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)([_bind(part, table, member) for part in argument])
    return argument


def _trace(program: Callable[..., None], arguments: tuple[Any, ...], tensor_count: int) -> ir.Module:
    module = ir.Module("gplie")
    module.triple = binding.get_process_triple()
    function = ir.Function(module, SIGNATURE, ENTRY)
    token, was_collecting = recording.set(Recording(function)), gc.isenabled()
    # Tracing makes many objects and no garbage, so collections would double its time for nothing.
    gc.disable()
    try:
        addresses = [builder().gep(function.args[0], [INTEGER(i)]) for i in range(3 + 3 * tensor_count)]
        first, last, count, *table = (Scalar(builder().load(address)) for address in addresses)
        for member in loop(first, last):
            program(count, *_bind(arguments, iter(table), member))
        recording.get().finish()
    finally:
        recording.reset(token)
        if was_collecting:
            gc.enable()
    return module
