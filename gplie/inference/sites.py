"""What a likelihood and inference give each other: the body's state one way, and a Gaussian site the other."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiled.algebra import solve
from ..compiled.pointwise import evaluate
from ..groups.formulas import Vector, add, flatten, negate
from ..statespace import StateSpace
from .frame import Frame


class BodyState:
    """The body at a sensor's rows. `pose` is (..., N, width), and the rates are (..., N, dim) in the body frame."""

    def __init__(self, pose: Tensor, rate: Callable[[int], Tensor]) -> None:
        self.pose, self._rate = pose, rate

    @cached_property
    def velocity(self) -> Tensor:
        return self._rate(1)

    @cached_property
    def acceleration(self) -> Tensor:
        """The derivative of `velocity`."""
        return self._rate(2)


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
        return cls(design, value, noise, log_density - _log_normal(value, noise))

    def log_density(self) -> Tensor:
        """Its value (...) at δ = 0."""
        return _log_normal(self.value, self.noise) + self.log_scale


def _log_normal(value: Tensor, noise: Tensor) -> Tensor:
    weighted, pivots = solve(noise, value.unsqueeze(-1))
    return -0.5 * (value * weighted.squeeze(-1) + (math.tau * pivots.squeeze(-1)).log()).sum(-1)


#: From a residual, its flat covariance and some parameters, to a site's value, flat noise and log-scale.
Tails = Callable[[Vector, Vector, Vector], tuple[Vector, Vector, Vector]]


class PoseNoise(NamedTuple):
    """The law of ε in y = g Exp(ε), as plain tensors. Inference can then compile it, and sort it with the rows."""

    #: (..., N or 1, dim, dim). With `tails`, that of the Gaussian which the law is nearest at its centre.
    covariance: Tensor
    #: Whether the covariance is diagonal whatever the parameters, so that a product's factors can be solved apart.
    is_diagonal: bool = False
    tails: Tails | None = None
    #: (..., N or 1, k).
    parameters: Tensor | None = None
    #: A process on each axis that adds to ε.
    wander: StateSpace | None = None
    #: Whether scaling the covariance scales the law, because the parameters do not depend on it.
    is_scalable: bool = True

    def shapes(self) -> list[torch.Size]:
        """The batch axes and the rows (..., N or 1) of its tensors."""
        shapes = [self.covariance.shape[:-2]] + (
            [] if self.parameters is None else [self.parameters.shape[:-1]]
        )
        return shapes + ([] if self.wander is None else [torch.Size([*self.wander.batch_shape[:-1], 1])])

    def map(self, function: Callable[[Tensor], Tensor]) -> PoseNoise:
        parameters = None if self.parameters is None else function(self.parameters.unsqueeze(-2)).squeeze(-2)
        return self._replace(covariance=function(self.covariance), parameters=parameters)

    def site(
        self, frame: Frame, poses: Tensor, readings: Tensor, wander: Tensor | None = None
    ) -> tuple[Site, Tensor]:
        """The site on the prior's δ. Also the part of its log-scale that is the volume of Exp.

        Tails are about the reference's `wander` (..., dim), if there is any.
        """
        square = (-1, (frame.own.dim, -1))
        law = () if self.parameters is None else (self.covariance.flatten(-2), self.parameters)
        centre = (wander,) if law and wander is not None else ()
        design, value, volume, *weighed = evaluate(
            PoseSite(frame, self.tails), poses, readings, *law, *centre
        )
        log_volume = -volume[..., 0].log()
        if not weighed:
            return Site(design.unflatten(*square), value, self.covariance, log_volume), log_volume
        noise, log_scale = weighed[0].unflatten(*square), weighed[1][..., 0]
        return Site(design.unflatten(*square), value, noise, log_scale + log_volume), log_volume


@dataclass(frozen=True)
class PoseSite:
    """The formula of a pose's site. With r = Log(ḡ⁻¹ y), ε ≈ r − J_l(r)⁻¹ δ."""

    frame: Frame
    tails: Tails | None

    def __call__(self, pose: Vector, reading: Vector, *law: Vector) -> tuple[Vector, ...]:
        """The flat design, the value and the volume. With tails, also the flat noise and the log-scale."""
        group = self.frame.named
        residual = group.difference_formula(pose, reading)
        design = flatten(self.frame.design_formula(group.inverse_jacobian_formula(negate(residual)), pose))
        volume = group.jacobian_determinant_formula(residual)
        if self.tails is None:
            return design, residual, volume
        covariance, parameters, *centre = law
        value, *weighed = self.tails(
            add(residual, negate(*centre)) if centre else residual, covariance, parameters
        )
        return design, add(value, *centre) if centre else value, volume, *weighed
