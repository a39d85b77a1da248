"""The evidence of a large batch, a few series at a time, in bounded memory and on several threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from .. import settings
from .linearise import Problem, Reference
from .loop import ConvergenceError, converge
from .observations import Sensor
from .prior import Prior

#: A chunk's stack of n × n matrices, one for each knot, has at most this many numbers, or is one series.
CHUNK_NUMBERS = {"cpu": 2**22, "accelerator": 2**27}
_KNOTS_WORTH_A_THREAD = 10_000

T = TypeVar("T")


def log_evidence(prior: Prior, sensors: Sequence[Sensor], start: Reference) -> tuple[Tensor, Reference]:
    """The evidence (B,) and the most probable path, searched for from `start`."""
    batch, length = start.knots.times.shape
    # A likelihood with a module inside has parameters that belong to no one series, and is not thread-safe.
    is_separable = not any(sensor.likelihood.has_hidden_parameters for sensor in sensors)
    threads = min(torch.get_num_threads(), batch, batch * length // _KNOTS_WORTH_A_THREAD)
    threads = max(threads, 1) if is_separable and settings.sweeps(start.poses.device) else 1
    numbers = CHUNK_NUMBERS["cpu" if start.poses.is_cpu else "accelerator"]
    largest = max(numbers // (length * (prior.group.dim * prior.space.size) ** 2), 1)
    size = math.ceil(batch / (threads * math.ceil(batch / largest / threads)))
    if size >= batch:
        solution = converge(Problem.build(prior, sensors, start.knots), start)
        return solution.log_evidence(), solution.reference
    keeps_graph = torch.is_grad_enabled()

    @torch.set_grad_enabled(keeps_graph)
    def solve(first: int) -> tuple[Tensor, Tensor, Tensor]:
        members = slice(first, first + size)
        own_prior, own_sensors = prior.select(members), [sensor.select(members) for sensor in sensors]
        own_start = start.select(members)
        try:
            solution = converge(Problem.build(own_prior, own_sensors, own_start.knots), own_start)
        except ConvergenceError as error:
            raise ConvergenceError(error.what, (first + member for member in error.members), batch) from None
        evidence = solution.log_evidence()
        if evidence.requires_grad and is_separable:
            evidence = _without_graph(
                evidence, [t for t in _inputs(own_prior, own_sensors) if t.requires_grad]
            )
        return evidence, solution.poses, solution.velocities

    parts = _on_threads(solve, range(0, batch, size), threads)
    evidence, poses, velocities = (torch.cat(field) for field in zip(*parts, strict=True))
    return evidence, Reference(start.knots, poses, velocities)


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


def _inputs(prior: Prior, sensors: Sequence[Sensor]) -> Iterator[Tensor]:
    yield from (prior.space.drift, prior.space.diffusion, prior.space.initial, prior.mean_velocity)
    yield from prior.intensity or ()
    for sensor in sensors:
        yield from (sensor.values, *sensor.arguments)


def _without_graph(evidence: Tensor, inputs: list[Tensor]) -> Tensor:
    """The same values and gradients, holding only the gradients. Each series depends on its own rows alone."""
    result = evidence.detach()
    if inputs:
        gradients = torch.autograd.grad(evidence.sum(), inputs, materialize_grads=True)
        for tensor, gradient in zip(inputs, gradients, strict=True):
            nothing = torch.where(tensor.isnan(), 0.0, tensor - tensor.detach())
            result = result + (nothing * gradient).flatten(1).sum(1)
    return result
