"""The cosine kernel."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import gpytorch
from torch import Tensor

from ..statespace import StateSpace, oscillator
from . import formulas
from .base import Formula, StateSpaceKernel


class CosineKernel(StateSpaceKernel, gpytorch.kernels.CosineKernel):
    """k(τ) = cos(π τ / period_length). As in GPyTorch, it repeats after twice `period_length`."""

    is_stationary = True

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        frequency = math.pi / self.period_length[..., 0, 0].double()
        return oscillator(frequency, frequency.new_zeros(()))

    def formula(self) -> Formula:
        return partial(formulas.cosine, self.period_length)

    def _set_period_length(self, value: Any) -> None:
        self._assign("period_length", value)
