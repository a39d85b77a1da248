"""A and Q for many steps at once, compiled on the CPU and in torch elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..compiled.algebra import broadcast_shapes, eye, symmetric
from ..compiled.derivatives import Differentiable, require_values
from ..compiled.launch import can_compile, launch
from ..compiled.matrix import Matrix
from ..compiled.memory import allocate
from ..compiled.trace import Scalar, loop
from . import series

_MOST_SIDE_BY_SIDE = 16


def discretise(
    drift: Tensor, diffusion: Tensor, rate: Tensor, depth: int, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """A and Q, each (..., N, m, m), for matrices (..., m, m) and non-negative steps (..., N).

    `rate` (...) bounds the drift's eigenvalues, and `depth` the number of states that noise passes through.
    """
    require_values(drift, diffusion, steps)
    if not can_compile(drift, diffusion, steps):
        return _discretise_in_torch(drift, diffusion, rate, depth, steps)
    batch = broadcast_shapes(drift.shape[:-2], diffusion.shape[:-2], rate.shape, steps.shape[:-1])
    size, length = drift.shape[-1], steps.shape[-1]
    # Processes on the same steps are laid side by side within each step, where a chain of them all reads them.
    is_shared = len(batch) > 0 and steps.shape[-2:-1] in ((), (1,)) and batch[-1] <= _MOST_SIDE_BY_SIDE
    outer, lanes = (batch[:-1], batch[-1]) if is_shared else (batch, 1)
    results = Differentiable(_run, _twin, _pull)(
        drift.expand(*batch, size, size).reshape(-1, 1, lanes * size, size),
        diffusion.expand(*batch, size, size).reshape(-1, 1, lanes * size, size),
        rate.expand(batch).reshape(-1, 1, lanes, 1),
        depth,
        (steps.expand(*outer, 1, length) if is_shared else steps.expand(*batch, length)).reshape(
            -1, length, 1, 1
        ),
    )
    transition, noise = (r.view(*outer, length, lanes, size, size).transpose(-3, -4) for r in results)
    return (transition, noise) if is_shared else (transition.squeeze(-4), noise.squeeze(-4))


def _discretise_in_torch(
    drift: Tensor, diffusion: Tensor, rate: Tensor, depth: int, steps: Tensor
) -> tuple[Tensor, Tensor]:
    lengths, rate = steps.detach(), rate.detach()
    halvings = (lengths * rate[..., None] / series.REACH).log2().ceil().clamp(0, series.MOST_DOUBLINGS)
    halvings = halvings.nan_to_num(0.0)
    shrink = torch.exp2(-halvings)
    longest = torch.nn.functional.pad(lengths * shrink, (0, 1)).amax(-1)
    unit = torch.where(longest > 0, longest, 1.0 / (1.0 + rate))[..., None, None]
    terms = [torch.broadcast_tensors(drift * unit, diffusion * unit)]
    for power in range(2, series.leading_terms(depth) + series.EXTRA_TERMS + 1):
        terms.append(series.next_term(terms[0][0], terms[-1][0], terms[-1][1], power))
    fraction = (steps * shrink)[..., None] / unit
    powers = fraction ** torch.arange(1, len(terms) + 1, device=steps.device)
    change, noise = (
        (powers @ torch.stack(part, -3).flatten(-2)).unflatten(-1, drift.shape[-2:])
        for part in zip(*terms, strict=True)
    )
    for level in range(int(halvings.max()) if halvings.numel() else 0):
        active = (halvings > level)[..., None, None]
        doubled = series.double(change, noise)
        change, noise = torch.where(active, doubled[0], change), torch.where(active, doubled[1], noise)
    return change + eye(change, drift.shape[-1]), symmetric(noise)


def _run(drift: Tensor, diffusion: Tensor, rate: Tensor, depth: int, steps: Tensor) -> tuple[Tensor, ...]:
    batch, length = steps.shape[:2]
    results = tuple(allocate(batch, length, *drift.shape[2:]) for _ in range(2))
    launch(_discretise, batch, length, (drift, diffusion, rate, depth, steps), results)
    return results


def _twin(drift: Tensor, diffusion: Tensor, rate: Tensor, depth: int, steps: Tensor) -> tuple[Tensor, ...]:
    drift, diffusion = (matrix[:, 0].unflatten(1, (rate.shape[2], -1)) for matrix in (drift, diffusion))
    results = _discretise_in_torch(drift, diffusion, rate[:, 0, :, 0], depth, steps[:, None, :, 0, 0])
    return tuple(result.transpose(1, 2).flatten(2, 3) for result in results)


def _pull(inputs: Any, to_results: Any, wanted: list[bool]) -> tuple[Tensor | None, ...]:
    drift, steps = inputs[0], inputs[-1]
    to_results = tuple(torch.zeros_like(drift) if part is None else part for part in to_results)
    to_drift, to_diffusion = allocate(*drift.shape), allocate(*drift.shape)
    to_steps = allocate(*steps.shape).zero_() if wanted[-1] else None
    launch(
        _discretise_backward, *steps.shape[:2], tuple(inputs), to_results, to_drift, to_diffusion, to_steps
    )
    return to_drift, to_diffusion, None, None, to_steps


def _each_lane(
    length: Scalar, inputs: Any
) -> Iterator[tuple[Callable[[Matrix], Matrix], series.TracedSeries]]:
    """For each process, what picks its matrix from those side by side, and its series."""
    drift, diffusion, rate, depth, steps = inputs
    size = drift.shape[1]
    for lane in loop(0, rate.shape[0]):

        def own(matrices: Matrix, lane: Scalar = lane) -> Matrix:
            return matrices.view(size, size, lane * size**2)

        matrices = own(drift[0]), own(diffusion[0])
        yield (
            own,
            series.TracedSeries(*matrices, rate[0].item(lane), depth, length, lambda k: steps[k].item()),
        )


def _discretise(length: Scalar, inputs: Any, results: Any) -> None:
    for own, stepper in _each_lane(length, inputs):
        for k in loop(0, length):
            transition, noise = stepper.at(inputs[-1][k].item())
            own(results[0][k])[...], own(results[1][k])[...] = transition, symmetric(noise)


def _discretise_backward(
    length: Scalar, inputs: Any, to_results: Any, to_drift: Any, to_diffusion: Any, to_steps: Any
) -> None:
    for own, stepper in _each_lane(length, inputs):
        for k in loop(0, length):
            transition, _ = stepper.at(inputs[-1][k].item())
            to_transition, to_noise = own(to_results[0][k]), symmetric(own(to_results[1][k]))
            stepper.pull(to_transition, to_noise)
            if to_steps is not None:
                to_steps.add(k, stepper.step_gradient(transition, to_transition, to_noise))
        own(to_drift[0])[...], own(to_diffusion[0])[...] = stepper.finish()
