"""Counts whose rates depend on the pose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..checks import positive, refuse_rows
from ..compiled.algebra import eye
from ..groups import Group
from ..inference import Site
from .base import Extent, LieLikelihood

# Keeps the curvature invertible along a direction to which no channel is tuned.
_LEAST_CURVATURE = 1e-6


class PoissonLikelihood(LieLikelihood):
    """counts ~ Poisson(tuning(g) · bin_width), independently in each channel.

    `tuning` maps poses (..., width) to positive rates (..., channels) a second, and is differentiable. If
    it is a `Module`, its parameters are learned with the model's. `bin_width` is a number or (..., N).
    A NaN drops only its own channel.
    """

    bin_width: Tensor

    def __init__(self, group: Group, tuning: Callable[[Tensor], Tensor], bin_width: Any = 1.0) -> None:
        super().__init__(group, 0)
        self.tuning = tuning
        bin_width = positive("bin_width", torch.atleast_1d(torch.as_tensor(bin_width, dtype=torch.float64)))
        self.register_constant("bin_width", bin_width.detach())
        device = next((parameter.device for parameter in self.parameters()), bin_width.device)
        self.width = self._rates(group.identity(1, 1, dtype=torch.float64, device=device)).shape[-1]

    def extent(self, shape: torch.Size) -> Extent:
        return Extent.of(self.bin_width.shape)

    def is_missing(self, observed: Tensor) -> Tensor:
        return observed.isnan().all(-1)

    def clean(self, observed: Tensor) -> Tensor:
        refuse_rows(
            ((observed < 0) | (observed % 1 > 0)).any(-1), "has counts that are negative or not whole"
        )
        return observed

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor) -> Site:
        group, identity = self.group, eye(pose, self.group.dim)
        nothing = pose.new_zeros(group.dim)
        along = [
            torch.func.jvp(lambda v: self._rates(group.retract(pose, v)), (nothing,), (axis,))
            for axis in identity
        ]
        rates, slopes = along[0][0], torch.stack([each[1] for each in along], -2)
        if not (rates > 0).all():
            raise ValueError(
                "The tuning function must give positive rates, and one is zero, negative or NaN."
            )
        exposure, counts = self.bin_width.double().unsqueeze(-1) * ~observed.isnan(), observed.nan_to_num(0.0)
        expected, log_slopes = rates * exposure, slopes / rates.unsqueeze(-2)
        # The Fisher information is never negative, as the Hessian can be.
        information = (log_slopes.unsqueeze(-2) * (slopes * exposure.unsqueeze(-2)).unsqueeze(-3)).sum(-1)
        floor = _LEAST_CURVATURE * (information.diagonal(dim1=-2, dim2=-1).sum(-1) + expected.sum(-1))
        noise = torch.linalg.inv_ex(information + floor[..., None, None] * identity)[0]
        score = (log_slopes * (counts - expected).unsqueeze(-2)).sum(-1, keepdim=True)
        log_density = (
            counts * expected.masked_fill(observed.isnan(), 1.0).log() - expected - torch.lgamma(counts + 1)
        ).sum(-1)
        return Site.matching(identity, (noise @ score).squeeze(-1), noise, log_density)

    def _rates(self, poses: Tensor) -> Tensor:
        if not isinstance(self.tuning, torch.nn.Module):
            return self.tuning(poses)
        tensors = (*self.tuning.named_parameters(), *self.tuning.named_buffers())
        wide = {name: tensor.double() for name, tensor in tensors if tensor.is_floating_point()}
        return torch.func.functional_call(self.tuning, wide, (poses,))
