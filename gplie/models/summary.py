"""A model's prior, hyperparameters and calibration, for people to read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import chdtri

from ..inference import ConvergenceError, Problem, Sensor, solve
from ..io.objects import tangent_names
from ..kernels import BrownianKernel, IntegratedKernel, ScaleKernel
from .assembly import Prior, assemble
from .errors import log_errors
from .hyperparameters import Hyperparameter, axes_shape, hyperparameters, is_duration
from .intensity import Intensity

# A lengthscale is undetermined if its logarithm has a larger standard error than this.
_VAGUE = 0.9
_MOST_LISTED = 20
_MOTIONS = ("amplitude", "speed", "acceleration", "jerk")
_COLUMNS = ["series", "part", "quantity", "axis", "value", "error", "unit", "is_shared", "is_determined"]


@dataclass(frozen=True, eq=False)
class Summary:
    """Print it to read it. The text shows a batch by its medians, and the fields hold every series."""

    prior: str
    #: One row for each series, hyperparameter and axis, in physical units. Variances are given as their roots.
    table: pd.DataFrame
    #: Each hyperparameter under its name in the model, as the model holds it.
    values: dict[str, np.ndarray]
    #: The log-evidence of the kernels and of the groups that `fit` tried, less the winner's.
    kernels: dict[str, float]
    groups: dict[str, float]
    #: The rows that `fit` found to be outliers, in lists nested like the batch.
    outliers: list[Any]
    #: The rows that repeat an old reading under a new stamp, nested in the same way.
    held: list[Any]
    #: The first row after each jump of the sensor's frame.
    jumps: list[Any]
    #: Of leave-one-out predictions: "nees" per axis (ideally 1), and the "coverage" of 95% regions.
    calibration: dict[str, float]
    notes: list[str]
    #: The same for each sensor, in the order that they were added.
    sensors: list[dict[str, float]]

    def __repr__(self) -> str:
        lines = [f"Prior: {self.prior}", *self._table_lines(), *self.notes]
        for title, scores in (("Kernels", self.kernels), ("Groups", self.groups)):
            if len(scores) > 1:
                lines.append(f"{title} by log-evidence:")
                lines += [
                    f"  {score:10.1f}  {name}" for name, score in sorted(scores.items(), key=lambda p: -p[1])
                ]
        for title, rows in (("Outliers", self.outliers), ("Held readings", self.held), ("Jumps", self.jumps)):
            if places := list(_places(rows)):
                listed = ", ".join(":".join(map(str, place)) for place in places[:_MOST_LISTED])
                what = "rows" if len(places[0]) == 1 else "series:row"
                lines.append(
                    f"{title}: {len(places)}, at {what} {listed}{', …' * (len(places) > _MOST_LISTED)}"
                )
        for index, own in enumerate(self.sensors):
            if own:
                which = f" of sensor {index + 1}" * (len(self.sensors) > 1)
                lines.append(
                    f"Calibration{which}, leaving one out: NEES {own['nees']:.2f} (ideal 1), "
                    f"95% regions hold {own['coverage']:.1%}"
                )
        return "\n".join(lines)

    def _table_lines(self) -> list[str]:
        if self.table.empty:
            return []
        cells: dict[str, dict[str, str]] = {}
        for (part, quantity, axis), rows in self.table.groupby(["part", "quantity", "axis"], sort=False):
            value, error = rows["value"].median(), rows["error"].dropna()
            cell = (
                f"{value:.3g}"
                + (f" ± {error.median():.2g}" if len(error) else "")
                + f" {rows['unit'].iloc[0]}"
            )
            is_vague = rows["is_determined"].mean() <= 0.5
            cells.setdefault(f"{part} {quantity}", {})[axis] = cell.strip() + " ?" * bool(is_vague)
        count = self.table["series"].nunique()
        heading = [f"Medians of {count} series:"] * (count > 1)
        return heading + pd.DataFrame(cells).T.fillna("").to_string().splitlines()


@torch.no_grad()
def summarise(model: Any, prior: Prior, sensors: Sequence[Sensor], report: dict[str, Any]) -> Summary:
    """`model` holds the modules of the prior and the sensors, under the names that users know."""
    problem = assemble(prior, sensors)
    own = [each for each in hyperparameters(model) if not isinstance(each.module, Intensity)]
    known = {each.name: found for each in own if (found := _reported(report, each))}
    if len(known) < len(own):
        measured = log_errors(own, lambda: assemble(prior, sensors, problem.timeline))
        known = {name: (errors, False) for name, errors in measured.items()} | known
    span = float((problem.knots.times[:, -1] - problem.knots.times[:, 0]).max())
    rows = [_rows(model, each, *known[each.name], span) for each in own]
    table, calibrations = pd.concat(rows or [pd.DataFrame(columns=_COLUMNS)]), _calibrations(problem, report)
    return Summary(
        f"{describe(prior.kernel)} on {prior.group}, with a {type(sensors[0].likelihood).__name__}",
        table.reset_index(drop=True),
        {each.name: each.value.detach().cpu().numpy().squeeze() for each in own},
        report.get("kernels", {}),
        report.get("groups", {}),
        report.get("outliers", []),
        report.get("held", []),
        report.get("jumps", []),
        calibrations[0],
        [*_notes(model, table), *report.get("notes", [])],
        calibrations,
    )


def _reported(report: dict[str, Any], parameter: Hyperparameter) -> tuple[np.ndarray, Any] | None:
    """The errors of its logarithm that `fit` found and whether each is shared, if it still has the fit's value."""
    known, value = (
        report.get("estimates", {}).get(parameter.name, {}),
        parameter.value.double().cpu().numpy().ravel(),
    )
    if len(known.get("value", ())) != len(value) or not np.allclose(known["value"], value, rtol=1e-4, atol=0):
        return None
    return np.array(known["log_error"], dtype=float), known["is_shared"]


def describe(kernel: Any) -> str:
    """A kernel tree in one line, without its scales."""
    if isinstance(kernel, ScaleKernel):
        return describe(kernel.base_kernel)
    name = type(kernel).__name__.removesuffix("Kernel")
    if hasattr(kernel, "kernels"):
        return " + ".join(map(describe, kernel.kernels)) if name == "Additive" else _product(kernel)
    if hasattr(kernel, "base_kernel"):
        return f"{name}({describe(kernel.base_kernel)})"
    return f"{name} {round(2 * kernel.nu)}/2" if hasattr(kernel, "nu") else name


def _product(kernel: Any) -> str:
    return " × ".join(f"({text})" if " + " in text else text for text in map(describe, kernel.kernels))


def _rows(
    model: Any, parameter: Hyperparameter, log_error: np.ndarray, is_shared: Any, span: float
) -> pd.DataFrame:
    """One hyperparameter in physical units."""
    value, group = parameter.value.double().cpu().numpy().ravel(), model.group
    width = (axes_shape(parameter) or (1,))[-1]
    width = width if len(value) % width == 0 else len(value)
    names = (
        tangent_names(group)
        if width == group.dim
        else ["all"]
        if width == 1
        else list(map(str, range(width)))
    )
    lengths = ["rad" if is_angle else "m" for is_angle in group.angular]
    lengths = lengths if width == group.dim else [" or ".join(dict.fromkeys(lengths))] * width
    quantity, per_time, power = _meaning(model, parameter)
    units = (
        [length + per_time for length in lengths]
        if per_time is not None
        else ["s" * is_duration(parameter)] * width
    )
    is_determined = np.isfinite(log_error)
    if is_duration(parameter):
        is_determined = (log_error < _VAGUE) & (value < span)
    columns = (
        np.arange(len(value)) // width,
        _part(model, parameter),
        quantity,
        np.resize(names, len(value)),
        value**power,
        power * log_error * np.abs(value) ** power,
        np.resize(units, len(value)),
        is_shared,
        is_determined,
    )
    return pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)))


def _part(model: Any, parameter: Hyperparameter) -> str:
    """The term or the sensor that a parameter belongs to. Terms of one kind are numbered."""
    if parameter.module is model:
        return "prior"
    if not parameter.name.startswith("covar_module"):
        return ("wander" if ".wander." in parameter.name else "sensor") + "".join(
            f" {int(step) + 2}" for step in parameter.name.split(".") if step.isdigit()
        )
    term = parameter.module
    while isinstance(term, ScaleKernel):
        term = term.base_kernel
    alike = [
        k for k in model.covar_module.modules() if type(k) is type(term) and describe(k) == describe(term)
    ]
    return describe(term) + f" #{alike.index(term) + 1}" * (len(alike) > 1)


def _meaning(model: Any, parameter: Hyperparameter) -> tuple[str, str | None, float]:
    """What to call a parameter, its unit after a length or angle if it has one, and the power that is shown."""
    kind, steps = parameter.kind, parameter.name.split(".")
    if kind in ("outputscale", "constant"):
        outside = (model.get_submodule(".".join(steps[:depth])) for depth in range(1, len(steps)))
        order = sum(isinstance(kernel, IntegratedKernel) for kernel in outside)
        inside = list(parameter.module.modules())
        if any(isinstance(kernel, BrownianKernel | IntegratedKernel) for kernel in inside):
            order += sum(isinstance(kernel, IntegratedKernel) for kernel in inside)
            return "scale", f"/s^{order + 0.5 * any(isinstance(k, BrownianKernel) for k in inside):g}", 0.5
        return _MOTIONS[min(order, 3)], ("", "/s")[order] if order < 2 else f"/s^{order}", 0.5
    if kind.endswith("noise"):
        return kind.replace("_", " "), "" if getattr(parameter.module, "reads_poses", False) else None, 0.5
    if kind == "mean_velocity":
        return "mean velocity", "/s", 1.0
    return kind.removesuffix("_length").replace("_", " "), None, 1.0


def _calibrations(problem: Problem, report: dict[str, Any]) -> list[dict[str, float]]:
    """Over each sensor's readings, apart from the outliers that `fit` found."""
    try:
        solution = solve(problem)
    except ConvergenceError:
        return [{} for _ in problem.sensors]
    knots, (errors, distances), found = solution.problem.knots, solution.left_out(), []
    is_counted = (problem.timeline.count[:, None] > 1).repeat(1, knots.times.shape[1])
    for *series, row in [*_places(report.get("outliers", [])), *_places(report.get("jumps", []))]:
        member = int(np.ravel_multi_index(series, problem.sensors[0].batch)) if series else 0
        is_counted[member] &= (knots.row[member] != row) | (knots.sensor[member] != 0)
    for index, sensor in enumerate(problem.sensors):
        is_own = is_counted & (knots.sensor == index)
        freedom = sensor.likelihood.freedom(sensor.readings.view(*sensor.batch, *sensor.readings.shape[1:]))
        if isinstance(freedom, torch.Tensor):
            freedom = freedom.view_as(sensor.times).gather(1, knots.rows_of(index))[is_own].cpu().numpy()
        elif freedom is None:
            freedom = (errors[is_own] != 0).sum(-1).cpu().numpy()
        own = distances[is_own].cpu().numpy()
        nees, is_inside = (
            own.sum() / max(np.broadcast_to(freedom, own.shape).sum(), 1),
            own < chdtri(freedom, 0.05),
        )
        found.append({"nees": float(nees), "coverage": float(is_inside.mean())} if len(own) else {})
    return found


def _notes(model: Any, table: pd.DataFrame) -> Iterator[str]:
    if any(not is_angle for is_angle in model.group.angular):
        yield "Here m stands for the data's own unit of length."
    vague = table[~table["is_determined"].astype(bool)]
    for (part, quantity), rows in vague.groupby(["part", "quantity"], sort=False):
        where = f" in {rows['series'].nunique()} series" * (table["series"].nunique() > 1)
        yield f"? The data cannot determine the {quantity} of {part} on {', '.join(rows['axis'].unique())}{where}."
    shared = table[table["is_shared"].astype(bool)].groupby(["part", "quantity"], sort=False)["axis"].unique()
    if len(shared) and table["series"].nunique() == 1:
        yield "Shared by like axes: " + "; ".join(
            f"{' '.join(key)} ({', '.join(axes)})" for key, axes in shared.items()
        )
    velocity = model.mean_velocity
    if velocity.any() and not velocity.requires_grad:
        typical = velocity.reshape(-1, model.group.dim).median(0).values.tolist()
        listed = (
            f"{name} {value:z.3g}" for name, value in zip(tangent_names(model.group), typical, strict=True)
        )
        yield f"Mean velocity, a second: {', '.join(listed)}"
    for what, intensity in (("motion", model.intensity), ("noise", model.noise_intensity)):
        if intensity is not None:
            low, high = (math.exp(float(level) / 2) for level in intensity.log_levels.aminmax())
            yield f"The {what} comes in bursts and rests, from {low:.2g} to {high:.2g} times the sizes above."
    if (coverage := model.fit_report.get("held_out_coverage")) is not None:
        yield f"In held-out blocks, Gaussian 95% regions hold {coverage:.0%} of the poses."
    if model.dispersion is not None:
        freedom, growth = model.dispersion.deg_free.min(), model.dispersion.inflation.max().sqrt()
        extreme = " at the most" * (model.dispersion.scale.numel() > 1)
        yield (
            f"Predictions have heavy tails: a Student's t of {freedom:.2g} degrees of freedom, "
            f"with {growth:.2g} times the Gaussian's standard deviations{extreme}."
        )
    if getattr(model.likelihood, "wander", None) is not None:
        yield "The sensor wanders: part of its noise lasts for several poses, and is smoothed out of the path."


def _places(rows: list[Any], series: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    for index, entry in enumerate(rows):
        yield from _places(entry, (*series, index)) if isinstance(entry, list) else [(*series, entry)]
