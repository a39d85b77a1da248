"""Poses with heavy-tailed noise."""

from __future__ import annotations

import math
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..groups import Group
from .base import PoseLikelihood, Site
from .parameters import Positive, register_positive

_NEIGHBOURS = 2


class StudentTLikelihood(PoseLikelihood):
    """y = g Exp(ε), where ε is a multivariate Student-t, so that a wild pose loses its weight as a whole.

    `noise` (*batch_shape, dim) holds the squared scales, and `deg_free` (*batch_shape, 1) is above 2.
    """

    keeps_axes_apart = True
    noise = Positive()
    deg_free = Positive()

    def __init__(
        self,
        group: Group,
        noise_prior: Any = None,
        noise_constraint: Any = None,
        batch_shape: Any = (),
        deg_free_prior: Any = None,
        deg_free_constraint: Any = None,
    ) -> None:
        super().__init__(group)
        self.batch_shape = torch.Size(batch_shape)
        register_positive(self, "noise", (*batch_shape, group.dim), 1e-2, noise_prior, noise_constraint)
        shape, above_two = (*batch_shape, 1), gpytorch.constraints.GreaterThan(2.0)
        register_positive(self, "deg_free", shape, 4.0, deg_free_prior, deg_free_constraint, above_two)

    def typical_covariance(self) -> Tensor:
        return torch.diag_embed(self.noise * self.deg_free / (self.deg_free - 2))

    def site_arguments(self) -> tuple[Tensor, ...]:
        return torch.diag_embed(self.noise).unsqueeze(-3), self.deg_free[..., None, None]

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor, *arguments: Tensor) -> Site:
        scale, freedom, dim = arguments[0], arguments[1][..., 0, 0], self.group.dim
        design, residual, _, log_volume = self.gaussian_site(pose, observed, scale)
        distance = (residual.square() / scale.diagonal(dim1=-2, dim2=-1)).sum(-1)
        # The weight gives the right gradient. As a curvature it would be too sure, by this factor on average.
        weight, excess = (freedom + dim) / (freedom + distance), (freedom + dim + 2) / (freedom + dim)
        # Both densities are taken without their common factor, det(2π scale)^(−½).
        log_student = (
            torch.lgamma((freedom + dim) / 2)
            - torch.lgamma(freedom / 2)
            - dim / 2 * (freedom / 2).log()
            - (freedom + dim) / 2 * (distance / freedom).log1p()
        )
        log_normal = dim / 2 * (weight / excess).log() - weight * excess * distance / 2
        noise = scale * (excess / weight)[..., None, None]
        return Site(design, residual * excess.unsqueeze(-1), noise, log_volume + log_student - log_normal)

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        """The most central pose among each one's neighbours. An outlier that started on itself would stay."""
        length = observed.shape[1]
        if length == 1:
            return observed
        last = (times < times[:, -1:]).sum(1, keepdim=True).unsqueeze(-1)
        offsets = torch.arange(-_NEIGHBOURS, _NEIGHBOURS + 1, device=times.device)
        rows = (torch.arange(length, device=times.device)[:, None] + offsets).abs()
        rows = (last - (last - rows).abs()).clamp(0, length - 1)
        window = observed[torch.arange(len(observed), device=times.device)[:, None, None], rows]
        typical = self.group.difference(observed[:, :-1], observed[:, 1:]).abs()
        typical = typical.masked_fill(typical == 0, math.nan).nanmedian(1).values.nan_to_num(1.0)
        apart = (
            self.group.difference(one.unsqueeze(2), window) / typical[:, None, None]
            for one in window.unbind(2)
        )
        spread = torch.stack([difference.norm(dim=-1).sum(-1) for difference in apart], -1)
        return window.take_along_dim(spread.argmin(-1)[..., None, None], 2).squeeze(2)
