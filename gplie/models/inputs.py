"""Reads what users pass for times and observations, checks it once, and puts it as inference takes it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import broadcast, clean_poses, refuse_rows, require_time_precision
from ..compiled.derivatives import require_reverse_mode
from ..groups import Euclidean, Group
from ..inference import Sensor
from ..likelihoods import LieLikelihood
from .clock import Clock, as_ticks
from .objects import from_matrices, from_object

#: For errors about derivatives.
MODEL_NAME = "a LieGP"
# Stands for the step of a series whose times are all the same.
_ASSUMED_STEP = 0.05
# A far forecast needs its time only to this part of the way there.
_FORECAST_PRECISION = 0.005
_FINEST_QUERY = 0.005


def as_tensor(values: Any, name: str, group: Group | None = None) -> Tensor:
    """A tensor, array, list, or SciPy or pandas object as a floating-point tensor, with all its digits."""
    values = from_object(values, group)
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            values = torch.as_tensor(
                np.array(array, np.float32 if array.dtype == np.float32 else float), device="cpu"
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must be a rectangular array of numbers (gplie.pad batches clips)."
            ) from error
    return values if values.is_floating_point() else values.double()


def as_observations(values: Any, likelihood: LieLikelihood) -> Tensor:
    """A sensor's readings as a tensor. The sensor says which of a data frame's columns it needs."""
    return as_tensor(
        values, "poses", likelihood.group if likelihood.reads_poses else Euclidean(likelihood.width)
    )


def read_sensor(
    times: Any,
    values: Any,
    likelihood: LieLikelihood,
    clock: Clock,
    device: torch.device | None = None,
    initial_path: Any = None,
    must_have_rows: bool = False,
) -> Sensor:
    """Copies of the times and the observations, with one batch shape."""
    (stamps, ticks), width = as_ticks(times, clock.unit), likelihood.width
    require_reverse_mode(MODEL_NAME, stamps, values)
    values = as_observations(values, likelihood).to(device, torch.float64, copy=True)
    seconds = clock.since_origin(stamps, ticks).to(values.device)
    if likelihood.reads_poses:
        values = from_matrices(values, likelihood.group, (seconds.squeeze(-1).shape or (1,))[-1])
    if width == 1 and (values.ndim == 1 or values.shape[-1:] != (1,)):
        values = values.unsqueeze(-1)
    if values.ndim < 2 or values.shape[-1] != width:
        raise ValueError(
            f"{type(likelihood).__name__} on {likelihood.group} takes observations of shape (..., N, {width}), "
            f"got {tuple(values.shape)}."
        )
    length = values.shape[-2]
    if seconds.shape[-2:] == (length, 1) and length != 1:
        seconds = seconds.squeeze(-1)
    if seconds.shape[-1:] != (length,):
        raise ValueError(
            f"times must have shape (..., {length}) like the observations, got {tuple(seconds.shape)}."
        )
    batch = broadcast(times=seconds.shape[:-1], poses=values.shape[:-2])
    seconds, values = seconds.expand(*batch, -1).contiguous(), values.expand(*batch, -1, -1)
    is_missing = None
    if not (length and math.isfinite(values.detach().sum() + seconds.detach().sum())):
        refuse_rows(values.isinf().any(-1), "has an infinite value. Mark a missing observation with NaN")
        is_missing = likelihood.is_missing(values)
        refuse_rows(~is_missing & ~seconds.isfinite(), "has a time that is not finite (NaN or infinite)")
        values = values.masked_fill(is_missing.unsqueeze(-1), torch.nan)
        if must_have_rows and (is_empty := is_missing.all(-1)).any():
            which = (
                f" in series {', '.join(map(str, is_empty.nonzero()[0].tolist()))}" if is_empty.ndim else ""
            )
            raise ValueError(f"There is no valid pose{which}: at least one row must be free of NaN.")
    require_time_precision(stamps, _finest_mean_step(seconds.detach(), is_missing), ticks)
    if initial_path is not None:
        initial_path = _read_path(initial_path, likelihood.group, values, is_missing)
    return Sensor(seconds, likelihood.clean(values).contiguous(), likelihood, initial_path)


def read_row(time: Any, value: Any, likelihood: LieLikelihood, clock: Clock, device: torch.device) -> Sensor:
    """One reading (..., width) at a time (...), as a sensor with one row."""
    value = as_observations(value, likelihood)
    value = from_matrices(value, likelihood.group) if likelihood.reads_poses else value
    value = value.unsqueeze(-2 if value.shape[-1:] == (likelihood.width,) else -1)
    time = time if isinstance(time, Tensor) else np.asarray(time)
    return read_sensor(time[..., None], value, likelihood, clock, device)


def read_query(times: Any, clock: Clock, known: Tensor) -> Tensor:
    """Seconds on the clock. Some `known` times of the data say how precise they have to be."""
    stamps, ticks = as_ticks(times, clock.unit)
    require_reverse_mode(MODEL_NAME, stamps)
    seconds = clock.since_origin(stamps, ticks)
    if not math.isfinite(seconds.detach().sum()):
        raise ValueError("The times asked for must be finite, and one is NaN or infinite.")
    if seconds.numel() and (stamps.dtype != torch.float64 or clock.origin):
        middle = float(known.masked_fill(known.isinf(), torch.nan).nanmedian())
        farthest = math.inf if math.isnan(middle) else float((seconds.detach() - middle).abs().max())
        require_time_precision(stamps, max(_FORECAST_PRECISION * farthest, _FINEST_QUERY), ticks)
    return seconds


def _read_path(path: Any, group: Group, values: Tensor, is_missing: Tensor | None) -> Tensor:
    path, length = as_tensor(path, "initial_path").detach().to(values), values.shape[-2]
    is_known = path.isfinite().all(-1)
    if (
        path.shape[-2:] != (length, group.width)
        or not (is_known if is_missing is None else is_known | is_missing).all()
    ):
        raise ValueError(
            f"initial_path must be finite, of shape (..., {length}, {group.width}); got {tuple(path.shape)}."
        )
    return clean_poses(group, path).clone()


def _finest_mean_step(seconds: Tensor, is_missing: Tensor | None) -> float:
    if seconds.shape[-1] < 2:
        return _ASSUMED_STEP
    count: Tensor | int
    if is_missing is None:
        (first, last), count = seconds.aminmax(dim=-1), seconds.shape[-1]
    else:
        first = seconds.masked_fill(is_missing, torch.inf).amin(-1)
        last, count = seconds.masked_fill(is_missing, -torch.inf).amax(-1), (~is_missing).sum(-1)
    steps = [step for step in ((last - first) / (count - 1)).flatten().tolist() if 0 < step < math.inf]
    return min(steps, default=_ASSUMED_STEP)
