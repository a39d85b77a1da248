"""What the name of a column says: its role and its unit."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .encoding import POSITION, ROTATIONS
from .hints import TIME_UNITS

TIME_ROLES = ("t", "date", "nsec", "frame")
ROLES = (*TIME_ROLES, *POSITION, *dict.fromkeys(role for roles in ROTATIONS.values() for role in roles))

_UNITS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "100us": "100us",
    "us": "[uµμ]s|usecs?|micros|microsecs?|microseconds?",
    "ns": "ns|nsecs?|nanos|nanosecs?|nanoseconds?",
    "deg": "°|deg|degs|degrees?",
    "rad": "rad|rads|radians?",
    "length": "[cmk]?m|meters?|metres?|px",
    "unsupported": "min|mins|minutes?|h|hrs?|hours?|days?|mrad|gon",
}
# Brackets hold a unit, unless they hold an index.
_BRACKETS = re.compile(r"[\[(](?!\d[\])])(.*?)[\])]")
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[^\W_A-Z]+|°")
_ANY = r"(?:.* )?"
# Patterns on a name's words, in lower case and without the unit. Those that come first are surer.
_PATTERNS = (
    (_ANY + r"header stamp", "t"),
    (r"t|time ?(stamp)?s?|stamp|ts|date ?time|(elapsed|unix|epoch|utc)( time)?", "t"),
    (r"date", "date"),
    (r"(frame|packet|sample)( ?(counter|count|number|num|no|nr|index|idx|id))?|counter", "frame"),
    (r"seq|.*header seq", "frame"),
    (r"([xyz])", r"\1"),
    (r"(?:t|p|p rs r|pos|position|trans|translation) ?([xyz])|([xyz]) pos(?:ition)?", r"\1\2"),
    (r"(?:q|q rs|quat|quaternion) ?([xyzw])", r"q\1"),
    (r"w", "w"),
    (r"(?:pos|position) ?([0-3])", r"p\1"),
    (r"(?:q|quat|quaternion)(?: q)? ?(\d)", r"q\1"),
    (r"(?:r|m|mat|matrix) ?(\d) ?(\d)", r"r\1\2"),
    (r"(r[xyzw]|e[123])", r"\1"),
    (r"(roll|pitch|yaw)(?: angle)?", r"\1"),
    (r"heading|theta|θ|angle|psi|azimuth|bearing|direction", "yaw"),
    (_ANY + r"(?:pos|position|translation|location) ([xyz])", r"\1"),
    (_ANY + r"(?:q ?|(?:quat|quaternion|ori|orientation|rot|rotation) )([xyzw])", r"q\1"),
    (r".* (?:time|timestamp|stamp)", "t"),
    (_ANY + r"(?:heading|direction)(?: \d+m)?", "yaw"),
)
# Columns about a pose that are not the pose.
_DERIVED = re.compile(r"\b(std|sd|sigma|var|cov|err|error|vel|velocity|rate|delta)\b")
_LABEL = re.compile(
    r"id|name|.*frame id"
    r"|((rigid )?body|object|subject|segment|tag|track|marker|robot|agent|sensor|device)( ?(id|name))?"
)


def _words_and_unit(name: str) -> tuple[list[str], str | None]:
    words = [word.lower() for word in _WORD.findall(_BRACKETS.sub(" ", name))]
    bracketed = [word.lower() for text in _BRACKETS.findall(name) for word in _WORD.findall(text)]
    for word in bracketed + words[-1:]:
        for unit, spellings in _UNITS.items():
            if re.fullmatch(spellings, word):
                return words if word in bracketed else words[:-1], unit
    return words, None


def plain_words(name: str) -> str:
    return " ".join(_words_and_unit(name)[0])


def unit_of(name: str) -> str | None:
    return _words_and_unit(name)[1]


def is_unit(name: str) -> bool:
    return bool(name) and not plain_words(name)


def is_derived(name: str) -> bool:
    return bool(_DERIVED.search(plain_words(name)))


def is_label(name: str) -> bool:
    """Whether the column may say which body a row is about."""
    return bool(_LABEL.fullmatch(plain_words(name)))


def _claim(name: str, any_prefix: bool = True) -> tuple[int, str] | None:
    """How sure the name's role is, from 0 up, and the role."""
    words, unit = _words_and_unit(name)
    if not words and unit in TIME_UNITS:
        return 2, "t"
    # Alone, px is a position and not a unit.
    text = " ".join(words) or name.strip().lower()
    for rank, (pattern, role) in enumerate(_PATTERNS):
        match = re.fullmatch(pattern if any_prefix else pattern.removeprefix(_ANY), text)
        if match and not _DERIVED.search(text):
            return rank, match.expand(role)
    return None


def split_prefix(name: str) -> tuple[str, str]:
    """What stands before the name of a pose's column, and that name: `left` and `pos_x`."""
    for word in () if is_derived(name) else _WORD.finditer(_BRACKETS.sub(lambda m: " " * len(m[0]), name)):
        found = _claim(name[word.start() :], any_prefix=False)
        if found and found[1] not in TIME_ROLES:
            return name[: word.start()].strip(" ._-:/"), name[word.start() :]
    return "", name


def find_roles(names: Sequence[str]) -> dict[str, list[int]]:
    """For each role, the columns with the best claim to it."""
    found = {column: claim for column, name in enumerate(names) if (claim := _claim(name))}
    claims: dict[str, dict[int, list[int]]] = {}
    for column, (rank, role) in _with_bare_w(found).items():
        claims.setdefault(role, {}).setdefault(rank, []).append(column)
    roles = {role: ranked[min(ranked)] for role, ranked in claims.items()}
    for part in (POSITION, ROTATIONS["quaternion"]):
        # Columns that are spelled alike belong together: pos_z does not complete an image's x and y.
        if whole := set.intersection(*(set(claims.get(role, ())) for role in part)):
            roles |= {role: claims[role][min(whole)] for role in part}
    roles = _respelled(roles)
    times = roles.get("t", [])
    if len(times) == 2 and plain_words(names[times[0]]) == plain_words(names[times[1]]):
        whole_first = sorted(times, key=lambda k: unit_of(names[k]) != "s")
        seconds, rest = (names[k] for k in whole_first)
        if unit_of(seconds) == "s" and re.search(r"(n|nano|u|micro)sec", rest, re.IGNORECASE):
            roles["t"], roles["nsec"] = whole_first[:1], whole_first[1:]
    return roles


def _with_bare_w(found: dict[int, tuple[int, str]]) -> dict[int, tuple[int, str]]:
    """A bare w makes a quaternion of the x, y and z beside it. Beside a heading it is a rate of turn."""
    roles = {column: role for column, (_, role) in found.items()}
    windows = [range(k, k + 4) for k in roles if {roles.get(k + n) for n in range(4)} == {*POSITION, "w"}]
    if len(windows) == 1 and "qx" not in roles.values():
        return found | {k: (0, f"q{roles[k]}") for k in windows[0]}
    is_rate = "yaw" in roles.values() and "qx" not in roles.values()
    return {
        k: (rank, "qw" if role == "w" else role)
        for k, (rank, role) in found.items()
        if not (is_rate and role == "w")
    }


def _respelled(roles: dict[str, list[int]]) -> dict[str, list[int]]:
    """Other ways to number or spell the same columns, as the roles of `ROLES`."""
    spellings = {f"p{k + ('p0' not in roles)}": axis for k, axis in enumerate(POSITION)}
    # Numbering from 0 becomes numbering from 1.
    if "q0" in roles:
        spellings |= {f"q{k}": f"q{k + 1}" for k in range(9)}
    first = int("r00" not in roles)
    for row, axis in enumerate(POSITION):
        # A 3×4 matrix has the position as its last column.
        cells = [*ROTATIONS["matrix"][3 * row : 3 * row + 3], axis]
        spellings |= {f"r{row + first}{k + first}": role for k, role in enumerate(cells)}
    if "rw" in roles:
        spellings |= {f"r{axis}": f"q{axis}" for axis in "xyzw"}
    respelled = {spellings[role]: at for role, at in roles.items() if role in spellings}
    return respelled | {role: at for role, at in roles.items() if role not in spellings and role in ROLES}
