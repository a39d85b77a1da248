"""Angles with von Mises noise."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.special import i0e, i1e

from ..groups import Group, Torus
from ..groups.formulas import Vector
from ..inference import PoseNoise
from .parameters import Positive, register_positive
from .pose import PoseLikelihood


class VonMisesLikelihood(PoseLikelihood):
    """p(y | θ) ∝ exp(κ cos(y − θ)) for each angle. `concentration` is κ, of shape (*batch_shape, dim)."""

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

    def law(self) -> PoseNoise:
        """The site's curvature is the Fisher information, which is the same everywhere."""
        concentration = self.concentration.double()
        variance = 1 / (concentration * _resultant(concentration))
        peak = (0.5 * (torch.pi * 2 * variance).log() - (2 * torch.pi * i0e(concentration)).log()).sum(
            -1, keepdim=True
        )
        parameters = torch.cat([concentration, peak], -1).unsqueeze(-2)
        return PoseNoise(variance.diag_embed().unsqueeze(-3), True, _von_mises, parameters, is_scalable=False)

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        """A running circular mean. Raw angles this noisy would wind at random."""
        width = 2 * int(8 / float(self.concentration.detach().min())) + 1
        points = torch.cat([observed.sin(), observed.cos()], -1).mT
        return torch.atan2(*torch.nn.functional.avg_pool1d(points, width, 1, width // 2).mT.chunk(2, -1))


def _von_mises(residual: Vector, covariance: Vector, parameters: Vector) -> tuple[Vector, Vector, Vector]:
    *concentrations, log_scale = parameters
    values = []
    for angle, concentration, variance in zip(
        residual, concentrations, covariance[:: len(residual) + 1], strict=True
    ):
        slope, half = concentration * angle.sin(), (0.5 * angle).sin()
        values.append(slope * variance)
        log_scale = log_scale + 0.5 * slope * slope * variance - 2.0 * concentration * half * half
    return values, covariance, [log_scale]


def _resultant(concentration: Tensor) -> Tensor:
    return i1e(concentration) / i0e(concentration)
