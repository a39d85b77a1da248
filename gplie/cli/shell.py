"""What every command shares: groups of options, the report, and the exit codes."""

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, NoReturn

import typer

BAD_INPUT, NOT_CONVERGED = 2, 1
_AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True)
class Report:
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    text: str


def command(function: Callable[..., Report]) -> Callable[..., None]:
    """Adds `--json`, makes options of each dataclass argument's fields, and turns failures into messages."""
    own = signature(function).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    parameters = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (signature(groups[name]).parameters.values() if name in groups else [own[name]])
    ]
    parameters.append(Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=_AsJson))

    @functools.wraps(function)
    def run(as_json: bool, **arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        # Only now, since it loads torch.
        from ..inference import ConvergenceError

        try:
            report = function(**arguments)
        except ConvergenceError as error:
            _fail(error, NOT_CONVERGED, as_json)
        except (ValueError, OSError) as error:
            _fail(error, BAD_INPUT, as_json)
        print(json.dumps(report.data, indent=2) if as_json else report.text)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _fail(error: Exception, code: int, as_json: bool) -> NoReturn:
    # A note names the inputs that the error is about.
    message = ": ".join([*getattr(error, "__notes__", ()), str(error)])
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    print(f"gplie: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    raise typer.Exit(code) from None
