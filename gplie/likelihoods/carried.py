"""A known point or direction, seen from the other frame."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..densities.checks import require_group
from ..groups import Group
from .base import LieLikelihood, Site, refuse_rows
from .parameters import Positive, register_constant, register_positive


class _CarriedLikelihood(LieLikelihood):
    noise = Positive()
    #: The attribute that holds the known vector.
    _name: str
    #: The last homogeneous coordinate: 1 for a point, 0 for a direction.
    _weight: float

    def __init__(self, group: Group, vector: Any, fixed_in: str, batch_shape: Any) -> None:
        super().__init__(group, require_group(group).point_dim)
        if fixed_in not in ("body", "world"):
            raise ValueError(f'fixed_in is "body" or "world", got {fixed_in!r}.')
        self.fixed_in, self.batch_shape = fixed_in, torch.Size(batch_shape)
        register_constant(self, self._name, vector, self.width)

    def site_arguments(self) -> tuple[Tensor, ...]:
        return self.noise[..., None, None, :], getattr(self, self._name)[..., None, None, :]

    def _predict(self, pose: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The vector in the other frame, and its Jacobian in δ."""
        group, (rotations, translations) = self.group, (t.to(pose.device) for t in _generators(self.group))
        pose = pose if self.fixed_in == "body" else group.inverse(pose)
        origin = group.act(pose, torch.zeros_like(vector))
        axes = torch.eye(self.width, dtype=pose.dtype, device=pose.device)
        linear = (group.act(pose.unsqueeze(-2), axes) - origin.unsqueeze(-2)).mT
        seen = (linear @ vector.unsqueeze(-1)).squeeze(-1) + self._weight * origin

        def motion(in_body: Tensor) -> Tensor:
            return torch.einsum("ijk,...j->...ik", rotations, in_body) + self._weight * translations

        return seen, linear @ motion(vector) if self.fixed_in == "body" else -motion(seen)


class PointLikelihood(_CarriedLikelihood):
    """y = g · point + noise: where a GNSS antenna or a marker on the body is, in the world.

    With `fixed_in="world"`, y = g⁻¹ · point + noise: where a landmark is, seen from the body. A `point` that
    is a `Parameter` is learned. `noise` holds variances, of shape (*batch_shape, point_dim).
    """

    _name, _weight = "point", 1.0

    def __init__(
        self,
        group: Group,
        point: Any,
        fixed_in: str = "body",
        noise_prior: Any = None,
        noise_constraint: Any = None,
        batch_shape: Any = (),
    ) -> None:
        super().__init__(group, point, fixed_in, batch_shape)
        register_positive(self, "noise", (*batch_shape, self.width), 1e-2, noise_prior, noise_constraint)

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor, *arguments: Tensor) -> Site:
        variance, point = (argument.squeeze(-2) for argument in arguments)
        seen, design = self._predict(pose, point)
        return Site(design, observed - seen, torch.diag_embed(variance), torch.zeros_like(seen[..., 0]))


class DirectionLikelihood(_CarriedLikelihood):
    """The unit vector along a known `direction`, with von Mises-Fisher noise. Lengths are ignored.

    With `fixed_in="world"` the body sees a direction such as gravity's. With `"body"` the world sees one
    that the body carries. `noise` (*batch_shape, 1) is the variance of the angle about each axis, 1 / κ.
    """

    _name, _weight = "direction", 0.0

    def __init__(
        self,
        group: Group,
        direction: Any,
        fixed_in: str = "world",
        noise_prior: Any = None,
        noise_constraint: Any = None,
        batch_shape: Any = (),
    ) -> None:
        super().__init__(group, direction, fixed_in, batch_shape)
        register_positive(self, "noise", (*batch_shape, 1), 1e-2, noise_prior, noise_constraint)
        if self.width not in (2, 3) or not any(group.angular) or not self.direction.any(-1).all():
            raise ValueError(f"direction must not be zero, and {group} must rotate the plane or space.")

    def clean(self, observed: Tensor) -> Tensor:
        length = observed.norm(dim=-1, keepdim=True)
        refuse_rows(length[..., 0] == 0, "has a direction of length zero. Mark a missing one with NaN")
        return observed / length

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor, *arguments: Tensor) -> Site:
        variance, direction = arguments[0][..., 0, 0], arguments[1].squeeze(-2)
        seen, design = self._predict(pose, direction / direction.norm(dim=-1, keepdim=True))
        # κ (y · seen − 1) is a Gaussian's exponent already. Only the normaliser is the sphere's.
        area = torch.special.i0e(1 / variance) if self.width == 2 else -variance * (-2 / variance).expm1()
        log_scale = self.width / 2 * (math.tau * variance).log() - (math.tau * area).log()
        noise = torch.diag_embed(variance.unsqueeze(-1).expand(*variance.shape, self.width))
        return Site(design, observed - seen, noise, log_scale.expand(seen.shape[:-1]))


@cache
@torch.inference_mode(False)
def _generators(group: Group) -> tuple[Tensor, Tensor]:
    """G and t with Exp(δ) · p ≈ p + Σ G[i, j, k] p[j] δ[k] + t δ."""
    points = torch.eye(group.point_dim + 1, group.point_dim, dtype=torch.float64, device="cpu")
    motions = torch.func.jacrev(lambda v: group.act(group.exp(v), points))(points.new_zeros(group.dim))
    return (motions[:-1] - motions[-1]).transpose(0, 1), motions[-1]
