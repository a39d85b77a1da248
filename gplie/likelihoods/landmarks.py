"""A known point or direction, seen from the other frame."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..checks import refuse_rows, require_group
from ..groups import Group
from ..inference import BodyState, Site
from .residual import ResidualLikelihood


class PointLikelihood(ResidualLikelihood):
    """y = g · point + noise: where a GNSS antenna or a marker on the body is, in the world.

    With `fixed_in="world"`, y = g⁻¹ · point + noise: where a landmark is, seen from the body. `point` is one for all
    readings, for each series, or (..., N, point_dim) for each row. As a `Parameter` it is learned.
    """

    _vectors = ("point",)

    def __init__(self, group: Group, point: Any, fixed_in: str = "body", *args: Any, **options: Any) -> None:
        super().__init__(group, require_group(group).point_dim, *args, **options)
        self.fixed_in = _read_frame(fixed_in)
        self.register_vector("point", point, self.width)

    def residual(self, state: BodyState, reading: Tensor) -> Tensor:
        pose = state.pose if self.fixed_in == "body" else self.group.inverse(state.pose)
        return reading - self.group.act(pose, self.for_rows("point", reading.shape[:-1]))


class RangeLikelihood(ResidualLikelihood):
    """The distance from the body's origin to a `beacon`, which is given as a `PointLikelihood`'s point is."""

    _vectors = ("beacon",)

    def __init__(self, group: Group, beacon: Any, *args: Any, **options: Any) -> None:
        super().__init__(group, 1, *args, **options)
        self.register_vector("beacon", beacon, group.point_dim)

    def residual(self, state: BodyState, reading: Tensor) -> Tensor:
        beacon = self.for_rows("beacon", reading.shape[:-1])
        position = self.group.act(state.pose, beacon.new_zeros(beacon.shape[-1]))
        return reading - (position - beacon).norm(dim=-1, keepdim=True)


class DirectionLikelihood(ResidualLikelihood):
    """The unit vector along a known `direction`, with von Mises-Fisher noise. Lengths are ignored.

    With `fixed_in="world"` the body sees a direction such as gravity's. With `"body"` the world sees one
    that the body carries. `noise` (*batch_shape, 1) is the variance of the angle about each axis, 1 / κ.
    """

    direction: Tensor
    _vectors = ("direction",)

    def __init__(
        self, group: Group, direction: Any, fixed_in: str = "world", *args: Any, **options: Any
    ) -> None:
        width = require_group(group).point_dim
        super().__init__(
            group, width, *args, channels=1 if options.get("covariance") is None else width, **options
        )
        self.fixed_in = _read_frame(fixed_in)
        self.register_vector("direction", direction, width)
        if width not in (2, 3) or not any(group.angular) or not self.direction.any(-1).all():
            raise ValueError(f"direction must not be zero, and {group} must rotate the plane or space.")

    def residual(self, state: BodyState, reading: Tensor) -> Tensor:
        pose = state.pose if self.fixed_in == "body" else self.group.inverse(state.pose)
        unit = torch.nn.functional.normalize(self.for_rows("direction", reading.shape[:-1]).double(), dim=-1)
        seen = self.group.act(pose, unit) - self.group.act(pose, unit.new_zeros(self.width))
        return reading - seen / seen.norm(dim=-1, keepdim=True)

    def linearise(self, state: BodyState, observed: Tensor) -> Site:
        """κ (y · seen − 1) is a Gaussian's exponent already. Only the normaliser is the sphere's."""
        site = super().linearise(state, observed)
        variance = self._covariance_for(observed).diagonal(dim1=-2, dim2=-1).mean(-1)
        area = torch.special.i0e(1 / variance) if self.width == 2 else -variance * (-2 / variance).expm1()
        extra = self.width / 2 * (math.tau * variance).log() - (math.tau * area).log()
        return site._replace(log_scale=site.log_scale + extra)

    def is_missing(self, observed: Tensor) -> Tensor:
        return observed.isnan().any(-1)

    def freedom(self, observed: Tensor) -> int:
        return self.width - 1

    def clean(self, observed: Tensor) -> Tensor:
        length = super().clean(observed).norm(dim=-1, keepdim=True)
        refuse_rows(length[..., 0] == 0, "has a direction of length zero. Mark a missing one with NaN")
        return observed / length


def _read_frame(fixed_in: str) -> str:
    if fixed_in not in ("body", "world"):
        raise ValueError(f'fixed_in is "body" or "world", got {fixed_in!r}.')
    return fixed_in
