"""Where the knots go, where a series is split, and how the path winds between observations."""

from __future__ import annotations

import math
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from ..compiled.algebra import solve
from ..compiled.matrixwise import map_matrices
from ..groups import Group
from .geometry import angular_axes, structure, turn
from .indexing import after, apply, before, nearest_marked, positions, take
from .linearise import Reference
from .passes import passes_over
from .problem import Problem
from .process import Process
from .search import ConvergenceError
from .timeline import Knots, Timeline

# One Exp is exact only about a fixed axis. A step that turns by more than this is cut into finer ones.
LONGEST_TURN = 1.0
_FINE_TURN = 0.5
# A gap is cut if one Exp would miss by the pose's standard deviation there, and then until it misses this part of it.
_MISS_LEFT = 0.1
# A step this much longer than the typical one is a gap: the nearest rotation across it may be the wrong one.
_GAP = 1.5
#: A step this much longer than the median one has room for another.
ROOM_FOR_A_KNOT = 1.75
_MOST_PIECES_FOR_A_MISS = 1000
_MOST_ADDED_KNOTS = 2_000_000


class Splits(Enum):
    """Where the angles start afresh."""

    #: At gaps across which the prior loses track of the angle. Other steps keep their say in the evidence,
    #: or a prior that starts too rough would get no gradient.
    LOST_GAPS = auto()
    #: At any step across which the prior loses track of the angle.
    LOST = auto()


@torch.no_grad()
def lay_out(problem: Problem, splits: Splits = Splits.LOST) -> tuple[Knots, Reference]:
    """Knots and a first reference. They depend on the data and the hyperparameters, and on nothing else."""
    timeline, process = problem.timeline, problem.process
    problem, group, knots, steps = problem.on(timeline.knots), process.group, timeline.knots, timeline.steps
    spread = _angular_spread(group, problem.grid.noise[..., 0])
    turns = torch.maximum(turn(group, timeline.moves), turn(group, problem.grid.drift[..., 0]))
    room, is_anchor = steps / timeline.median_step[:, None], timeline.is_anchor | (knots.sensor < 0)
    has_room = (room > ROOM_FOR_A_KNOT) & (not group.is_abelian)
    is_jump = process.jumps_before(knots.times)
    # Only near a gap can a step turn much further than its neighbours do.
    if not (
        (torch.maximum(_GAP**2 * turns, spread) > LONGEST_TURN) | has_room | ~is_anchor | is_jump
    ).any() and (not group.is_abelian or not doubtful_gaps(timeline).any()):
        return knots, Reference(_continuous(problem, timeline.guess))

    is_gap = steps > _GAP * timeline.typical_step[:, None]
    is_unknown = (
        doubtful_gaps(timeline) | (is_gap & (spread > LONGEST_TURN)) | (is_anchor & ~before(is_anchor))
    )
    is_unknown |= turn(group, problem.grid.drift[..., 0]) > LONGEST_TURN
    knots = knots._replace(is_split=(spread > math.pi) & (is_gap | (splits is Splits.LOST)) | is_jump)
    survey = _Survey(problem, knots, timeline.is_anchor, timeline.guess, is_unknown)
    if not survey.turns.isfinite().all():
        raise ConvergenceError(
            "diverged", (~survey.turns.isfinite().all(1)).nonzero()[:, 0].tolist(), len(steps)
        )
    turns = survey.turns if group.is_abelian else torch.maximum(survey.turns, spread.clamp(max=math.pi))
    pieces = torch.where(turns > LONGEST_TURN, (turns / _FINE_TURN).ceil(), 1.0)
    if has_room.any():
        pieces = pieces.maximum(torch.where(has_room, survey.pieces_for_the_miss(room), 1.0))
    is_cut = (pieces > 1) & (steps > 0) & ~knots.is_split
    if is_cut.any():
        knots, source, is_old = _subdivide(knots, torch.where(is_cut, pieces, 1.0))
        is_anchor, is_unknown = (take(part, source) & is_old for part in (timeline.is_anchor, is_unknown))
        survey = _Survey(problem, knots, is_anchor, take(timeline.guess, source), is_unknown)
    elif not knots.is_split.any():
        knots = timeline.knots
    # A guess is what a sensor would read, so the wander about it is zero.
    return knots, Reference(_continuous(problem, survey.path()), problem.state.motion_alone(survey.states))


class _Survey:
    """One pass over the anchors and the sensors of rates, with the steps of unknown winding cut."""

    def __init__(
        self, problem: Problem, knots: Knots, is_anchor: Tensor, guess: Tensor, is_unknown: Tensor
    ) -> None:
        self.knots, self.is_anchor, self.guess, self.group = knots, is_anchor, guess, problem.frame.own
        # Sensors that need a good reference would mislead a pass that has none yet.
        needs_pose = torch.tensor([*(own.pose for own in problem.timeline.needs), True], device=guess.device)
        trusted = knots.sensor.masked_fill(needs_pose[knots.sensor] & ~is_anchor, -1)
        self.problem = replace(
            problem, knots=knots._replace(sensor=trusted, is_split=is_unknown | knots.is_split)
        )
        poses = _continuous(problem, _fill(self.group, knots.times, is_anchor, guess, None))
        passes = passes_over(self.problem, Reference(poses))
        passes.run()
        self.states = passes.means
        self.increments, turns = _implied_increments(self.problem, self.states)
        smoothed = self.group.retract(poses, problem.state.pose(self.states))
        self.moves = self.group.difference(before(smoothed), smoothed)
        #: The most (B, K) that each step may turn.
        self.turns = torch.maximum(turns, turn(self.group, self.moves))

    def path(self) -> Tensor:
        return _fill(self.group, self.knots.times, self.is_anchor, self.guess, self.increments)

    def pieces_for_the_miss(self, room: Tensor) -> Tensor:
        """Into how many pieces (B, K) to cut each step, so that what its Exp misses is lost in the doubt there.

        None is shorter than the median step: the readings' own steps miss as much, and the fit has allowed for it.
        """
        problem, process, steps = self.problem, self.problem.process, self.knots.steps
        (velocity,) = process.rates(problem.state.local(self.states), 1)
        ends = torch.stack([before(velocity), velocity]) * steps.unsqueeze(-1)
        # Over a step h, one Exp misses h² [v, Δv] / 12. The doubt about Δv counts as its size does.
        doubt = problem.grid.noise[..., 0]
        travel = ends.square().amax(0).maximum(self.moves.square()) + doubt
        change = 4 * (ends - self.moves).square().amax(0) + 12 * doubt
        bracket = (travel @ structure(self.group, steps.device).square().flatten(1)).unflatten(
            -1, (self.group.dim, -1)
        )
        # Given both its ends, a step is as unsure in the middle as a forecast a quarter of the way.
        variance = process.at_level(process.discretise(steps / 4)[1], self.knots.middles)[..., 0, 0]
        miss = (apply(bracket, change) / (variance + _least_noise(problem))).nan_to_num(0.0).amax(
            -1
        ).sqrt() / 12
        pieces, room = (miss / _MISS_LEFT).sqrt().ceil(), room.round()
        pieces = torch.where(2 * pieces > room, room, pieces).clamp(max=_MOST_PIECES_FOR_A_MISS)
        return torch.where(miss > 1, pieces, 1.0)


def _least_noise(problem: Problem) -> Tensor | float:
    """The variance (B, 1, dim) of the most precise pose."""
    noises = [own.noise.covariance.diagonal(dim1=-2, dim2=-1) for own in problem.sensors if own.noise]
    return torch.cat(noises, 1).nan_to_num(math.inf).amin(1, keepdim=True) if noises else 0.0


def _continuous(problem: Problem, poses: Tensor) -> Tensor:
    """The same path with no jump of a quaternion's sign or, where angles commute, of a whole turn."""
    group = problem.frame.own
    if not (group.is_abelian and any(group.angular)):
        return group.align_signs(poses)
    earlier = torch.cat([problem.past.pose if problem.past else poses[:, :1], poses[:, :-1]], 1)
    jumps = poses - earlier - group.difference(earlier, poses)
    return poses - math.tau * (jumps / math.tau).round().cumsum(1)


def doubtful_gaps(timeline: Timeline) -> Tensor:
    """The gaps (B, K) across which the first guess turns, or may turn, too far to be sure of the winding."""
    steps, moves, typical = (
        timeline.steps,
        turn(timeline.group, timeline.moves),
        timeline.typical_step[:, None],
    )
    speed = moves / torch.maximum(steps, typical)
    expected = torch.maximum(torch.maximum(before(speed), after(speed)) * steps, moves)
    return (steps > _GAP * typical) & (expected > LONGEST_TURN)


def reach(process: Process, steps: Tensor) -> Tensor:
    """How far (B, K) the prior lets each step turn, given the state."""
    spread = _angular_spread(process.group, process.discretise(steps)[1][..., 0, 0])
    return spread + turn(process.group, process.mean_velocity)[:, None] * steps


def _angular_spread(group: Group, variances: Tensor) -> Tensor:
    return (variances * angular_axes(group, variances.device)).amax(-1).sqrt()


def _implied_increments(problem: Problem, states: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's increment given the kernel's states at its ends, and the most it may turn on the way."""
    grid, state, group = problem.grid, problem.state, problem.frame.own
    transition, noise = (part.unflatten(-1, (state.layers, -1)) for part in (grid.transition, grid.noise))
    parity = states.new_tensor([role.parity for role in problem.process.space.roles])
    start, end = state.local(before(states)), state.local(states)
    ends = (part.unsqueeze(-1) for part in (start, end, end * parity))
    increments = [
        part[..., 0, 0] + grid.drift[..., 0] for part in map_matrices(_across, transition, noise, *ends)
    ]
    return increments[0], torch.stack([turn(group, part) for part in increments]).amax(0)


def _across(transition: Any, noise: Any, start: Any, end: Any, reversed_end: Any) -> tuple[Any, ...]:
    """One axis's increment given the states at both ends, at the start alone, and at the end alone."""
    forward, backward = transition @ start, (transition @ reversed_end)[..., :1, :] * -1.0
    both = forward[..., :1, :]
    if noise.shape[-1] > 1:
        both = both + noise[..., :1, 1:] @ solve(noise[..., 1:, 1:], (end - forward)[..., 1:, :])[0]
    return both, forward[..., :1, :], backward


def _subdivide(knots: Knots, pieces: Tensor) -> tuple[Knots, Tensor, Tensor]:
    """Cuts each step into equal pieces. Also gives the old knot that ends each new step, and which knots are old."""
    added = float((pieces - 1).sum(1).max())
    if not added <= max(_MOST_ADDED_KNOTS, 8 * pieces.shape[1]):
        raise ValueError(
            f"The path would turn by about {added * _FINE_TURN:.3g} rad between observations, and the limit is "
            f"{_MOST_ADDED_KNOTS * _FINE_TURN:.3g}. Check the units of the times and of the mean velocity."
        )
    ends = pieces.long().cumsum(1) - 1
    index = positions(ends.new_empty(len(ends), int(ends.max()) + 1)).contiguous()
    source = torch.searchsorted(ends, index).clamp(max=ends.shape[1] - 1)
    remaining = take(ends, source) - index
    times = take(knots.times, source) - remaining.clamp(min=0) * take(knots.steps / pieces, source)
    is_old = remaining == 0
    sensor, is_split = (
        take(knots.sensor, source).masked_fill(~is_old, -1),
        take(knots.is_split, source) & is_old,
    )
    return Knots(times, sensor, take(knots.row, source), is_split), source, is_old


def _fill(group: Group, times: Tensor, is_anchor: Tensor, guess: Tensor, increments: Tensor | None) -> Tensor:
    """Poses that follow the increments from each anchor, with the miss at the next one spread over the way."""
    if is_anchor.all():
        return guess
    left, right = nearest_marked(is_anchor)
    from_left, from_right = take(guess, left), take(guess, right)
    if increments is not None:
        path = group.develop(increments[:, 1:])
        from_left = group.compose(from_left, group.between(take(path, left), path))
        from_right = group.compose(from_right, group.between(take(path, right), path))
    start, end = take(times, left), take(times, right)
    fraction = torch.where(end > start, (times - start) / (end - start), 0.0).unsqueeze(-1)
    poses = group.normalize(group.retract(from_left, fraction * group.difference(from_left, from_right)))
    return torch.where(is_anchor.unsqueeze(-1), guess, poses)
