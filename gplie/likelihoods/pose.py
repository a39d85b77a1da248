"""What all sensors of whole poses share."""

from __future__ import annotations

import torch
from torch import Tensor

from ..checks import clean_poses, require_group
from ..groups import Group
from ..inference import Frame, PoseNoise, Site
from .base import Extent, LieLikelihood


class PoseLikelihood(LieLikelihood):
    """A sensor of whole poses: y = g Exp(ε). A pose with a NaN is missing."""

    reads_poses = True

    def __init__(self, group: Group) -> None:
        super().__init__(group, require_group(group).width)

    def typical_covariance(self) -> Tensor:
        """The covariance (*batch, dim, dim) of ε in a new observation."""
        raise NotImplementedError

    def law(self) -> PoseNoise:
        """That of ε. By default it is Gaussian, with the typical covariance."""
        return PoseNoise(self.typical_covariance().unsqueeze(-3))

    def pose_noise(self) -> PoseNoise | None:
        return self.law() if type(self).site is PoseLikelihood.site else None

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor) -> Site:
        return self.law().map(Tensor.double).site(Frame(self.group, self.group), pose, observed)[0]

    def gaussian_site(self, pose: Tensor, observed: Tensor, covariance: Tensor) -> Site:
        """The site for ε ~ N(0, covariance), for a subclass that writes its own to build on."""
        return PoseNoise(covariance).site(Frame(self.group, self.group), pose, observed)[0]

    def extent(self, shape: torch.Size) -> Extent:
        noise = self.pose_noise()
        return super().extent(shape) if noise is None else Extent.of(*noise.shapes())

    def freedom(self, observed: Tensor) -> int:
        return self.group.dim

    def clean(self, observed: Tensor) -> Tensor:
        return clean_poses(self.group, observed)

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        return observed
