"""Writes a trajectory: in the layout of the file that it was read from, or in a standard format."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ..groups import SE3
from .bags import is_bag
from .bvh import bvh_motion
from .colmap import ColmapSource, colmap_sheet
from .encoding import POSITION, ROTATIONS, Encoding
from .hints import FORMATS, check_choice
from .objects import element_names
from .rewrite import by_body, can_rewrite, extend_names, rewrite, seconds_name
from .schema import STANDARD
from .sheet import Sheet, text_line
from .staging import check_target, staged
from .stamps import Stamps
from .tabular import TableSource
from .timing import times_file
from .trajectory import Trajectory, as_array

_NAMES = {
    "tum": ["tx", "ty", "tz", "qx", "qy", "qz", "qw"],
    "euroc": [*(f"p_RS_R_{a} [m]" for a in "xyz"), *(f"q_RS_{a} []" for a in "wxyz")],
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
        extra: More columns by name: (N,), or (bodies, N) for a batch.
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
    count, stamps = len(track.times), track.exact_stamps()
    if track.poses.shape[-2:] != (count, track.group.width) or any(
        c.shape not in ((count,), track.poses.shape[:-1]) for c in columns.values()
    ):
        raise ValueError(f"Each of the {count} times needs one pose in {track.group}, and one of each extra.")
    is_own = source is not None and form == source.format
    if columns and (
        form in ("kitti", "bvh") or (is_own and isinstance(source, TableSource) and source.schema.separators)
    ):
        remedy = " Name a .csv file." * (form != "bvh")
        raise ValueError(f"{form.upper()} files have no room for velocities or standard deviations.{remedy}")
    if form == "bvh":
        head, frames = bvh_motion(track)
        sheets = {path: Sheet(head, list(frames.T))}
    elif is_own and isinstance(source, ColmapSource) and source.has_times(stamps.seconds) and not columns:
        sheets = {path: colmap_sheet(track, source)}
    elif is_own and isinstance(source, TableSource) and _can_reuse_layout(source, path, track):
        sheets = {path: rewrite(track, source, columns)}
    else:
        # An instrument's layout may have no place for new times or columns.
        form = form if form in FORMATS else _standard_format(path, track)
        sheets = {path: _standard(path, track, form, columns)}
    if form == "kitti" and len(sheets[path].columns) in (12, 16):
        name = seconds_name("timestamp", stamps)
        sheets[times_file(path)] = Sheet(f"# {name}\n" * (name != "timestamp"), [stamps.text("s")])
    for target in sheets:
        check_target(target, () if overwrite or source is None else source.files)
    return sheets


def choose_format(path: Path, track: Trajectory, form: str | None = None) -> str:
    source, suffix = track.source, path.suffix.lower()
    if source is None or form != source.format or form == "bag":
        check_choice("format", form, FORMATS)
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
    form = _standard_format(path, track)
    return source.format if source and (source.format in ("kitti", "bvh") or form != "tum") else form


def keeps_other_columns(track: Trajectory, form: str, stamps: Stamps) -> bool:
    """Columns that are not the pose belong to their rows, and need a format with room for them."""
    source = track.source
    return source is not None and form in ("csv", source.format) and source.has_rows(stamps)


def _standard_format(path: Path, track: Trajectory) -> str:
    return (
        "tum" if track.group == SE3() and track.poses.ndim == 2 and path.suffix.lower() != ".csv" else "csv"
    )


def _can_reuse_layout(source: TableSource, path: Path, track: Trajectory) -> bool:
    needs_commas = source.format == "csv" and path.suffix.lower() == ".csv" != source.files[0].suffix.lower()
    return not (needs_commas and source.table.separator == " ") and can_rewrite(track, source)


def _standard(path: Path, track: Trajectory, form: str, extra: Mapping[str, np.ndarray]) -> Sheet:
    poses, stamps = as_array(track.poses), track.exact_stamps()
    if poses.ndim > 2:
        if track.source is not None and track.source.format == "bvh":
            raise ValueError(f"{path}: a skeleton is written as .bvh.")
        if form != "csv":
            raise ValueError(
                f"{path}: {form.upper()} holds one body, not a batch. Name a .csv file, or read one with --body NAME."
            )
        if poses.shape[:-2] != (len(track.names),):
            raise ValueError(f"{path}: a batch is written only if `names` has a name for each of its bodies.")
    if form == "csv":
        return _standard_csv(track, extra)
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
    time = seconds_name("timestamp", stamps) if form == "tum" else "timestamp [ns]"
    head = mark + text_line([time, *_NAMES[form], *extra], separator) + "\n"
    return Sheet(head, [stamps.text(unit), *columns, *extra.values()], separator)


def _standard_csv(track: Trajectory, extra: Mapping[str, np.ndarray]) -> Sheet:
    poses, stamps, source = as_array(track.poses), track.exact_stamps(), track.source
    # Behind a body's name, a bare x could be any vector's.
    own = [
        f"pos_{name}" if poses.ndim > 2 and name in POSITION else name for name in element_names(track.group)
    ]
    elements = by_body(dict(zip(own, np.moveaxis(poses, -1, 0), strict=True)), track.names)
    names = [seconds_name("t", stamps), *elements]
    columns = [stamps.text("s", stamps.style if stamps.style != "hhmm" else "clock"), *elements.values()]
    if isinstance(source, TableSource) and keeps_other_columns(track, "csv", stamps):
        names = extend_names(names, map(source.name, source.other_columns), "_input")
        columns += map(source.text, source.other_columns)
    extra = by_body(extra, track.names)
    return Sheet(text_line(extend_names(names, extra), ",") + "\n", [*columns, *extra.values()], ",")
