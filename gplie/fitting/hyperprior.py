"""Weak priors and bounds on the hyperparameters, in the optimiser's coordinates."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..inference.indexing import outer
from ..models.coordinates import Coordinates, coordinate, is_logarithmic
from ..models.hyperparameters import Hyperparameter
from .bfgs import Objective

# The standard deviation of a positive value's logarithm about its start, and the furthest that it may go.
_WIDTHS = {"noise": 2.0, "lengthscale": 2.0, "period_length": 2.0, "quality_factor": 1.5}
_WIDTH = 4.0
_RANGE = 20.0
# Beyond this many standard deviations the tails are exponential, since a start can be far out.
_NORMAL_WITHIN = 1.5
# How far apart the logarithms of one hyperparameter may be on like axes: from shared to unrelated.
_SPREADS = (0.02, 0.1, 0.3, 1.0, 3.0)
_LEAST_PRECISION = 1e-3


class Hyperprior(NamedTuple):
    """Independent normals with heavy tails, within a box. Each field is (problems, P)."""

    centre: Tensor
    precision: Tensor
    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, coordinates: Coordinates) -> Hyperprior:
        """Centred on the present values."""
        fields = zip(*map(_around, coordinates.parameters), strict=True)
        return cls(*map(coordinates.join, fields))

    def added_to(self, objective: Objective) -> Objective:
        def total(point: Tensor, is_wanted: Tensor) -> tuple[Tensor, Tensor]:
            loss, gradient = objective(point, is_wanted)
            root = self.precision.sqrt()
            distance = root * (point - self.centre)
            pull = distance.clamp(-_NORMAL_WITHIN, _NORMAL_WITHIN)
            return loss + (pull * (distance - pull / 2)).sum(1), gradient + root * pull

        return total

    def covariance(self, information: Tensor) -> Tensor:
        """The posterior's (problems, P, P), given the data's information."""
        is_free = self.lower < self.upper
        precision = torch.diag_embed(self.precision.clamp(min=_LEAST_PRECISION))
        return torch.linalg.inv(information * outer(is_free) + precision)

    def pooled(self, point: Tensor, covariance: Tensor, like: Tensor) -> tuple[Hyperprior, Tensor]:
        """Lets each axis learn from its like axes, as far as their estimates agree.

        The problems must be the axes of each series. `like` (dim, dim, P) says which may share each
        parameter. Also gives how far apart (problems, P) the values are found to be.
        """
        shape = (-1, *like.shape[1:])
        estimate, variance = point.view(shape), covariance.diagonal(dim1=1, dim2=2).reshape(shape)
        is_free = (self.lower < self.upper).view(shape)
        spreads = point.new_tensor(_SPREADS).square().view(-1, 1, 1, 1)

        def over_like(values: Tensor) -> Tensor:
            return torch.einsum("acp,sbcp->sbap", like, values)

        weights = is_free / (variance + spreads)
        total = over_like(weights)
        mean = over_like(weights * estimate) / total
        misfit = over_like((weights * (estimate - mean).square() - weights.log()).masked_fill(~is_free, 0.0))
        belief = (-0.5 * (misfit + total.log())).softmax(0)
        spread = (belief * spreads.log()).sum(0, keepdim=True).exp()
        weights = is_free / (variance + spread)
        others = over_like(weights) - weights
        has_others = is_free & (over_like(is_free[None].to(like.dtype)) > 1.5)
        centre = torch.where(has_others, (over_like(weights * estimate) - weights * estimate) / others, 0.0)
        precision = torch.where(has_others, 1 / (1 / others + spread), 0.0).view_as(point)
        both = self.precision + precision
        centre = (self.precision * self.centre + precision * centre.view_as(point)) / both
        spread = spread.sqrt().masked_fill(~has_others, math.inf).view_as(point)
        return self._replace(centre=centre, precision=both), spread


def _around(parameter: Hyperparameter) -> tuple[Tensor, ...]:
    centre, is_log = coordinate(parameter), is_logarithmic(parameter)
    reach = _RANGE if is_log else math.inf
    precision = torch.full_like(centre, is_log / _WIDTHS.get(parameter.kind, _WIDTH) ** 2)
    return centre, precision, centre - reach, centre + reach
