"""The evidence of a large batch, a few series at a time, in bounded memory and on several threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from .. import settings
from ..compiled.derivatives import first_order_only
from .linearise import Reference
from .problem import Problem
from .search import ConvergenceError, search
from .solution import Solution

#: A chunk's stack of n × n matrices, one for each knot, has at most this many numbers, or is one series.
CHUNK_NUMBERS = {"cpu": 2**22, "accelerator": 2**27}
_KNOTS_WORTH_A_THREAD = 10_000

T = TypeVar("T")


def log_evidence(problem: Problem, start: Reference) -> tuple[Tensor, Reference]:
    """The evidence (B,) and the most probable path, searched for from `start`."""
    batch, length = problem.knots.times.shape
    threads = min(torch.get_num_threads(), batch, batch * length // _KNOTS_WORTH_A_THREAD)
    threads = max(threads, 1) if settings.sweeps(start.poses.device) else 1
    largest = max(
        CHUNK_NUMBERS["cpu" if start.poses.is_cpu else "accelerator"] // (length * problem.state.size**2), 1
    )
    size = math.ceil(batch / (threads * math.ceil(batch / largest / threads)))
    if size >= batch or not problem.is_separable:
        solution = Solution(search(problem, start))
        return solution.log_evidence(), solution.reference

    @torch.set_grad_enabled(torch.is_grad_enabled())
    def solve(first: int) -> tuple[Tensor, Tensor]:
        members = slice(first, first + size)
        own = problem.select(members)
        try:
            solution = Solution(search(own, start.select(members)))
        except ConvergenceError as error:
            raise ConvergenceError(error.what, (first + member for member in error.members), batch) from None
        evidence = solution.log_evidence()
        if evidence.requires_grad:
            inputs = chain(own.process.tensors(), *(sensor.tensors() for sensor in own.sensors))
            evidence = _without_graph(evidence, [tensor for tensor in inputs if tensor.requires_grad])
        return evidence, solution.reference.poses

    parts = _on_threads(solve, range(0, batch, size), threads)
    evidence, poses = (torch.cat(field) for field in zip(*parts, strict=True))
    return evidence, Reference(poses)


def _on_threads(work: Callable[[int], T], items: range, threads: int) -> list[T]:
    """Gives each thread whole chunks. Sharing out each operation instead would leave them waiting on each other."""
    if threads == 1:
        return list(map(work, items))
    allowed = torch.get_num_threads()

    def alone(item: int) -> T:
        # Asking first lets torch set this thread up, which would otherwise undo the limit.
        torch.get_num_threads()
        torch.set_num_threads(1)
        return work(item)

    try:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(alone, items))
    finally:
        torch.set_num_threads(allowed)


def _without_graph(evidence: Tensor, inputs: list[Tensor]) -> Tensor:
    """The same values and gradients, holding only the gradients. Each series depends on its own rows alone."""
    result = evidence.detach()
    if inputs:
        gradients = torch.autograd.grad(evidence.sum(), inputs, materialize_grads=True)
        for tensor, gradient in zip(inputs, gradients, strict=True):
            nothing = torch.where(~tensor.isfinite(), 0.0, tensor - tensor.detach())
            result = result + (nothing * gradient).flatten(1).sum(1)
    return first_order_only("the evidence of a large batch", result)[0]
