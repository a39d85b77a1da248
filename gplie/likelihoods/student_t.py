"""Poses with heavy-tailed noise."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..groups import Group
from ..inference import PoseNoise
from .parameters import Positive, register_positive
from .pose import PoseLikelihood
from .tails import register_freedom, student, student_parameters

_NEIGHBOURS = 2


class StudentTLikelihood(PoseLikelihood):
    """y = g Exp(ε), where ε is a multivariate Student-t, so that a wild pose loses its weight as a whole.

    `noise` (*batch_shape, dim) holds the squared scales, and `deg_free` (*batch_shape, 1) is above 2.
    """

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
        register_freedom(self, 4.0, deg_free_prior, deg_free_constraint)

    def typical_covariance(self) -> Tensor:
        return torch.diag_embed(self.noise * self.deg_free / (self.deg_free - 2))

    def law(self) -> PoseNoise:
        scale = torch.diag_embed(self.noise).unsqueeze(-3)
        return PoseNoise(
            scale, True, student, student_parameters(scale, self.deg_free, self.group.dim), is_scalable=False
        )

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
