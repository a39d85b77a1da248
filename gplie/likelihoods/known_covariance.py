"""Poses that each come with their own covariance."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..checks import refuse_rows, require_covariance
from ..groups import SE2, SE3, SO3, Group, Sim3
from ..inference import PoseNoise
from .parameters import Positive
from .pose import PoseLikelihood
from .tails import register_freedom, student, student_parameters

# Where each group's tangent axes are among ROS's x, y, z, roll, pitch, yaw.
_ROS_AXES: dict[Group, list[int]] = {SE3(): [0, 1, 2, 3, 4, 5], SO3(): [3, 4, 5], SE2(): [0, 1, 5]}
_COUPLED = {group.decoupled: group for group in (SE2(), SE3(), Sim3())}


class KnownCovarianceLikelihood(PoseLikelihood):
    """yₖ = g Exp(ε), with ε ~ N(0, covarianceₖ) in the body frame.

    `covariance` is (..., N, dim, dim), or (dim, dim) for every pose. That of a missing pose may be NaN.
    `deg_free` makes ε Student's t with that scale, and is where its degrees of freedom start.
    """

    covariance: Tensor
    deg_free = Positive()

    def __init__(self, group: Group, covariance: Any, deg_free: Any = None) -> None:
        super().__init__(group)
        self.register_constant("covariance", read_covariance(covariance, group.dim))
        if deg_free is not None:
            register_freedom(self, deg_free)

    @classmethod
    def from_ros(cls, group: Group, poses: Any, covariance: Any) -> KnownCovarianceLikelihood:
        """From `geometry_msgs/PoseWithCovariance`: 36 numbers or 6×6 for each pose, about the world's axes."""
        if group not in _ROS_AXES:
            raise ValueError(f"ROS covariances are for SE3, SO3 or SE2, not {group}.")
        covariance = torch.as_tensor(covariance, dtype=torch.float64)
        covariance = _matrices(
            covariance.unflatten(-1, (6, 6)) if covariance.shape[-1] == 36 else covariance, 6
        )
        poses, axes = torch.as_tensor(poses).to(covariance), _ROS_AXES[group]
        to_body = group.from_world(poses)
        return cls(group, to_body @ covariance[..., axes, :][..., axes] @ to_body.mT)

    @classmethod
    def from_gtsam(cls, group: Group, covariance: Any, poses: Any = None) -> KnownCovarianceLikelihood:
        """From GTSAM's marginals, which are in the body frame and in space put rotation first.

        A decoupled group's translation is along the world's axes, so it needs the `poses` too.
        """
        covariance = _matrices(covariance, group.dim)
        coupled = _COUPLED.get(group, group)
        axes: list[int] = []
        for factor in coupled.factors:
            own = list(range(len(axes), len(axes) + factor.dim))
            axes += own[3:6] + own[:3] + own[6:] if factor in (SE3(), Sim3()) else own
        covariance = covariance[..., axes, :][..., axes]
        if coupled == group:
            return cls(group, covariance)
        if poses is None:
            raise ValueError(
                f"GTSAM's translation errors are along the body's axes, and those of {group} along the "
                "world's. Pass the poses too: from_gtsam(group, covariance, poses)."
            )
        to_world = torch.linalg.inv_ex(coupled.from_decoupled(torch.as_tensor(poses).to(covariance))).inverse
        return cls(group, to_world @ covariance @ to_world.mT)

    def typical_covariance(self) -> Tensor:
        spread = 1.0 if self.deg_free is None else self.deg_free / (self.deg_free - 2)
        return self.covariance.nanmean(-3) * spread

    def law(self) -> PoseNoise:
        if self.deg_free is None:
            return PoseNoise(self.covariance)
        return PoseNoise(
            self.covariance,
            False,
            student,
            student_parameters(self.covariance, self.deg_free, self.group.dim),
            is_scalable=False,
        )

    def clean(self, observed: Tensor) -> Tensor:
        if self.covariance.shape[-3] == observed.shape[-2]:
            is_unknown = self.covariance.isnan().any((-2, -1)).to(observed.device)
            refuse_rows(is_unknown & ~observed.isnan().any(-1), "has a pose, but its covariance is NaN")
        return super().clean(observed)


def read_covariance(covariance: Any, size: int) -> Tensor:
    """Positive definite matrices (..., N or 1, size, size). One with a NaN is unknown."""
    covariance = _matrices(covariance, size)
    covariance = covariance if covariance.ndim > 2 else covariance.unsqueeze(0)
    require_covariance("covariance", covariance[~covariance.isnan().any((-2, -1))], definite=True)
    return covariance


def _matrices(covariance: Any, size: int) -> Tensor:
    covariance = torch.as_tensor(covariance, dtype=torch.float64)
    if covariance.shape[-2:] != (size, size):
        raise ValueError(
            f"covariance must have shape (..., N, {size}, {size}), got {tuple(covariance.shape)}."
        )
    return covariance
