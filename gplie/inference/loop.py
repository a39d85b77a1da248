"""Gauss-Newton: smooth, move the reference, and repeat."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiled.pointwise import Formula, evaluate
from ..groups import Group
from ..groups.formulas import Vector, scale
from .indexing import take
from .linearise import Linearisation, Problem, Reference, deviations
from .prior import bending_axes, turn, unwound
from .relaxation import Memory, Pace

# Converged means that no pose is further from the mode than this many of its standard deviations.
_TOLERANCE = 2e-5
_ROUNDING = 16 * torch.finfo(torch.float64).eps
# The chain is the same after a turn this small, so a step that does not shrink then is the filter's rounding.
# Curvature that moves also feels any step of more than this many standard deviations.
_UNFELT_TURN, _UNFELT_STEP = 1e-5, 3e-4
_MOST_PASSES = 3000
# The passes after which the search takes to quasi-Newton steps. Curvature that moves needs many plain ones.
_PLAIN_PASSES, _PLAIN_PASSES_IF_LOCAL = 12, 100
# No sound search takes a step of this many standard deviations once it has had its plain passes.
_LOST = 1e4
_LONGEST_TURN = 1.0
_FASTEST_RATE = 0.01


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
    """The series that are still moving, and the size (B,) of their last steps."""

    members: Tensor
    poses: Tensor
    velocities: Tensor
    size: Tensor
    pace: Pace | Memory | None

    def select(self, index: Tensor) -> _Progress:
        pace = self.pace and self.pace.select(index)
        return _Progress(
            self.members[index], self.poses[index], self.velocities[index], self.size[index], pace
        )


def converge(problem: Problem, start: Reference) -> Linearisation:
    """The chain at the most probable path. Gradients reach the problem's tensors, not the reference.

    A series stops when it has converged, so it gets the answer, and costs the time, that it would alone.
    """
    poses, velocities = start.poses, start.velocities
    batch, members, active = len(poses), np.arange(len(poses)), problem
    progress = _Progress(
        torch.arange(batch, device=poses.device), poses, velocities, poses.new_zeros(batch), None
    )
    plain_passes = _PLAIN_PASSES_IF_LOCAL if problem.has_moving_curvature else _PLAIN_PASSES
    for done in range(_MOST_PASSES):
        # Only a pass over the whole batch can be the last, so only such a pass records a graph.
        with torch.set_grad_enabled(torch.is_grad_enabled() and active is problem):
            linearisation = Linearisation(active, progress.poses, progress.velocities)
        with torch.no_grad():
            step = _Step(linearisation, progress)
            # The pass's only wait for the device.
            distances = np.array(step.distance.tolist())
            is_lost = ~(distances < (_LOST / _TOLERANCE if done > _PLAIN_PASSES_IF_LOCAL else np.inf))
            if is_lost.any():
                raise ConvergenceError("diverged", members[is_lost], batch)
            is_done = distances < 1
            if is_done.all() and active is problem:
                return linearisation
            del linearisation
            if is_done.any():
                poses = poses.index_put((progress.members,), progress.poses)
                velocities = velocities.index_put((progress.members,), progress.velocities)
            if is_done.all():
                break
            progress = step.taken(is_plain=done < plain_passes)
            if is_done.any():
                members = members[~is_done]
                going = (step.distance < 1).byte().argsort(stable=True)[: len(members)]
                active, progress = active.select(going), progress.select(going)
    else:
        raise ConvergenceError(f"did not converge in {_MOST_PASSES} passes", members, batch)
    return Linearisation(problem, poses, velocities)


class _Step:
    """The move that one pass proposes. `distance` (B,) is below 1 for a series that has converged."""

    def __init__(self, linearisation: Linearisation, progress: _Progress) -> None:
        self.problem, self.progress, prior = linearisation.problem, progress, linearisation.problem.prior
        states = linearisation.means[..., 0]
        self.change, self.velocities = states[..., : prior.group.dim], progress.velocities
        floor = _ROUNDING / _TOLERANCE * progress.poses.abs().amax((1, 2), keepdim=True)
        self.deviations = deviations(linearisation.chain, prior.group.dim).add_(floor)
        self.scaled = self.change / self.deviations
        self.size = self.scaled.amax((1, 2)).maximum(-self.scaled.amin((1, 2)))
        if any(sensor.likelihood.observes_velocity for sensor in self.problem.sensors):
            self.velocities = prior.velocity(prior.local(states))
            shift = (self.velocities - progress.velocities).abs().amax((1, 2))
            self.size = self.size.maximum(shift / (100 * self.velocities.abs().amax((1, 2)) + 1e-300))
        # The posterior takes this step too. What is left after it shrinks as this step did from the last.
        rate = (self.size / progress.size).nan_to_num(1.0).clamp(_FASTEST_RATE, 1.0)
        self.distance = self.size * rate / _TOLERANCE
        if progress.pace is not None:
            largest = _UNFELT_STEP if self.problem.has_moving_curvature else 1.0
            bend = (self.change * bending_axes(prior.group, states.device)).abs_().amax((1, 2))
            self.distance.masked_fill_((rate > 0.5) & (self.size < largest) & (bend < _UNFELT_TURN), 0.0)

    def taken(self, is_plain: bool) -> _Progress:
        group, progress, pace = self.problem.prior.group, self.progress, self.progress.pace
        step, change = self.scaled.mul_(self.problem.is_real), self.change
        # Curvature that moves slows the search here and there. Otherwise the slow modes span the path.
        is_local = self.problem.has_moving_curvature
        if isinstance(pace, Pace) and not is_plain:
            pace = Memory(pace.step, pace.step * pace.length.unsqueeze(-1))
        pace = pace.next(step) if pace else Pace.after(step, is_local)
        # Padding follows the last real knot, so that it changes nothing.
        if isinstance(pace, Pace):
            length = take(pace.length, self.problem.last_real) if is_local else pace.length
        else:
            change, length = take(pace.move * self.deviations, self.problem.last_real), step.new_ones(1, 1)
        if any(group.angular):
            length = length.minimum(_LONGEST_TURN / turn(group, change).amax(1, keepdim=True))
        (poses,) = evaluate(_move_formula(unwound(group)), progress.poses, change, length.unsqueeze(-1))
        if isinstance(pace, Pace):
            pace = pace._replace(length=length)
        else:
            pace = pace._replace(move=pace.move * length.unsqueeze(-1))
        return _Progress(progress.members, poses, self.velocities, self.size, pace)


@cache
def _move_formula(group: Group) -> Formula:
    def formula(pose: Vector, change: Vector, length: Vector) -> tuple[Vector]:
        return (group.normalize_formula(group.retract_formula(pose, scale(length[0], change))),)

    return formula
