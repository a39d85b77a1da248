"""Gauss-Newton: smooth, move the reference, and repeat."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .indexing import take
from .linearise import Linearisation, Problem, Reference, deviations
from .prior import turn
from .relaxation import Pace

# Converged means that no pose would move by more than this many of its standard deviations.
_TOLERANCE = 2e-5
_ROUNDING = 16 * torch.finfo(torch.float64).eps
_MOST_PASSES = 1000
_LONGEST_TURN = 1.0


class ConvergenceError(RuntimeError):
    """Gauss-Newton found no most probable path for the series at the flat indices `members`."""

    def __init__(self, what: str, members: Iterable[int], batch: int) -> None:
        self.what, self.members = what, tuple(map(int, members))
        super().__init__(what, self.members, batch)
        self._which = f" of series {', '.join(map(str, self.members[:10]))}" if batch > 1 else ""

    def __str__(self) -> str:
        return (
            f"The search for the most probable path{self._which} {self.what}. The kernel or the noise is far "
            "from what the data show, or the data have outliers. gplie.fit finds starting values from the data."
        )


class _Progress(NamedTuple):
    """The series that are still moving, with their last steps in standard deviations."""

    members: Tensor
    poses: Tensor
    velocities: Tensor
    pace: Pace

    def select(self, index: Tensor) -> _Progress:
        pace = Pace(*(field[index] for field in self.pace))
        return _Progress(self.members[index], self.poses[index], self.velocities[index], pace)


def converge(problem: Problem, start: Reference) -> Linearisation:
    """The chain at the most probable path. Gradients reach the problem's tensors, not the reference.

    A series stops when it has converged, so it gets the answer, and costs the time, that it would alone.
    """
    poses, velocities = start.poses.clone(), start.velocities.clone()
    batch, members = len(poses), np.arange(len(poses))
    active, everyone = problem, torch.arange(batch, device=poses.device)
    progress = _Progress(everyone, start.poses, start.velocities, Pace.fresh(velocities))
    for _ in range(_MOST_PASSES):
        # Only a pass over the whole batch can be the last, so only such a pass records a graph.
        with torch.set_grad_enabled(torch.is_grad_enabled() and active is problem):
            linearisation = Linearisation(active, progress.poses, progress.velocities)
        with torch.no_grad():
            distance, moved = _step(linearisation, progress)
        # The pass's only wait for the device.
        distances = np.array(distance.tolist())
        if not np.isfinite(distances).all():
            raise ConvergenceError("met a value that is not finite", members[~np.isfinite(distances)], batch)
        is_done = distances < 1
        if is_done.all() and active is problem:
            return linearisation
        del linearisation
        if is_done.any():
            poses[progress.members], velocities[progress.members] = progress.poses, progress.velocities
            if is_done.all():
                return Linearisation(problem, poses, velocities)
            members = members[~is_done]
            going = (distance < 1).byte().argsort(stable=True)[: len(members)]
            with torch.no_grad():
                active, moved = active.select(going), moved.select(going)
        progress = moved
    raise ConvergenceError(f"did not converge in {_MOST_PASSES} passes", members, batch)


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
    pace = progress.pace.next(step)
    length = pace.length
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
    return distance, _Progress(progress.members, moved, velocities, pace._replace(length=length))
