"""Which columns hold the time and one body's pose, from their names and the caller's hints."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .encoding import POSITION, ROTATIONS, Encoding
from .hints import TIME_UNITS, Hints
from .names import ROLES, TIME_ROLES, find_roles, is_derived, plain_words, unit_of

NAME_THEM = (
    "Name them with --columns, in their order (t,x,y,_,yaw) or by name or number (t=clock,yaw=5). "
    "A quaternion's w is qw, and its x is qx: check whether the file has w first or last."
)
_ROTATION_ROLES = tuple(role for role in ROLES if role not in (*POSITION, *TIME_ROLES))


@dataclass(frozen=True)
class TimeColumns:
    """Column numbers by role, and what their names say.

    Attributes:
        unit: The unit of `t`, or "date" if numbers are not expected.
        fraction_unit: The unit of `nsec`, which is added to whole seconds.
        is_called_time: Whether `t` has a name that nobody gives to a counter.
    """

    columns: Mapping[str, int]
    unit: str | None = None
    fraction_unit: str = "ns"
    is_called_time: bool = False

    @property
    def stamp_columns(self) -> list[int]:
        return [k for role, k in self.columns.items() if role != "frame"]


@dataclass(frozen=True)
class Layout:
    """`pose` has column numbers, with their `roles`, in the order of `encoding`."""

    time: TimeColumns
    pose: Sequence[int]
    roles: Sequence[str]
    encoding: Encoding
    angle_unit: str | None


def time_columns(
    names: Sequence[str], hints: Hints, source: str, meanings: Sequence[str] = ()
) -> TimeColumns:
    meanings = meanings or names
    roles = _roles(meanings, given_roles(names, hints, source))
    time: dict[str, int] = {
        role: _only(roles, role, names, source) for role in ("t", "date", "nsec") if role in roles
    }
    time |= {"frame": roles["frame"][0]} if "frame" in roles else {}
    if "t" not in time and "date" not in time:
        return TimeColumns(time, hints.time_unit)
    name = meanings[time.setdefault("t", time.get("date", 0))]
    unit = unit_of(name)
    if time.get("date") == time["t"] and not unit:
        unit = "date"
    elif unit not in (None, *TIME_UNITS) and not hints.time_unit:
        raise ValueError(f"{source}: the unit of {names[time['t']]!r} is not s, ms, us or ns. Convert it.")
    fraction = "us" if "nsec" in time and unit_of(meanings[time["nsec"]]) == "us" else "ns"
    return TimeColumns(time, hints.time_unit or unit, fraction, plain_words(name) in ("t", "time"))


def named_layout(names: Sequence[str], hints: Hints, source: str, meanings: Sequence[str] = ()) -> Layout:
    """`meanings` stand in for `names` that do not say their roles themselves."""
    meanings, given = meanings or names, given_roles(names, hints, source)
    roles = _roles(meanings, given)
    kind = next((kind for kind, needs in ROTATIONS.items() if all(role in roles for role in needs)), "")
    position = [role for role in POSITION if role in roles]
    for needs in ROTATIONS.values():
        if kind in ("", "heading") and roles.keys() & set(needs) - {"yaw"}:
            raise _incomplete(needs, roles, source, NAME_THEM)
    if not kind and not position:
        raise ValueError(f"{source}: none of the columns {', '.join(names)[:300]} is a pose. {NAME_THEM}")
    if not given.keys() & set(POSITION) and _lacks_an_axis(position, kind, roles, meanings):
        example = ",".join(f"{axis}=NAME" for axis in POSITION)
        raise _incomplete(POSITION, roles, source, f"Name the axes that there are: --columns {example}.")
    if kind == "quaternion" and hints.quaternion:
        columns = sorted(roles[role] for role in ROTATIONS[kind])
        roles |= {f"q{axis}": at for axis, at in zip(hints.quaternion, columns, strict=True)}
    rotation, order = _rotation(kind, hints, source)
    pose = [_only(roles, role, names, source, part) for part in (position, order) for role in part]
    units = {unit_of(meanings[k]) for k in pose[len(position) :]} - {None}
    encoding = Encoding(len(position), rotation)
    if encoding.has_angles and not hints.angle_unit and (len(units) > 1 or units - {"deg", "rad"}):
        raise ValueError(f"{source}: the angles are not all in degrees or all in radians. Convert them.")
    time = time_columns(names, hints, source, meanings)
    return Layout(time, pose, (*position, *order), encoding, hints.angle_unit or next(iter(units), None))


def _roles(meanings: Sequence[str], given: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """Naming some of a part replaces all of it: the position, the rotation, or seconds and their fraction."""
    roles = find_roles(meanings)
    for part in (POSITION, _ROTATION_ROLES, ("t", "nsec")):
        if given.keys() & set(part) and (part[0] != "t" or given.get("t", roles.get("t")) != roles.get("t")):
            roles = {role: at for role, at in roles.items() if role not in part}
    taken = [at[0] for at in given.values()]
    return {role: free for role, at in roles.items() if (free := [k for k in at if k not in taken])} | {
        **given
    }


def _lacks_an_axis(
    position: Sequence[str], kind: str, roles: Mapping[str, list[int]], meanings: Sequence[str]
) -> bool:
    """Whether the position looks like part of one whose other axes have names that were not understood."""
    has_hole, is_spatial = tuple(position) != POSITION[: len(position)], kind not in ("", "heading")
    claimed = {k for at in roles.values() for k in at}
    has_others = any(k not in claimed and name and not is_derived(name) for k, name in enumerate(meanings))
    return 0 < len(position) < 3 and has_hole + is_spatial + has_others >= 2


def _incomplete(needs: Sequence[str], roles: Mapping[str, list[int]], source: str, remedy: str) -> ValueError:
    have, lacks = (", ".join(role for role in needs if (role in roles) == is_had) for is_had in (True, False))
    return ValueError(f"{source}: there are columns for {have} but not {lacks}. {remedy}")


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
            f"{source}: the convention of {', '.join(roles)} cannot be told. Give --euler rotvec for a rotation "
            "vector, or else --euler with the three axes in their order, in upper case if they are intrinsic."
        )
    if kind == "sequence" or sequence == "rotvec":
        return sequence, roles
    if len(set(sequence)) < 3:
        raise ValueError(
            f"{source}: {sequence} repeats an axis, so name the angles e1, e2, e3 with --columns."
        )
    return sequence, [roles["xyz".index(axis)] for axis in sequence.lower()]


def _only(
    roles: Mapping[str, list[int]], role: str, names: Sequence[str], source: str, part: Sequence[str] = ()
) -> int:
    """The one column of a role. `part` has the roles that can only be named together with it."""
    if len(roles[role]) > 1:
        rivals = " and ".join(f"{names[k]!r} (column {k + 1})" for k in roles[role])
        choice = ",".join(f"{own}=NUMBER" for own in part or [role])
        raise ValueError(f"{source}: {rivals} could each be {role}. Choose with --columns {choice}.")
    return roles[role][0]


def given_roles(names: Sequence[str], hints: Hints, source: str) -> dict[str, list[int]]:
    """The columns that `hints.columns` names, by role."""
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
