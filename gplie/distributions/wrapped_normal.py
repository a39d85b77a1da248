"""The wrapped normal distribution."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..compiled.algebra import square_root, symmetric
from ..groups import Group
from .element import CentredDistribution
from .wrapped import wrapped_log_density


class WrappedNormal(CentredDistribution):
    """The law of loc · Exp(v) with v ~ N(0, covariance), for `loc` (..., width) and (..., dim, dim).

    The density sums N(v; 0, covariance) / |det J(v)| over every v that reaches the value. On groups with
    a Jacobian, the terms that have wound diverge at `loc`, and are left out within 1e-7 rad of it.
    `principal=True` keeps only the shortest v, which suits an optimiser of the value.

    A singular covariance can be sampled, but has no density. `validate_args=False` skips the check that
    it is symmetric and positive semidefinite.
    """

    def __init__(
        self, group: Group, loc: Any, covariance: Any, validate_args: Any = True, *, principal: bool = False
    ) -> None:
        group, placed = checks.require_group(group), checks.placement(loc, covariance)
        self._loc = checks.shaped("loc", loc, group.width, **placed)
        self._covariance = checks.shaped("covariance", covariance, group.dim, group.dim, **placed)
        if validate_args is not False:
            checks.require_covariance("covariance", self._covariance, definite=False)
        self.principal = principal
        batch = checks.broadcast(loc=self._loc.shape[:-1], covariance=self._covariance.shape[:-2])
        super().__init__(group, batch, (group.width,), placed)

    @property
    def covariance(self) -> Tensor:
        """The covariance of v, in the body frame of `loc`."""
        return self._covariance.expand(*self.batch_shape, -1, -1)

    def _draw_tangents(self, shape: torch.Size) -> Tensor:
        root = square_root(symmetric(self._covariance.double()))
        return torch.einsum("...ij,...j->...i", root, self._white(*shape, self.group.dim))

    def _log_density_of_offset(self, offset: Tensor) -> Tensor:
        covariance = symmetric(self._covariance.double())
        return wrapped_log_density(self.group, self.group.log(offset), covariance, self.principal)
