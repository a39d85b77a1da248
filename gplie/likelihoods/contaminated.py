"""Poses with Gaussian noise, of which a few are wild."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..compiled.algebra import where
from ..groups import Group
from ..groups.formulas import Vector, block_diagonal, dot, flatten
from ..inference import PoseNoise
from ..kernels import convert
from .parameters import Positive, register_positive
from .pose import PoseLikelihood
from .screening import screen


class ContaminatedLikelihood(PoseLikelihood):
    """y = g Exp(ε), with ε ~ N(0, diag(noise)). With probability `outlier_rate`, `outlier_noise` is added.

    Unlike a Student-t, it gives good poses their full weight and wild ones almost none. The variances are
    (*batch_shape, dim), and the rate is (*batch_shape, 1). `wander` is as in `WrappedGaussianLikelihood`.
    """

    outlier_noise = Positive()
    outlier_rate = Positive()
    noise = Positive()

    def __init__(
        self, group: Group, *, batch_shape: Any = (), noise_prior: Any = None, wander: Any = None
    ) -> None:
        super().__init__(group)
        self.batch_shape, axes = torch.Size(batch_shape), (*batch_shape, group.dim)
        register_positive(self, "noise", axes, 1e-2, noise_prior, None)
        register_positive(self, "outlier_noise", axes, 1.0, None, None)
        below_half = gpytorch.constraints.Interval(0.0, 0.5)
        register_positive(self, "outlier_rate", (*batch_shape, 1), 0.02, None, None, below_half)
        self.wander = None if wander is None else convert(wander)

    def typical_covariance(self) -> Tensor:
        """That of a pose that is not wild."""
        return torch.diag_embed(self.noise)

    def law(self) -> PoseNoise:
        rate, wander = self.outlier_rate.double(), None if self.wander is None else self.wander.state_space()
        parameters = torch.cat([self.outlier_noise, (-rate).log1p(), rate.log()], -1).unsqueeze(-2)
        return PoseNoise(self.typical_covariance().unsqueeze(-3), True, _mixture, parameters, wander)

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


def _mixture(residual: Vector, covariance: Vector, parameters: Vector) -> tuple[Vector, Vector, Vector]:
    """Each part's precision counts by the chance that the pose is of it. No density has the factor of 2π."""
    dim, squares = len(residual), [entry * entry for entry in residual]
    narrow = [1.0 / variance for variance in covariance[:: dim + 1]]
    wide = [1.0 / (own + extra) for own, extra in zip(covariance[:: dim + 1], parameters, strict=False)]

    def log_normal(precisions: Vector) -> Any:
        return 0.5 * (sum(own.log() for own in precisions) - dot(squares, precisions))

    good, wild = parameters[-2] + log_normal(narrow), parameters[-1] + log_normal(wide)
    is_wild = wild > good
    odds = where(is_wild, good - wild, wild - good).exp()
    larger, smaller = 1.0 / (1.0 + odds), odds / (1.0 + odds)
    shares = where(is_wild, smaller, larger), where(is_wild, larger, smaller)
    precisions = [dot(shares, pair) for pair in zip(narrow, wide, strict=True)]
    noise = flatten(block_diagonal([[[1.0 / own]] for own in precisions]))
    return residual, noise, [where(is_wild, wild, good) - larger.log() - log_normal(precisions)]
