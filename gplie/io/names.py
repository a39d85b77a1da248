"""What the name of a column says: its role and its unit."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from .encoding import POSITION, ROTATIONS
from .hints import TIME_UNITS
from .table import cells_of, is_value

TIME_ROLES = ("t", "date", "nsec")
ROLES = (*TIME_ROLES, *POSITION, *dict.fromkeys(role for roles in ROTATIONS.values() for role in roles))

_UNITS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "[uµμ]s|usecs?|micros|microseconds?",
    "ns": "ns|nsecs?|nanos|nanosecs?|nanoseconds?",
    "deg": "°|deg|degs|degrees?",
    "rad": "rad|rads|radians?",
    "length": "[cmk]?m|meters?|metres?|px",
    "unsupported": "min|mins|minutes?|h|hrs?|hours?|days?|mrad|gon",
}
_BRACKETS = re.compile(r"[\[(](.*?)[\])]")
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[^\W_A-Z]+|°")
# Patterns on a name's words, in lower case and without the unit. Those that come first are surer.
_PATTERNS = (
    (r".*header stamp", "t"),
    (r"t|time ?(stamp)?s?|stamp|ts|date ?time|(elapsed|unix|epoch|utc)( time)?", "t"),
    (r"date", "date"),
    (r"([xyz])", r"\1"),
    (r"(?:t|p|p rs r|pos|position|trans|translation) ?([xyz])|([xyz]) pos(?:ition)?", r"\1\2"),
    (r"(?:q|q rs|quat|quaternion) ?([xyzw])|(w)", r"q\1\2"),
    (r"(?:q|quat|quaternion) ?(\d)", r"q\1"),
    (r"[rm] ?(\d) ?(\d)", r"r\1\2"),
    (r"(r[xyzw]|e[123])", r"\1"),
    (r"(roll|pitch|yaw)(?: angle)?", r"\1"),
    (r"heading|theta|θ|angle|psi|azimuth|bearing|direction", "yaw"),
    (r".*\b(?:pos|position|translation|location) ([xyz])", r"\1"),
    (r".*\b(?:q ?|(?:quat|quaternion|ori|orientation|rot|rotation) )([xyzw])", r"q\1"),
    (r".* (?:time|timestamp|stamp)", "t"),
    (r".*\b(?:heading|direction)(?: \d+m)?", "yaw"),
)
# A line with one of these as a name is a sentence.
_PROSE = {"and", "are", "at", "by", "for", "from", "in", "is", "of", "the", "to", "with"}
# Columns about a pose that are not the pose.
_DERIVED = re.compile(r"\b(std|sd|sigma|var|cov|err|error|vel|velocity|rate|delta)\b")


def _words_and_unit(name: str) -> tuple[list[str], str | None]:
    words = [word.lower() for word in _WORD.findall(_BRACKETS.sub(" ", name))]
    bracketed = [word.lower() for text in _BRACKETS.findall(name) for word in _WORD.findall(text)]
    for word in bracketed + words[-1:]:
        for unit, spellings in _UNITS.items():
            if re.fullmatch(spellings, word):
                return words if word in bracketed else words[:-1], unit
    return words, None


def unit_of(name: str) -> str | None:
    return _words_and_unit(name)[1]


def is_unit(name: str) -> bool:
    return bool(name) and not _words_and_unit(name)[0]


def _role(name: str) -> tuple[int, str] | None:
    words, unit = _words_and_unit(name)
    text = " ".join(words)
    if not words and unit in TIME_UNITS:
        return 2, "t"
    for rank, (pattern, role) in enumerate(_PATTERNS):
        if (match := re.fullmatch(pattern, text)) and not _DERIVED.search(text):
            return rank, match.expand(role)
    return None


def find_roles(names: Sequence[str]) -> dict[str, list[int]]:
    """For each role, the columns with the best claim to it."""
    claims: dict[str, dict[int, list[int]]] = {}
    for column, name in enumerate(names):
        if found := _role(name):
            claims.setdefault(found[1], {}).setdefault(found[0], []).append(column)
    roles = {role: ranked[min(ranked)] for role, ranked in claims.items()}
    # Numbering from 0 becomes numbering from 1.
    if "q0" in roles:
        roles = {re.sub(r"(?<=^q)\d", lambda n: str(int(n[0]) + 1), role): at for role, at in roles.items()}
    if "r00" in roles:
        roles = {
            re.sub(r"(?<=^r)\d\d", lambda n: str(int(n[0]) + 11), role): at for role, at in roles.items()
        }
    if "rw" in roles:
        roles = {re.sub(r"^r(?=[xyzw])", "q", role): at for role, at in roles.items()}
    # A 3×4 matrix has the position as its last column.
    roles = {{"r14": "x", "r24": "y", "r34": "z"}.get(role, role): at for role, at in roles.items()}
    if "qw" in roles and "qx" not in roles:
        # A bare w makes a quaternion of the x, y and z beside it.
        beside = [at[0] for axis in POSITION if len(at := roles.get(axis, [])) == 1]
        if len(beside) == 3 and np.ptp([*beside, roles["qw"][0]]) == 3:
            roles.update({f"q{axis}": roles.pop(axis) for axis in POSITION})
    if [unit_of(names[k]) for k in roles.get("t", ())] == ["s", "ns"]:
        pair = [_words_and_unit(names[k])[0] for k in roles["t"]]
        if pair[0] == pair[1] and re.search(r"n(ano)?sec", names[roles["t"][1]], re.IGNORECASE):
            roles["nsec"] = [roles["t"].pop()]
    return roles


def header_names(line: str, separator: str) -> list[str]:
    """The names in a line above the rows, which may be a comment with a separator of its own."""
    line = re.sub(r"""^\s*("?)(#+|%|//) *([A-Za-z ]+: )?""", r"\1", line)
    mark = next((mark for mark in separator.strip(" ") + ";," if mark in _BRACKETS.sub("", line)), " ")
    names = cells_of(line, mark) if mark != " " else re.findall(r"[^\s\[(]+(?:\s*[\[(].*?[\])])?", line)
    while names and not names[-1]:
        names.pop()
    is_prose = mark == " " and any(name.lower() in _PROSE for name in names)
    return (
        []
        if is_prose or any(map(is_value, names[:1])) or 2 * sum(map(is_value, names)) > len(names)
        else names
    )


def stack_names(upper: Sequence[str], lower: Sequence[str]) -> list[str]:
    """One row of names from two: groups above their axes, or names above their units."""
    names, group = [], ""
    for k in range(max(len(upper), len(lower))):
        above, below = ("".join(row[k : k + 1]) for row in (upper, lower))
        group = above or group
        names.append(f"{group} [{below.strip('[]()')}]" if is_unit(below) else f"{group} {below}".strip())
    return names
