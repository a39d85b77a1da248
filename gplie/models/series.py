"""One sensor's times and readings, checked and in the form that inference takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..densities.checks import broadcast
from ..groups import Euclidean, Group
from ..likelihoods import LieLikelihood, PoseLikelihood
from ..likelihoods.base import refuse_rows
from .clock import Clock, require_precision
from .objects import from_matrices, from_object

# Stands for the step of a series whose times are all the same.
_ASSUMED_STEP = 0.05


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
    is_pose = isinstance(likelihood, PoseLikelihood)
    return as_tensor(values, "poses", likelihood.group if is_pose else Euclidean(likelihood.width))


class Series(NamedTuple):
    """Seconds (..., N) and readings (..., N, width) in float64, with one batch shape."""

    times: Tensor
    values: Tensor

    @classmethod
    def read(cls, times: Any, values: Any, likelihood: LieLikelihood, clock: Clock) -> Series:
        seconds, values, width = clock.seconds(times), as_observations(values, likelihood), likelihood.width
        values = values.double()
        if isinstance(likelihood, PoseLikelihood):
            values = from_matrices(values, likelihood.group, (seconds.squeeze(-1).shape or (1,))[-1])
        seconds = seconds.to(values.device)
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
        seconds, values = seconds.expand(*batch, -1), values.expand(*batch, -1, -1)
        refuse_rows(values.isinf().any(-1), "has an infinite value. Mark a missing observation with NaN")
        is_present = ~values.isnan().any(-1)
        refuse_rows(is_present & ~seconds.isfinite(), "has a time that is not finite (NaN or infinite)")
        require_precision(times, clock.unit, _finest_mean_step(seconds.detach(), is_present))
        return cls(seconds.clone(), likelihood.clean(values).clone())

    def matches(self, other: Series) -> bool:
        """Whether the two hold the same rows, but for the rounding of quaternions that are normalised again."""
        if self.values.shape != other.values.shape:
            return False
        pairs = zip(self, other, (0.0, 1e-15), strict=True)
        return all(torch.allclose(a, b, rtol=tolerance, atol=0, equal_nan=True) for a, b, tolerance in pairs)

    def flat(self, batch: torch.Size) -> Series:
        length, width = self.values.shape[-2:]
        times, values = self.times.expand(*batch, -1), self.values.expand(*batch, -1, -1)
        return Series(times.reshape(-1, length), values.reshape(-1, length, width))


def _finest_mean_step(seconds: Tensor, is_present: Tensor) -> float:
    if seconds.shape[-1] < 2:
        return _ASSUMED_STEP
    first, last = seconds.masked_fill(~is_present, torch.inf), seconds.masked_fill(~is_present, -torch.inf)
    span = last.amax(-1) - first.amin(-1)
    steps = (span / (is_present.sum(-1) - 1))[span > 0]
    return float(steps.min()) if len(steps) else _ASSUMED_STEP
