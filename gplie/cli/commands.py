"""The commands' arguments and help. Each imports its work when it runs, so that help needs no torch."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .. import __version__
from .shell import Report, command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Inputs = Annotated[
    list[Path], Argument(metavar="IN...", help="TUM, KITTI, EuRoC, CSV or BVH files, or ROS bags.")
]
Output = Annotated[
    str, Option("--output", "-o", metavar="OUT", help="The file to write, or a folder for many.")
]
Rate = Annotated[float | None, Option("--rate", metavar="HZ", help="Write poses at this even rate.")]
At = Annotated[Path | None, Option("--at", metavar="FILE", help="Write poses at the stamps in this file.")]
AtUnit = Annotated[
    str | None, Option(metavar="UNIT", help="The unit of the stamps of --at: s, ms, us or ns.")
]
Format = Annotated[
    str | None,
    Option("--format", metavar="NAME", help="Write tum, kitti, euroc, csv or bvh, whatever the suffix."),
]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Save a picture of the fit: .png, .pdf or .svg.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Allow an output to replace an input.")]
KnownNoise = Annotated[bool, Option("--known-noise", help="Take the noise from a bag's covariances.")]
Model = Annotated[
    Path | None, Option(metavar="FILE", help="Use this model from `gplie fit -o`, and learn nothing.")
]
Device = Annotated[str, Option(metavar="NAME", help="Where to compute: cpu, cuda, cuda:1.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The seed of the random numbers.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gplie {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Smooth, resample and fill gaps in trajectories of rotations and poses.

    \b
    Examples:
      gplie demo
      gplie smooth groundtruth.txt -o smooth.txt --plot smooth.png

    The exit code is 0 on success, 1 if the fit does not converge, and 2 for bad input.
    """


@app.command()
@command
def smooth(
    inputs: Inputs,
    output: Output,
    hints: dict[str, Any],
    rate: Rate = None,
    at: At = None,
    at_unit: AtUnit = None,
    velocity: Annotated[bool, Option("--velocity", help="Add body-frame velocities.")] = False,
    std: Annotated[bool, Option("--std", help="Add body-frame standard deviations.")] = False,
    plot: Plot = None,
    model: Model = None,
    form: Format = None,
    overwrite: Overwrite = False,
    known_noise: KnownNoise = False,
    device: Device = "cpu",
) -> Report:
    """Learn the motion and the noise, and write smoothed poses.

    \b
    Examples:
      gplie smooth groundtruth.txt -o smooth.txt
      gplie smooth mocap.csv -o camera.txt --at rgb.txt
      gplie smooth 00.txt --times times.txt -o 00.csv --rate 100 --velocity --std
      gplie smooth run.bag --topic /odom -o odom.txt --plot odom.png
      gplie smooth logs/*.csv -o smoothed/
      gplie smooth today.txt -o smooth.txt --model rig.gplie
    """
    from . import outputs, runs

    request = outputs.Request(output, form, rate, at, at_unit, overwrite)
    return runs.smooth(runs.read(inputs, hints, known_noise, model), request, velocity, std, plot, device)


@app.command()
@command
def fit(
    inputs: Inputs,
    hints: dict[str, Any],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="MODEL", help="Save the model, for --model and gplie.load."),
    ] = None,
    plot: Plot = None,
    known_noise: KnownNoise = False,
    device: Device = "cpu",
) -> Report:
    """Learn the motion and the noise, and print them.

    \b
    Examples:
      gplie fit groundtruth.txt --plot fit.png
      gplie fit groundtruth.txt -o rig.gplie
      gplie fit logs/*.csv --json
    """
    from . import runs

    return runs.fit(runs.read(inputs, hints, known_noise), output, plot, device)


@app.command()
@command
def compare(
    source: Annotated[
        Path, Argument(metavar="IN", help="A TUM, KITTI, EuRoC, CSV or BVH file, or a ROS bag.")
    ],
    hints: dict[str, Any],
    gap: Annotated[float | None, Option(metavar="SECONDS", help="How long each held-out gap lasts.")] = None,
    horizon: Annotated[float | None, Option(metavar="SECONDS", help="How far ahead to forecast.")] = None,
    priors: Annotated[
        list[str] | None, Option("--prior", metavar="NAME", help="Run only this row. Repeat it for more.")
    ] = None,
    folds: Annotated[int, Option(min=3, metavar="N", help="The most folds for the standard errors.")] = 10,
    output: Annotated[Path | None, Option("--output", "-o", metavar="CSV", help="Save the table.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Save a chart: .png, .pdf or .svg.")] = None,
    device: Device = "cpu",
) -> Report:
    """Score Lie and Euclidean priors on held-out poses.

    \b
    Examples:
      gplie compare groundtruth.txt --plot compare.png
      gplie compare 00.txt --times times.txt --horizon 2 -o scores.csv
      gplie compare groundtruth.txt --prior automatic --prior quaternion
    """
    from . import comparing, runs

    (track,) = runs.read([source], hints, False).tracks
    return comparing.run(track, output, plot, device, priors=priors, gap=gap, horizon=horizon, folds=folds)


@app.command()
@command
def sample(
    inputs: Inputs,
    output: Output,
    hints: dict[str, Any],
    count: Annotated[
        int, Option("--count", "-n", min=1, max=10_000, metavar="N", help="How many paths.")
    ] = 1,
    seed: Seed = 0,
    rate: Rate = None,
    at: At = None,
    at_unit: AtUnit = None,
    model: Model = None,
    form: Format = None,
    overwrite: Overwrite = False,
    known_noise: KnownNoise = False,
    device: Device = "cpu",
) -> Report:
    """Write whole paths that could have given the data.

    Several paths go to numbered files: path_1.txt, path_2.txt and so on.

    \b
    Examples:
      gplie sample groundtruth.txt -o path.txt -n 10
      gplie sample heading.csv -o path.csv --rate 50 --seed 3
    """
    from . import outputs, runs

    request = outputs.Request(output, form, rate, at, at_unit, overwrite, count)
    return runs.sample(runs.read(inputs, hints, known_noise, model), request, seed, device)


@app.command()
@command
def demo(
    plot: Annotated[Path, Option("--plot", "--output", "-o", metavar="FILE", help="The picture.")] = Path(
        "demo.png"
    ),
    seed: Seed = 0,
    device: Device = "cpu",
) -> Report:
    """Recover a tumbling body from noisy rotations with gaps.

    \b
    Examples:
      gplie demo
      gplie demo --seed 3 --plot tumble.pdf
    """
    from .demo import run

    return run(plot, seed, device)
