"""A fixed-lag smoother: the newest readings, behind a Gaussian that sums up all older ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import settings
from .indexing import nearest_marked, positions, take
from .newest import NewestKnots
from .problem import Past, Problem
from .process import Process
from .solution import Solution
from .solver import solve
from .timeline import Knots, Timeline

#: Readings stay open to being linearised again until this many have followed them.
LAG = 32
# The compiled filter writes on until its rows are used up. A large batch gets fewer.
_ROWS_IN_ALL = 1024


class Stream:
    """Carries on from a solution, at a cost that does not depend on the length of the past.

    Rows are only ever added, so the window that ended at an earlier `count` can still be solved. `sensors` are the
    problem's whose likelihoods hold no values for particular rows. The window opens after any other's last reading.
    """

    def __init__(self, solution: Solution, sensors: tuple[int, ...]) -> None:
        problem, knots = solution.problem, solution.problem.knots
        self.sensors, self.batch, self.frame = sensors, problem.sensors[0].batch, problem.frame
        #: That of the poses which `take` takes.
        self.shape = (*self.batch, problem.frame.named.width)
        self._template = replace(
            problem,
            process=_with_sensors(problem.process, sensors),
            sensors=tuple(problem.sensors[i] for i in sensors),
        )
        self._needs = tuple(problem.timeline.needs[i] for i in sensors)
        places = [sensors.index(i) if i in sensors else -1 for i in range(len(problem.sensors))]
        owner, is_reading = knots.sensor.new_tensor([*places, -1])[knots.sensor], knots.sensor >= 0
        seen = is_reading.cumsum(1)
        first = (
            (seen[:, -1:] - LAG)
            .maximum((seen * (is_reading & (owner < 0))).amax(1, keepdim=True))
            .clamp(min=1)
        )
        ranks = first + torch.arange(int((seen[:, -1:] - first).max()) + 1, device=seen.device)
        index = torch.searchsorted(seen, ranks.minimum(seen[:, -1:]))
        members, self.count = positions(index.T)[0], index.shape[1]
        self._opened = self.count
        mean, covariance = solution.passes.filtered_at(members, index[:, 0])
        poses = take(solution.reference.poses, index)
        self._past = Past(poses[:, :1], mean[:, None], covariance[:, None])

        def with_room(rows: Tensor, blank: float) -> Tensor:
            result = rows.new_full(
                (len(rows), max(3 * LAG, _ROWS_IN_ALL // len(rows)), *rows.shape[2:]), blank
            )
            result[:, : self.count] = rows
            return result

        #: Each row's time, its sensor or −1, a first guess or NaN, and each sensor's reading or NaN.
        self.times, self.poses = with_room(take(knots.times, index), torch.inf), with_room(poses, torch.nan)
        self.owner = with_room(take(owner, index).masked_fill(ranks > seen[:, -1:], -1).double(), -1.0)
        self.readings = tuple(
            with_room(take(problem.sensors[i].readings, take(knots.rows_of(i), index)), torch.nan)
            for i in sensors
        )
        self.states = with_room(take(solution.passes.means, index), 0.0)
        self._solved: tuple[int, Solution] | None = None
        self._newest: NewestKnots | None = None
        if self._template.is_separable and settings.sweeps(poses.device):
            self._newest = NewestKnots(
                self._template, self, solution.passes.filtered_at(members, index[:, -1])
            )

    def take(self, sensor: int, time: Any, reading: np.ndarray) -> bool:
        """Has the compiled filter take in a pose (B, width), unless there is more to do than that. Checks it too."""
        if self._newest is None or not self._newest.take(
            self.count, self.sensors.index(sensor), time, reading
        ):
            return False
        self.count += 1
        return True

    def ahead(self, time: float) -> tuple[np.ndarray, np.ndarray] | None:
        """The pose and its covariance at the newest time or just after it, if the compiled filter has them."""
        return None if self._newest is None else self._newest.ahead(self.count, time)

    def advance(self, sensor: int, times: Tensor, readings: Tensor) -> tuple[Stream, Tensor]:
        """Takes in any reading (B, 1, width) that `accepts`. Gives the stream to go on with, and its pose."""
        place, is_present = self.sensors.index(sensor), ~readings.isnan().all(-1)
        noise, row = self._template.sensors[place].noise, slice(self.count, self.count + 1)
        self.times[:, row] = times.masked_fill(~is_present, torch.inf)
        self.owner[:, row], self.readings[place][:, row] = torch.where(is_present, place, -1.0), readings
        self.poses[:, row] = torch.nan if noise is None else readings
        self.states[:, row] = 0.0
        self.count += 1
        is_pose = noise is not None and not (noise.tails and is_present.any())
        if is_pose and self._newest is None and self.count < self._opened + LAG:
            return self, readings
        solution = self.solution(self.count)
        if noise is not None and not is_pose:
            solution = self._judged(solution, row, times)
        guess = (
            readings
            if is_pose
            else solution.at(times.nan_to_num(0.0).clamp(*self._span())).sensed(self.frame, place)
        )
        stream = Stream(solution, tuple(range(len(self.sensors))))
        stream.sensors = self.sensors
        return stream, guess

    def accepts(self, times: Tensor) -> bool:
        """Whether times (B, M) are all within the window or after it."""
        return not (times < self.times[:, self._first(self.count), None]).any()

    def solution(self, count: int) -> Solution:
        """That of the window which ended with this many rows."""
        solved = self._solved
        if solved is None or solved[0] != count:
            solved = self._solved = count, solve(self._problem(count))
        return solved[1]

    def _judged(self, trusting: Solution, row: slice, times: Tensor) -> Solution:
        """Under heavy tails the newest pose makes two modes, as it is good or wild. Keeps each series' better."""
        reading, self.poses[:, row] = self.poses[:, row].clone(), torch.nan
        wary = solve(self._problem(self.count))
        is_good = trusting.log_evidence() >= wary.log_evidence()
        self.poses[:, row] = reading.masked_fill(~is_good[:, None, None], torch.nan)
        best = trusting if is_good.all() else solve(self._problem(self.count)) if is_good.any() else wary
        self._solved = self.count, best
        return best

    def _span(self) -> tuple[Tensor, Tensor]:
        times = self.solution(self.count).problem.knots.times
        return times[:, :1], times[:, -1:]

    def _first(self, count: int) -> int:
        """The row at which the window opens: the first, or a later one whose state the compiled filter left."""
        first = count - LAG - 1
        return first if self._newest is not None and self._opened <= first + 1 <= self._newest.count else 0

    def _problem(self, count: int) -> Problem:
        first, template = self._first(count), self._template
        past = self._newest.past(first) if first and self._newest else self._past
        times, owner, guess = (part[:, first:count].clone() for part in (self.times, self.owner, self.poses))
        for readout in filter(torch.is_tensor, template.process.readouts):
            # A guess is what the sensor would read.
            wander = (readout[:, None] * template.state.local(self.states[:, first:count])).sum(-1)  # type: ignore[index]
            guess = template.frame.named.retract(guess, wander)
        # A row that is missing is no knot of the whole series either.
        times[:, 1:].masked_fill_(owner[:, 1:] < 0, torch.inf)
        knots = Knots.sorted(times, owner.long(), positions(times))
        guess = take(guess, knots.row)
        is_anchor = ~guess.isnan().any(-1) & (knots.last_real == positions(knots.times))
        guess = take(guess, nearest_marked(is_anchor)[0])
        sensors = tuple(
            replace(
                own,
                times=times,
                readings=readings[:, first:count].masked_fill(owner[..., None] != i, torch.nan),
            )
            for i, (own, readings) in enumerate(zip(template.sensors, self.readings, strict=True))
        )
        sensors = tuple(replace(own, initial_path=None) for own in sensors)
        timeline = Timeline(template.frame.own, knots, guess, is_anchor, self._needs)
        return Problem(template.frame, template.process, sensors, timeline, knots, past)


def _with_sensors(process: Process, sensors: tuple[int, ...]) -> Process:
    """The same process for a problem that has only these sensors. The state keeps its layers."""
    layers = tuple(process.state.sensors[i] for i in sensors)
    if sum(layers) != sum(process.state.sensors):
        raise ValueError("update needs each sensor that wanders to have the same values for all rows.")
    readouts, intensity = (
        tuple(process.readouts[i] for i in sensors),
        process.noise_intensity if 0 in sensors else None,
    )
    return replace(
        process, state=replace(process.state, sensors=layers), readouts=readouts, noise_intensity=intensity
    )
