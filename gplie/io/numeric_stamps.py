"""Stamps that are written as numbers: their unit, and the ways that loggers garble them."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pandas as pd

from .dates import from_clock
from .hints import TIME_UNITS
from .stamps import LATEST_SECOND, SURELY_NANOSECONDS, Stamps, to_seconds
from .table import Where, refuse, to_numbers

# Seconds since 1970, from the year 1995 on.
_EARLIEST_UNIX_TIME = 7.9e8
# No pose is logged at 10 kHz, so smaller steps than this are not microseconds.
_FEWEST_MICROSECONDS = 100
_COUNTER_BITS = (8, 16, 24, 32)


def parse_numbers(
    column: pd.Series,
    where: Where,
    unit: str | None,
    decimal: str,
    is_called_time: bool,
    may_count_frames: bool,
) -> Stamps:
    """With no unit, numbers are seconds where nothing else is likely."""
    digits = (column.str.replace(",", ".") if decimal == "," else column).to_numpy(object)
    try:
        values = digits.astype(np.float64)
    except ValueError:
        values = to_numbers(column, where, decimal)
        digits = values.astype(str).astype(object)
    refuse(~np.isfinite(values), where, lambda k: f"the time is {column.iloc[k]!r}, not a finite number.")
    if unit == "hhmm":
        hours, minutes = np.divmod(values, 100)
        bad = (values < 0) | (values > 2400) | (minutes >= 60)
        refuse(bad, where, lambda k: f"{digits[k]} is not a clock time HHMM.")
        return from_clock(np.rint((60 * hours + minutes) * 60e9).astype(np.int64), where, "hhmm")
    if unit == "date" or (unit is None and _may_be_days(values)):
        raise ValueError(
            f"{where(0)}: {digits[0]} may be a date, such as a spreadsheet's count of days. Save the column "
            "as dates, or give --date-format, or give --time-unit s if these are seconds."
        )
    digits, values = _with_leading_zeros(digits, values)
    if (unwrapped := unwrap(values)) is not values:
        digits, values = unwrapped.astype(np.int64).astype(str).astype(object), unwrapped
    if unit is None and np.median(np.abs(values)) >= SURELY_NANOSECONDS:
        unit = "ns"
    if unit is None and not are_likely_seconds(values, is_called_time):
        frames = " If they count frames, give their rate: --input-rate HZ."
        raise ValueError(
            f"{where(0)}: the stamps are whole numbers ({', '.join(map(str.strip, digits[:3]))}, …) with no unit. "
            f"Give --time-unit s, ms, us or ns.{frames * (may_count_frames and counts_frames(values))}"
        )
    unit = unit or "s"
    seconds = values / 10.0 ** -TIME_UNITS[unit]
    cause = "--time-unit says whether stamps are seconds (s), ms, us or nanoseconds (ns)."
    late = np.abs(seconds) > LATEST_SECOND
    refuse(late, where, lambda k: f"{digits[k]} is too large for a time in {unit}. {cause}")
    if unit == "ns":
        # Whole nanoseconds have more digits than float64, and would otherwise be rounded twice.
        with suppress(ValueError):
            seconds = to_seconds(digits.astype(np.int64))
    return Stamps(seconds, digits, unit)


def are_likely_seconds(values: np.ndarray, is_called_time: bool = False) -> bool:
    """Whole numbers may as well be frames or ticks since boot, unless they are Unix times or a 1 Hz `time`."""
    if not _are_whole(values) or len(steps := np.diff(np.unique(values))) < 2:
        return True
    if values.min() >= _EARLIEST_UNIX_TIME:
        # Microseconds at a round rate may step by multiples of 60 too, but then also of 1,000.
        by_minutes = _are_whole(steps / 60) and not _are_whole(steps / 1000)
        return by_minutes or bool(np.median(steps) < _FEWEST_MICROSECONDS)
    return is_called_time and bool(np.median(steps) < 2)


def counts_frames(values: np.ndarray) -> bool:
    return _are_whole(values) and bool(values.max() < _EARLIEST_UNIX_TIME) and 1 in np.diff(np.unique(values))


def unwrap(counts: np.ndarray) -> np.ndarray:
    """A counter without its overflows. Anything else comes back as it is."""
    steps = np.diff(counts)
    back = steps < 0
    if not back.any() or not _are_whole(counts):
        return counts
    period = next((2.0**bits for bits in _COUNTER_BITS if 2**bits > np.ptp(counts)), np.inf)
    # A counter that restarts also falls back, but not by nearly its whole range.
    if np.isinf(period) or (steps[back] + period > max(steps.max(), period / 256)).any():
        return counts
    return counts + period * np.r_[0, back.cumsum()]


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _with_leading_zeros(digits: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mends seconds and their fraction that were printed as two integers, as in 12.5000000 for 12.005."""
    is_joined = values.min() < 1e18 <= values.max()
    if not is_joined and (_are_whole(values) or ((values % 1 > 0) & (values % 1 < 0.09)).any()):
        return digits, values
    parts = pd.Series(digits).str.extract(r"^\s*(\d{10})(\d+)\s*$" if is_joined else r"^\s*(\d+)\.(\d+)\s*$")
    if parts[1].isna().any() or parts[1].str.match(r"0\d").any():
        return digits, values
    width = parts[1].str.len().max()
    if width not in (3, 6, 9):
        return digits, values
    mended = (parts[0] + "." * (not is_joined) + parts[1].str.zfill(width)).to_numpy(object)
    numbers = mended.astype(np.float64)
    steps, written = np.diff(numbers), np.diff(values)
    if not len(steps) or steps.min() < 0:
        return digits, values
    # Below 10 Hz the stamps need not step back, and only their evenness tells.
    is_more_even = len(steps) >= 10 and 4 * np.ptp(steps) < np.ptp(written)
    return (mended, numbers) if written.min() < 0 or is_more_even else (digits, values)


def _may_be_days(values: np.ndarray) -> bool:
    """Whether these look like a spreadsheet's dates from 2000 to 2050 more than like seconds."""
    if values.min() < 36526 or values.max() > 54789 or len(values) < 2:
        return False

    def are_whole(numbers: np.ndarray) -> bool:
        return bool((np.abs(numbers - np.rint(numbers)) < 0.01).all())

    return np.ptp(values) < 5e-5 * len(values) or (are_whole(values * 86400) and not are_whole(values * 1e4))
