"""Poses with Gaussian noise, of which a few are wild."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..groups import Group
from .base import PoseLikelihood, Site
from .parameters import Positive, register_positive
from .screening import screen


class ContaminatedLikelihood(PoseLikelihood):
    """y = g Exp(ε), with ε ~ N(0, diag(noise)). With probability `outlier_rate`, `outlier_noise` is added.

    Unlike a Student-t, it gives good poses their full weight and wild ones almost none. The variances are
    (*batch_shape, dim), and the rate is (*batch_shape, 1).
    """

    keeps_axes_apart = True
    outlier_noise = Positive()
    outlier_rate = Positive()
    noise = Positive()

    def __init__(self, group: Group, *, batch_shape: Any = (), noise_prior: Any = None) -> None:
        super().__init__(group)
        self.batch_shape, axes = torch.Size(batch_shape), (*batch_shape, group.dim)
        register_positive(self, "noise", axes, 1e-2, noise_prior, None)
        register_positive(self, "outlier_noise", axes, 1.0, None, None)
        below_half = gpytorch.constraints.Interval(0.0, 0.5)
        register_positive(self, "outlier_rate", (*batch_shape, 1), 0.02, None, None, below_half)

    def typical_covariance(self) -> Tensor:
        """That of a pose that is not wild."""
        return torch.diag_embed(self.noise)

    def site_arguments(self) -> tuple[Tensor, ...]:
        wide = self.noise + self.outlier_noise
        return (
            self.typical_covariance().unsqueeze(-3),
            wide[..., None, None, :],
            self.outlier_rate[..., None, None],
        )

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor, *arguments: Tensor) -> Site:
        narrow = arguments[0].diagonal(dim1=-2, dim2=-1)
        wide, rate = arguments[1][..., 0, :], arguments[2][..., 0, 0]
        design, residual, _, log_volume = self.gaussian_site(pose, observed, arguments[0])

        def log_normal(variance: Tensor) -> Tensor:
            """Without the factor of 2π, which cancels."""
            return -0.5 * (residual.square() / variance + variance.log()).sum(-1)

        good, wild = (-rate).log1p() + log_normal(narrow), rate.log() + log_normal(wide)
        variance = 1 / (
            (good - wild).sigmoid()[..., None] / narrow + (wild - good).sigmoid()[..., None] / wide
        )
        log_scale = log_volume + torch.logaddexp(good, wild) - log_normal(variance)
        return Site(design, residual, torch.diag_embed(variance), log_scale)

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        """The poses, with wild ones put between their neighbours. One that started on itself would stay."""
        index = torch.arange(times.shape[1], device=times.device).expand_as(times)
        is_real = index <= (times < times[:, -1:]).sum(1, keepdim=True)
        is_good = is_real & ~screen(self.group, times, observed, is_real)
        rank, order = is_good.cumsum(1), (~is_good).byte().argsort(dim=1, stable=True)
        ends = [order.gather(1, r.clamp(min=0).minimum(rank[:, -1:] - 1)) for r in (rank - 1, rank)]
        left, right = (observed.take_along_dim(end.unsqueeze(-1), 1) for end in ends)
        start, stop = (times.gather(1, end) for end in ends)
        fraction = torch.where(stop > start, (times - start) / (stop - start), 0.0).unsqueeze(-1)
        return self.group.retract(left, fraction * self.group.difference(left, right))
