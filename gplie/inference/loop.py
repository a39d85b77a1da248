"""Gauss-Newton: smooth, move the reference, and repeat."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .indexing import take
from .linearise import Linearisation, Problem, Reference, deviations
from .prior import turn
from .relaxation import secant_length

# Converged means that no pose would move by more than this many of its standard deviations.
_TOLERANCE = 2e-5
_ROUNDING = 16 * torch.finfo(torch.float64).eps
_MOST_PASSES = 300
_LONGEST_TURN = 1.0


class ConvergenceError(RuntimeError):
    """Gauss-Newton found no most probable path for the series at the flat indices `members`."""

    def __init__(self, message: str, members: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.members = members


class _Progress(NamedTuple):
    """The series that are still moving, with their last steps in standard deviations."""

    members: Tensor
    poses: Tensor
    velocities: Tensor
    step: Tensor | None
    length: Tensor


def converge(problem: Problem, start: Reference, most_passes: int = _MOST_PASSES) -> Linearisation:
    """The chain at the most probable path. Gradients reach the problem's tensors, not the reference.

    A series stops when it has converged, so it gets the answer, and costs the time, that it would alone.
    """
    poses, velocities = start.poses.clone(), start.velocities.clone()
    everyone = torch.arange(len(poses), device=poses.device)
    progress, active = (
        _Progress(everyone, start.poses, start.velocities, None, torch.ones_like(start.knots.times)),
        problem,
    )
    for _ in range(most_passes):
        # Only a pass over the whole batch can be the last, so only such a pass records a graph.
        with torch.set_grad_enabled(torch.is_grad_enabled() and active is problem):
            linearisation = Linearisation(active, progress.poses, progress.velocities)
        with torch.no_grad():
            distance, moved = _step(linearisation, progress)
        distances = distance.cpu()
        if not distances.isfinite().all():
            raise _failure(
                progress.members[~distance.isfinite()], len(poses), "met a value that is not finite"
            )
        is_done = distances < 1
        if is_done.all() and active is problem:
            return linearisation
        if is_done.any():
            poses[progress.members], velocities[progress.members] = progress.poses, progress.velocities
            if is_done.all():
                return Linearisation(problem, poses, velocities)
            going = (~is_done).nonzero()[:, 0].to(poses.device, non_blocking=True)
            with torch.no_grad():
                active, moved = active.select(going), _Progress(*(field[going] for field in moved))  # type: ignore[index]
        progress = moved
    raise _failure(progress.members, len(poses), f"did not converge in {most_passes} passes")


def _step(linearisation: Linearisation, progress: _Progress) -> tuple[Tensor, _Progress]:
    """How far (B,) each series is from converged, with 1 as the threshold, and its next reference."""
    prior, poses = linearisation.problem.prior, progress.poses
    group = prior.group
    states = linearisation.chain.means().squeeze(-1)
    change = states[..., : group.dim]
    floor = _ROUNDING / _TOLERANCE * poses.abs().amax((1, 2), keepdim=True)
    step = (
        change
        / (deviations(linearisation.chain, group.dim) + floor)
        * linearisation.problem.is_real.unsqueeze(-1)
    )
    length = progress.length if progress.step is None else secant_length(progress.step, step, progress.length)
    if any(group.angular):
        length = torch.minimum(length, _LONGEST_TURN / turn(group, change).amax(1, keepdim=True))
    # Padding follows the last real knot, so that it changes nothing.
    length = take(length, linearisation.problem.last_real)
    moved = group.normalize(group.retract(poses, change * length.unsqueeze(-1)))
    distance, velocities = step.abs().amax((1, 2)) / _TOLERANCE, progress.velocities
    if any(sensor.likelihood.observes_velocity for sensor in linearisation.problem.sensors):
        velocities = prior.velocity(prior.local(states))
        shift = (velocities - progress.velocities).abs().amax((1, 2)) / (
            velocities.abs().amax((1, 2)) + 1e-300
        )
        distance = torch.maximum(distance, shift / (100 * _TOLERANCE))
    return distance, _Progress(progress.members, moved, velocities, step, length)


def _failure(members: Tensor, batch: int, what: str) -> ConvergenceError:
    indices = tuple(members.tolist())
    which = f" of series {', '.join(map(str, indices[:10]))}" if batch > 1 else ""
    return ConvergenceError(
        f"The search for the most probable path{which} {what}. The kernel or the noise is far from what the "
        "data show, or the data have outliers. gplie.fit finds starting values from the data.",
        indices,
    )
