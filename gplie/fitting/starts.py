"""Starting values from the data, for any tree of kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..inference import Observations, Prior
from ..models import LieGP
from ..models.hyperparameters import Hyperparameter, hyperparameters
from .unrolled import Unrolled

#: The starting lengthscales, in typical steps.
TIMESCALES = (3.0, 30.0)
_NEXT_TIMESCALE = 5.0
_TIME_KINDS = ("lengthscale", "period_length")
# Noise is never taken to be below this part of a typical move, or the rounding of the coordinates.
_FINEST_NOISE = 1e-7
_ROUNDING = 1e-14


def noise_floor(data: Observations) -> Tensor:
    """The least noise variance (B, dim). Without one, a body at rest would have infinite evidence."""
    rounding = _ROUNDING * data.guess.abs().amax((1, 2)).unsqueeze(-1)
    return _FINEST_NOISE**2 * data.mean_square_move + rounding.square()


def learned(module: torch.nn.Module) -> list[Hyperparameter]:
    return [each for each in hyperparameters(module) if each.raw.requires_grad]


@torch.no_grad()
def start_kernel(model: LieGP, unrolled: Unrolled, timescale: float) -> None:
    """Sets lengthscales to `timescale` steps, then variances so that moves are as large as the data's."""
    _, _, data = model.assemble()
    parameters = learned(model.covar_module)
    seconds = (timescale * data.typical_step).unsqueeze(-1).expand(-1, model.group.dim)
    for place, each in enumerate(each for each in parameters if each.kind in _TIME_KINDS):
        assign(each, seconds * _NEXT_TIMESCALE**place, model)
    lag = max(min(int(timescale), unrolled.times.shape[-1] // 3), 1)
    seen, elapsed = unrolled.mean_square_move(lag)
    seen = torch.maximum(seen - 2 * unrolled.noise_estimate(), seen / 100) + noise_floor(data)
    elapsed = torch.where(elapsed > 0, elapsed, data.typical_step[:, None])
    scales = [each for each in parameters if each.kind == "outputscale"]
    for each in scales:
        # The variance is linear in each scale, so two values give the slope.
        variances = []
        for trial in (1.0, 2.0):
            assign(each, torch.full_like(seen, trial), model)
            variances.append(_increment_variance(model.assemble()[0], elapsed))
        slope = variances[1] - variances[0]
        assign(each, torch.where(slope > 0, seen / slope / len(scales), 1.0), model)


def assign(parameter: Hyperparameter, values: Tensor, model: LieGP) -> None:
    """Sets a parameter from positive values (B, dim), pooled over the axes that it does not have."""
    own: Any = getattr(parameter.module, "batch_shape", ())
    shape = parameter.raw.shape if parameter.kind == "noise" else torch.Size(own)
    logs = values.log().view(*model.batch_shape, -1)
    value = (logs.sum_to_size(shape) / (logs.numel() // shape.numel())).exp()
    lower, upper = parameter.constraint.lower_bound, parameter.constraint.upper_bound
    margin = torch.where(upper.isfinite(), 0.01 * (upper - lower), 0.01 * lower.abs())
    value = value.reshape(shape + (1,) * (parameter.raw.ndim - len(shape))).clamp(
        lower + margin, upper - margin
    )
    parameter.raw.data.copy_(parameter.constraint.inverse_transform(value))


def _increment_variance(prior: Prior, elapsed: Tensor) -> Tensor:
    """The variance (B, dim) of the first increment, leaving out the states that start wide."""
    transition, noise = (part[:, 0] for part in prior.discretise(elapsed))
    weights = transition[..., :1, :] * noise.new_tensor([not role.is_free for role in prior.space.roles])
    return (weights @ prior.space.initial @ weights.mT + noise)[..., 0, 0]
