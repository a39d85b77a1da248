"""Where a table's times come from: its stamps, a counter and a rate, or a file of times."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from .continuity import ROWS_TO_A_COARSE_STAMP
from .dates import from_dates, parse_dates
from .header import find_header
from .hints import TIME_UNITS, Hints
from .layout import TimeColumns, time_columns
from .numeric_stamps import counts_frames, parse_numbers, unwrap
from .stamps import LATEST_SECOND, Stamps
from .table import NUMBER, Table, Where, is_missing, is_value, read_text, refuse, to_numbers, without_grouping


@dataclass(frozen=True)
class Timing:
    """Stamps, and the `columns` or `files` that they came from. `counter` is the column that counts frames."""

    stamps: Stamps
    columns: tuple[int, ...] = ()
    counter: int | None = None
    files: tuple[Path, ...] = ()

    @property
    def counts_rows(self) -> bool:
        return not (self.columns or self.files)


def read_stamps(path: str | Path, time_unit: str | None = None, date_format: str | None = None) -> Stamps:
    """The stamps of a text file, such as a camera's: the column named as the time, or else the first."""
    return _read_stamps(Path(path), Hints(time_unit=time_unit, date_format=date_format))


def _read_stamps(path: Path, hints: Hints, poses: tuple[object, int] | None = None) -> Stamps:
    """`poses` has the name and the length of what the stamps are for."""
    table = Table.parse(path, read_text(path))
    names = find_header(table).names
    time = time_columns(names, hints, str(path))
    if "t" not in time.columns:
        if table.width in (12, 13) or (names and table.width > 1):
            raise ValueError(
                f"{path}: no column is named as the time. Call it t, or give a file of stamps alone."
            )
        time = TimeColumns({"t": 0}, hints.time_unit)
    cells, where = table.read(max(table.width, max(time.stamp_columns) + 1), ())
    if poses and poses[1] != len(cells):
        raise ValueError(f"{poses[0]} has {poses[1]} poses, but {path} has {len(cells)} times.")
    return parse_stamps(cells, time, where, hints.date_format, table.decimal, may_count_frames=False)


def times_file(path: Path) -> Path:
    """Where the times of a KITTI file are kept."""
    return path.with_name(f"{path.stem}_times.txt")


def find_timing(
    cells: pd.DataFrame,
    time: TimeColumns,
    hints: Hints,
    where: Where,
    decimal: str = ".",
    path: Path | None = None,
    stated_rate: float | None = None,
    first_frame: int | None = None,
) -> Timing:
    """`first_frame` is the frame at time 0, which by default is the earliest."""
    name, counter = path or "The DataFrame", time.columns.get("frame")
    is_told, lack = bool(hints.times or hints.input_rate), f"{name} has no time column"
    if "t" in time.columns:
        stamps = cells.iloc[:, time.stamp_columns]
        if fault := _why_not_times(stamps):
            lack = f"{where(0)}: {fault}"
        elif not is_told:
            return Timing(
                parse_stamps(cells, time, where, hints.date_format, decimal), tuple(time.stamp_columns)
            )
        elif stamps.shape[1] == 1 and not time.unit and counts_frames(_numbers(stamps.iloc[:, 0], decimal)):
            counter = time.columns["t"]
        elif len(stamps.drop_duplicates()) * ROWS_TO_A_COARSE_STAMP > len(stamps):
            remedy = f" If that column counts frames, add --columns frame={time.columns['t'] + 1}."
            may_count = (
                stamps.shape[1] == 1 and not time.unit and _is_counter(_numbers(stamps.iloc[:, 0], decimal))
            )
            raise ValueError(
                f"{name} has a time column, so it takes neither --times nor --input-rate.{remedy * may_count}"
            )
    rate = None if hints.times else hints.input_rate or stated_rate
    counts = None if counter is None else _numbers(cells.iloc[:, counter], decimal)
    if rate and counter is not None and counts is not None and _is_counter(counts):
        refuse(np.isnan(counts), where, lambda k: "the frame's number is missing.")
        counts = unwrap(counts)
        counts = counts - (counts.min() if first_frame is None else first_frame)
        return Timing(Stamps.from_seconds(counts / rate), (counter,), counter)
    if hints.input_rate and not hints.times:
        return Timing(Stamps.from_seconds(np.arange(len(cells)) / hints.input_rate))
    beside = [times_file(path), path.with_name("times.txt")] if path and "t" not in time.columns else []
    file = Path(hints.times) if hints.times else next((file for file in beside if file.is_file()), None)
    if file is None:
        raise ValueError(
            f"{lack}. Give --times FILE or --input-rate HZ, or name the column: --columns t=NAME."
        )
    own = Hints(time_unit=hints.time_unit, date_format=hints.date_format)
    return Timing(_read_stamps(file, own, (name, len(cells))), files=(file,))


def parse_stamps(
    cells: pd.DataFrame,
    time: TimeColumns,
    where: Where,
    date_format: str | None = None,
    decimal: str = ".",
    may_count_frames: bool = True,
) -> Stamps:
    """Reads numbers, dates or clock times, from one column or two."""
    column = cells.iloc[:, time.columns["t"]]
    if "nsec" in time.columns:
        whole, part = (
            to_numbers(cells.iloc[:, time.columns[role]], where, decimal) for role in ("t", "nsec")
        )
        part = part * 10 ** (9 + TIME_UNITS[time.fraction_unit])
        bad = ~(np.abs(whole) + part / 1e9 < LATEST_SECOND) | (whole % 1 != 0) | (part < 0) | (part > 1e9)
        refuse(bad, where, lambda k: "the time is not whole seconds and a fraction of one.")
        return Stamps.from_nanoseconds(whole.astype(np.int64) * 10**9 + part.astype(np.int64))
    if time.columns.get("date", time.columns["t"]) != time.columns["t"] and ":" in str(column.iloc[0])[:3]:
        column = (
            cells.iloc[:, time.columns["date"]].astype(str).str.strip() + " " + column.astype(str).str.strip()
        )
    refuse(column.isna().to_numpy(), where, lambda k: "the time is missing.")
    if column.dtype.kind == "M":
        return from_dates(column)
    if column.dtype.kind == "m":
        return Stamps.from_nanoseconds(column.to_numpy("timedelta64[ns]").view(np.int64), "clock")
    # In Python, floats that are called the time are seconds, as everywhere in gplie.
    unit = time.unit or ("s" if column.dtype.kind == "f" and time.is_called_time else None)
    if not isinstance(column.iloc[0], str):
        column = column.astype(str)
    ends = column.iloc[[0, -1]].str.strip()
    if not (plain := without_grouping(ends, decimal)).equals(ends):
        column = without_grouping(column.str.strip(), decimal)
    if date_format or not any(map(NUMBER.fullmatch, plain)):
        return parse_dates(column.str.strip(), where, date_format)
    return parse_numbers(column, where, unit, decimal, time.is_called_time, may_count_frames)


def _why_not_times(stamps: pd.DataFrame) -> str:
    first = stamps.iloc[:, 0]
    if is_missing(first.iloc[:1]).all() and is_missing(first).all():
        return "the time column is empty"
    stamp = str(first.iloc[0]).strip()
    if len(stamps) > 1 and stamps.iloc[0].equals(stamps.iloc[-1]) and is_value(stamp):
        return f"every stamp is {stamp}" * (len(stamps.drop_duplicates()) == 1)
    return ""


def _numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """A counter's values, with NaN for anything but a number."""
    text = without_grouping(column.map(str), decimal, is_whole=True)
    return pd.to_numeric(text.str.replace(decimal, "."), errors="coerce").to_numpy(np.float64)


def _is_counter(counts: np.ndarray) -> bool:
    """Columns with a counter's name also hold the names of coordinate frames, or a constant."""
    known = counts[np.isfinite(counts)]
    return len(known) > 0 and not (known % 1).any() and (len(counts) == 1 or bool(np.ptp(known)))
