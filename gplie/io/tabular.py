"""Trajectories from rows and columns: text tables and DataFrames."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from .continuity import check_stamps, separates_bodies
from .encoding import without_placeholders
from .hints import Hints
from .layout import Layout
from .names import is_label
from .schema import STANDARD, Schema, choose_body, table_schema
from .stamps import MOST_POSES, Stamps
from .table import Table, Where, refuse, to_numbers
from .timing import Timing, find_timing
from .trajectory import Source, Trajectory
from .vendors import recognise

# A full turn, as printed with two decimals.
_MOST_RADIANS = math.tau + 0.01
FEWEST_POSES = 3


@dataclass(frozen=True, eq=False)
class TableSource(Source):
    """`cells` holds the columns as read.

    Attributes:
        layouts: Each body's columns. Where rows take turns between bodies, there is one for all.
        values: For each layout, the pose's numbers in the order of its encoding.
        owners: Where rows take turns between bodies, the body of each row.
    """

    table: Table
    schema: Schema
    layouts: list[Layout]
    timing: Timing
    cells: pd.DataFrame
    values: list[np.ndarray]
    owners: np.ndarray | None

    @property
    def pose_columns(self) -> list[int]:
        return [k for layout in self.layouts for k in layout.pose]

    @property
    def other_columns(self) -> list[int]:
        used = {*self.pose_columns, *self.timing.columns, *self.layouts[0].time.stamp_columns}
        return [k for k in self.cells if k not in used]

    def text(self, column: int) -> np.ndarray:
        cells = self.cells[column]
        return np.where(cells.isna(), "", cells.astype(str).to_numpy(object))

    def name(self, column: int) -> str:
        """A column's name in the header, or else its role or number."""
        if column < len(self.schema.header.names):
            return self.schema.header.names[column]
        layout = self.layouts[0]
        roles = dict(zip(layout.pose, layout.roles, strict=True))
        roles |= {k: role for role, k in layout.time.columns.items()}
        return roles.get(column, f"column{column + 1}")


def read_table(path: Path, text: str, hints: Hints) -> Trajectory:
    export = None if hints.input_format else recognise(path, text)
    table, schema = export or (table := Table.parse(path, text), table_schema(table, hints))
    layouts = schema.layouts(hints, str(path))
    first, *others = layouts.values()
    numeric = [k for layout in layouts.values() for k in layout.pose]
    cells, where = table.read(len(schema.meanings), numeric)
    is_tum = table.separator == " " and [first.time.columns.get("t"), *first.pose] == list(range(8))
    if schema.format == "csv" and is_tum and first.roles == STANDARD["tum"][1:] and not others:
        schema = replace(schema, format="tum")
    return decode_table(cells, schema, layouts, hints, where, replace(table, body=""))


def decode_table(
    cells: pd.DataFrame,
    schema: Schema,
    layouts: Mapping[str, Layout],
    hints: Hints,
    where: Where,
    table: Table | None = None,
) -> Trajectory:
    """Several bodies become a batch, whether each has its own columns or its own rows."""
    path, decimal, rate = (
        (table.path, table.decimal, schema.stated_rate(table.preamble)) if table else (None, ".", None)
    )
    labels = [k for k, name in enumerate(schema.meanings) if is_label(name)] if len(layouts) == 1 else []
    if hints.body is not None and not any(layouts):
        cells, where = _rows_of(hints.body, cells, labels, where, str(path or "The DataFrame"))
    bodies = {body: decode_poses(cells, layout, hints, where, decimal) for body, layout in layouts.items()}
    # Trackers export every body of a scene, even one that never came into view for long enough to have a path.
    bodies = {
        body: own for body, own in bodies.items() if own[0][:, 0].isfinite().sum() >= FEWEST_POSES
    } or bodies
    decoded, settled, values = map(list, zip(*bodies.values(), strict=True))
    group, names = settled[0].encoding.group, tuple(bodies) if len(bodies) > 1 else ()
    poses = torch.stack(decoded).numpy() if names else decoded[0].numpy()
    timing = find_timing(cells, settled[0].time, hints, where, decimal, path, rate, schema.first_frame)
    owners = None
    for column in labels:
        codes, found = pd.factorize(cells.iloc[:, column].fillna("").astype(str).str.strip(' "'))
        if separates_bodies(codes, timing.stamps.seconds, poses, group):
            owners, names, poses = codes, tuple(found), spread_rows(poses, codes, where)
            if timing.counts_rows and hints.input_rate:
                ranks = pd.Series(codes).groupby(codes).cumcount().to_numpy()
                timing = Timing(Stamps.from_seconds(ranks / hints.input_rate))
            break
    stamps = timing.stamps
    check_stamps(stamps.seconds, poses, group, where)
    source = None
    if table is not None:
        files = (table.path, *timing.files)
        source = TableSource(
            schema.format, files, stamps, table, schema, settled, timing, cells, values, owners
        )
    return Trajectory(
        torch.tensor(stamps.seconds),
        torch.from_numpy(poses),
        group,
        names=names,
        stamps=stamps,
        source=source,
    )


def decode_poses(
    cells: pd.DataFrame, layout: Layout, hints: Hints, where: Where, decimal: str = "."
) -> tuple[torch.Tensor, Layout, np.ndarray]:
    """The poses, the layout with its angle unit settled, and the numbers that the poses came from."""
    encoding = layout.encoding
    # Column by column in memory, which is several times faster to search along rows this short.
    values = np.stack([to_numbers(cells.iloc[:, k], where, decimal) for k in layout.pose]).T
    values = without_placeholders(values, encoding, hints.missing)
    if encoding.has_angles:
        if layout.angle_unit is None:
            large = (np.abs(values[:, encoding.positions :]) > _MOST_RADIANS).any(1)
            cause = (
                "an angle is beyond 2π, so it may be in degrees. Give --angle-unit deg or --angle-unit rad."
            )
            refuse(large, where, lambda k: cause)
        encoding = replace(encoding, degrees=layout.angle_unit == "deg")
    return torch.from_numpy(encoding.decode(values, where)), replace(layout, encoding=encoding), values


def spread_rows(poses: np.ndarray, owners: np.ndarray, where: Where) -> np.ndarray:
    """A batch (bodies, N, width) in which each body is missing on the others' rows."""
    count = owners.max() + 1
    if count * len(poses) > MOST_POSES:
        raise ValueError(
            f"{where(0)}: {count:,} bodies over {len(poses):,} rows pass the limit of {MOST_POSES:,} poses. "
            "Choose one with --body NAME."
        )
    return np.where((owners == np.arange(count)[:, None])[..., None], poses, np.nan)


def _rows_of(
    body: str, cells: pd.DataFrame, labels: list[int], where: Where, source: str
) -> tuple[pd.DataFrame, Where]:
    if not labels:
        raise ValueError(f"{source} names no bodies, so it takes no --body.")
    text = cells.iloc[:, labels].fillna("").astype(str).apply(lambda column: column.str.strip(' "'))
    body = choose_body(list(pd.unique(text.to_numpy().ravel("F"))), body, source)
    rows = np.flatnonzero((text == body).any(axis=1))
    return cells.iloc[rows], lambda k: where(int(rows[k]))
