"""Where the knots go, where a series is split, and how the path winds between observations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from ..compiled.algebra import solve
from ..groups import Group
from .indexing import after, apply, before, nearest_marked, positions, take
from .linearise import Linearisation, Problem, Reference
from .observations import Knots, Observations, Sensor
from .prior import Prior, angular_axes, factor_mask, turn

# One Exp is exact only about a fixed axis. A step that turns by more than this is cut into finer ones.
_LONGEST_TURN = 1.0
_FINE_TURN = 0.5
# A step this much longer than the typical one is a gap: the nearest rotation across it may be the wrong one.
_GAP = 1.5
_LONG_GAP = 2.5
_MOST_SWERVES = 32
_MOST_ADDED_KNOTS = 2_000_000


class Splits(Enum):
    """Where the angles start afresh."""

    #: At gaps across which the prior loses track of the angle. Other steps keep their say in the evidence,
    #: or a prior that starts too rough would get no gradient.
    LOST_GAPS = auto()
    #: At any step across which the prior loses track of the angle.
    LOST = auto()


@torch.no_grad()
def lay_out(
    prior: Prior, sensors: Sequence[Sensor], data: Observations, splits: Splits = Splits.LOST
) -> Reference:
    """Knots and a first reference. They depend on the data and the hyperparameters, and on nothing else."""
    group, knots, steps = prior.group, data.knots, data.knots.steps
    is_anchor = data.is_anchor | (knots.sensor < 0)
    at_rest = torch.zeros_like(data.moves)
    spread = angular_spread(prior, steps.amax(1, keepdim=True))
    if prior.intensity is not None or spread.max() > _LONGEST_TURN:
        spread = angular_spread(prior, steps, prior.level(knots.middles))
    moves = turn(group, data.moves)
    is_gap = steps > _GAP * data.typical_step[:, None]
    is_doubtful = doubtful_gaps(data) | (is_gap & (spread > _LONGEST_TURN))
    is_unknown = is_doubtful | (turn(group, prior.mean_velocity)[:, None] * steps > _LONGEST_TURN)
    is_unknown = is_unknown | (is_anchor & ~before(is_anchor))
    pieces = _pieces_for_swerving(prior, data)
    if not (is_unknown | ~is_anchor | (torch.maximum(moves, spread) > _LONGEST_TURN) | (pieces > 1)).any():
        return Reference(knots, _continuous(prior, data.guess), at_rest)

    knots = knots._replace(is_split=(spread > math.pi) & (is_gap | (splits is Splits.LOST)))
    # Sensors that need a good reference would mislead a pass that has none yet.
    helps = [i == data.guide or sensor.likelihood.observes_velocity for i, sensor in enumerate(sensors)]
    helps_at = torch.tensor([*helps, False], device=steps.device)

    def survey(knots: Knots, guess: Tensor, is_unknown: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Smooths with the unknown steps cut. Gives the increments, their turns, and the velocities."""
        trusted = knots._replace(sensor=knots.sensor.masked_fill(~helps_at[knots.sensor], -1))
        problem = Problem.build(prior, sensors, trusted._replace(is_split=is_unknown | knots.is_split))
        poses = _continuous(prior, _fill(group, knots.times, knots.sensor == data.guide, guess, None))
        states = Linearisation(problem, poses, poses.new_zeros(*poses.shape[:2], group.dim)).chain.means()[
            ..., 0
        ]
        increments, turns = _implied_increments(prior, knots.steps, states)
        smoothed = group.retract(poses, states[..., : group.dim])
        seen = turn(group, group.difference(before(smoothed), smoothed))
        return increments, torch.maximum(turns, seen), prior.velocity(prior.local(states))

    guess = data.guess
    increments, turns, velocities = survey(knots, guess, is_unknown)
    if not group.is_abelian:
        turns = torch.maximum(turns, spread.clamp(max=math.pi))
    pieces = torch.where(turns > _LONGEST_TURN, (turns / _FINE_TURN).ceil(), 1.0).maximum(pieces)
    is_cut = (pieces > 1) & (steps > 0) & ~knots.is_split
    if is_cut.any():
        knots, source = _subdivide(knots, torch.where(is_cut, pieces, 1.0))
        guess, is_unknown = take(guess, source), take(is_unknown, source) & (knots.sensor >= 0)
        increments, _, velocities = survey(knots, guess, is_unknown)
    poses = _fill(group, knots.times, knots.sensor == data.guide, guess, increments)
    return Reference(knots, _continuous(prior, poses), velocities)


def _pieces_for_swerving(prior: Prior, data: Observations) -> Tensor:
    """Into how many pieces (B, K or 1) a step is cut so that a turn within it can move the body sideways.

    One Exp leaves that out. For a fast vehicle in a gap it is most of the doubt, however small the turn.
    """
    group, steps = prior.group, data.knots.steps
    room = steps / data.typical_step[:, None]
    is_coupled = factor_mask(group, lambda factor: factor.decoupled != factor, "dim", steps)
    if group.decoupled == group or not (room > _LONG_GAP).any():
        return torch.ones_like(steps[:, :1])
    is_angular = angular_axes(group, steps.device)
    spread = (prior.discretise(steps)[1][..., 0, 0] * prior.level(data.knots.middles)).sqrt()
    swerve = (data.moves * (is_coupled & ~is_angular)).norm(dim=-1) * (
        spread * (is_coupled & is_angular)
    ).amax(-1)
    ratio = (swerve / spread.masked_fill(is_angular | ~is_coupled, math.inf).amin(-1)).nan_to_num(0.0)
    pieces = (ratio / _FINE_TURN).ceil().minimum(room.round()).clamp(1, _MOST_SWERVES)
    return torch.where((room > _LONG_GAP) & (ratio > _LONGEST_TURN), pieces, 1.0)


def _continuous(prior: Prior, poses: Tensor) -> Tensor:
    """The same path with no jump of a quaternion's sign or, where angles commute, of a whole turn."""
    group = prior.group
    if not (group.is_abelian and any(group.angular)):
        return group.align_signs(poses)
    earlier = torch.cat([prior.opening[0] if prior.opening else poses[:, :1], poses[:, :-1]], 1)
    jumps = poses - earlier - group.difference(earlier, poses)
    return poses - math.tau * (jumps / math.tau).round().cumsum(1)


def doubtful_gaps(data: Observations) -> Tensor:
    """The gaps (B, K) across which the first guess turns, or may turn, too far to be sure of the winding."""
    steps, moves, typical = data.knots.steps, turn(data.group, data.moves), data.typical_step[:, None]
    speed = moves / torch.maximum(steps, typical)
    expected = torch.maximum(torch.maximum(before(speed), after(speed)) * steps, moves)
    return (steps > _GAP * typical) & (expected > _LONGEST_TURN)


def angular_spread(prior: Prior, steps: Tensor, level: Tensor | float = 1.0) -> Tensor:
    """The largest standard deviation (B, K) of an angle's increment over each step, given the state."""
    variance = prior.discretise(steps)[1][..., 0, 0] * level
    return (variance * variance.new_tensor(prior.group.angular)).amax(-1).sqrt()


def _implied_increments(prior: Prior, steps: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's increment given the kernel's states at its ends, and the most it may turn on the way."""
    transition, noise = prior.discretise(steps)
    start, end = prior.local(before(states)), prior.local(states)
    drift = prior.mean_velocity[:, None] * steps[..., None]
    forward = apply(transition, start)
    parity = states.new_tensor([role.parity for role in prior.space.roles])
    increments = forward[..., 0] + drift
    turns = torch.maximum(
        turn(prior.group, increments), turn(prior.group, drift - apply(transition, end * parity)[..., 0])
    )
    if prior.space.size > 1:
        surprise = solve(noise[..., 1:, 1:], (end - forward)[..., 1:, None])[0]
        increments = increments + (noise[..., :1, 1:] @ surprise)[..., 0, 0]
    return increments, torch.maximum(turns, turn(prior.group, increments))


def _subdivide(knots: Knots, pieces: Tensor) -> tuple[Knots, Tensor]:
    """Cuts each step into equal pieces. Also gives the old knot at the end of each new knot's step."""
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
    sensor = take(knots.sensor, source).masked_fill(remaining != 0, -1)
    return Knots(
        times, sensor, take(knots.row, source), take(knots.is_split, source) & (remaining == 0)
    ), source


def _fill(group: Group, times: Tensor, is_anchor: Tensor, guess: Tensor, increments: Tensor | None) -> Tensor:
    """Poses that follow the increments from each anchor, with the miss at the next one spread over the way."""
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
