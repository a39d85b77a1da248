"""The options that several commands share. A dataclass stands for all of its fields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Sources = Annotated[
    list[Path],
    Argument(metavar="IN...", help="TUM, KITTI, EuRoC, CSV or BVH files, instruments' exports, or ROS bags."),
]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Save a picture of the fit: .png, .pdf or .svg.")]
KnownNoise = Annotated[bool, Option("--known-noise", help="Take the noise from a bag's covariances.")]
Model = Annotated[
    Path | None, Option(metavar="FILE", help="Use this model from `gplie fit -o`, and learn nothing.")
]
Device = Annotated[str, Option(metavar="NAME", help="Where to compute: cpu, cuda, cuda:1.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The seed of the random numbers.")]


@dataclass(frozen=True)
class Reading:
    """What a file does not say itself: the fields of `gplie.io.Hints`, whose import would load torch."""

    columns: Annotated[
        str | None,
        Option(
            metavar="ROLES",
            help="What each column holds (t,x,y,_,yaw), or some by name or number (t=clock,yaw=5).",
        ),
    ] = None
    input_format: Annotated[
        str | None, Option(metavar="NAME", help="Read columns by position: tum, kitti or euroc.")
    ] = None
    quaternion: Annotated[
        str | None, Option(metavar="ORDER", help="xyzw or wxyz, where the columns' names do not say.")
    ] = None
    euler: Annotated[
        str | None,
        Option(metavar="AXES", help="The Euler sequence, such as ZYX (upper case is intrinsic), or rotvec."),
    ] = None
    angle_unit: Annotated[str | None, Option(metavar="UNIT", help="rad or deg.")] = None
    time_unit: Annotated[str | None, Option(metavar="UNIT", help="s, ms, us, ns or hhmm.")] = None
    date_format: Annotated[
        str | None, Option(metavar="FORMAT", help="The format of dates, such as '%d/%m/%Y %H:%M:%S'.")
    ] = None
    times: Annotated[
        str | None, Option(metavar="FILE", help="The times of an input that has none, such as KITTI's.")
    ] = None
    input_rate: Annotated[
        float | None,
        Option(metavar="HZ", help="The rate of an input that has no times, or only counts frames."),
    ] = None
    missing: Annotated[float | None, Option(metavar="VALUE", help="A number that marks a missing pose.")] = (
        None
    )
    topic: Annotated[str | None, Option(metavar="NAME", help="The topic of a bag, or /tf:parent:child.")] = (
        None
    )
    body: Annotated[str | None, Option(metavar="NAME", help="Read one body of a file that has several.")] = (
        None
    )


@dataclass(frozen=True)
class Writing:
    """Where to write poses, and at which times."""

    output: Annotated[
        str, Option("--output", "-o", metavar="OUT", help="The file to write, or a folder for many.")
    ]
    rate: Annotated[float | None, Option("--rate", metavar="HZ", help="Write poses at this even rate.")] = (
        None
    )
    at: Annotated[
        Path | None, Option("--at", metavar="FILE", help="Write poses at the stamps in this file.")
    ] = None
    at_unit: Annotated[
        str | None, Option(metavar="UNIT", help="The unit of the stamps of --at: s, ms, us or ns.")
    ] = None
    form: Annotated[
        str | None,
        Option("--format", metavar="NAME", help="Write tum, kitti, euroc, csv or bvh, whatever the suffix."),
    ] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Allow an output to replace an input.")] = False
