"""Everything that decides a posterior: a process, sensors and knots."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .flat import flat_variance
from .frame import Frame
from .geometry import turning
from .indexing import before, take
from .process import Process
from .sensor import Sensor
from .state import State
from .timeline import Knots, Timeline


class Past(NamedTuple):
    """All readings up to the first knot's own, as the law of the chain's state there, about a pose.

    The fields are (B, 1, width), (B, 1, n, 1) and (B, 1, n, n).
    """

    pose: Tensor
    mean: Tensor
    covariance: Tensor


class Grid(NamedTuple):
    """The process on the knots, in the terms of `CoupledSteps`."""

    #: What the mean velocity adds (B, K, dim, 1) to each increment.
    drift: Tensor
    #: The flat prior's variance (B, K, dim, 1) on the axes that start afresh at a knot, and zero on the others.
    restart: Tensor
    #: Each axis's first state (B, 1, dim, m²) and steps (B, K, dim, m²).
    initial: Tensor
    transition: Tensor
    noise: Tensor


@dataclass(frozen=True)
class Problem:
    """Plain float64 tensors with one batch axis. The input was checked on the way in, and nothing here changes."""

    frame: Frame
    process: Process
    sensors: tuple[Sensor, ...]
    timeline: Timeline
    #: The timeline's, and any that were added between them.
    knots: Knots
    #: In place of a flat prior on the first pose.
    past: Past | None = None

    @property
    def state(self) -> State:
        return self.process.state

    @property
    def is_separable(self) -> bool:
        """Whether all is in its tensors, so that some series can be solved without the others."""
        return all(sensor.noise for sensor in self.sensors)

    @property
    def derivatives(self) -> int:
        """The highest derivative of the pose that a sensor reads."""
        return max(needs.derivative for needs in self.timeline.needs)

    @property
    def reads_states(self) -> bool:
        """Whether a site depends on more than the pose: on a rate, or on the wander that its tails are about."""
        return self.derivatives > 0 or any(
            own.noise and own.noise.tails and own.noise.wander for own in self.sensors
        )

    @property
    def searched(self) -> int:
        """How many leading states the sites depend on."""
        return self.state.size if self.reads_states else self.state.dim

    @property
    def has_moving_curvature(self) -> bool:
        return any(needs.bends for needs in self.timeline.needs)

    def on(self, knots: Knots) -> Problem:
        return self if knots is self.knots else replace(self, knots=knots)

    @torch.enable_grad()
    def select(self, members: Tensor | slice) -> Problem:
        timeline = self.timeline.select(members)
        return Problem(
            self.frame,
            self.process.select(members),
            tuple(sensor.map(lambda part: part[members]) for sensor in self.sensors),
            timeline,
            timeline.knots if self.knots is self.timeline.knots else self.knots.select(members),
            self.past and Past(*(part[members] for part in self.past)),
        )

    # A search reads these first, with gradients off, and the evidence needs their graph.
    @cached_property
    @torch.enable_grad()
    def times(self) -> Tensor:
        """The knots' times, with any graph that the sensors' have."""
        knots, times = self.knots, self.knots.times
        for index, sensor in enumerate(self.sensors):
            if sensor.times.requires_grad:
                times = torch.where(knots.sensor == index, take(sensor.times, knots.rows_of(index)), times)
        return take(times, knots.last_real) if times.requires_grad else times

    @cached_property
    @torch.enable_grad()
    def grid(self) -> Grid:
        process, knots = self.process, self.knots
        for order, rate in enumerate(("velocity", "acceleration")[: self.derivatives], 1):
            if process.lacks_derivative(order).any():
                raise ValueError(
                    f"A sensor of {rate} needs a kernel whose paths have one: put the kernel inside an "
                    f"IntegratedKernel, or use a Matérn order of {order}.5 or more."
                )
        steps = self.times - before(self.times)
        transition, noise = process.discretise(steps)
        initial = process.space.initial.unsqueeze(1)
        if process.intensity or process.noise_intensity:
            initial, noise = (
                process.at_level(initial, knots.times[:, :1]),
                process.at_level(noise, knots.middles),
            )
        is_loose = knots.is_split.unsqueeze(-1) & turning(process.group, "dim", steps)
        if process.jumps is not None:
            is_loose |= process.jumps_before(knots.times).unsqueeze(-1)
        is_loose[:, 0] = self.past is None
        restart = is_loose * flat_variance(process, self.sensors, knots, is_loose).unsqueeze(1)
        drift = process.mean_velocity[:, None] * steps.unsqueeze(-1)
        matrices = (
            part.flatten(-2).contiguous() for part in (initial * (self.past is None), transition, noise)
        )
        return Grid(drift.unsqueeze(-1), restart.unsqueeze(-1), *matrices)

    @cached_property
    def normaliser(self) -> Tensor:
        """What the flat priors take from the log-likelihood (B,)."""
        restart = self.grid.restart
        return 0.5 * (restart > 0).sum(1).mul((math.tau * restart.amax(1)).log().nan_to_num(neginf=0.0)).sum(
            (1, 2)
        )

    @cached_property
    def owner(self) -> Tensor:
        """The sensor (B, K) whose reading counts at each knot, or −1."""
        if self.past is None:
            return self.knots.sensor
        return torch.nn.functional.pad(self.knots.sensor[:, 1:], (1, 0), value=-1)

    @cached_property
    @torch.enable_grad()
    def on_knots(self) -> tuple[Sensor, ...]:
        """The sensors of poses with a row for each knot, and none of them NaN. The others are as they were."""

        def spread(index: int, sensor: Sensor) -> Sensor:
            sensor = sensor.rows(self.knots.rows_of(index))
            is_absent = ~(self.knots.sensor == index).any(1)[:, None, None]
            return replace(
                sensor, readings=torch.where(is_absent, self.timeline.guess[:, :1], sensor.readings)
            )

        is_aligned = self.timeline.is_aligned and self.knots is self.timeline.knots
        first, *others = (
            spread(i, own) if own.noise and not is_aligned else own for i, own in enumerate(self.sensors)
        )
        return self.at_its_level(first, self.knots.times), *others

    def at_its_level(self, first: Sensor, times: Tensor) -> Sensor:
        """The first sensor, with the noise that it has at times (B, M)."""
        if self.process.noise_intensity is None or first.noise is None:
            return first
        covariance = self.process.white_noise(first.noise.covariance, times)
        return replace(first, noise=first.noise._replace(covariance=covariance))
