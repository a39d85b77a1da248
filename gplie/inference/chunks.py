"""The evidence of a large batch, a few series at a time, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .linearise import Problem, Reference
from .loop import ConvergenceError, converge
from .observations import Sensor
from .prior import Prior

#: A chunk's stack of n × n matrices, one for each knot, has at most this many numbers, or is one series.
CHUNK_NUMBERS = {"cpu": 2**22, "accelerator": 2**27}


def log_evidence(prior: Prior, sensors: Sequence[Sensor], start: Reference) -> tuple[Tensor, Reference]:
    """The evidence (B,) and the most probable path, searched for from `start`."""
    batch, length = start.knots.times.shape
    numbers = CHUNK_NUMBERS["cpu" if start.poses.is_cpu else "accelerator"]
    size = max(numbers // (length * (prior.group.dim * prior.space.size) ** 2), 1)
    if size >= batch:
        solution = converge(Problem.build(prior, sensors, start.knots), start)
        return solution.log_evidence(), solution.reference
    evidences, poses, velocities = [], [], []
    for first in range(0, batch, size):
        members = slice(first, first + size)
        own_prior, own_sensors = prior.select(members), [sensor.select(members) for sensor in sensors]
        try:
            solution = converge(
                Problem.build(own_prior, own_sensors, start.knots.select(members)), start.select(members)
            )
        except ConvergenceError as error:
            raise ConvergenceError(error.what, (first + member for member in error.members), batch) from None
        evidence = solution.log_evidence()
        # A likelihood with a module inside has parameters that belong to no one series.
        if evidence.requires_grad and not any(sensor.likelihood.has_hidden_parameters for sensor in sensors):
            evidence = _without_graph(
                evidence, [t for t in _inputs(own_prior, own_sensors) if t.requires_grad]
            )
        evidences.append(evidence)
        poses.append(solution.poses)
        velocities.append(solution.velocities)
        del solution
    return torch.cat(evidences), Reference(start.knots, torch.cat(poses), torch.cat(velocities))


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
