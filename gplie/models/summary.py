"""A model's prior, hyperparameters and calibration, for people to read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import chdtri

from ..inference import ConvergenceError
from ..io.objects import tangent_names
from ..kernels import BrownianKernel, IntegratedKernel, ScaleKernel
from ..likelihoods import PoseLikelihood
from .calibration import left_out
from .hyperparameters import Hyperparameter, axes_shape, hyperparameters, is_duration
from .solutions import solve_model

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
    #: Of leave-one-out predictions: "nees" per axis (ideally 1), and the "coverage" of 95% regions.
    calibration: dict[str, float]
    notes: list[str]

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any) -> Summary:
        report = model.fit_report
        own = [each for each in hyperparameters(model) if each.module is not model.intensity]
        table = pd.concat(
            [pd.DataFrame(columns=_COLUMNS)] if not own else [_rows(model, each) for each in own]
        )
        return cls(
            f"{describe(model.covar_module)} on {model.prior_group}, with a {type(model.likelihood).__name__}",
            table.reset_index(drop=True),
            {each.name: each.value.detach().cpu().numpy().squeeze() for each in own},
            report.get("kernels", {}),
            report.get("groups", {}),
            report.get("outliers", []),
            _calibration(model),
            list(_notes(model, table)),
        )

    def __repr__(self) -> str:
        lines = [f"Prior: {self.prior}", *self._table_lines(), *self.notes]
        for title, scores in (("Kernels", self.kernels), ("Groups", self.groups)):
            if len(scores) > 1:
                lines.append(f"{title} by log-evidence:")
                lines += [
                    f"  {score:10.1f}  {name}" for name, score in sorted(scores.items(), key=lambda p: -p[1])
                ]
        if places := list(_places(self.outliers)):
            listed = ", ".join(":".join(map(str, place)) for place in places[:_MOST_LISTED])
            what = "rows" if len(places[0]) == 1 else "series:row"
            lines.append(f"Outliers: {len(places)}, at {what} {listed}{', …' * (len(places) > _MOST_LISTED)}")
        if self.calibration:
            nees, coverage = self.calibration["nees"], self.calibration["coverage"]
            lines.append(
                f"Calibration, leaving one out: NEES {nees:.2f} (ideal 1), 95% regions hold {coverage:.1%}"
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


def _rows(model: Any, parameter: Hyperparameter) -> pd.DataFrame:
    """One hyperparameter in physical units, with the standard errors that `fit` found if it still has its value."""
    value, group = parameter.value.double().cpu().numpy().ravel(), model.group
    known = model.fit_report.get("estimates", {}).get(parameter.name, {})
    is_current = len(known.get("value", ())) == len(value) and np.allclose(
        known["value"], value, rtol=1e-4, atol=0
    )
    log_error = np.array(known["log_error"], dtype=float) if is_current else np.full_like(value, np.nan)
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
    is_determined = np.full(len(value), True)
    if is_current and is_duration(parameter):
        times = model.observations.knots.times
        is_determined = (log_error < _VAGUE) & (value < float((times[:, -1] - times[:, 0]).max()))
    columns = (
        np.arange(len(value)) // width,
        _part(model, parameter),
        quantity,
        np.resize(names, len(value)),
        value**power,
        power * log_error * value**power,
        np.resize(units, len(value)),
        known["is_shared"] if is_current else False,
        is_determined,
    )
    return pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)))


def _part(model: Any, parameter: Hyperparameter) -> str:
    """The term or the sensor that a parameter belongs to. Terms of one kind are numbered."""
    if parameter.module is model:
        return "prior"
    if not parameter.name.startswith("covar_module"):
        return "sensor" + "".join(f" {int(step) + 2}" for step in parameter.name.split(".") if step.isdigit())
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
        return kind.replace("_", " "), "" if isinstance(parameter.module, PoseLikelihood) else None, 0.5
    if kind == "mean_velocity":
        return "mean velocity", "/s", 1.0
    return kind.removesuffix("_length").replace("_", " "), None, 1.0


def _calibration(model: Any) -> dict[str, float]:
    """Over the first sensor's poses, apart from the outliers that `fit` found."""
    if not isinstance(model.likelihood, PoseLikelihood):
        return {}
    try:
        solution = solve_model(model)
    except ConvergenceError:
        return {}
    knots, dim = solution.problem.knots, model.group.dim
    is_counted = (knots.sensor == 0) & (model.observations.count[:, None] > 1)
    for *series, row in _places(model.fit_report.get("outliers", [])):
        member = int(np.ravel_multi_index(series, model.batch_shape)) if series else 0
        is_counted[member] &= knots.row[member] != row
    distances = left_out(solution)[1][is_counted]
    if not len(distances):
        return {}
    return {
        "nees": float(distances.mean()) / dim,
        "coverage": float((distances < chdtri(dim, 0.05)).double().mean()),
    }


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
    if model.intensity is not None:
        low, high = (math.exp(float(level) / 2) for level in model.intensity.log_levels.aminmax())
        yield f"The motion comes in bursts and rests, from {low:.2g} to {high:.2g} times the sizes above."


def _places(rows: list[Any], series: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    for index, entry in enumerate(rows):
        yield from _places(entry, (*series, index)) if isinstance(entry, list) else [(*series, entry)]
