"""What a model has observed, and what has been worked out from that for as long as it holds."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import broadcast
from ..compiled.derivatives import Results, graph_on_demand
from ..inference import ConvergenceError, Problem, Sensor, Solution, Stream, Timeline, WarmSolver, solve
from .assembly import Prior, assemble
from .clock import Clock
from .rows import SensorRows, Streamed, same_rows
from .snapshot import Snapshot

_TIMES_FOR_A_SCALE = 64


#: A module with a method `problem`.
Model = Any


class Record:
    """Each public method takes `lock`, or is called with it held."""

    def __init__(self, clock: Clock, sensors: Sequence[Sensor]) -> None:
        self.clock, self._rows = clock, SensorRows(clock, sensors)
        self.lock = threading.RLock()
        self.forget()

    def forget(self) -> None:
        """Drops all that was worked out."""
        with self.lock:
            self.solver = WarmSolver()
            self._timeline: tuple[tuple[Any, ...], Timeline] | None = None
            #: The tensors that a training loop passes for the model's own data, which need not be checked each time.
            self._own_input: tuple[Tensor, Tensor] | None = None
            self._snapshot: Snapshot | None = None
            self._whole: Solution | None = None
            self._stream: Stream | None = None

    def sensors(self, likelihoods: Sequence[Any]) -> tuple[Sensor, ...]:
        with self.lock:
            return self._rows.current(likelihoods)

    @property
    def early_times(self) -> Tensor:
        return self._rows.held[0].times.flatten()[:_TIMES_FOR_A_SCALE]

    def put(self, index: int, sensor: Sensor, times: Any, values: Any) -> None:
        self._rows.put(index, sensor, times, values)
        self.forget()

    def move_to(self, device: torch.device) -> None:
        with self.lock:
            self._rows.move_to(device)
            self.forget()

    def problem(self, prior: Prior, sensors: Sequence[Sensor], is_own: bool = True) -> Problem:
        """`is_own` says that the sensors have the values of the record's."""
        if not is_own:
            return assemble(prior, sensors)
        with self.lock:
            key = self._rows.held, prior.group, *(sensor.likelihood for sensor in sensors)
            known_key, known = self._timeline or ((), None)
            is_same = len(key) == len(known_key) and all(a is b for a, b in zip(key, known_key, strict=True))
            problem = assemble(prior, sensors, known if is_same else None)
            if problem.timeline is not known:
                self._timeline, self.solver, self._own_input = (key, problem.timeline), WarmSolver(), None
            return problem

    def is_own_input(self, times: Any, values: Any) -> bool:
        is_plain = not (self._rows.streamed or 0 in self._rows.sources)
        return is_plain and self._own_input is not None and _same_bits((times, values), self._own_input)

    def standing_in(
        self, given: Sensor, likelihoods: Sequence[Any], times: Any, values: Any
    ) -> tuple[tuple[Sensor, ...], bool]:
        """The sensors with `given` for the first, and whether it has the first's values."""
        first, *others = self.sensors(likelihoods)
        is_own = same_rows(given, first)
        if is_own and self._timeline and _same_bits((times, values), (times, values)):
            self._own_input = times.clone(), values.clone()
        fits = first.initial_path is not None and first.times.shape[-1] == given.times.shape[-1]
        return (replace(given, initial_path=first.initial_path if fits else None), *others), is_own

    def solution(self, model: Model, seconds: Tensor, keeps_graph: bool) -> Solution:
        """One that can answer for these times."""
        with self.lock:
            needs_graph = self._refresh(model).leaves and keeps_graph
            with torch.inference_mode(False), torch.no_grad():
                stream = self._stream
                is_recent = stream and not needs_graph and seconds.numel() and stream.accepts(seconds.min())
                if stream and is_recent and self._whole is None:
                    return stream.solution(stream.count)
                whole = self._solve(model)
            return whole.with_graph(model.problem()) if needs_graph else whole

    def with_late_graph(
        self, model: Model, compute: Callable[[bool], Results], inputs: Sequence[Tensor]
    ) -> Results:
        """`compute(False)`, with the gradients of `compute(True)`, which is called only in a backward pass."""
        with self.lock, torch.no_grad():
            results, snapshot = compute(False), self._refresh(model)
            changes = self._rows.changes

        def again() -> Results:
            if not (snapshot.is_current(model) and self._rows.changes == changes):
                raise RuntimeError(
                    "The model or its data changed between gplie's result and its backward pass."
                )
            return compute(True)

        return graph_on_demand("a relative motion", results, again, *inputs, *snapshot.leaves)

    def take(self, sensor: int, time: Any, pose: Any) -> bool:
        """Streams a pose that the compiled filter can check and take in as it comes."""
        stream = self._stream
        if stream is None or sensor not in stream.sensors or (seconds := self.clock.second(time)) is None:
            return False
        if type(pose) is Tensor and pose.is_cpu and pose.dtype in (torch.float64, torch.float32):
            pose = pose.numpy(force=True)
        if type(pose) is not np.ndarray or pose.shape != stream.shape or pose.dtype.kind != "f":
            return False
        if not stream.take(sensor, seconds, pose):
            return False
        self._rows.streamed.append(Streamed(sensor, seconds, pose.astype(float)))
        self._whole = None
        return True

    def advance(self, model: Model, sensor: int, row: Sensor) -> None:
        """Streams any checked row (..., 1, width). One that is too late for the window closes it."""
        stream = self._stream or self._open(model)
        batch = stream.batch
        if sensor not in stream.sensors:
            raise ValueError(
                f"update cannot add a row to sensor {sensor}: its likelihood has values for each row."
            )
        if broadcast(model=batch, pose=row.times.shape[:-1]) != batch:
            given = (*row.readings.shape[:-2], row.readings.shape[-1])
            raise ValueError(f"Expected a pose for each series of {tuple(batch)}, got {given}.")
        row, guess = row.flat(batch, None), None
        seconds, reading = row.times[:, 0].numpy(force=True), row.readings[:, 0].numpy(force=True)
        if not stream.take(sensor, seconds, reading):
            self._stream = None
            # If the window cannot be solved, the next query meets the same failure on the whole series.
            with suppress(ConvergenceError):
                if stream.accepts(row.times):
                    self._stream, guess = stream.advance(sensor, row.times, row.readings)
            if guess is None and self._rows.held[sensor].initial_path is not None:
                guess = self._solve(model).at(row.times.nan_to_num(0.0)).sensed(stream.frame, sensor)
        self._rows.streamed.append(
            Streamed(sensor, seconds, reading, None if guess is None else guess.numpy(force=True))
        )
        self._whole = None

    def newest(self, model: Model, time: Any) -> tuple[Any, ...] | None:
        """What `LiePosterior.of_newest` takes, for one time at or just after a stream's newest."""
        with self.lock:
            stream, snapshot = self._stream, self._snapshot
            if (
                stream is None
                or snapshot is None
                or (seconds := self.clock.second(time, most_axes=1)) is None
            ):
                return None
            found = stream.ahead(seconds) if snapshot.is_current(model) else None
            return found and (
                seconds,
                stream.batch,
                stream.frame,
                found,
                partial(stream.solution, stream.count),
            )

    def _open(self, model: Model) -> Stream:
        self._refresh(model)
        whole = self._solve(model)
        self._rows.batch, sensors = whole.problem.sensors[0].batch, whole.problem.sensors
        rows = (
            own.likelihood.extent(held.times.shape).rows
            for own, held in zip(sensors, self._rows.held, strict=True)
        )
        if not (streamable := tuple(index for index, count in enumerate(rows) if count == 1)):
            raise ValueError("update needs a sensor whose likelihood has the same values for all rows.")
        self._stream = Stream(whole, streamable)
        return self._stream

    def _solve(self, model: Model) -> Solution:
        self._whole = self._whole or solve(model.problem())
        return self._whole

    def _refresh(self, model: Any) -> Snapshot:
        """Drops the solutions if the model has changed since they were found."""
        if self._snapshot is None or not self._snapshot.is_current(model):
            sources = (
                part for pair in self._rows.sources.values() for part in pair if isinstance(part, Tensor)
            )
            self._snapshot, self._whole, self._stream = Snapshot(model, sources), None, None
        return self._snapshot

    def __getstate__(self) -> SensorRows:
        return self._rows

    def __setstate__(self, rows: SensorRows) -> None:
        self.clock, self._rows, self.lock = rows.clock, rows, threading.RLock()
        self.forget()


def _same_bits(given: Sequence[Any], known: Sequence[Any]) -> bool:
    """Whether all are tensors that need no gradient, each equal to its counterpart, NaN included."""

    def bits(tensor: Tensor) -> Tensor:
        return tensor.view({8: torch.int64, 4: torch.int32}.get(tensor.element_size(), tensor.dtype))

    return all(
        isinstance(a, Tensor)
        and not a.requires_grad
        and (a.dtype, a.device) == (b.dtype, b.device)
        and bits(a).equal(bits(b))
        for a, b in zip(given, known, strict=True)
    )
