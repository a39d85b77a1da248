"""What the rows show of the logger and the clock, before any model of the motion."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..groups import Group
from ..inference import Sensor
from ..io.continuity import check_stamps
from ..io.objects import tangent_names
from .copies import without_copies
from .even_clock import PACKET
from .holds import held_rows
from .raw_rows import RawRows
from .restamping import restamp
from .rounding import dtype_resolution, dwelling_rows, resolution_of, rounding_variance, without_stairs


class Inspection(NamedTuple):
    #: The rows to fit, in their own order and shape. One that is no new reading is missing.
    sensor: Sensor
    #: The variance (..., dim) that rounding adds to each pose in the body frame, if there is any.
    least_noise: Tensor | None
    #: Plain values for the fit's report: "held", "restamped" and "rounding", each nested like the batch.
    #: The sentences under "notes" are printed in the summary.
    report: dict[str, Any]
    #: That of the poses, unless it would round the results by more than their error.
    dtype: torch.dtype


@dataclass
class _Findings:
    """Of one series."""

    held: list[int]
    restamped: dict[str, float] | None
    rounding: list[float]
    least_noise: np.ndarray
    dwelling: int
    needs_float64: bool


def inspect_rows(sensor: Sensor, dtype: torch.dtype = torch.float64) -> Inspection:
    """`dtype` is the one that the readings came in."""
    distinct = replace(sensor, readings=without_copies(sensor))
    if not sensor.likelihood.reads_poses:
        return Inspection(distinct, None, {}, dtype)
    group, batch = sensor.likelihood.group, sensor.times.shape[:-1]
    times, poses = (part.numpy(force=True).copy() for part in (distinct.times, distinct.readings))
    is_copy = (sensor.is_present & ~distinct.is_present).numpy(force=True)
    found = [_mend(group, times[k], poses[k], is_copy[k], dtype, k) for k in np.ndindex(*batch)]
    mended = replace(
        sensor,
        times=torch.from_numpy(times).to(sensor.times),
        readings=torch.from_numpy(poses).to(sensor.readings),
    )
    least_noise = sensor.readings.new_tensor(np.stack([own.least_noise for own in found])).view(*batch, -1)
    report = {
        name: _nested([getattr(own, name) for own in found], batch)
        for name in ("held", "restamped", "rounding")
    }
    return Inspection(
        mended,
        least_noise if least_noise.any() else None,
        report | {"notes": list(_notes(found, group))},
        torch.float64 if any(own.needs_float64 for own in found) else dtype,
    )


def describe_restamping(found: dict[str, float]) -> str:
    fault = f"came in packets of {found['packet']:.2g}" if found["packet"] >= PACKET else "jittered"
    return f"{fault}, and were put on an even clock of {found['rate']:.4g} Hz, by up to {found['most']:.2g} s"


def _mend(
    group: Group,
    times: np.ndarray,
    poses: np.ndarray,
    is_copy: np.ndarray,
    dtype: torch.dtype,
    series: tuple[int, ...],
) -> _Findings:
    """Changes one series' times (N,) and poses (N, width) in place."""

    def where(row: int) -> str:
        return f"Row {row}" + f" of series {', '.join(map(str, series))}" * bool(series)

    index = np.flatnonzero(~np.isnan(poses[:, 0]))
    is_tick = np.isfinite(times) & ~is_copy
    is_tick[: index[0]] = is_tick[index[-1] + 1 :] = False
    # Stamps that only stand still may be packets, which can be mended.
    if (np.diff(times[index]) < 0).any():
        check_stamps(times, poses, group, where)
        index = index[np.argsort(times[index], kind="stable")]
    rows = RawRows(group, index, times[index], poses[index])
    of_dtype = dtype_resolution(rows, dtype)
    resolution = np.maximum(resolution_of(rows), of_dtype)

    is_held = held_rows(rows, resolution)
    held = np.sort(rows.index[is_held])
    if len(held):
        rows, poses[held] = rows[~is_held], np.nan

    # A held row took a tick of the logger's clock, but none of a slower sensor's.
    ticks, restamped = np.flatnonzero(is_tick), None
    new = restamp(rows, times, ticks)
    if new is None and len(held):
        new = restamp(rows, times, np.setdiff1d(ticks, held))
    if new is not None:
        ticks, clock = new
        most = float(np.abs(clock.times - times[ticks]).max())
        restamped, times[ticks] = (
            {"rate": 1 / clock.period, "packet": clock.packet, "most": most},
            clock.times,
        )
        rows = rows[np.argsort(times[rows.index], kind="stable")]

    least_noise, dwelling = np.zeros(group.dim), rows.index[:0]
    if resolution.any():
        least_noise, dwelling = (
            rounding_variance(rows, resolution),
            rows.index[dwelling_rows(rows, resolution)],
        )
        poses[rows.index] = without_stairs(rows, resolution)
        poses[dwelling] = np.nan
    return _Findings(
        held.tolist(), restamped, resolution.tolist(), least_noise, len(dwelling), bool(of_dtype.any())
    )


def _nested(values: list[Any], batch: tuple[int, ...]) -> Any:
    if not batch:
        return values[0]
    size = len(values) // batch[0]
    return [_nested(values[start : start + size], batch[1:]) for start in range(0, len(values), size)]


def _notes(found: list[_Findings], group: Group) -> Iterator[str]:
    """A batch is told by the series that shows the most."""

    def among(count: int) -> str:
        return f" in {count} of {len(found)} series" * (len(found) > 1)

    if restamped := [own.restamped for own in found if own.restamped]:
        worst = max(restamped, key=lambda own: own["most"])
        yield f"The stamps{among(len(restamped))} {describe_restamping(worst)}."
    steps = np.array([own.rounding for own in found])
    if steps.any():
        named = zip(tangent_names(group), steps.max(0), strict=True)
        listed = ", ".join(f"{name} {step:.3g}" for name, step in named if step)
        yield f"The readings{among(steps.any(1).sum())} are rounded, which counts as noise. Steps: {listed}."
    if dwelling := sum(own.dwelling for own in found):
        yield f"{dwelling:,} rows only repeat a rounded value, and were left out."
    if any(own.needs_float64 for own in found):
        yield "The poses' dtype is too coarse for coordinates this large, so results are in float64."
