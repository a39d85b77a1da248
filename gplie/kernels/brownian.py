"""Brownian motion."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from ..statespace import StateSpace, brownian
from . import formulas
from .anchored import AnchoredKernel
from .base import Formula


class BrownianKernel(AnchoredKernel):
    """k(s, t) = initial_variance + min(s, t) − origin: unit variance a second."""

    def started(self, origin: Tensor | None) -> StateSpace:
        return brownian(self.initial_variance, self._device)

    def formula(self) -> Formula:
        return partial(formulas.brownian, self.origin, self.initial_variance or 0.0)
