"""Brownian motion."""

from __future__ import annotations

from torch import Tensor

from ..statespace import StateSpace, brownian
from .anchored import AnchoredKernel


class BrownianKernel(AnchoredKernel):
    """k(s, t) = initial_variance + min(s, t) − origin: unit variance a second."""

    def started(self, origin: Tensor | None) -> StateSpace:
        return brownian(self.initial_variance, self._device)
