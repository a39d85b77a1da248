"""Which columns of a table hold the time and the pose, from its header, its shape or the caller's hints."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .encoding import POSITION, ROTATIONS, Encoding
from .hints import TIME_UNITS, Hints
from .names import ROLES, TIME_ROLES, find_roles, header_names, is_unit, stack_names, unit_of
from .stamps import SURELY_NANOSECONDS
from .table import NUMBER, Table, cells_of, is_comment

STANDARD = {
    "tum": ("t", "x", "y", "z", "qx", "qy", "qz", "qw"),
    "euroc": ("t", "x", "y", "z", "qw", "qx", "qy", "qz"),
    "kitti": ("r11", "r12", "r13", "x", "r21", "r22", "r23", "y", "r31", "r32", "r33", "z"),
}
_NAME_THEM = "Name them with --columns, such as t,x,y,z,qx,qy,qz,qw or t=clock,yaw=5."


@dataclass(frozen=True)
class Header:
    """The names of the columns, and the lines of the preamble that hold them."""

    names: Sequence[str] = ()
    lines: range = range(0)


@dataclass(frozen=True)
class Layout:
    """Column numbers: `time` by role, and `pose`, with its `roles`, in the order of `encoding`."""

    time: Mapping[str, int]
    pose: Sequence[int]
    roles: Sequence[str]
    encoding: Encoding
    time_unit: str | None
    angle_unit: str | None


def find_header(table: Table) -> Header:
    """The lowest line of the preamble that names columns, or the two lowest if together they say more."""
    lines = [k for k, line in enumerate(table.preamble) if any(cells_of(line, table.separator))]
    names = {k: header_names(table.preamble[k], table.separator) for k in lines}
    candidates = [Header(names[k], range(k, k + 1)) for k in reversed(lines)]
    if len(lines) > 1 and not any(is_comment(table.preamble[k]) for k in lines[-2:]):
        upper, lower = lines[-2:]
        # A title is no row of groups, and a row that names its time needs none.
        timed = "t" in find_roles([name for name in names[lower] if not is_unit(name)])
        if sum(map(bool, names[upper])) > 1 and names[lower] and not timed:
            candidates.insert(0, Header(stack_names(names[upper], names[lower]), range(upper, lower + 1)))
    fitting = [header for header in candidates if len(header.names) == table.width]
    for header in candidates:
        is_doubtful = is_comment(table.preamble[header.lines[0]]) and header not in fitting
        if len(find_roles(header.names)) > 1 + is_doubtful:
            break
    else:
        header = next(iter(fitting), Header())
    for k in lines:
        line = table.preamble[k]
        if header.lines and k >= header.lines.stop and not is_comment(line) and not names[k]:
            raise ValueError(f"{table.path}, line {k + 1}: {line[:60]!r} is not a row of numbers.")
    return header


def table_layout(table: Table, header: Header, hints: Hints) -> tuple[Layout, int, str]:
    """The layout, the number of columns, and the name of the format."""
    named = set(find_roles(header.names)) - set(TIME_ROLES)
    commented = not header.lines or is_comment(table.preamble[header.lines[0]])
    if hints.input_format or (commented and not hints.columns and not named):
        form = hints.input_format or _format_by_shape(table, hints)
        roles = STANDARD[form]
        if form == "kitti" and table.width == 13:
            roles = ("t", *roles)
        unit = hints.time_unit or ("ns" if form == "euroc" else None)
        layout = named_layout(roles, replace(hints, time_unit=unit), str(table.path))
        return layout, max(len(roles), table.width if form == "euroc" else 0), form
    if header.names and table.width > len(header.names) and not hints.columns:
        raise ValueError(
            f"{table.where(0)}: {table.width} columns, but the header names {len(header.names)}. {_NAME_THEM}"
        )
    names = list(header.names) or [""] * len(table.first_row)
    names += [""] * (table.width - len(names))
    layout = named_layout(names, hints, str(table.path))
    # Some loggers name columns in a comment and never write them.
    width = min(len(names), len(table.first_row)) if commented else len(names)
    width = max(width, *(k + 1 for k in (*layout.pose, *layout.time.values())))
    if any(name.lower().startswith("q_rs_w") for name in names):
        return replace(layout, time_unit=layout.time_unit or "ns"), width, "euroc"
    is_tum = table.separator == " " and [layout.time.get("t"), *layout.pose] == list(range(8))
    return layout, width, "tum" if is_tum and layout.encoding.rotation == "quaternion" else "csv"


def _format_by_shape(table: Table, hints: Hints) -> str:
    """The standard format that a file without names can only be."""
    first, spaced = table.first_row[0], table.separator in " \t"
    in_nanoseconds = bool(NUMBER.fullmatch(first)) and float(first.replace(",", ".")) >= SURELY_NANOSECONDS
    if table.width in (12, 13):
        return "kitti"
    if in_nanoseconds and (table.width == 17 or (table.width == 8 and table.separator == ",")):
        return "euroc"
    if table.width != 8:
        raise ValueError(
            f"{table.where(0)}: {table.width} columns with no names, where TUM has 8, KITTI 12 and EuRoC 17 "
            f"with stamps in nanoseconds. {_NAME_THEM}"
        )
    scalar_first = re.search(r"\bq?_?w\W+q?_?x\b|wxyz|scalar.first", " ".join(table.preamble), re.IGNORECASE)
    if hints.quaternion or (spaced and not scalar_first and (hints.time_unit or not in_nanoseconds)):
        return "tum"
    raise ValueError(
        f"{table.path}: the quaternion's order cannot be told. No header names the columns, and the file is "
        "neither plain TUM (blanks, seconds, w last) nor EuRoC (commas, nanoseconds, w first). "
        "Give --quaternion xyzw or --quaternion wxyz."
    )


def time_columns(names: Sequence[str], hints: Hints, source: str) -> tuple[dict[str, int], str | None]:
    """The columns of the time by role, and its unit if that is known."""
    roles = find_roles(names) | _given_roles(names, hints, source)
    time = {role: _only(roles, role, names, source) for role in TIME_ROLES if role in roles}
    if "t" not in time and "date" in time:
        time["t"] = time["date"]
    unit = unit_of(names[time["t"]]) if "t" in time else None
    if "date" in time and time["date"] == time["t"] and not unit:
        return {"t": time["t"]}, hints.time_unit or "date"
    if unit not in (None, *TIME_UNITS) and not hints.time_unit:
        raise ValueError(f"{source}: the unit of {names[time['t']]!r} is not s, ms, us or ns. Convert it.")
    return time, hints.time_unit or unit


def named_layout(names: Sequence[str], hints: Hints, source: str) -> Layout:
    given = _given_roles(names, hints, source)
    roles = find_roles(names)
    if set(given) - set(TIME_ROLES):
        # Naming some of the pose replaces that part of it: its position, or its rotation.
        for part in (POSITION, set(ROLES) - {*POSITION, *TIME_ROLES}):
            if any(role in given for role in part):
                roles = {role: at for role, at in roles.items() if role not in part}
    taken = [at[0] for at in given.values()]
    roles = {role: free for role, at in roles.items() if (free := [k for k in at if k not in taken])} | given
    kind = next((kind for kind, needs in ROTATIONS.items() if all(role in roles for role in needs)), "")
    position = [role for role in POSITION if role in roles]
    for needs in ROTATIONS.values():
        have = [role for role in needs if role in roles]
        if kind in ("", "heading") and have and have != ["yaw"]:
            lacks = ", ".join(role for role in needs if role not in roles)
            raise ValueError(
                f"{source}: there are columns for {', '.join(have)} but not {lacks}. {_NAME_THEM}"
            )
    if not kind and not position:
        raise ValueError(f"{source}: none of the columns {', '.join(names)[:300]} is a pose. {_NAME_THEM}")
    if kind == "quaternion" and hints.quaternion:
        columns = sorted(roles[role] for role in ROTATIONS[kind])
        roles |= {f"q{axis}": at for axis, at in zip(hints.quaternion, columns, strict=True)}
    rotation, order = _rotation(kind, hints, source)
    pose = [_only(roles, role, names, source) for role in (*position, *order)]
    units = {unit_of(names[k]) for k in pose[len(position) :]} - {None}
    encoding = Encoding(len(position), rotation)
    if encoding.has_angles and not hints.angle_unit and (len(units) > 1 or units - {"deg", "rad"}):
        raise ValueError(f"{source}: the angles are not all in degrees or all in radians. Convert them.")
    time, time_unit = time_columns(names, hints, source)
    return Layout(
        time, pose, (*position, *order), encoding, time_unit, hints.angle_unit or next(iter(units), None)
    )


def _rotation(kind: str, hints: Hints, source: str) -> tuple[str, Sequence[str]]:
    """The encoding of this kind of rotation, and its roles in the encoding's order."""
    roles = ROTATIONS.get(kind, ())
    if kind == "numbered":
        if not hints.quaternion:
            raise ValueError(
                f"{source}: the quaternion's columns are numbered, so their order cannot be told. "
                "Give --quaternion xyzw or --quaternion wxyz."
            )
        return "quaternion", [roles[hints.quaternion.index(axis)] for axis in "xyzw"]
    if kind not in ("euler", "axes", "sequence"):
        return kind, roles
    sequence = hints.euler or ("ZYX" if kind == "euler" else None)
    if sequence is None:
        raise ValueError(
            f"{source}: the convention of {', '.join(roles)} cannot be told. Give --euler: axes such as ZYX "
            "(upper case is intrinsic), or rotvec."
        )
    if kind == "sequence" or sequence == "rotvec":
        return sequence, roles
    if len(set(sequence)) < 3:
        raise ValueError(
            f"{source}: {sequence} repeats an axis, so name the angles e1, e2, e3 with --columns."
        )
    return sequence, [roles["xyz".index(axis)] for axis in sequence.lower()]


def _only(roles: Mapping[str, list[int]], role: str, names: Sequence[str], source: str) -> int:
    if len(roles[role]) > 1:
        rivals = " and ".join(f"{names[k]!r} (column {k + 1})" for k in roles[role])
        raise ValueError(f"{source}: {rivals} could each be {role}. Choose one: --columns {role}=NUMBER.")
    return roles[role][0]


def _given_roles(names: Sequence[str], hints: Hints, source: str) -> dict[str, list[int]]:
    entries = hints.columns or []
    if isinstance(entries, Mapping):
        entries = [f"{role}={column}" for role, column in entries.items()]
    folded = [" ".join(name.lower().split()) for name in names]
    roles: dict[str, list[int]] = {}
    for place, entry in enumerate(entries.split(",") if isinstance(entries, str) else entries):
        label, _, column = (" ".join(part.lower().split()) for part in entry.partition("="))
        if label in ("", "_"):
            continue
        role = label if label in ROLES else next(iter(find_roles([label])), None)
        if role not in ROLES:
            raise ValueError(
                f"--columns: {label!r} is not one of the roles {', '.join(ROLES)}, or _ to skip."
            )
        matches = [k for k, name in enumerate(folded) if column in (name, re.sub(r" ?[\[(].*", "", name))]
        at = (matches or ([int(column) - 1] if column.isdecimal() else [-1])) if column else [place]
        if not 0 <= at[0] < len(names):
            raise ValueError(f"{source}: no column {column or place + 1} among its {len(names)} for {label}.")
        roles.setdefault(role, []).extend(at)
    return roles
