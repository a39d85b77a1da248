"""The law of Brownian motion on a group at one time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..groups import Group
from .element import CentredDistribution
from .heat import has_heat_kernel, heat_log_density, sample_heat


class HeatKernel(CentredDistribution):
    """Brownian motion from `loc` (..., width), when each tangent axis has gained `variance` (...).

    It is defined on circles, tori, S³, SO(3), Euclidean spaces and their products. Unlike the wrapped
    normal it is closed under composition: variances add.
    """

    def __init__(self, group: Group, loc: Any, variance: Any) -> None:
        if not has_heat_kernel(checks.require_group(group)):
            raise ValueError(
                f"The heat kernel of {group} has no closed form. Use WrappedNormal, or sample a LieProcess "
                "with a BrownianKernel."
            )
        placed = checks.placement(loc, variance)
        self._loc = checks.shaped("loc", loc, group.width, **placed)
        self._variance = checks.positive("variance", torch.as_tensor(variance, **placed))
        batch = checks.broadcast(loc=self._loc.shape[:-1], variance=self._variance.shape)
        super().__init__(group, batch, (group.width,), placed)

    @property
    def variance(self) -> Tensor:
        """The variance gained along each tangent axis, of the batch's shape."""
        return self._variance.expand(self.batch_shape)

    def _draw_tangents(self, shape: torch.Size) -> Tensor:
        return sample_heat(self.group, self._variance.double().expand(shape))

    def _log_density_of_offset(self, offset: Tensor) -> Tensor:
        return heat_log_density(self.group, offset, self._variance.double())
