"""What the distributions on a group share."""

from __future__ import annotations

from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .. import checks
from ..groups import Group


class GroupDistribution(Distribution):
    """A law of elements (..., width) or of paths (..., N, width), with a density against Haar measure.

    The work is done in float64. Samples take the dtype of the parameters, and a density that of its value.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    has_rsample = True

    def __init__(
        self, group: Group, batch_shape: torch.Size, event_shape: tuple[int, ...], placed: dict[str, Any]
    ) -> None:
        super().__init__(batch_shape, torch.Size(event_shape), validate_args=False)
        self.group = group
        self._dtype, self._device = placed["dtype"], placed["device"]

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        expanded = copy(self)
        expanded._batch_shape = checks.broadcast(batch_shape=batch_shape, distribution=self.batch_shape)
        return expanded

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._draw(torch.Size((*sample_shape, *self.batch_shape))).to(self._dtype)

    def log_prob(self, value: Any) -> Tensor:
        g = checks.elements("value", self.group, value, *self.event_shape[:-1], device=self._device)
        batch = checks.broadcast(value=g.shape[: -len(self.event_shape)], distribution=self.batch_shape)
        dtype = checks.placement(value, default=self._dtype)["dtype"]
        return self._log_density(g).expand(batch).to(dtype)

    def __repr__(self) -> str:
        shapes = f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}"
        return f"{type(self).__name__}({self.group}, {shapes})"

    def _draw(self, shape: torch.Size) -> Tensor:
        """Float64 samples (*shape, *event_shape). `shape` ends with the batch shape."""
        raise NotImplementedError

    def _log_density(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def _white(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, device=self._device)


class CentredDistribution(GroupDistribution):
    """The law of loc · e, where e and e⁻¹ are equally likely."""

    _loc: Tensor

    @property
    def loc(self) -> Tensor:
        return self._loc.expand(*self.batch_shape, -1)

    @property
    def mean(self) -> Tensor:
        """`loc`, about which the law is symmetric."""
        return self.loc

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.group.retract(self._centre(), self._draw_tangents(shape))

    def _log_density(self, value: Tensor) -> Tensor:
        return self._log_density_of_offset(self.group.between(self._centre(), value))

    def _centre(self) -> Tensor:
        return checks.elements("loc", self.group, self._loc, device=self._device)

    def _draw_tangents(self, shape: torch.Size) -> Tensor:
        raise NotImplementedError

    def _log_density_of_offset(self, offset: Tensor) -> Tensor:
        raise NotImplementedError
