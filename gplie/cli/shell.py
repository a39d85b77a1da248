"""What every command shares: the options that describe a file, the report, and the exit codes."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

BAD_INPUT, NOT_CONVERGED = 2, 1

# The fields of `gplie.io.Hints`, which cannot be imported here without torch.
_HINTS: dict[str, tuple[type, str, str]] = {
    "columns": (
        str,
        "ROLES",
        "What each column holds (t,x,y,_,yaw), or some by name or number (t=clock,yaw=5).",
    ),
    "input_format": (str, "NAME", "Read columns by position: tum, kitti or euroc."),
    "quaternion": (str, "ORDER", "xyzw or wxyz, where the columns' names do not say."),
    "euler": (str, "AXES", "The Euler sequence, such as ZYX (upper case is intrinsic), or rotvec."),
    "angle_unit": (str, "UNIT", "rad or deg."),
    "time_unit": (str, "UNIT", "s, ms, us, ns or hhmm."),
    "date_format": (str, "FORMAT", "The format of dates, such as '%d/%m/%Y %H:%M:%S'."),
    "times": (str, "FILE", "The times of an input that has none, such as KITTI's."),
    "input_rate": (float, "HZ", "The rate of an input that has no times."),
    "missing": (float, "VALUE", "A number that stands for a missing value."),
    "topic": (str, "NAME", "The topic of a bag, or /tf:parent:child."),
}


@dataclass(frozen=True)
class Report:
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    text: str


def _option(name: str, kind: Any, default: Any, *flags: str, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*flags, **settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def command(function: Callable[..., Report]) -> Callable[..., None]:
    """Adds `--json`, turns a `hints` argument into its options, and turns failures into messages."""
    own = inspect.signature(function).parameters
    parameters = [parameter for name, parameter in own.items() if name != "hints"]
    parameters.append(_option("as_json", bool, False, "--json", help="Print the result as JSON."))
    if "hints" in own:
        for name, (kind, metavar, text) in _HINTS.items():
            flag = "--" + name.replace("_", "-")
            parameters.append(_option(name, kind | None, None, flag, metavar=metavar, help=text))

    @functools.wraps(function)
    def run(as_json: bool, **arguments: Any) -> None:
        if "hints" in own:
            arguments["hints"] = {name: arguments.pop(name) for name in _HINTS}
        try:
            report = function(**arguments)
        except Exception as error:
            from ..inference import ConvergenceError

            if not isinstance(error, ValueError | OSError | ConvergenceError):
                raise
            # A note names the inputs that the error is about.
            message = ": ".join([*getattr(error, "__notes__", ()), str(error)])
            if isinstance(error, OSError) and error.filename:
                message = f"{error.filename}: {error.strerror}."
            print(f"gplie: {message}", file=sys.stderr)
            if as_json:
                print(json.dumps({"error": message}))
            raise typer.Exit(NOT_CONVERGED if isinstance(error, ConvergenceError) else BAD_INPUT) from None
        print(json.dumps(report.data, indent=2) if as_json else report.text)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
