"""The constant kernel."""

from __future__ import annotations

from functools import partial
from typing import Any

import gpytorch
from torch import Tensor

from ..statespace import StateSpace, constant
from . import formulas
from .base import Formula, StateSpaceKernel


class ConstantKernel(StateSpaceKernel, gpytorch.kernels.ConstantKernel):
    """k = `constant`: an unknown offset, or inside an `IntegratedKernel` an unknown steady velocity."""

    is_stationary = True

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return constant(self.constant[..., 0].double())

    def formula(self) -> Formula:
        return partial(formulas.constant, self.constant[..., None])

    def _set_constant(self, value: Any) -> None:
        self._assign("constant", value)
