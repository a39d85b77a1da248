"""Time stamps: as float64 seconds for the model, and as exact text for the files."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from .hints import TIME_UNITS
from .table import NUMBER, Where, refuse, to_numbers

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
        unit: "s", "ms", "us" or "ns".
        style: How they are written: as a number in `unit`, or as "date", "utc", "clock" or "hhmm".
    """

    seconds: np.ndarray
    digits: np.ndarray
    unit: str = "s"
    style: str = "number"

    @classmethod
    def from_seconds(cls, seconds: np.ndarray) -> Stamps:
        return cls(seconds, seconds.astype(str).astype(object))

    @classmethod
    def from_nanoseconds(cls, counts: np.ndarray, style: str = "number") -> Stamps:
        return cls(_seconds(counts), counts.astype(str).astype(object), "ns", style)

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

    def take(self, rows: Any) -> Stamps:
        return replace(self, seconds=self.seconds[rows], digits=self.digits[rows])

    def text(self, unit: str, style: str = "number") -> np.ndarray:
        """The stamps as a file in this unit and style has them."""
        if style == "number":
            if unit == self.unit and self.style == style:
                return self.digits
            exact = _decimals(self.digits) * Decimal(1).scaleb(TIME_UNITS[self.unit] - TIME_UNITS[unit])
            return _plain(exact, ".0f" if unit == "ns" else "f")
        counts = _decimals(self.text("ns")).astype(np.int64)
        if style == "hhmm":
            hours, rest = np.divmod(counts, 3600 * 10**9)
            return np.char.mod("%.12g", 100 * hours + rest / 60e9).astype(object)
        dates = pd.Series(counts.astype("datetime64[ns]")).astype(str)
        if style == "clock":
            dates = dates.str[11:].replace("", "00:00:00")
        return (dates.str.replace(" ", "T") + ("Z" if style == "utc" else "")).to_numpy(object)


def parse_stamps(
    column: pd.Series, where: Where, unit: str | None, date_format: str | None = None, decimal: str = "."
) -> Stamps:
    """Reads numbers in `unit`, dates or clock times. With no unit, numbers are seconds if they can be.

    The unit "date" says that numbers are not expected.
    """
    refuse(column.isna().to_numpy(), where, lambda k: "the time is missing.")
    if column.dtype.kind == "M":
        return _from_dates(column)
    if column.dtype.kind == "m":
        return Stamps.from_nanoseconds(column.to_numpy("timedelta64[ns]").view(np.int64), "clock")
    if not isinstance(column.iloc[0], str):
        column = column.astype(str)
    if date_format or not any(NUMBER.fullmatch(cell.strip()) for cell in column.iloc[[0, -1]]):
        return _parse_dates(column.str.strip(), where, date_format)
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
        return _from_clock(np.rint((60 * hours + minutes) * 60e9).astype(np.int64), where, "hhmm")
    if unit == "date" or (unit is None and _may_be_days(values)):
        raise ValueError(
            f"{where(0)}: {digits[0]} may be a date, such as a spreadsheet's count of days. Save the column "
            "as dates, or give --date-format, or give --time-unit s if these are seconds."
        )
    unit = unit or ("ns" if np.median(np.abs(values)) >= SURELY_NANOSECONDS else "s")
    seconds = values / 10.0 ** -TIME_UNITS[unit]
    cause = "--time-unit says whether stamps are seconds (s), ms, us or nanoseconds (ns)."
    late = np.abs(seconds) > LATEST_SECOND
    refuse(late, where, lambda k: f"{digits[k]} is too large for a time in {unit}. {cause}")
    if unit == "ns":
        # Whole nanoseconds have more digits than float64, and would otherwise be rounded twice.
        with suppress(ValueError):
            seconds = _seconds(digits.astype(np.int64))
    return Stamps(seconds, digits, unit)


def _seconds(nanoseconds: np.ndarray) -> np.ndarray:
    whole, part = np.divmod(nanoseconds, 10**9)
    return whole + part / 1e9


def _may_be_days(values: np.ndarray) -> bool:
    """Whether these look like a spreadsheet's dates from 2000 to 2050 more than like seconds."""
    if values.min() < 36526 or values.max() > 54789 or len(values) < 2:
        return False

    def are_whole(numbers: np.ndarray) -> bool:
        return bool((np.abs(numbers - np.rint(numbers)) < 0.01).all())

    return np.ptp(values) < 5e-5 * len(values) or (are_whole(values * 86400) and not are_whole(values * 1e4))


def _from_dates(dates: pd.Series, zoned: bool = False) -> Stamps:
    style = "utc" if zoned or dates.dt.tz else "date"
    return Stamps.from_nanoseconds(pd.DatetimeIndex(dates).as_unit("ns").asi8, style)


def _from_clock(counts: np.ndarray, where: Where, style: str) -> Stamps:
    back = np.diff(counts, prepend=counts[0]) < -12 * 3600 * 10**9
    refuse(back, where, lambda k: "the clock goes back past midnight. Give the stamps a date.")
    return Stamps.from_nanoseconds(counts, style)


def _parse_dates(text: pd.Series, where: Where, date_format: str | None) -> Stamps:
    text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True) if date_format is None else text
    if date_format is None and text.iloc[:1].str.fullmatch(r"\d+:\d\d:\d\d(\.\d*)?").all():
        spans = pd.to_timedelta(text.where(text.str.count(":") == 2), errors="coerce")
        refuse(spans.isna().to_numpy(), where, lambda k: f"{text.iloc[k]!r} is not a clock time HH:MM:SS.")
        return _from_clock(spans.to_numpy("timedelta64[ns]").view(np.int64), where, "clock")
    remedy = "Give --date-format, such as '%d/%m/%Y %H:%M:%S'."
    readings = [
        _read_dates(text, form) for form in ([date_format] if date_format else _formats(text.iloc[0]))
    ]
    best, *others = sorted(readings, key=lambda dates: dates.isna().sum())
    refuse(best.isna().to_numpy(), where, lambda k: f"{text.iloc[k][:40]!r} is not a time or date. {remedy}")
    for other in others:
        differs = (other != best).to_numpy() & other.notna().all()
        refuse(differs, where, lambda k: f"{text.iloc[k]!r} may have the day or the month first. {remedy}")
    zoned = text.str.contains(r":\d\d[.\d]* ?(?:Z|UTC|GMT|[-+]\d\d:?\d*)$", case=False).to_numpy()
    refuse(zoned != zoned[0], where, lambda k: "some stamps have a time zone and some have none.")
    return _from_dates(best.dt.tz_localize(None), bool(zoned[0]))


def _formats(example: str) -> list[str]:
    """The formats that a date may be in. One that starts with its year never has the day next."""
    with warnings.catch_warnings(action="ignore"):
        orders = (False,) if example[:4].isdigit() else (False, True)
        guesses = [guess_datetime_format(example, dayfirst=order) for order in orders]
    return ["ISO8601", *dict.fromkeys(form.replace(".%f", "") for form in guesses if form)]


def _read_dates(text: pd.Series, form: str) -> pd.Series:
    dates = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    # Loggers leave out a fraction of a second that is zero.
    if "%S" in form and "%f" not in form:
        with suppress(ValueError):
            fine = pd.to_datetime(text, format=form.replace("%S", "%S.%f"), errors="coerce", utc=True)
            dates = fine.dt.as_unit("ns").fillna(dates)
    # Outside these years nanoseconds do not fit in an int64.
    return dates.where(dates.dt.year.between(1678, 2261))
