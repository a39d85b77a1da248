"""Lays a trajectory out as a file: as the one that it was read from, or in a standard format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ..groups import SE3
from .bags import is_bag
from .bvh import bvh_motion
from .encoding import ROTATIONS, Encoding
from .hints import FORMATS, check_choice
from .layout import STANDARD
from .objects import as_array, element_names
from .sheet import Sheet, as_text, text_line, with_decimal
from .staging import check_target, staged
from .stamps import Stamps
from .table import cells_of, is_comment
from .tabular import TableSource, times_file
from .trajectory import Trajectory

_NAMES = {
    "tum": ["timestamp", "tx", "ty", "tz", "qx", "qy", "qz", "qw"],
    "euroc": ["timestamp [ns]", *(f"p_RS_R_{a} [m]" for a in "xyz"), *(f"q_RS_{a} []" for a in "wxyz")],
}


def write_trajectory(
    path: str | Path,
    track: Trajectory,
    format: str | None = None,
    extra: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Writes the file whole or not at all, and returns its path and, for KITTI, that of its times.

    A trajectory that was read from a file keeps that file's layout: header, separator, order and units,
    and at the same times also its stamps and other columns.

    Args:
        format: "tum", "kitti", "euroc", "csv" or "bvh". By default the suffix and the source decide.
        extra: More columns (N,) by name.
        overwrite: Whether a file that the trajectory was read from may be replaced.
    """
    sheets = lay_out(Path(path), track, format, extra, overwrite)
    with ExitStack() as stack:
        for target, sheet in sheets.items():
            with stack.enter_context(staged(target)).open("x", encoding="utf-8", newline="") as file:
                file.writelines(sheet.chunks())
    return list(sheets)


def lay_out(
    path: Path, track: Trajectory, form: str | None, extra: Mapping[str, Any] | None, overwrite: bool
) -> dict[Path, Sheet]:
    """What to write to each file. Every refusal happens here, before anything is written."""
    form, source = choose_format(path, track, form), track.source
    columns = {name: as_array(values) for name, values in (extra or {}).items()}
    count = len(track.times)
    if track.poses.shape[-2:] != (count, track.group.width) or any(
        c.shape[-1:] != (count,) for c in columns.values()
    ):
        raise ValueError(f"Each of the {count} times needs one pose in {track.group}, and one of each extra.")
    if columns and form in ("kitti", "bvh"):
        raise ValueError(f"{form.upper()} files have no room for velocities or standard deviations.")
    if form == "bvh":
        head, frames = bvh_motion(track)
        sheets = {path: Sheet(head, list(frames.T))}
    elif track.poses.ndim > 2:
        raise ValueError(f"{path}: a table holds one trajectory, not a batch. A skeleton is written as .bvh.")
    elif isinstance(source, TableSource) and _can_reuse_layout(source, path, form, track):
        sheets = {path: _as_read(track, source, columns)}
    else:
        sheets = {path: _standard(track, form, columns)}
    if form == "kitti" and len(sheets[path].columns) == len(STANDARD["kitti"]):
        sheets[times_file(path)] = Sheet("", [track.exact_stamps().text("s")])
    for target in sheets:
        check_target(target, () if overwrite or source is None else source.files)
    return sheets


def choose_format(path: Path, track: Trajectory, form: str | None = None) -> str:
    check_choice("format", form, FORMATS)
    source, suffix = track.source, path.suffix.lower()
    if is_bag(path):
        raise ValueError(f"{path}: bags are read but not written. Name a .txt or .csv file.")
    if form:
        return form
    if source is not None and source.format != "bag":
        delimited = isinstance(source, TableSource) and source.table.separator != " "
        if suffix == source.files[0].suffix.lower() or (suffix == ".csv" and delimited):
            return source.format
    if suffix[1:] in FORMATS:
        return suffix[1:]
    if source is not None and (source.format in ("kitti", "bvh") or track.group != SE3()):
        return source.format
    return "tum" if track.group == SE3() else "csv"


def keeps_other_columns(track: Trajectory, form: str, stamps: Stamps) -> bool:
    """Columns that are not the pose belong to their rows, and need a format with room for them."""
    source = track.source
    return source is not None and form in ("csv", source.format) and source.has_times(stamps.seconds)


def _can_reuse_layout(source: TableSource, path: Path, form: str, track: Trajectory) -> bool:
    needs_commas = form == "csv" and path.suffix.lower() == ".csv" != source.files[0].suffix.lower()
    if needs_commas and source.table.separator == " ":
        return False
    return (form, track.group) == (source.format, source.layout.encoding.group)


def _extend_names(names: list[str], more: Iterable[str], suffix: str = "_smoothed") -> list[str]:
    """Both lists, with a suffix on each new name that is taken."""
    names = list(names)
    for name in more:
        while name in names:
            name += suffix
        names.append(name)
    return names


def _standard(track: Trajectory, form: str, extra: Mapping[str, np.ndarray]) -> Sheet:
    poses, stamps = as_array(track.poses), track.exact_stamps()
    if form == "csv":
        names = ["t", *element_names(track.group)]
        columns = [stamps.text("s", stamps.style if stamps.style != "hhmm" else "clock"), *poses.T]
        if isinstance(source := track.source, TableSource) and keeps_other_columns(track, form, stamps):
            names = _extend_names(names, map(source.name, source.other_columns), "_input")
            columns += map(source.text, source.other_columns)
        return Sheet(text_line(_extend_names(names, extra), ",") + "\n", [*columns, *extra.values()], ",")
    if track.group not in (SE3(), SE3().decoupled):
        raise ValueError(
            f"{form.upper()} files hold poses in SE3(), and these are in {track.group}. Use csv."
        )
    rotation = "matrix" if form == "kitti" else "quaternion"
    values = dict(
        zip(("x", "y", "z", *ROTATIONS[rotation]), Encoding(3, rotation).encode(poses).T, strict=True)
    )
    columns = [values[role] for role in STANDARD[form] if role != "t"]
    if form == "kitti":
        return Sheet("", columns)
    mark, separator, unit = ("# ", " ", "s") if form == "tum" else ("#", ",", "ns")
    head = mark + text_line([*_NAMES[form], *extra], separator) + "\n"
    return Sheet(head, [stamps.text(unit), *columns, *extra.values()], separator)


def _as_read(track: Trajectory, source: TableSource, extra: Mapping[str, np.ndarray]) -> Sheet:
    table, layout, stamps = source.table, source.layout, track.exact_stamps()
    width = source.cells.shape[1]
    # Column −1 is a time column that the file did not have.
    columns: dict[int, np.ndarray] = dict(zip(layout.pose, _pose_values(track, source).T, strict=True))
    clock = layout.time.get("t", -1)
    if source.has_times(stamps.seconds):
        columns |= {k: source.text(k) for k in range(width) if k not in columns}
    elif clock >= 0:
        unit = "s" if "nsec" in layout.time else source.stamps.unit
        text = stamps.text(unit, source.stamps.style)
        columns[clock] = text if source.stamps.style != "number" else with_decimal(text, table.decimal)
    elif source.format != "kitti":
        columns[clock] = with_decimal(stamps.text("s"), table.decimal)
    kept = sorted(columns)
    lines = [_without_formulas(line, table.separator) for line in table.preamble]
    if extra or (kept != list(range(width)) and (source.header.lines or source.format == "csv")):
        names = _extend_names([source.name(k) if k >= 0 else "t" for k in kept], extra)
        at = source.header.lines or range(len(lines), len(lines))
        commented = is_comment(lines[at.start]) if source.header.lines else source.format != "csv"
        mark = ("# " if table.separator == " " else "#") * commented
        if table.separator == " ":
            names = [name.replace(" [", "[").replace(" (", "(") or "_" for name in names]
        lines[at.start : at.stop] = [mark + text_line(names, table.separator)]
    head = "".join(line + "\n" for line in lines)
    return Sheet(head, [*(columns[k] for k in kept), *extra.values()], table.separator, table.decimal)


def _without_formulas(line: str, separator: str) -> str:
    """A line of the preamble as it was, unless a spreadsheet would run part of it."""
    cells = np.array(cells_of(line, separator), dtype=object)
    safe = as_text(cells, separator)
    changed = any(new.lstrip('"')[:1] == "'" != old[:1] for new, old in zip(safe, cells, strict=True))
    return separator.join(safe) if changed and separator != " " else line


def _pose_values(track: Trajectory, source: TableSource) -> np.ndarray:
    """The poses in the file's own encoding, with angles in the range that the file uses."""
    encoding, poses = source.layout.encoding, as_array(track.poses)
    if not encoding.has_angles or encoding.rotation == "rotvec":
        return encoding.encode(poses)
    usable = ~np.isnan(source.values).any(1)
    values = encoding.encode(poses, source.values[source.nearest_rows(as_array(track.times), usable)])
    half = 180.0 if encoding.degrees else math.pi
    for k in range(encoding.positions, values.shape[1]):
        # The slack admits ends of the range that were rounded outwards.
        seen = source.values[usable, k] / (1.002 * half)
        if (np.abs(seen) <= 1).all():
            values[:, k] -= 2 * half * np.round(values[:, k] / (2 * half))
        elif (np.abs(seen - 1) <= 1).all():
            values[:, k] %= 2 * half
    return values
