"""Turns users' time stamps into float64 seconds since the first observation, losing nothing."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Seconds since 1970 stay far below this. Milliseconds, and anything finer, are far above it.
_LATEST_SECOND = 1e11


def as_ticks(times: Any, unit: str | None) -> tuple[Tensor, int]:
    """The stamps in their own dtype, and how many of their ticks make a second."""
    if unit is not None and unit not in _TICKS_A_SECOND:
        raise ValueError(f"time_unit must be one of {', '.join(_TICKS_A_SECOND)}, got {unit!r}.")
    if not isinstance(times, Tensor):
        if isinstance(getattr(times, "dtype", None), pd.DatetimeTZDtype):
            times = pd.DatetimeIndex(times).tz_convert(None)
        array = np.asarray(times)
        if array.dtype == object:
            array = _typed(array.ravel()).reshape(array.shape)
        if array.dtype.kind in "mM":
            if np.isnat(array).any():
                raise ValueError("times has a missing date (NaT).")
            # Dates keep their own resolution, since nanoseconds reach only from 1678 to 2261.
            unit = next(u for u in _TICKS_A_SECOND if u == "ns" or _resolves(u, array.dtype))
            array = array.astype(f"{array.dtype.kind}8[{unit}]").view(np.int64)
        if array.dtype.kind not in "iuf":
            raise ValueError(f"times must be numbers or dates, got {array.dtype}.")
        times = torch.as_tensor(
            np.array(array, dtype=None if array.dtype.kind == "f" else np.int64), device="cpu"
        )
    if unit is None and (times.abs() > _LATEST_SECOND).any() and times.isfinite().all():
        raise ValueError(
            f"times reach {times.abs().max():.3g}, too much for seconds. If they are nanoseconds, microseconds "
            'or milliseconds, pass time_unit="ns", "us" or "ms".'
        )
    return times, _TICKS_A_SECOND[unit or "s"]


def _resolves(unit: str, dtype: np.dtype) -> bool:
    return np.can_cast(dtype, f"{dtype.kind}8[{unit}]")


def _typed(objects: np.ndarray) -> np.ndarray:
    """Numbers, durations or dates, from the objects that a table of mixed columns gives."""
    kind = pd.api.types.infer_dtype(objects)
    if kind.startswith("timedelta"):
        return pd.to_timedelta(objects).to_numpy()
    if not kind.startswith("date"):
        with suppress(ValueError, TypeError):
            return pd.to_numeric(objects)
        if kind != "string":
            raise ValueError(f"times must be all numbers or all dates, got {kind} objects.")
    return pd.to_datetime(objects, utc=True).tz_convert(None).to_numpy()


@dataclass(frozen=True)
class Clock:
    """A whole number of seconds that is taken off every stamp, and the unit of plain numbers."""

    origin: int
    unit: str | None

    @classmethod
    def starting_at(cls, times: Any, unit: str | None) -> Clock:
        stamps, ticks = as_ticks(times, unit)
        # A float64 stamp has nothing to gain, since the difference of two is exact already.
        if stamps.is_floating_point() and ticks == 1:
            return cls(0, unit)
        known = stamps[stamps.isfinite()]
        return cls(0 if not len(known) else int(known.min()) // ticks, unit)

    def seconds(self, times: Any) -> Tensor:
        return self.since_origin(*as_ticks(times, self.unit))

    def second(self, time: Any, most_axes: int = 0) -> float | None:
        """The same for one plain number that needs no check, in far less time. For anything else, None."""
        if type(time) is Tensor or type(time) is np.ndarray:
            is_plain = time.ndim <= most_axes and math.prod(time.shape) == 1 and time.itemsize == 8
            time = time.item() if is_plain and getattr(time.dtype, "kind", "f") in "if" else None
        elif most_axes and type(time) is list and len(time) == 1:
            time = time[0]
        ticks = _TICKS_A_SECOND[self.unit or "s"]
        if isinstance(time, float):
            return float(time - self.origin * ticks) / ticks if abs(time) < _LATEST_SECOND * ticks else None
        if isinstance(time, int | np.signedinteger) and abs(int(time)) < _LATEST_SECOND * ticks:
            return (int(time) - self.origin * ticks) / ticks
        return None

    def since_origin(self, stamps: Tensor, ticks: int) -> Tensor:
        if stamps.is_floating_point():
            return (stamps.double() - float(self.origin * ticks)) / ticks
        # Whole seconds first: a difference in nanoseconds overflows at 292 years.
        whole, part = stamps.long() // ticks - self.origin, stamps.long() % ticks
        return (whole.double() * ticks + part) / ticks

    def stamps(self, seconds: Tensor) -> Tensor:
        """Numbers that `seconds` turns into these. Nanoseconds are integers, since float64 cannot hold them."""
        ticks = _TICKS_A_SECOND[self.unit or "s"]
        if self.unit == "ns":
            whole = seconds.floor()
            return (whole.long() + self.origin) * ticks + ((seconds - whole) * ticks).round().long()
        return (seconds + self.origin) * ticks
