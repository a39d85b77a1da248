"""Sensors of the body's own velocity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..checks import require_group
from ..compiled.algebra import eye
from ..groups import Group
from ..inference import BodyState
from .residual import ResidualLikelihood


class VelocityLikelihood(ResidualLikelihood):
    """y = v[axes] + bias + noise, where v is the velocity in the body frame at that instant.

    Wheel odometry on SE(2) reads `axes=(0, 2)`: forward speed and turn rate. A `bias` of True or a
    `Parameter` is learned, and a tensor is fixed. `noise` holds variances, one for each axis read.
    """

    _vectors = ("bias",)

    def __init__(
        self, group: Group, axes: Sequence[int] | None = None, bias: Any = None, *args: Any, **options: Any
    ) -> None:
        own = list(range(require_group(group).dim) if axes is None else axes)
        if not own or not set(own) <= set(range(group.dim)):
            raise ValueError(f"axes must be among the {group.dim} tangent axes of {group}, got {own}.")
        super().__init__(group, len(own), *args, **options)
        self.axes = own
        self.register_vector("bias", bias, self.width, self.batch_shape)

    def residual(self, state: BodyState, reading: Tensor) -> Tensor:
        return reading - self.for_rows("bias", reading.shape[:-1]) - state.velocity[..., self.axes]

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        """Dead reckoning from the identity."""
        velocity = observed.nan_to_num(0.0) @ eye(observed, self.group.dim)[self.axes]
        return self.group.develop((velocity[:, 1:] + velocity[:, :-1]) / 2 * times.diff().unsqueeze(-1))


class GyroscopeLikelihood(VelocityLikelihood):
    """The angular velocity in the body frame, in rad/s, with a constant bias that is learned."""

    def __init__(self, group: Group, bias: Any = True, **options: Any) -> None:
        axes = [axis for axis, is_angle in enumerate(require_group(group).angular) if is_angle]
        super().__init__(group, axes, bias, **options)
