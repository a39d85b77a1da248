"""Starting values from the data, for any tree of kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from ..inference import Process
from ..models.hyperparameters import Hyperparameter, axes_shape, is_duration, learned
from .draft import Draft
from .unrolled import Unrolled

WANDER_STEPS = 5.0
_NEXT_TIMESCALE = 4.0
_QUALITY, _QUALITY_IN_RHYTHM = 2.0, 8.0
_LEAST_BESIDE_DRIFT = 1e-6
# An oscillation's period that is like a lengthscale of one.
_PERIOD = 2.0


@torch.no_grad()
def start_kernel(draft: Draft, unrolled: Unrolled, timescale: float, in_rhythm: bool = False) -> None:
    """Sets lengthscales to `timescale` steps, then variances so that moves are as large as the data's.

    With `in_rhythm`, periods start at the peaks of the data's spectrum instead.
    """
    parameters, batch = learned(draft.prior.kernel), draft.batch
    seen, elapsed = unrolled.move(int(timescale))
    seconds = (timescale * unrolled.timeline.typical_step).unsqueeze(-1).expand_as(seen)
    count = sum(each.kind == "period_length" for each in parameters)
    rhythms = list(unrolled.rhythms[..., :count].sort(-1).values.unbind(-1)) if in_rhythm else []
    for each in parameters:
        if each.kind == "period_length" and rhythms:
            assign(each, rhythms.pop(0), batch)
            seconds = seconds * _NEXT_TIMESCALE
        elif is_duration(each):
            assign(each, seconds * (_PERIOD if each.kind == "period_length" else 1.0), batch)
            seconds = seconds * _NEXT_TIMESCALE
        elif each.kind == "quality_factor":
            assign(each, torch.full_like(seen, _QUALITY_IN_RHYTHM if in_rhythm else _QUALITY), batch)
    drift = draft.prior.mean_velocity.expand(*batch, -1).reshape_as(seen) * elapsed
    seen = torch.maximum(seen - drift.square(), _LEAST_BESIDE_DRIFT * seen)
    seen = torch.maximum(seen - 2 * unrolled.noise_estimate, seen / 100) + unrolled.noise_floor
    scales = [each for each in parameters if each.kind in ("outputscale", "constant")]
    for each in scales:
        # The variance is linear in each scale, so two values give the slope.
        variances = []
        for trial in (seen, 2 * seen):
            assign(each, trial, batch)
            process = Process.build(
                draft.prior.kernel.state_space(), torch.zeros_like(seen[0]), batch, draft.timeline
            )
            variances.append(_increment_variance(process, elapsed))
        slope = (variances[1] - variances[0]) / _pool(seen, each, batch).expand(
            *batch, seen.shape[1]
        ).reshape_as(seen)
        assign(each, torch.where(slope > 0, seen / slope / len(scales), seen), batch)


def wander_start(parameter: Hyperparameter, unrolled: Unrolled) -> Tensor:
    """A value (B, dim) with which the wander lasts a few steps, and is as rough as the path."""
    noise = unrolled.noise_estimate
    if is_duration(parameter):
        return (WANDER_STEPS * unrolled.timeline.typical_step).unsqueeze(-1).expand_as(noise)
    return WANDER_STEPS * noise if parameter.kind == "outputscale" else torch.ones_like(noise)


def assign(parameter: Hyperparameter, values: Tensor, batch: torch.Size) -> None:
    """Sets a parameter from positive values (B, dim), pooled over the axes that it does not have."""
    lower, upper = parameter.constraint.lower_bound, parameter.constraint.upper_bound
    margin = torch.where(upper.isfinite(), 0.01 * (upper - lower), 0.01 * lower.abs())
    value = _pool(values, parameter, batch).reshape(parameter.raw.shape).clamp(lower + margin, upper - margin)
    parameter.raw.data.copy_(parameter.constraint.inverse_transform(value))


def _pool(values: Tensor, parameter: Hyperparameter, batch: torch.Size) -> Tensor:
    """The geometric mean, leaving out what is negligible beside the largest: an axis at rest says nothing."""
    shape, values = axes_shape(parameter), values.reshape(*batch, -1)
    if shape.numel() == values.numel():
        return values.reshape(shape)
    counts = (values > 1e-9 * values.sum_to_size(shape)).to(values.dtype)
    return ((counts * values.log()).sum_to_size(shape) / counts.sum_to_size(shape)).exp()


def _increment_variance(process: Process, elapsed: Tensor) -> Tensor:
    """The variance (B, dim) of the first increment, leaving out the states that start wide."""
    transition, noise = (part[:, 0] for part in process.discretise(elapsed))
    weights = transition[..., :1, :] * noise.new_tensor([not role.is_free for role in process.space.roles])
    return (weights @ process.space.initial @ weights.mT + noise)[..., 0, 0]
