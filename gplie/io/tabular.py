"""Trajectories from rows and columns: TUM, KITTI, EuRoC and CSV files, and DataFrames."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from .hints import Hints
from .layout import Header, Layout, find_header, table_layout, time_columns
from .stamps import LATEST_SECOND, Stamps, parse_stamps
from .table import Table, Where, read_text, refuse, to_numbers
from .trajectory import Source, Trajectory

# A full turn, as printed with two decimals.
_MOST_RADIANS = math.tau + 0.01


@dataclass(frozen=True, eq=False)
class TableSource(Source):
    """`cells` holds the columns as read, and `values` the pose's numbers in the order of the encoding."""

    table: Table
    header: Header
    layout: Layout
    cells: pd.DataFrame
    values: np.ndarray

    @property
    def other_columns(self) -> list[int]:
        return [k for k in self.cells if k not in (*self.layout.pose, *self.layout.time.values())]

    def text(self, column: int) -> np.ndarray:
        return self.cells[column].fillna("").to_numpy(object)

    def name(self, column: int) -> str:
        """A column's name in the header, or else its role or number."""
        if column < len(self.header.names):
            return self.header.names[column]
        roles = dict(zip(self.layout.pose, self.layout.roles, strict=True))
        roles |= {k: role for role, k in self.layout.time.items()}
        return roles.get(column, f"column{column + 1}")


def read_table(path: Path, text: str, hints: Hints) -> Trajectory:
    table = Table.parse(path, text)
    header = find_header(table)
    layout, width, form = table_layout(table, header, hints)
    cells, where = table.read(width, layout.pose)
    poses, layout, values = decode_poses(cells, layout, hints, where, table.decimal)
    stamps, files = find_stamps(cells, layout, hints, where, table.decimal, path)
    source = TableSource(form, (path, *files), stamps, replace(table, body=""), header, layout, cells, values)
    return Trajectory(
        torch.tensor(stamps.seconds), poses, layout.encoding.group, stamps=stamps, source=source
    )


def read_stamps(path: str | Path, time_unit: str | None = None, date_format: str | None = None) -> Stamps:
    """The stamps of a text file, such as a camera's: the column named as the time, or else the first."""
    path, hints = Path(path), Hints(time_unit=time_unit, date_format=date_format)
    table = Table.parse(path, read_text(path))
    names = find_header(table).names
    time, unit = time_columns(names, hints, str(path))
    if not time and (table.width in (12, 13) or (names and table.width > 1)):
        raise ValueError(
            f"{path}: no column is named as the time. Call it t, or give a file of stamps alone."
        )
    cells, where = table.read(max([table.width, *(k + 1 for k in time.values())]), ())
    return _stamps(cells, time or {"t": 0}, unit, hints, where, table.decimal)


def decode_poses(
    cells: pd.DataFrame, layout: Layout, hints: Hints, where: Where, decimal: str = "."
) -> tuple[torch.Tensor, Layout, np.ndarray]:
    """The poses, the layout with its angle unit settled, and the numbers that the poses came from."""
    values = np.stack([to_numbers(cells.iloc[:, k], where, decimal) for k in layout.pose], 1)
    if hints.missing is not None:
        values[values == hints.missing] = np.nan
    encoding = layout.encoding
    if encoding.has_angles:
        if layout.angle_unit is None:
            large = (np.abs(values[:, encoding.positions :]) > _MOST_RADIANS).any(1)
            cause = (
                "an angle is beyond 2π, so it may be in degrees. Give --angle-unit deg or --angle-unit rad."
            )
            refuse(large, where, lambda k: cause)
        encoding = replace(encoding, degrees=layout.angle_unit == "deg")
    return torch.from_numpy(encoding.decode(values, where)), replace(layout, encoding=encoding), values


def find_stamps(
    cells: pd.DataFrame, layout: Layout, hints: Hints, where: Where, decimal: str, path: Path | None
) -> tuple[Stamps, tuple[Path, ...]]:
    """The stamps from the table, a rate or a file of times, and that file."""
    name = path or "The DataFrame"
    if layout.time and (hints.times or hints.input_rate):
        raise ValueError(f"{name} has a time column, so it takes neither --times nor --input-rate.")
    if layout.time:
        return _stamps(cells, layout.time, layout.time_unit, hints, where, decimal), ()
    if hints.input_rate and not hints.times:
        return Stamps.from_seconds(np.arange(len(cells)) / hints.input_rate), ()
    beside = [times_file(path), path.with_name("times.txt")] if path else []
    file = Path(hints.times) if hints.times else next((file for file in beside if file.is_file()), None)
    if file is None:
        raise ValueError(
            f"{name} has no time column. Give --times FILE or --input-rate HZ, or name one: --columns t=NAME."
        )
    stamps = read_stamps(file, hints.time_unit, hints.date_format)
    if len(stamps.seconds) != len(cells):
        raise ValueError(f"{name} has {len(cells)} poses, but {file} has {len(stamps.seconds)} times.")
    return stamps, (file,)


def times_file(path: Path) -> Path:
    """Where the times of a KITTI file are kept."""
    return path.with_name(f"{path.stem}_times.txt")


def _stamps(
    cells: pd.DataFrame, time: Mapping[str, int], unit: str | None, hints: Hints, where: Where, decimal: str
) -> Stamps:
    column = cells.iloc[:, time["t"]]
    if "nsec" in time:
        whole, part = (to_numbers(cells.iloc[:, time[role]], where) for role in ("t", "nsec"))
        refuse(
            ~(np.abs(whole) + part / 1e9 < LATEST_SECOND) | (whole % 1 != 0),
            where,
            lambda k: "the time is not valid.",
        )
        return Stamps.from_nanoseconds(whole.astype(np.int64) * 10**9 + part.astype(np.int64))
    if time.get("date", time["t"]) != time["t"] and ":" in str(column.iloc[0])[:3]:
        column = cells.iloc[:, time["date"]].astype(str).str.strip() + " " + column.str.strip()
    return parse_stamps(column, where, unit, hints.date_format, decimal)
