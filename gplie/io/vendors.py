"""Tables as instruments export them. Each is known by its own signature, and says what its columns mean."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from .header import Header, header_names
from .schema import RATE, Schema
from .table import Table, cells_of, is_missing_cell, is_value, without_grouping

_Export = tuple[Table, Schema]
# Signatures lie within this many characters of the start, which leaves room for a skeleton's header.
_HEAD = 200_000
_FLAGS = re.IGNORECASE | re.MULTILINE
# Empty cells, quotes and blanks within a line.
_PADDING = r"[^\w\n]*"
_VICON_AXES = r"\bFrame\W+Sub ?Frame\b"


def recognise(path: Path, text: str) -> _Export | None:
    head = text[:_HEAD]
    for signature, describe in _VENDORS:
        if (found := re.search(signature, head, _FLAGS)) and (export := describe(path, text, found.start())):
            return export[0], replace(export[1], is_vendors=True)
    return None


def _motive(path: Path, text: str, at: int) -> _Export | None:
    """OptiTrack Motive: the take's settings, then rows of types, names, IDs, quantities and axes."""
    axes = re.compile(rf"^{_PADDING}Frame\W+Time\b", _FLAGS).search(text, at)
    if not axes:
        return None
    table, line = _below_line(path, text, axes.start())
    rows = _filled_rows(table, range(text.count("\n", 0, at), line + 1))
    if len(rows) < 4:
        return None
    euler = re.search(r"Rotation Type\W+([XYZ]{3})\b", text[:at], _FLAGS)
    columns = list(zip_longest(rows[1], rows[-2], rows[-1], fillvalue=""))[2:]
    prefixes = {"position": "{}", "rotation": "r{} [deg]"}
    meanings = [prefixes.get(kind.lower(), "").format(axis.lower()) for _, kind, axis in columns]
    schema = Schema(
        "motive",
        Header([*rows[-1][:2], *(" ".join(column).strip() for column in columns)], range(line, line + 1)),
        ["frame", "t [s]", *meanings],
        _bodies(["", "", *(body for body, _, _ in columns)], ["", "", *meanings]),
        euler=euler[1].upper() if euler else None,
        rate=rf"Export Frame Rate{RATE}",
        row_count=r"Total Exported Frames\W+(\d+)",
        first_frame=0,
    )
    return table, schema


def _vicon(path: Path, text: str, at: int) -> _Export | None:
    """Vicon Nexus and Tracker: tables under a title, a rate, and rows of bodies, axes and units."""
    start = rf"^{_PADDING}({{}}){_PADDING}\n\W*\d[\d.,]*{_PADDING}$"
    titles = ("Segments|Objects", "Trajectories")
    found = next(filter(None, (re.search(start.format(title), text, _FLAGS) for title in titles)), None)
    names_at = found and re.compile(rf"^{_PADDING}{_VICON_AXES}", _FLAGS).search(text, found.end())
    if not found or not names_at:
        return None
    following = re.compile(start.format("[a-z][a-z ]*"), _FLAGS).search(text, names_at.end())
    end = following.start() if following else len(text)
    table, line = _below_line(path, text[:end], names_at.start())
    *_, groups, axes = _filled_rows(table, range(text.count("\n", 0, found.start()), line + 1))
    units = next(iter(_filled_rows(table, range(line + 1, len(table.preamble)))), [])
    columns = list(zip_longest(groups[: len(axes)], axes, units[: len(axes)], fillvalue=""))[2:]
    # A body's name stands above its first column only.
    owners = pd.Series([group or None for group, _, _ in columns]).ffill().fillna("")
    bodies = [re.sub(r"^Global Angle( \(.*?\))? ", "", owner, flags=_FLAGS) for owner in owners]
    is_pose = [re.fullmatch("[RT]?[XYZW]", axis, _FLAGS) and "/" not in unit for _, axis, unit in columns]
    meanings = [f"{axis} [{unit}]" * bool(own) for own, (_, axis, unit) in zip(is_pose, columns, strict=True)]
    names = [f"{body} {axis}" if axis else "" for body, (_, axis, _) in zip(bodies, columns, strict=True)]
    schema = Schema(
        "vicon",
        Header([*axes[:2], *names], range(line, line + 1)),
        ["frame", "", *meanings],
        _bodies(["", "", *bodies], ["", "", *meanings]),
        # Three angles are helical, which is a rotation vector, unless the export says otherwise.
        euler=None if "euler" in " ".join(groups).lower() else "rotvec",
        rate=rf"^\W*{found[1]}{_PADDING}\n\W*?{RATE}",
        first_frame=1,
    )
    tail = ["", *text[end:].strip("\n").split("\n")] if following else []
    return replace(table, tail=tail, is_ragged=True), schema


def _xsens(path: Path, text: str, at: int) -> _Export | None:
    """Xsens MT Manager, whose fine time ticks at 10 kHz, and Xsens DOT, whose fine time is in microseconds."""
    table, header = _under_names(path, text, at)
    known = {f"quat{n}": f"q{axis}" for k, axis in enumerate("wxyz") for n in (f"q{k}", axis)}
    for axis, angle in zip("xyz", ("roll", "pitch", "yaw"), strict=True):
        known |= dict.fromkeys([angle, f"euler{axis}"], f"{angle} [deg]")
    known |= {f"mat[{i}][{j}]": f"r{i}{j}" for i in range(4) for j in range(4)}
    schema = Schema(
        "xsens", header, _meanings(header, known | {"packetcounter": "frame", "counter": "frame"})
    )
    names = list(map(_key, header.names))
    if not set(schema.meanings) - {"", "frame"}:
        return None
    is_dot = bool({"quatw", "eulerx"} & set(names))
    # DOT numbers the rows that arrived, so there only the fine time shows a dropped packet.
    if "sampletimefine" in names and (
        is_dot or "frame" not in schema.meanings or not schema.stated_rate(table.preamble)
    ):
        fine = names.index("sampletimefine")
        if not is_missing_cell("".join(table.first_row[fine : fine + 1])):
            unit = "us" if is_dot else "100us"
            return table, replace(
                schema, meanings=[*schema.meanings[:fine], f"t [{unit}]", *schema.meanings[fine + 1 :]]
            )
    return table, schema


def _px4(path: Path, text: str, at: int) -> _Export | None:
    """A topic of a PX4 log through `ulog2csv`: microseconds since boot, and w first."""
    table, header = _under_names(path, text, at)
    quaternion = "q" if "q[0]" in map(_key, header.names) else "qd"
    known = {"timestamp": "t [us]", "heading": "yaw [rad]", "yaw": "yaw [rad]"}
    known |= {f"{quaternion}[{k}]": f"q{axis}" for k, axis in enumerate("wxyz")}
    known |= {name: axis for k, axis in enumerate("xyz") for name in (axis, f"position[{k}]")}
    meanings = _meanings(header, known)
    stamp = "".join(
        cell for cell, meaning in zip(table.first_row, meanings, strict=False) if meaning == "t [us]"
    )
    # Other loggers use these names with seconds or nanoseconds.
    is_microseconds = re.fullmatch(
        r"\d{6,16}([.,]0*)?", without_grouping(pd.Series([stamp]), table.decimal)[0]
    )
    return (table, Schema("px4", header, meanings)) if is_microseconds else None


def _flattened_bag(path: Path, text: str, at: int) -> _Export | None:
    """A ROS message with a column for each line of its YAML, so that a heading is an empty column."""
    table, header = _under_names(path, text, at)
    prefixes = {"position": "", "translation": "", "orientation": "q", "rotation": "q"}
    known = {
        "secs": "stamp sec",
        "nsecs": "stamp nsec",
        "frameid": "frame_id",
        "childframeid": "child_frame_id",
    }
    names = list(map(_key, header.names))
    known["rosbagtimestamp"] = "received [ns]" if "secs" in names else "t [ns]"
    meanings, heading = [], ""
    for name in names:
        heading = heading if name in ("x", "y", "z", "w") else name
        meaning = prefixes[heading] + name if heading in prefixes and name != heading else known.get(name, "")
        meanings.append(meaning * (meaning not in meanings))
    return table, Schema("csv", header, meanings)


def _opensim(path: Path, text: str, at: int) -> _Export | None:
    """OpenSim's .sto and .mot. A cell may hold a quaternion, w first, or a vector, with commas inside."""
    found = re.compile(rf"^{_PADDING}time\b", _FLAGS).search(text, at)
    if not found:
        return None
    table, header = _under_names(path, text, found.start())
    if not header.names:
        return None
    settings = {key.lower(): value.lower() for key, value in re.findall(r"(\w+) *= *(\w+)", text[:at])}
    axes = {"quaternion": ("qw", "qx", "qy", "qz"), "vec3": ("x", "y", "z")}.get(settings.get("datatype", ""))
    schema = Schema("opensim", header, ["t [s]", *header.names[1:]], row_count=r"nRows *= *(\d+)")
    if not axes:
        return table, replace(
            schema, angle_unit={"yes": "deg", "no": "rad"}.get(settings.get("indegrees", ""))
        )
    body = table.body.translate(str.maketrans('",;|\t', "     "))
    columns = [(name, axis) for name in header.names[1:] for axis in axes]
    return replace(table, body=body, separator=" ", decimal=".", first_row=[]), replace(
        schema,
        header=replace(header, names=[header.names[0], *map(" ".join, columns)]),
        meanings=["t [s]", *(axis for _, axis in columns)],
        bodies=["", *(name for name, _ in columns)],
        separators=[table.separator if axis == axes[0] else "," for _, axis in columns],
    )


_VENDORS: Sequence[tuple[str, Callable[[Path, str, int], _Export | None]]] = (
    (rf"^{_PADDING}(Type\W+)?((Rigid Body|Bone|Marker)\W+){{3}}", _motive),
    (_VICON_AXES, _vicon),
    (rf"^{_PADDING}endheader\b", _opensim),
    (rf"^{_PADDING}rosbag ?Timestamp\b", _flattened_bag),
    (r"^(?=[^/\n])(?=.*\b(Packet ?Counter|Sample ?Time ?Fine)\b|.*\bCounter\b.*\bMat\[)", _xsens),
    (r"^(?=.*\btimestamp\b)(?=.*\b(q\[0\]|q_d\[0\]|timestamp_sample|xy_valid))", _px4),
)


def _below_line(path: Path, text: str, at: int) -> tuple[Table, int]:
    """The table under the line of names that begins at character `at`, and that line's index."""
    (names, *below), line = text[at : at + _HEAD].split("\n"), text.count("\n", 0, at)
    separator = max(";\t,|", key=names.count)
    separator = separator if separator in names else " "
    # A row of units may come before the numbers.
    skipped = next((k for k, row in enumerate(below) if any(map(is_value, cells_of(row, separator)))), 0)
    return Table.below(path, text, line + 1 + skipped, separator), line


def _under_names(path: Path, text: str, at: int) -> tuple[Table, Header]:
    table, line = _below_line(path, text, at)
    return table, Header(header_names(table.preamble[line], table.separator), range(line, line + 1))


def _filled_rows(table: Table, lines: range) -> list[list[str]]:
    return [row for k in lines if any(row := cells_of(table.preamble[k], table.separator))]


def _key(name: str) -> str:
    return re.sub(r"[\s_]", "", name.lower())


def _meanings(header: Header, known: Mapping[str, str]) -> list[str]:
    return [known.get(_key(name), "") for name in header.names]


def _bodies(owners: Sequence[str], meanings: list[str]) -> list[str]:
    """The owner of each column of a pose. Other columns belong to nobody."""
    return [owner * bool(meaning) for owner, meaning in zip(owners, meanings, strict=True)]
