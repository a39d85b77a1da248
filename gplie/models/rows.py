"""Every sensor's rows: those given at once, those streamed since, and those that a graph leads to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..inference import Sensor
from .clock import Clock
from .inputs import read_sensor


class Streamed(NamedTuple):
    """One update, as arrays or numbers: seconds (B,), a reading (B, width), and a guess at its pose if it is none."""

    sensor: int
    time: Any
    reading: np.ndarray
    guess: np.ndarray | None = None


class SensorRows:
    """`held` is a new tuple whenever any value in it has changed. Its sensors have no graph and no likelihood."""

    def __init__(self, clock: Clock, sensors: Sequence[Sensor]) -> None:
        self.clock, self.held = clock, tuple(map(_bare, sensors))
        #: Updates that are not in `held` yet, and their batch shape.
        self.streamed: list[Streamed] = []
        self.batch = torch.Size()
        self._earlier_changes = 0
        #: The user's own times and readings, of each sensor for which one of them requires a gradient.
        self.sources: dict[int, tuple[Any, Any]] = {}

    @property
    def changes(self) -> int:
        """How often rows have been added or replaced."""
        return self._earlier_changes + len(self.streamed)

    def put(self, index: int, sensor: Sensor, times: Any, values: Any) -> None:
        self.held = (*self.held[:index], _bare(sensor), *self.held[index + 1 :])
        self._earlier_changes += 1
        self.sources.pop(index, None)
        if any(isinstance(part, Tensor) and part.requires_grad for part in (times, values)):
            self.sources[index] = times, values

    def current(self, likelihoods: Sequence[Any]) -> tuple[Sensor, ...]:
        """With the likelihoods, the streamed rows, and any graph. An optimiser may have moved a source."""
        if self.streamed:
            self._absorb(likelihoods)
        sensors = [
            replace(own, likelihood=likelihood)
            for own, likelihood in zip(self.held, likelihoods, strict=False)
        ]
        for index, source in self.sources.items():
            old = sensors[index]
            new = read_sensor(*source, old.likelihood, self.clock, old.times.device)
            later = slice(new.times.shape[-1], None)
            new = _joined(new, old.times[..., later], old.readings[..., later, :])
            sensors[index] = new = replace(new, initial_path=old.initial_path)
            if not same_rows(new, old):
                self.held = (*self.held[:index], _bare(new), *self.held[index + 1 :])
        return tuple(sensors)

    def move_to(self, device: torch.device) -> None:
        self.held = tuple(own.map(lambda part: part.to(device)) for own in self.held)

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the values. It has no part in the original's graph."""
        return {**self.__dict__, "sources": {}}

    @torch.inference_mode(False)
    def _absorb(self, likelihoods: Sequence[Any]) -> None:
        held = list(self.held)
        for index in {row.sensor for row in self.streamed}:
            rows, own, likelihood = (
                [row for row in self.streamed if row.sensor == index],
                held[index],
                likelihoods[index],
            )

            def stacked(arrays: list[Any], like: Tensor = own.times) -> Tensor:
                return torch.from_numpy(np.stack(arrays, -2)).to(like).view(*self.batch, len(arrays), -1)

            count = self.batch.numel()
            times = stacked([np.broadcast_to(row.time, count)[:, None] for row in rows])[..., 0]
            readings = stacked([row.reading.reshape(count, -1) for row in rows])
            held[index] = joined = _joined(
                own, times, likelihood.clean(readings) if likelihood.reads_poses else readings
            )
            if own.initial_path is not None:
                guesses = stacked(
                    [(r.reading if r.guess is None else r.guess).reshape(count, -1) for r in rows]
                )
                known = own.initial_path.expand(*self.batch, -1, -1)
                held[index] = replace(
                    joined, initial_path=torch.cat([known, likelihood.group.normalize(guesses)], -2)
                )
        self.held, self._earlier_changes, self.streamed = tuple(held), self.changes, []


def same_rows(first: Sensor, second: Sensor) -> bool:
    """Whether the two hold the same rows, but for the rounding of quaternions that are normalised again."""
    if first.readings.shape != second.readings.shape:
        return False
    pairs = (first.times, second.times, 0.0), (first.readings, second.readings, 1e-15)
    return all(torch.allclose(a, b, rtol=tolerance, atol=0, equal_nan=True) for a, b, tolerance in pairs)


def _bare(sensor: Sensor) -> Sensor:
    return Sensor(sensor.times.detach(), sensor.readings.detach(), None, sensor.initial_path)


def _joined(sensor: Sensor, times: Tensor, readings: Tensor) -> Sensor:
    batch = times.shape[:-1]
    times = torch.cat([sensor.times.expand(*batch, -1), times], -1)
    return replace(
        sensor, times=times, readings=torch.cat([sensor.readings.expand(*batch, -1, -1), readings], -2)
    )
