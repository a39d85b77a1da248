"""Poses with Gaussian noise in the body frame."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..groups import Group
from ..inference import PoseNoise
from ..kernels import convert
from .parameters import Positive, register_positive
from .variational import VariationalPoseLikelihood


class WrappedGaussianLikelihood(VariationalPoseLikelihood):
    """y = g Exp(ε), with ε ~ N(0, diag(noise)). `noise` holds variances, of shape (*batch_shape, dim).

    `wander` is the kernel of a process on each axis that adds to ε: noise that is correlated in time.
    """

    noise = Positive()

    def __init__(
        self,
        group: Group,
        noise_prior: Any = None,
        noise_constraint: Any = None,
        batch_shape: Any = (),
        *,
        wander: Any = None,
    ) -> None:
        super().__init__(group)
        self.batch_shape = torch.Size(batch_shape)
        register_positive(self, "noise", (*batch_shape, group.dim), 1e-2, noise_prior, noise_constraint)
        self.wander = None if wander is None else convert(wander)

    def typical_covariance(self) -> Tensor:
        return torch.diag_embed(self.noise)

    def law(self) -> PoseNoise:
        is_diagonal = type(self).typical_covariance is WrappedGaussianLikelihood.typical_covariance
        wander = None if self.wander is None else self.wander.state_space()
        return PoseNoise(self.typical_covariance().unsqueeze(-3), is_diagonal, wander=wander)
