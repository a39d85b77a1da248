"""Finds the names of the columns among the lines above a table's rows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .names import TIME_ROLES, find_roles, is_unit
from .table import Table, cells_of, is_comment, is_value

# A line with one of these as a name is a sentence.
_PROSE = {"and", "are", "at", "by", "for", "from", "in", "is", "of", "the", "to", "with"}
_BRACKETS = r"[\[(].*?[\])]"


@dataclass(frozen=True)
class Header:
    """The names of the columns, and the lines of the preamble that hold them."""

    names: Sequence[str] = ()
    lines: range = range(0)


def find_header(table: Table) -> Header:
    """The lowest line of the preamble that names columns, or the two lowest if together they say more."""
    lines = [k for k, line in enumerate(table.preamble) if any(cells_of(line, table.separator))]
    names = {k: header_names(table.preamble[k], table.separator) for k in lines}
    candidates = [Header(names[k], range(k, k + 1)) for k in reversed(lines)]
    if len(lines) > 1 and not any(is_comment(table.preamble[k]) for k in lines[-2:]):
        upper, lower = lines[-2:]
        # A title is no row of groups, and a row that names its time and each axis once needs none.
        roles = find_roles([name for name in names[lower] if not is_unit(name)])
        is_whole = roles.keys() & set(TIME_ROLES) and [name.lower() for name in names[lower]].count("x") < 2
        if sum(map(bool, names[upper])) > 1 and names[lower] and not is_whole:
            candidates.insert(0, Header(_stack(names[upper], names[lower]), range(upper, lower + 1)))
    fitting = [header for header in candidates if len(header.names) == table.width]
    for header in candidates:
        is_doubtful = is_comment(table.preamble[header.lines[0]]) and header not in fitting
        if len(find_roles(header.names).keys() - {"frame"}) > 1 + is_doubtful:
            break
    else:
        header = next(iter(fitting), Header())
    for k in lines:
        line = table.preamble[k]
        if header.lines and k >= header.lines.stop and not is_comment(line) and not names[k]:
            raise ValueError(f"{table.path}, line {k + 1}: {line[:60]!r} is not a row of numbers.")
    return header


def header_names(line: str, separator: str) -> list[str]:
    """The names in a line above the rows, which may be a comment with a separator of its own."""
    line = re.sub(r"""^\s*("?)(#+|%|//) *([A-Za-z ]+: )?""", r"\1", line)
    mark = next((mark for mark in separator.strip(" ") + ";," if mark in re.sub(_BRACKETS, "", line)), " ")
    names = cells_of(line, mark) if mark != " " else re.findall(rf"[^\s\[(]+(?:\s*{_BRACKETS})*", line)
    while names and not names[-1]:
        names.pop()
    is_prose = mark == " " and any(name.lower() in _PROSE for name in names)
    is_data = any(map(is_value, names[:1])) or 2 * sum(map(is_value, names)) > len(names)
    return [] if is_prose or is_data else names


def _stack(upper: Sequence[str], lower: Sequence[str]) -> list[str]:
    """One row of names from two: groups above their axes, or names above their units."""
    names, group = [], ""
    for k in range(max(len(upper), len(lower))):
        above, below = ("".join(row[k : k + 1]) for row in (upper, lower))
        group = above or group
        if is_unit(below):
            names.append(f"{group} [{below.strip('[]()')}]")
        else:
            names.append(
                below if find_roles([below]).keys() & set(TIME_ROLES) else f"{group} {below}".strip()
            )
    return names
