"""Time stamps: as float64 seconds for the model, and as exact text for the files."""

from __future__ import annotations

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from .hints import TIME_UNITS

MOST_POSES = 10_000_000
# The year 2255, which nanoseconds in an int64 still reach.
LATEST_SECOND = 9e9
# As microseconds, this would be the year 5138.
SURELY_NANOSECONDS = 1e17
_decimals = np.frompyfunc(Decimal, 1, 1)
_plain = np.frompyfunc(format, 2, 1)


@dataclass(frozen=True, eq=False)
class Stamps:
    """Times (N,), with what it takes to write them again without losing a digit.

    Attributes:
        seconds: float64. Dates count from 1970, and clock times from midnight.
        digits: The exact numbers as text, in `unit`.
        unit: One of `TIME_UNITS`.
        style: How they are written: as a number in `unit`, or as "date", "utc", "clock" or "hhmm".
        are_corrected: Whether they are better times for a file's own rows, whose other columns then still hold.
    """

    seconds: np.ndarray
    digits: np.ndarray
    unit: str = "s"
    style: str = "number"
    are_corrected: bool = False

    @classmethod
    def from_seconds(cls, seconds: np.ndarray) -> Stamps:
        return cls(seconds, seconds.astype(str).astype(object))

    @classmethod
    def from_nanoseconds(cls, counts: np.ndarray, style: str = "number") -> Stamps:
        return cls(to_seconds(counts), counts.astype(str).astype(object), "ns", style)

    def grid(self, rate: float, series: int = 1) -> Stamps:
        """Even stamps from the earliest to the latest, for `series` poses at each."""
        if not 0 < rate <= 1e9:
            raise ValueError(f"The rate is a positive number of poses a second, up to 1e9; got {rate:g}.")
        first, last = map(int, self.take([self.seconds.argmin(), self.seconds.argmax()]).text("ns"))
        span = (last - first) / 1e9
        # The slack keeps a last stamp that rounding left just short of the grid.
        count = int(span * rate + 1e-3) + 1
        if count * series > MOST_POSES:
            raise ValueError(
                f"{rate:g} Hz for {span:.6g} s makes {count * series:,} poses, and the limit is "
                f"{MOST_POSES:,}. Ask for a lower rate."
            )
        return Stamps.from_nanoseconds(first + np.rint(np.arange(count) * 1e9 / rate).astype(np.int64))

    def corrected(self, seconds: np.ndarray) -> Stamps:
        """The same rows at these times, to the microsecond."""
        counts = _decimals(self.text("ns")).astype(np.int64) // 1000
        counts += np.rint((seconds - self.seconds) * 1e6).astype(np.int64)
        return replace(Stamps.from_nanoseconds(1000 * counts, self.style), are_corrected=True)

    def take(self, rows: Any) -> Stamps:
        return replace(self, seconds=self.seconds[rows], digits=self.digits[rows])

    def text(self, unit: str, style: str = "number") -> np.ndarray:
        """The stamps as a file in this unit and style has them."""
        if style == "number":
            if unit == self.unit and self.style == style:
                return self.digits
            exact = _decimals(self.digits) * Decimal(1).scaleb(TIME_UNITS[self.unit] - TIME_UNITS[unit])
            is_whole = unit == "ns" or (unit != "s" and not (exact % 1).any())
            return _plain(exact, ".0f" if is_whole else "f")
        counts = _decimals(self.text("ns")).astype(np.int64)
        if style == "hhmm":
            hours, rest = np.divmod(counts, 3600 * 10**9)
            return np.char.mod("%.12g", 100 * hours + rest / 60e9).astype(object)
        dates = pd.Series(counts.astype("datetime64[ns]")).astype(str)
        if style == "clock":
            dates = dates.str[11:].replace("", "00:00:00")
        return (dates.str.replace(" ", "T") + ("Z" if style == "utc" else "")).to_numpy(object)


def to_seconds(nanoseconds: np.ndarray) -> np.ndarray:
    whole, part = np.divmod(nanoseconds, 10**9)
    return whole + part / 1e9
