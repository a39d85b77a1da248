"""The normal that stands for a flat prior on a pose.

It is centred on the reference, so it pulls nowhere, and its normaliser is given back to the evidence. It must be far
wider than the posterior. Where other sensors read it before a pose does, each of them costs digits, so it is no wider.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from .geometry import angular_axes, like_axes
from .indexing import nearest_marked, take
from .process import Process
from .sensor import Sensor
from .timeline import Knots

# Its variance over the most that the posterior's can be.
_AT_ONCE, _CARRIED = 1e12, 1e4
# With nothing to go by, the variance is 100 rad² for an angle, and 10⁶ squared units for a position.
_UNKNOWN_ANGLE, _UNKNOWN_POSITION = 1e-2, 1e2


@torch.no_grad()
def flat_variance(process: Process, sensors: Sequence[Sensor], knots: Knots, is_loose: Tensor) -> Tensor:
    """The variance (B, dim), for a path that starts afresh on the marked axes of the knots (B, K, dim)."""
    is_pose, is_angle = (
        [own.noise is not None for own in sensors],
        angular_axes(process.group, is_loose.device),
    )
    if not any(is_pose):
        unknown = torch.full_like(process.mean_velocity, _UNKNOWN_POSITION)
        return _CARRIED * unknown.masked_fill(is_angle, _UNKNOWN_ANGLE)
    noise = _pose_variances(sensors)
    if all(is_pose):
        return _AT_ONCE * noise
    restarts, has_pose = (
        is_loose.any(-1),
        torch.tensor([*is_pose, False], device=is_loose.device)[knots.sensor],
    )
    wait = (take(knots.times, nearest_marked(has_pose)[1]) - knots.times).abs()
    drift = _mean_square_move(process, (wait * restarts).amax(1, keepdim=True)) @ like_axes(
        process.group, noise
    )
    carried = _CARRIED * (noise + torch.where(is_angle, drift.clamp(max=_UNKNOWN_ANGLE), drift))
    return torch.where((restarts & ~has_pose).any(1, keepdim=True), carried, _AT_ONCE * noise)


def _pose_variances(sensors: Sequence[Sensor]) -> Tensor:
    """The largest variance (B, dim) that the white noise of a pose has."""
    noises = (own.noise.covariance.diagonal(dim1=-2, dim2=-1) for own in sensors if own.noise)
    return reduce(torch.maximum, (own.nan_to_num(0.0).amax(1) for own in noises))


def _mean_square_move(process: Process, duration: Tensor) -> Tensor:
    """The prior's (B, dim), from its start and over a time (B, 1)."""
    transition, noise = (part[:, 0] for part in process.discretise(duration))
    lead = transition[..., :1, :]
    return (lead @ process.space.initial @ lead.mT + noise)[..., 0, 0] + (
        process.mean_velocity * duration
    ).square()
