"""The commands' arguments and help. Each imports its work when it runs, so that help needs no torch."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .. import __version__
from .options import Device, KnownNoise, Model, Plot, Reading, Seed, Sources, Writing
from .shell import Report, command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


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
    sources: Sources,
    writing: Writing,
    velocity: Annotated[bool, Option("--velocity", help="Add body-frame velocities.")] = False,
    std: Annotated[bool, Option("--std", help="Add body-frame standard deviations.")] = False,
    plot: Plot = None,
    model: Model = None,
    known_noise: KnownNoise = False,
    device: Device = "cpu",
    *,
    reading: Reading,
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
    from . import runs
    from .inputs import read_inputs

    return runs.smooth(
        read_inputs(sources, reading, known_noise, model), writing, velocity, std, plot, device
    )


@app.command()
@command
def fit(
    sources: Sources,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="MODEL", help="Save the model, for --model and gplie.load."),
    ] = None,
    plot: Plot = None,
    known_noise: KnownNoise = False,
    device: Device = "cpu",
    *,
    reading: Reading,
) -> Report:
    """Learn the motion and the noise, and print them.

    \b
    Examples:
      gplie fit groundtruth.txt --plot fit.png
      gplie fit groundtruth.txt -o rig.gplie
      gplie fit logs/*.csv --json
    """
    from . import runs
    from .inputs import read_inputs

    return runs.fit(read_inputs(sources, reading, known_noise), output, plot, device)


@app.command()
@command
def compare(
    sources: Sources,
    gap: Annotated[float | None, Option(metavar="SECONDS", help="How long each held-out gap lasts.")] = None,
    horizon: Annotated[float | None, Option(metavar="SECONDS", help="How far ahead to forecast.")] = None,
    priors: Annotated[
        list[str] | None, Option("--prior", metavar="NAME", help="Run only this row. Repeat it for more.")
    ] = None,
    folds: Annotated[int, Option(min=3, metavar="N", help="The most folds for the standard errors.")] = 10,
    output: Annotated[Path | None, Option("--output", "-o", metavar="CSV", help="Save the table.")] = None,
    series_output: Annotated[
        Path | None, Option("--by-series", metavar="CSV", help="Save each file's own scores.")
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Save a chart: .png, .pdf or .svg.")] = None,
    device: Device = "cpu",
    *,
    reading: Reading,
) -> Report:
    """Score Lie and Euclidean priors on held-out poses, and by their evidence.

    Several files give one table, whose means and standard errors run over the files.

    \b
    Examples:
      gplie compare groundtruth.txt --plot compare.png
      gplie compare 00.txt --times times.txt --horizon 2 -o scores.csv
      gplie compare groundtruth.txt --prior automatic --prior quaternion
      gplie compare clips/*.txt -o scores.csv --by-series clips.csv
    """
    from . import comparing
    from .inputs import read_inputs

    options = {"priors": priors, "gap": gap, "horizon": horizon, "folds": folds}
    return comparing.run(read_inputs(sources, reading), output, series_output, plot, device, **options)


@app.command()
@command
def sample(
    sources: Sources,
    writing: Writing,
    count: Annotated[
        int, Option("--count", "-n", min=1, max=10_000, metavar="N", help="How many paths.")
    ] = 1,
    seed: Seed = 0,
    model: Model = None,
    known_noise: KnownNoise = False,
    device: Device = "cpu",
    *,
    reading: Reading,
) -> Report:
    """Write whole paths that could have given the data.

    Several paths go to numbered files: path_1.txt, path_2.txt and so on.

    \b
    Examples:
      gplie sample groundtruth.txt -o path.txt -n 10
      gplie sample heading.csv -o path.csv --rate 50 --seed 3
    """
    from . import runs
    from .inputs import read_inputs

    return runs.sample(read_inputs(sources, reading, known_noise, model), writing, count, seed, device)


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
