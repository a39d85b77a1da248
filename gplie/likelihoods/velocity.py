"""Sensors of the body's own velocity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiled.algebra import eye
from ..densities.checks import require_group
from ..groups import Group
from .base import LieLikelihood, Site
from .parameters import Positive, register_constant, register_positive


class VelocityLikelihood(LieLikelihood):
    """y = v[axes] + bias + noise, where v is the velocity in the body frame at that instant.

    Wheel odometry on SE(2) reads `axes=(0, 2)`: forward speed and turn rate. A `bias` of True or a
    `Parameter` is learned, and a tensor is fixed. `noise` holds variances, one for each axis read.
    """

    observes_velocity = True
    has_moving_curvature = False
    noise = Positive()

    def __init__(
        self,
        group: Group,
        axes: Sequence[int] | None = None,
        bias: Any = None,
        noise_prior: Any = None,
        noise_constraint: Any = None,
        batch_shape: Any = (),
    ) -> None:
        own = list(range(require_group(group).dim) if axes is None else axes)
        super().__init__(group, len(own))
        if not own or not set(own) <= set(range(group.dim)):
            raise ValueError(f"axes must be among the {group.dim} tangent axes of {group}, got {own}.")
        self.axes, self.batch_shape = own, torch.Size(batch_shape)
        register_constant(self, "bias", bias, self.width, self.batch_shape)
        register_positive(self, "noise", (*batch_shape, self.width), 1e-2, noise_prior, noise_constraint)

    def site_arguments(self) -> tuple[Tensor, ...]:
        return torch.diag_embed(self.noise).unsqueeze(-3), self.bias[..., None, None, :]

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor, *arguments: Tensor) -> Site:
        assert velocity is not None
        dim, residual = self.group.dim, observed - arguments[1].squeeze(-2) - velocity[..., self.axes]
        return Site(
            eye(pose, 2 * dim)[dim:][self.axes], residual, arguments[0], torch.zeros_like(residual[..., 0])
        )

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        """Dead reckoning from the identity."""
        velocity = observed @ eye(observed, self.group.dim)[self.axes]
        return self.group.develop((velocity[:, 1:] + velocity[:, :-1]) / 2 * times.diff().unsqueeze(-1))


class GyroscopeLikelihood(VelocityLikelihood):
    """The angular velocity in the body frame, in rad/s, with a constant bias that is learned."""

    def __init__(self, group: Group, bias: Any = True, **options: Any) -> None:
        axes = [axis for axis, is_angle in enumerate(require_group(group).angular) if is_angle]
        super().__init__(group, axes, bias, **options)
