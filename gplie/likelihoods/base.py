"""The contract between a sensor and the inference loop."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import gpytorch
from torch import Tensor

from ..compiled.algebra import solve
from ..compiled.pointwise import Formula, evaluate
from ..densities.checks import map_present, require_group
from ..groups import Group
from ..groups.formulas import Vector, flatten, negate

# Rounding, even to two decimals, stays inside this. Columns in the wrong order rarely do.
_QUATERNION_TOLERANCE = 0.1


class Site(NamedTuple):
    """A likelihood near a reference: log p(y | ḡ Exp(δ)) ≈ log N(value; design δ, noise) + log_scale.

    The two sides must have the same value and gradient at δ = 0. For a sensor of velocity, δ goes on with
    the change of the body velocity, and has 2 · dim entries.
    """

    #: (..., rows, dim or 2 · dim)
    design: Tensor
    #: (..., rows)
    value: Tensor
    #: (..., rows, rows)
    noise: Tensor
    #: (...)
    log_scale: Tensor

    @classmethod
    def matching(cls, design: Tensor, value: Tensor, noise: Tensor, log_density: Tensor) -> Site:
        """The site whose value at δ = 0 is `log_density`."""
        weighted, pivots = solve(noise, value.unsqueeze(-1))
        terms = value * weighted.squeeze(-1) + (math.tau * pivots.squeeze(-1)).log()
        return cls(design, value, noise, log_density + terms.sum(-1) / 2)


class LieLikelihood(gpytorch.likelihoods.Likelihood):
    """A sensor on a path in `group`. Observations are (..., N, width), and a row with a NaN is missing."""

    #: Whether `site` is given the body velocity.
    observes_velocity = False
    #: Whether the site's design or noise changes enough with the reference to matter to gradients.
    has_moving_curvature = True
    #: Whether `site` uses parameters other than its arguments.
    has_hidden_parameters = False
    #: Whether its site is `gaussian_site`'s design, or the identity, with a diagonal noise. It is not inherited.
    keeps_axes_apart = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.keeps_axes_apart = vars(cls).get("keeps_axes_apart", False)

    def __init__(self, group: Group, width: int) -> None:
        super().__init__()
        self.group, self.width = require_group(group), width

    def site_arguments(self) -> tuple[Tensor, ...]:
        """The parameters that `site` takes, each (*batch, N or 1, rows, columns).

        Inference sorts and selects them together with the observations.
        """
        return ()

    def site(self, pose: Tensor, velocity: Tensor | None, observed: Tensor, *arguments: Tensor) -> Site:
        """The site of each observation (..., width) at the reference pose and body velocity, in float64."""
        raise NotImplementedError

    def clean(self, observed: Tensor) -> Tensor:
        """The observations as `site` takes them. Raises a ValueError for a row that cannot be one."""
        return observed

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        """A first guess (B, N, group.width) at the path, from sorted observations with none missing."""
        raise ValueError(f"{type(self).__name__} does not observe whole poses: give the model initial_path=.")

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} works with gplie.models.LieGP, not with other models.")


class PoseLikelihood(LieLikelihood):
    """A sensor of whole poses: y = g Exp(ε). Its first site argument is the covariance of ε, or its like."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, require_group(group).width)

    def typical_covariance(self) -> Tensor:
        """The covariance (*batch, dim, dim) of ε in a new observation."""
        raise NotImplementedError

    def clean(self, observed: Tensor) -> Tensor:
        return clean_poses(self.group, observed)

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        return observed

    def gaussian_site(self, pose: Tensor, observed: Tensor, covariance: Tensor) -> Site:
        """The site for ε ~ N(0, covariance). With r = Log(ḡ⁻¹ y), ε ≈ r − J_l(r)⁻¹ δ."""
        design, residual, volume = evaluate(_residual_formula(self.group), pose, observed)
        return Site(design.unflatten(-1, (self.group.dim, -1)), residual, covariance, -volume[..., 0].log())


@cache
def _residual_formula(group: Group) -> Formula:
    def formula(pose: Vector, observed: Vector) -> tuple[Vector, ...]:
        residual = group.difference_formula(pose, observed)
        design = flatten(group.inverse_jacobian_formula(negate(residual)))
        return design, residual, group.jacobian_determinant_formula(residual)

    return formula


def clean_poses(group: Group, poses: Tensor) -> Tensor:
    """Poses with their quaternions normalised. One that is zero or far from unit length is refused."""

    def clean(present: Tensor) -> Tensor:
        for place in group.scales:
            refuse_rows(present[..., place] <= 0, f"has a scale, in column {place}, that is not positive")
        for start in group.quaternions:
            length = present.detach()[..., start : start + 4].norm(dim=-1)
            refuse_rows(length == 0, "has a zero quaternion. Mark a missing pose with NaN")
            refuse_rows(
                (length - 1).abs() > _QUATERNION_TOLERANCE,
                f"has a quaternion far from unit length. In {group} it is in columns {start} to {start + 3}",
            )
        return group.normalize(present) if group.quaternions else present

    return map_present(clean, group, poses) if group.quaternions or group.scales else poses


def refuse_rows(bad: Tensor, complaint: str) -> None:
    """Raises for the first true entry of a mask (..., N), naming its row and series."""
    if bad.any():
        *series, row = bad.nonzero()[0].tolist()
        place = f" of series {', '.join(map(str, series))}" if series else ""
        raise ValueError(f"Row {row}{place} {complaint}.")
