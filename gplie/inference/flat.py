"""The normal that stands for a flat prior on a pose.

It is centred on the reference, so it pulls nowhere, and its normaliser is given back to the evidence. It must be far
wider than the posterior. Where other sensors read it before a pose does, each of them costs digits, so it is no wider.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ..likelihoods import PoseLikelihood
from .indexing import nearest_marked, take
from .observations import Knots, Sensor, like_axes
from .prior import Prior, angular_axes

# Its variance over the most that the posterior's can be.
_AT_ONCE, _CARRIED = 1e12, 1e4
# With nothing to go by, the variance is 100 rad² for an angle, and 10⁶ squared units for a position.
_UNKNOWN_ANGLE, _UNKNOWN_POSITION = 1e-2, 1e2


def may_be_carried(sensors: Sequence[Sensor]) -> bool:
    return not all(isinstance(sensor.likelihood, PoseLikelihood) for sensor in sensors)


@torch.no_grad()
def flat_variance(prior: Prior, sensors: Sequence[Sensor], knots: Knots, restarts: Tensor) -> Tensor:
    """The variance (B, dim), for a path that starts afresh at the marked knots (B, K)."""
    is_pose = [isinstance(sensor.likelihood, PoseLikelihood) for sensor in sensors]
    is_angle = angular_axes(prior.group, restarts.device)
    if not any(is_pose):
        return _CARRIED * torch.full_like(prior.mean_velocity, _UNKNOWN_POSITION).masked_fill(
            is_angle, _UNKNOWN_ANGLE
        )
    noises = (sensor.arguments[0] for sensor, own in zip(sensors, is_pose, strict=True) if own)
    noise = reduce(torch.maximum, (own.diagonal(dim1=-2, dim2=-1).nan_to_num(0.0).amax(1) for own in noises))
    if all(is_pose):
        return _AT_ONCE * noise
    has_pose = torch.tensor([*is_pose, False], device=restarts.device)[knots.sensor]
    wait = (take(knots.times, nearest_marked(has_pose)[1]) - knots.times).abs()
    drift = _mean_square_move(prior, (wait * restarts).amax(1, keepdim=True)) @ like_axes(prior.group, noise)
    carried = _CARRIED * (noise + torch.where(is_angle, drift.clamp(max=_UNKNOWN_ANGLE), drift))
    return torch.where((restarts & ~has_pose).any(1, keepdim=True), carried, _AT_ONCE * noise)


def _mean_square_move(prior: Prior, duration: Tensor) -> Tensor:
    """The prior's (B, dim), from its start and over a time (B, 1)."""
    transition, noise = (part[:, 0] for part in prior.discretise(duration))
    lead = transition[..., :1, :]
    return (lead @ prior.space.initial @ lead.mT + noise)[..., 0, 0] + (
        prior.mean_velocity * duration
    ).square()
