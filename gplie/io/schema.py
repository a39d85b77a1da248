"""What each column of a table means, and which body it belongs to, when no vendor's signature says so."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .encoding import POSITION
from .header import Header, find_header
from .hints import Hints
from .layout import NAME_THEM, Layout, given_roles, named_layout
from .names import TIME_ROLES, find_roles, split_prefix
from .stamps import SURELY_NANOSECONDS
from .table import NUMBER, Table, is_comment

STANDARD = {
    "tum": ("t", "x", "y", "z", "qx", "qy", "qz", "qw"),
    "euroc": ("t", "x", "y", "z", "qw", "qx", "qy", "qz"),
    "kitti": ("r11", "r12", "r13", "x", "r21", "r22", "r23", "y", "r31", "r32", "r33", "z"),
}
# Follows the words that announce a rate. A comma is a decimal mark only where it cannot be a separator.
RATE = r"[^\w\n]*(?:hz[^\w\n]*)?(\d+(?:\.\d+|,\d+(?= ?hz|[;\t\"]))?)(?![\d.]| ?[km]hz)"
_OF_ROWS = "update|sample|sampling|frame|output|packet|data"
_STATED_RATE = rf"(?:(?:^|[^\w ]) *|(?:{_OF_ROWS})[ _]?)(?:rate|frequency|fps){RATE}"


@dataclass(frozen=True)
class Schema:
    """How to read a table's columns.

    Attributes:
        meanings: For each column, a name that `find_roles` understands.
        bodies: For each column, its body, or "" if it belongs to all. Empty if no body is named.
        is_vendors: Whether the header must be written back line for line, with every column in its place.
        rate: A pattern whose group is the frames a second that the preamble states.
        row_count: A pattern whose group is the number of rows that the preamble states.
        first_frame: The frame at time 0.
        separators: What to write after each column, if not the table's separator.
    """

    format: str
    header: Header
    meanings: Sequence[str]
    bodies: Sequence[str] = ()
    is_vendors: bool = False
    euler: str | None = None
    angle_unit: str | None = None
    rate: str = _STATED_RATE
    row_count: str | None = None
    first_frame: int | None = None
    separators: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        """One for each column: the header's, or else its meaning."""
        return [*self.header.names, *self.meanings[len(self.header.names) :]][: len(self.meanings)]

    def stated_rate(self, preamble: Sequence[str]) -> float | None:
        found = re.findall(self.rate, "\n".join(preamble), re.IGNORECASE | re.MULTILINE)
        rates = {float(rate.replace(",", ".")) for rate in found}
        return rates.pop() or None if len(rates) == 1 else None

    def layouts(self, hints: Hints, source: str) -> dict[str, Layout]:
        """The layout of each body that is in the same group as the first, or of the one that was asked for."""
        hints = replace(
            hints, euler=hints.euler or self.euler, angle_unit=hints.angle_unit or self.angle_unit
        )
        bodies = [body for body in dict.fromkeys(self.bodies) if body]
        given = given_roles(self.names, hints, source)
        if owners := [self.bodies[at[0]] for role, at in given.items() if bodies and role not in TIME_ROLES]:
            bodies = owners[:1]
        elif bodies and hints.body is not None:
            bodies = [choose_body(bodies, hints.body, source)]
        layouts = {}
        for body in bodies or [""]:
            owners = list(self.bodies) or [""] * len(self.meanings)
            own = [name * (owner in ("", body)) for name, owner in zip(self.meanings, owners, strict=True)]
            layouts[body] = named_layout(self.names, hints, source, own)
        group = max((layout.encoding.group for layout in layouts.values()), key=lambda group: group.width)
        return {body: layout for body, layout in layouts.items() if layout.encoding.group == group}


def choose_body(bodies: Sequence[str], wanted: str, source: str) -> str:
    """A body by its name, or by the part of it after a subject's."""
    found = [body for body in bodies if body == wanted] or [b for b in bodies if b.endswith(f":{wanted}")]
    if len(found) != 1:
        raise ValueError(f"{source}: --body takes one of {', '.join(bodies)[:500]}; got {wanted!r}.")
    return found[0]


def named_schema(header: Header) -> Schema:
    """Columns such as `left_qx` and `right_qx` are of two bodies, where names without a prefix give no pose."""
    parts = [split_prefix(name) for name in header.names]
    roles = {
        prefix: find_roles([name * (own == prefix) for own, name in parts]).keys() - set(TIME_ROLES)
        for prefix, _ in parts
    }
    # Accelerations and the like have an x, y and z too, so a body has a rotation or says that it is a position.
    placed = {prefix for prefix, name in parts if re.match("pos|trans|loc", name, re.IGNORECASE)}
    bodies = {prefix: own for prefix, own in roles.items() if own - set(POSITION) or prefix in placed}
    fullest = max(bodies.values(), key=len, default=set())
    bodies = {prefix: own for prefix, own in bodies.items() if own == fullest}
    plain = find_roles(header.names).keys() - set(TIME_ROLES)
    if roles.get("") or not fullest or (len(bodies) == 1 and len(plain) >= len(fullest)):
        return Schema("csv", header, header.names)
    meanings = [name * (not prefix or prefix in bodies) for prefix, name in parts]
    return Schema("csv", header, meanings, [prefix * (prefix in bodies) for prefix, _ in parts])


def table_schema(table: Table, hints: Hints) -> Schema:
    header = find_header(table)
    schema = named_schema(header)
    named = find_roles(schema.meanings).keys() - set(TIME_ROLES)
    commented = not header.lines or is_comment(table.preamble[header.lines[0]])
    given = given_roles(
        [*header.names, *[""] * (len(table.first_row) - len(header.names))], hints, str(table.path)
    )
    if hints.input_format or (commented and not named and given.keys() <= set(TIME_ROLES)):
        return _standard(hints.input_format or _format_by_shape(table, hints), table, header)
    if header.names and table.width > len(header.names) and not hints.columns:
        raise ValueError(
            f"{table.where(0)}: {table.width} columns, but the header names {len(header.names)}. {NAME_THEM}"
        )
    width = max(len(header.names), table.width) if header.names else len(table.first_row)
    meanings = [*schema.meanings, *[""] * (width - len(header.names))]
    bodies = schema.bodies and [*schema.bodies, *[""] * (width - len(header.names))]
    # Some loggers name columns in a comment and never write them.
    if commented and not bodies:
        last = max((k for at in find_roles(meanings).values() for k in at), default=0)
        meanings = meanings[: max(len(table.first_row), last + 1)]
    if any(name.lower().startswith("q_rs_w") for name in meanings):
        return Schema("euroc", header, [f"{meanings[0]} [ns]", *meanings[1:]])
    return Schema("csv", header, meanings, bodies)


def _standard(form: str, table: Table, header: Header) -> Schema:
    meanings = list(STANDARD[form])
    if form == "kitti":
        # KITTI-360 puts the frame first, and its cameras' files have all four rows of the matrix.
        meanings = ["timestamp"] * (table.width in (13, 17)) + meanings + [""] * 4 * (table.width in (16, 17))
    else:
        meanings[0] = "timestamp [ns]" if form == "euroc" else "timestamp"
    return Schema(form, header, meanings + [""] * (table.width - len(meanings)) * (form == "euroc"))


def _format_by_shape(table: Table, hints: Hints) -> str:
    """The standard format that a file without names can only be."""
    row, spaced = table.first_row, table.separator in " \t"
    numbers = [
        float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else None for cell in row[: table.width]
    ]
    in_nanoseconds = (numbers[0] or 0) >= SURELY_NANOSECONDS
    if table.width in (12, 13) or (table.width in (16, 17) and numbers[-4:] == [0, 0, 0, 1]):
        return "kitti"
    if in_nanoseconds and (table.width == 17 or (table.width == 8 and table.separator == ",")):
        return "euroc"
    # VINS writes EuRoC's first 11 columns and a closing comma, in nanoseconds even on a simulator's clock.
    is_closed = table.separator == "," and len(row) == 12 and row[0].isdecimal()
    if table.width == 11 and (is_closed or (in_nanoseconds and table.separator != " ")):
        return "euroc"
    if table.width != 8:
        raise ValueError(
            f"{table.where(0)}: {table.width} columns with no names, where TUM has 8, KITTI 12 and EuRoC 17 "
            f"with stamps in nanoseconds. {NAME_THEM}"
        )
    scalar_first = re.search(r"\bq?_?w\W+q?_?x\b|wxyz|scalar.first", " ".join(table.preamble), re.IGNORECASE)
    if hints.quaternion or (spaced and not scalar_first and (hints.time_unit or not in_nanoseconds)):
        return "tum"
    raise ValueError(
        f"{table.path}: the quaternion's order cannot be told. No header names the columns, and the file is "
        "neither plain TUM (blanks, seconds, w last) nor EuRoC (commas, nanoseconds, w first). "
        "Give --quaternion xyzw or --quaternion wxyz."
    )
