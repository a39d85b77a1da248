"""What a caller can say about a file that the file does not say itself."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_POSITIONAL_FORMATS = ("tum", "kitti", "euroc")
FORMATS = (*_POSITIONAL_FORMATS, "csv", "bvh")
# Each unit as a power of ten of a second.
TIME_UNITS = {"s": 0, "ms": -3, "100us": -4, "us": -6, "ns": -9}


def check_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"The {name} is one of {', '.join(choices)}; got {value!r}.")


@dataclass(frozen=True)
class Hints:
    """The keywords of the readers. Each is also an option of the command line, spelled with hyphens.

    Attributes:
        input_format: "tum", "euroc" or "kitti": read the columns by position, as that format has them.
        columns: The role of each column in order, "t,x,y,_,yaw", or of some by name or number from 1,
            "t=clock,yaw=5". A list or a dict does as well.
        body: The one body to read from a file that has several.
        time_unit: "s", "ms", "100us", "us", "ns", or "hhmm" for clock times written as one number.
        date_format: A `strptime` format, for dates that can be read in two ways.
        angle_unit: "rad" or "deg".
        quaternion: "xyzw" or "wxyz", the order of the quaternion's columns.
        euler: SciPy's sequence of axes, such as "ZYX" (upper case is intrinsic), or "rotvec".
        missing: A number that marks a missing pose.
        times: A file with one stamp for each pose, for files that have none.
        input_rate: Rows a second, or frames a second if a column counts them, for files without stamps.
        topic: The topic of a bag, or "/tf:parent:child" for the transform between any two frames.
    """

    input_format: str | None = None
    columns: str | Sequence[str] | Mapping[str, str | int] | None = None
    time_unit: str | None = None
    date_format: str | None = None
    angle_unit: str | None = None
    quaternion: str | None = None
    euler: str | None = None
    missing: float | None = None
    times: str | Path | None = None
    input_rate: float | None = None
    topic: str | None = None
    body: str | None = None

    def __post_init__(self) -> None:
        check_choice("input format", self.input_format, _POSITIONAL_FORMATS)
        check_choice("time unit", self.time_unit, [*TIME_UNITS, "hhmm"])
        check_choice("angle unit", self.angle_unit, ("rad", "deg"))
        check_choice("quaternion order", self.quaternion, ("xyzw", "wxyz"))
        if self.euler and not re.fullmatch(r"rotvec|(?!.*(.)\1)([xyz]{3}|[XYZ]{3})", self.euler):
            raise ValueError(f"--euler takes three axes, such as ZYX or zxz, or rotvec; got {self.euler!r}.")
        if self.input_rate is not None and not 0 < self.input_rate < math.inf:
            raise ValueError(f"--input-rate is a positive number of poses a second, got {self.input_rate}.")
