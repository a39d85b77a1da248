"""How a model's evidence depends on one of its lengthscales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..fitting import train
from ..inference import ConvergenceError
from ..io.objects import as_array
from ..models import LieGP
from ..models.hyperparameters import Hyperparameter, axes_shape, hyperparameters, is_duration
from .evidence import Evidence, measure

_USUAL_FACTORS = np.logspace(-1, 1, 17)
# A refit is repeated until it gains fewer nats than this.
_SETTLED, _MOST_REFITS = 0.1, 5


@torch.inference_mode(False)
def evidence_profile(
    model: LieGP,
    lengthscales: Any = None,
    *,
    refit: bool = True,
    name: str | None = None,
    axes: Sequence[int] | None = None,
) -> pd.Series:
    """The log-evidence of all of a model's data, in nats, at each lengthscale. The model is left unchanged.

    The series of a batch all get the lengthscale, and their evidences are summed. The result is NaN where the
    model does not converge, or where its evidence is of other poses than the given model's. Its `attrs` hold
    `refit` and the model's own values, `fitted`.

    Args:
        lengthscales: in seconds. By default 17, from a tenth of the model's median to ten times it.
        refit: maximise over the other learned hyperparameters at each lengthscale. False holds them.
        name: which lengthscale or period, as in `model.named_parameters()` without ``raw_``. By default the first.
        axes: the tangent axes that get the lengthscale, by default all. The others keep their own.
    """
    if not isinstance(model, LieGP):
        raise TypeError(f"Expected a LieGP, got {type(model).__name__}.")
    own = _duration(model, name)
    is_varied = _on_axes(own, axes, model.group.dim)
    fitted = np.unique(as_array(own.value[is_varied]))
    centre = float(np.exp(np.median(np.log(fitted))))
    grid = _grid(own, lengthscales, centre)
    restarts, values = measure(model).flat_restarts, pd.Series(math.nan, grid, name="log_evidence")
    # Each refit starts from its neighbour's, working outwards from the model's own values.
    for side in (grid[grid >= centre], grid[grid < centre][::-1]):
        copy = deepcopy(model).double()
        varied = _duration(copy, own.name)
        varied.raw.requires_grad_(False)
        for lengthscale in side:
            wanted = varied.constraint.inverse_transform(torch.full_like(varied.raw, lengthscale))
            varied.raw.copy_(torch.where(is_varied, wanted, varied.raw))
            with suppress(ConvergenceError):
                evidence = _maximised(copy) if refit else measure(copy)
                if evidence.flat_restarts == restarts:
                    values[lengthscale] = evidence.value
    values.index.name, values.attrs = own.name, {"refit": refit, "fitted": fitted.tolist()}
    return values


def _maximised(model: LieGP) -> Evidence:
    """`train` has a weak prior about its start, so one round stops short of a distant maximum."""
    evidence = measure(model)
    for _ in range(_MOST_REFITS):
        last, evidence = evidence, measure(train(model))
        if evidence.value < last.value + _SETTLED:
            break
    return evidence


def _duration(model: LieGP, name: str | None) -> Hyperparameter:
    durations = {each.name: each for each in hyperparameters(model) if is_duration(each)}
    if not durations:
        raise ValueError("The model has no lengthscale or period to vary.")
    if name is None:
        # A sensor's noise may have a kernel too, and the motion's comes first.
        return min(durations.values(), key=lambda each: not each.name.startswith("covar_module"))
    if name not in durations:
        raise ValueError(f"{name!r} is not a lengthscale or period. Choose from: {', '.join(durations)}.")
    return durations[name]


def _on_axes(parameter: Hyperparameter, axes: Sequence[int] | None, dim: int) -> Tensor:
    """Which of the parameter's values belong to these tangent axes."""
    is_chosen, shape = torch.ones_like(parameter.raw, dtype=torch.bool), axes_shape(parameter)
    if axes is None:
        return is_chosen
    if not np.size(axes) or not np.isin(axes, range(dim)).all():
        raise ValueError(f"axes must be some of the tangent axes 0 to {dim - 1}, got {axes}.")
    is_axis = torch.tensor(np.isin(range(dim), axes), device=is_chosen.device)
    if is_axis.all():
        return is_chosen
    if shape[-1:] != (dim,):
        raise ValueError(f"All axes share {parameter.name}, so it cannot be varied on only some.")
    return is_chosen & is_axis.view(dim, *[1] * (is_chosen.ndim - len(shape)))


def _grid(parameter: Hyperparameter, lengthscales: Any, centre: float) -> np.ndarray:
    lower = max(float(parameter.constraint.lower_bound.max()), 0.0)
    upper = float(parameter.constraint.upper_bound.min())
    grid = centre * _USUAL_FACTORS if lengthscales is None else np.unique(as_array(lengthscales))
    is_allowed = (lower < grid) & (grid < upper)
    if lengthscales is not None and not (len(grid) and is_allowed.all()):
        raise ValueError(f"lengthscales must be one or more, above {lower:g} and below {upper:g} seconds.")
    return grid[is_allowed]
