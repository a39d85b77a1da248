"""Angles with von Mises noise."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.special import i0e, i1e

from ..compiled.algebra import eye
from ..groups import Group, Torus
from .base import PoseLikelihood, Site
from .parameters import Positive, register_positive


class VonMisesLikelihood(PoseLikelihood):
    """p(y | θ) ∝ exp(κ cos(y − θ)) for each angle. `concentration` is κ, of shape (*batch_shape, dim)."""

    # The site's curvature is the Fisher information, which is the same everywhere.
    has_moving_curvature = False
    keeps_axes_apart = True
    concentration = Positive()

    def __init__(
        self,
        group: Group,
        concentration_prior: Any = None,
        concentration_constraint: Any = None,
        batch_shape: Any = (),
    ) -> None:
        if not isinstance(group, Torus):
            raise ValueError(f"The von Mises law is for Circle or Torus, not {group}.")
        super().__init__(group)
        self.batch_shape = torch.Size(batch_shape)
        shape = (*batch_shape, group.dim)
        register_positive(self, "concentration", shape, 10.0, concentration_prior, concentration_constraint)

    def typical_covariance(self) -> Tensor:
        """That of the wrapped normal with the same mean resultant length."""
        return torch.diag_embed(-2 * _resultant(self.concentration).log())

    def site_arguments(self) -> tuple[Tensor, ...]:
        concentration = self.concentration.double()
        variance = torch.diag_embed(1 / (concentration * _resultant(concentration)))
        return variance.unsqueeze(-3), concentration[..., None, None, :]

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor, *arguments: Tensor) -> Site:
        noise, concentration = arguments[0], arguments[1].squeeze(-2)
        variance, residual = noise.diagonal(dim1=-2, dim2=-1), observed - pose
        value = concentration * residual.sin() * variance
        log_density = (
            -2 * concentration * (residual / 2).sin().square() - (2 * torch.pi * i0e(concentration)).log()
        )
        return Site.matching(eye(value, self.group.dim), value, noise, log_density.sum(-1))

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        """A running circular mean. Raw angles this noisy would wind at random."""
        width = 2 * int(8 / float(self.concentration.detach().min())) + 1
        points = torch.cat([observed.sin(), observed.cos()], -1).mT
        return torch.atan2(*torch.nn.functional.avg_pool1d(points, width, 1, width // 2).mT.chunk(2, -1))


def _resultant(concentration: Tensor) -> Tensor:
    return i1e(concentration) / i0e(concentration)
