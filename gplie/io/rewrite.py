"""Lays a trajectory out as the table that it was read from."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .encoding import Encoding
from .numeric_stamps import are_likely_seconds
from .sheet import Sheet, text_line, with_decimal, without_formulas
from .stamps import Stamps
from .table import cells_of, is_comment
from .tabular import TableSource
from .trajectory import Trajectory, own_rows

# How far from a whole number, in frames, a time may be.
_FRAME_TOLERANCE = 1e-3


def can_rewrite(track: Trajectory, source: TableSource) -> bool:
    """Whether the table has a place for each of these poses and times."""
    stamps = track.exact_stamps()
    count = len(source.layouts) if source.owners is None else source.owners.max() + 1
    if (track.group, track.poses.shape[:-2].numel()) != (source.layouts[0].encoding.group, count):
        return False
    if source.has_rows(stamps):
        return True
    if source.owners is not None:
        return False
    if source.format == "kitti":
        return source.timing.counter is None
    if not source.schema.is_vendors or "t" in source.layouts[0].time.columns:
        return True
    return bool(source.schema.stated_rate(source.table.preamble) and _as_frames(stamps, source))


def rewrite(track: Trajectory, source: TableSource, extra: Mapping[str, np.ndarray]) -> Sheet:
    table, schema, stamps = source.table, source.schema, track.exact_stamps()
    width, is_same = source.cells.shape[1], source.has_rows(stamps)
    if source.owners is not None:
        extra = {name: own_rows(values, source.owners, -1) for name, values in extra.items()}
    extra = by_body(extra, track.names)
    poses = own_rows(track.poses, source.owners, -2).reshape(len(source.layouts), len(track.times), -1)
    columns = _time_columns(source, stamps, is_same)
    for layout, own, values in zip(source.layouts, poses, source.values, strict=True):
        columns |= zip(layout.pose, _pose_values(own, stamps, layout.encoding, values, source).T, strict=True)
    lines = list(table.preamble)
    if is_same:
        columns |= {k: source.text(k) for k in range(width) if k not in columns}
    elif schema.is_vendors:
        columns |= {k: np.full(len(track.times), "", object) for k in range(width) if k not in columns}
        lines = _with_new_counts(source, stamps)
    elif source.format == "kitti":
        # The last row of a 4×4 matrix.
        columns |= {k: source.text(k)[:1].repeat(len(track.times)) for k in source.other_columns}
    lines, tail = ([without_formulas(line, table.separator) for line in own] for own in (lines, table.tail))
    kept = sorted(columns)
    if extra or (kept != list(range(width)) and (schema.header.lines or source.format == "csv")):
        at = schema.header.lines or range(len(lines), len(lines))
        lines[at.start : at.stop] = [_names_line(source, kept, extra, stamps)]
    cells = [*(columns[k] for k in kept), *extra.values()]
    head, foot = ("".join(line + "\n" for line in own) for own in (lines, tail))
    return Sheet(head, cells, table.separator, table.decimal, schema.separators, foot)


def _names_line(source: TableSource, kept: list[int], extra: Iterable[str], stamps: Stamps) -> str:
    """The header of the columns that are kept, and of the new ones."""
    table, at = source.table, source.schema.header.lines
    if source.schema.is_vendors:
        # The rows of groups above stay as they are.
        names = cells_of(table.preamble[at.start], table.separator)[: len(kept)]
        return text_line(extend_names(names + [""] * (len(kept) - len(names)), extra), table.separator)
    names = extend_names([source.name(k) if k >= 0 else seconds_name("t", stamps) for k in kept], extra)
    if table.separator == " ":
        names = [name.replace(" [", "[").replace(" (", "(") or "_" for name in names]
    commented = is_comment(table.preamble[at.start]) if at else source.format != "csv"
    return ("# " if table.separator == " " else "#") * commented + text_line(names, table.separator)


def by_body(columns: Mapping[str, np.ndarray], bodies: Sequence[str]) -> dict[str, np.ndarray]:
    """Columns (N,): one for each body where there are values (bodies, N)."""
    shared = {name: values for name, values in columns.items() if values.ndim == 1}
    return {
        f"{body}.{name}": values[k]
        for k, body in enumerate(bodies)
        for name, values in columns.items()
        if name not in shared
    } | shared


def extend_names(names: list[str], more: Iterable[str], suffix: str = "_smoothed") -> list[str]:
    """Both lists, with a suffix on each new name that is taken."""
    names = list(names)
    for name in more:
        while name in names:
            name += suffix
        names.append(name)
    return names


def seconds_name(name: str, stamps: Stamps) -> str:
    """A name for a column of seconds, with their unit if a reader could not tell it."""
    return (
        name if stamps.style != "number" or are_likely_seconds(stamps.seconds, name == "t") else f"{name}[s]"
    )


def _time_columns(source: TableSource, stamps: Stamps, is_same: bool) -> dict[int, np.ndarray]:
    """The columns of time that cannot be copied. Column −1 is one that the file did not have."""
    time, timing, decimal = source.layouts[0].time, source.timing, source.table.decimal
    clock, columns = time.columns.get("t"), {}
    if is_same and not stamps.are_corrected and (clock is None or clock in timing.columns):
        return {}
    if source.schema.is_vendors and "frame" in time.columns and not is_same:
        _, frames = _as_frames(stamps, source) or (0, np.arange(len(stamps.seconds)))
        columns[time.columns["frame"]] = frames.astype(str).astype(object)
    if clock is None:
        needs_time = source.format != "kitti" and not source.schema.is_vendors
        return {-1: with_decimal(stamps.text("s"), decimal)} if needs_time else columns
    if "nsec" in time.columns:
        whole, part = np.divmod(stamps.text("ns").astype(np.int64), 10**9)
        fraction = part if time.fraction_unit == "ns" else part // 1000
        return columns | {
            k: own.astype(str).astype(object) for k, own in ((clock, whole), (time.columns["nsec"], fraction))
        }
    # Stamps that were empty or constant are replaced, in the unit that their column's name has.
    is_read = timing.counter is None and clock in timing.columns
    unit, style = (source.stamps.unit, source.stamps.style) if is_read else (time.unit or "s", "number")
    text = stamps.text("s", "date") if unit == "date" else stamps.text(unit, style)
    return columns | {clock: with_decimal(text, decimal) if style == "number" else text}


def _as_frames(stamps: Stamps, source: TableSource) -> tuple[str, np.ndarray] | None:
    """A rate, and the frame of each time, if the times are evenly spaced frames at that rate."""
    seconds, first = stamps.seconds, source.schema.first_frame
    if len(seconds) < 2 or seconds[-1] <= seconds[0]:
        return None
    rate = f"{(len(seconds) - 1) / (seconds[-1] - seconds[0]):.7g}"
    frames = seconds * float(rate)
    expected = np.arange(len(seconds)) + (0 if first is None else round(frames[0]))
    # The rate is printed with seven digits.
    is_even = np.allclose(frames, expected, rtol=1e-6, atol=_FRAME_TOLERANCE)
    return (rate, expected + (first or 0)) if is_even else None


def _with_new_counts(source: TableSource, stamps: Stamps) -> list[str]:
    """The preamble, stating the new rate and number of rows."""
    text, steps = "\n".join(source.table.preamble), np.diff(np.sort(stamps.seconds))
    rate = f"{len(steps) / steps.sum():.7g}" if steps.sum() else None
    for pattern, value in ((source.schema.rate, rate), (source.schema.row_count, len(stamps.seconds))):
        if pattern and value and (found := re.search(pattern, text, re.IGNORECASE | re.MULTILINE)):
            text = f"{text[: found.start(1)]}{value}{text[found.end(1) :]}"
    return text.split("\n")


def _pose_values(
    poses: np.ndarray, stamps: Stamps, encoding: Encoding, read: np.ndarray, source: TableSource
) -> np.ndarray:
    """The poses in the file's own encoding, with angles in the range of those that were `read`."""
    if not encoding.has_angles or encoding.rotation == "rotvec":
        return encoding.encode(poses)
    usable = ~np.isnan(read).any(1)
    values = encoding.encode(poses, read[source.nearest_rows(stamps.seconds, usable)])
    half = 180.0 if encoding.degrees else math.pi
    for k in range(encoding.positions, values.shape[1]):
        # The slack admits ends of the range that were rounded outwards.
        seen = read[usable, k] / (1.002 * half)
        if (np.abs(seen) <= 1).all():
            values[:, k] -= 2 * half * np.round(values[:, k] / (2 * half))
        elif (np.abs(seen - 1) <= 1).all():
            values[:, k] %= 2 * half
    return values
