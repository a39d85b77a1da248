"""Poses with Gaussian noise in the body frame."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..groups import Group
from .base import Site
from .parameters import Positive, register_positive
from .variational import VariationalPoseLikelihood


class WrappedGaussianLikelihood(VariationalPoseLikelihood):
    """y = g Exp(ε), with ε ~ N(0, diag(noise)). `noise` holds variances, of shape (*batch_shape, dim)."""

    has_moving_curvature = False
    keeps_axes_apart = True
    noise = Positive()

    def __init__(
        self, group: Group, noise_prior: Any = None, noise_constraint: Any = None, batch_shape: Any = ()
    ) -> None:
        super().__init__(group)
        self.batch_shape = torch.Size(batch_shape)
        register_positive(self, "noise", (*batch_shape, group.dim), 1e-2, noise_prior, noise_constraint)

    def typical_covariance(self) -> Tensor:
        return torch.diag_embed(self.noise)

    def site_arguments(self) -> tuple[Tensor, ...]:
        return (self.typical_covariance().unsqueeze(-3),)

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor, *arguments: Tensor) -> Site:
        return self.gaussian_site(pose, observed, arguments[0])
