"""Stamps that are written as dates or clock times."""

from __future__ import annotations

import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from .stamps import Stamps
from .table import Where, refuse


def from_dates(dates: pd.Series, zoned: bool = False) -> Stamps:
    style = "utc" if zoned or dates.dt.tz else "date"
    return Stamps.from_nanoseconds(pd.DatetimeIndex(dates).as_unit("ns").asi8, style)


def from_clock(counts: np.ndarray, where: Where, style: str) -> Stamps:
    back = np.diff(counts, prepend=counts[0]) < -12 * 3600 * 10**9
    refuse(back, where, lambda k: "the clock goes back past midnight. Give the stamps a date.")
    return Stamps.from_nanoseconds(counts, style)


def parse_dates(text: pd.Series, where: Where, date_format: str | None) -> Stamps:
    text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True) if date_format is None else text
    if date_format is None and text.iloc[:1].str.fullmatch(r"\d+:\d\d:\d\d(\.\d*)?").all():
        spans = pd.to_timedelta(text.where(text.str.count(":") == 2), errors="coerce")
        refuse(spans.isna().to_numpy(), where, lambda k: f"{text.iloc[k]!r} is not a clock time HH:MM:SS.")
        return from_clock(spans.to_numpy("timedelta64[ns]").view(np.int64), where, "clock")
    readings = {
        form: _read_dates(text, form) for form in ([date_format] if date_format else _formats(text.iloc[0]))
    }
    form, *others = sorted(readings, key=lambda form: readings[form].isna().sum())
    best, remedy = readings[form], "Give its format with --date-format, as Python's strptime takes it."
    refuse(best.isna().to_numpy(), where, lambda k: f"{text.iloc[k][:40]!r} is not a time or date. {remedy}")
    for other in others:
        if readings[other].notna().all() and (differs := (readings[other] != best).to_numpy()).any():
            raise ValueError(
                f"{where(int(differs.argmax()))}: {text.iloc[differs.argmax()]!r} may have the day or the month "
                f"first. Give --date-format {form!r} or --date-format {other!r}."
            )
    zoned = text.str.contains(r":\d\d[.\d]* ?(?:Z|UTC|GMT|[-+]\d\d:?\d*)$", case=False).to_numpy()
    refuse(zoned != zoned[0], where, lambda k: "some stamps have a time zone and some have none.")
    return from_dates(best.dt.tz_localize(None), bool(zoned[0]))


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
