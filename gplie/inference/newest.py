"""A streamed pose as one compiled program: check it, step the process on, and smooth the last few knots again."""

from __future__ import annotations

import math
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import chdtri

from ..chain import Start
from ..checks import QUATERNION_TOLERANCE
from ..compiled.algebra import symmetric, where
from ..compiled.launch import Program
from ..compiled.matrix import Matrix
from ..compiled.memory import allocate
from ..compiled.packed import PackedBuffer
from ..compiled.trace import Scalar, Variable, loop, loop_while, when
from ..groups import Group
from ..groups.formulas import dot
from ..statespace.series import TracedSeries
from . import traced
from .forecast import FINE_TURN, longest_fine_step
from .layout import LONGEST_TURN, ROOM_FOR_A_KNOT
from .passes import empty_path, readings_of
from .problem import Grid, Past, Problem

# Each pose is linearised again as this many follow it. A search of the whole series then moves the newest pose
# by a few thousandths of its standard deviation.
_REVISED = 3
# A step this small, in standard deviations, leaves less than that.
_SETTLED, _MOST_PASSES = 0.1, 6
# Under heavy tails, a pose whose miss is rarer than this may be wild, which takes a search to decide.
_RARE = 1e-6


class _Order(NamedTuple):
    """What the program is to do. The reading follows these numbers."""

    row: Any
    #: The earliest row to smooth again.
    first: Any
    sensor: Any
    #: The longest step in seconds, or zero for one that needs no knot inside it. And the most that it may turn.
    longest: Any
    turn: Any
    time: Any


class _Sde(NamedTuple):
    drift: Any
    diffusion: Any
    rate: Any
    depth: int
    mean_velocity: Any


class NewestKnots:
    """The compiled filter of a stream, on the stream's own rows. It stops for good once it has declined a pose."""

    def __init__(self, problem: Problem, stream: Any, last: Start) -> None:
        process, (batch, length), state = problem.process, stream.times.shape, problem.state
        #: The rows that it has filtered, and those of them that it must not change.
        self.count = self._fixed = stream.count
        end, group = stream.times[:, self.count - 1], process.group
        intensities = filter(None, (process.intensity, process.noise_intensity))
        self._is_on = all((times[:, -1] <= end).all() for times, _ in intensities)
        space = process.held_at(end).space
        self._path = empty_path(batch, length, group, state.size)._replace(
            poses=stream.poses.unsqueeze(2), states=stream.states.unsqueeze(-1)
        )
        self._path.mean[:, self.count - 1] = last.mean
        self._path.covariance.put(self.count - 1, last.covariance)
        steps = (
            allocate(batch, length, group.dim, columns) for columns in (1, state.layers**2, state.layers**2)
        )
        drift, transition, noise = steps
        grid = Grid(
            drift, torch.zeros_like(drift[:1, :1]), torch.zeros_like(noise[:1, :1]), transition, noise
        )
        drift, diffusion = (
            part.flatten(-2).unsqueeze(1).contiguous() for part in (space.drift, space.diffusion)
        )
        rate, velocity = (part[:, None, :, None] for part in (space.rate, process.mean_velocity))
        sde = _Sde(drift, diffusion, rate, space.depth, velocity)
        sensors = (own.map(lambda part: part[:, :1]) for own in problem.sensors)
        readings = readings_of(
            problem, (problem.at_its_level(next(sensors), end[:, None]), *sensors), stream.owner
        )
        own_rows = zip(readings.sensors, stream.readings, strict=True)
        readings = readings._replace(
            sensors=tuple(own._replace(readings=rows.unsqueeze(2)) for own, rows in own_rows)
        )
        inbox, result = (
            np.zeros((batch, len(_Order._fields) + group.width)),
            np.zeros((batch, _result_size(group))),
        )
        self._order, self._time, self._reading = inbox[:, :5], inbox[:, 5], inbox[:, 6:]
        self._result, self._is_accepted = result, result[:, 0]
        self._newest: np.ndarray | None = None
        self._newest_time, self._group = math.nan, group
        self._longest = float(longest_fine_step(process, problem.timeline.typical_step).min())
        buffers = (torch.from_numpy(part)[:, None, None] for part in (inbox, result))
        times = stream.times[..., None, None]
        self._program = Program(
            _advance, batch, length, group, sde, grid, readings, self._path, times, *buffers
        )
        self._length = length

    def take(self, row: int, sensor: int, time: Any, reading: np.ndarray) -> bool:
        # One row is kept for `ahead`, and one for a pose that is declined.
        self._is_on = self._is_on and row == self.count and row < self._length - 2
        if self._is_on:
            self._order[:] = row, max(row + 1 - _REVISED, self._fixed), sensor, 0.0, LONGEST_TURN
            self._time[:], self._reading[:] = time, reading.reshape(self._reading.shape)
            self._is_on = self._run()
        if self._is_on:
            self.count, self._newest = row + 1, self._result.copy()
            self._newest_time = time if isinstance(time, float) else math.nan
        return self._is_on

    def ahead(self, row: int, time: float) -> tuple[np.ndarray, np.ndarray] | None:
        """The poses (B, 1, width) and their covariances, if one Exp reaches the time from the newest."""
        if not (self._is_on and row == self.count):
            return None
        result = self._newest
        if result is None or time != self._newest_time:
            self._order[:] = row, row, -1.0, self._longest, FINE_TURN / 2
            self._time[:], self._reading[:] = time, math.nan
            if not self._run():
                return None
            result = self._result
        result, dim = result[:, None, 1:].copy(), self._group.dim
        return result[..., : -dim * dim], result[..., -dim * dim :].reshape(-1, 1, dim, dim)

    def past(self, row: int) -> Past:
        members = torch.arange(len(self._result), device="cpu")
        covariance = self._path.covariance.at(members, torch.full_like(members, row))
        return Past(
            self._path.poses[:, row].clone(), self._path.mean[:, row, None].clone(), covariance[:, None]
        )

    def _run(self) -> bool:
        self._program()
        return 0.0 not in self._is_accepted.tolist()


def _result_size(group: Group) -> int:
    """Whether the pose was accepted, then the newest pose and its covariance."""
    return 1 + group.width + group.dim**2


def _advance(
    length: Scalar,
    group: Group,
    sde: _Sde,
    grid: Grid,
    readings: traced.Readings,
    path: traced.Path,
    times: Any,
    inbox: Any,
    result: Any,
) -> None:
    numbers = inbox.read(0)
    order, reading = _Order(*numbers[: len(_Order._fields)]), numbers[len(_Order._fields) :]
    row, first, previous = order.row.long(), order.first.long(), times[order.row.long() - 1].item()
    step, is_missing = order.time - previous, reduce(or_, (entry.isnan() for entry in reading))
    usual = (
        math.inf if group.is_abelian else ROOM_FOR_A_KNOT * (previous - times[0].item()) / (order.row - 1.0)
    )
    is_plain = (step >= 0.0) & (step < where(order.longest > 0.0, order.longest, usual))
    is_plain &= ~reduce(or_, (entry.abs() > 1e300 for entry in reading))
    for start in group.quaternions:
        quaternion = reading[start : start + 4]
        is_plain &= is_missing | ((dot(quaternion, quaternion).sqrt() - 1.0).abs() < QUATERNION_TOLERANCE)
    result[0].put(0, 0, 0.0)
    with when(is_plain):
        times.write(row, [order.time])
        readings.owner.write(row, [where(is_missing, -1.0, order.sensor)])
        reading = group.normalize_formula(reading)
        for own in readings.sensors:
            own.readings.write(row, reading)
        spread = _discretise(group, sde, step, traced.shifted(grid, row))
        window, count = traced.shifted((grid, readings, path), first), row - first + 1
        traced.move(count - 1, group, window[2])
        before = path.poses.read(row - 1)
        guess = [where(is_missing, 0.0, entry) for entry in group.difference_formula(before, reading)]
        path.poses.write(row, traced.move_formula(group, before, guess, 1.0))
        path.states[row] = 0.0
        earlier = traced.shifted(path, first - 1)
        past = Past(earlier.poses, earlier.mean, PackedBuffer(earlier.covariance))  # type: ignore[arg-type]
        may_be_wild = any(own.formula.tails for own in readings.sensors)
        surprise = float(chdtri(_REVISED * group.dim, _RARE)) if may_be_wild else math.inf
        size, passes, is_expected = Variable(math.inf), Variable(0.0), Variable(1.0)
        for _ in loop_while(
            lambda: (size.get() > _SETTLED) & (passes.get() < _MOST_PASSES * is_expected.get())
        ):
            with when(passes.get() > 0.0):
                traced.move(count, group, window[2])
            distance, sizes = traced.smooth(count, group, window[0], past, *window[1:])
            size.set(sizes[0])
            passes.set(passes.get() + 1.0)
            is_expected.set(where(distance < surprise, 1.0, 0.0))
        pose = traced.move_formula(group, path.poses.read(row), path.states.read(row)[: group.dim], 1.0)
        moved = [a - b for a, b in zip(pose, before, strict=True)] if group.is_abelian else None
        turn = traced.norm(moved or group.difference_formula(before, pose), group.angular) + spread
        is_accepted = (size.get() <= _SETTLED) & (is_expected.get() > 0.0) & (turn < order.turn)
        covariance = PackedBuffer(path.covariance)
        square = [covariance.entry(row, *sorted((i, j))) for i in range(group.dim) for j in range(group.dim)]
        pose = group.exp_formula(pose) if group.is_abelian else pose
        result.write(0, [where(is_accepted, 1.0, 0.0), *pose, *square])


def _discretise(group: Group, sde: _Sde, step: Any, grid: Any) -> Scalar:
    """Fills the grid's first row. Gives the standard deviation of the turn, given the state."""
    layers = math.isqrt(sde.drift.shape[1])

    def own(buffer: Any, axis: Scalar) -> Matrix:
        return buffer[0].view(layers, layers, axis * layers**2)

    for axis in loop(0, group.dim):
        matrices, rate = (own(sde.drift, axis), own(sde.diffusion, axis)), sde.rate[0].item(axis)
        transition, noise = TracedSeries(*matrices, rate, sde.depth, axis * 0 + 1, lambda _: step).at(step)
        own(grid.transition, axis)[...], own(grid.noise, axis)[...] = transition, symmetric(noise)
    grid.drift[0] = sde.mean_velocity[0] * step
    variances = (grid.noise[0].item(axis) for axis, is_angle in enumerate(group.angular) if is_angle)
    return sum(variances, step * 0.0).sqrt()
