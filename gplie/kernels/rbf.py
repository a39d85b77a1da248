"""The squared-exponential kernel."""

from __future__ import annotations

from typing import Any

import gpytorch
from torch import Tensor

from ..statespace import StateSpace, rbf
from . import formulas
from .base import SERIES_TOLERANCE, Formula, StateSpaceKernel, check_tolerance, series_formula


class RBFKernel(StateSpaceKernel, gpytorch.kernels.RBFKernel):
    """k(τ) = exp(−τ² / 2ℓ²), to within `tolerance` at every lag. The default takes 20 states."""

    tolerance = SERIES_TOLERANCE

    def __init__(self, *args: Any, tolerance: float = SERIES_TOLERANCE, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tolerance = check_tolerance(tolerance)

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return rbf(self.lengthscale[..., 0, 0].double(), self.tolerance)

    def formula(self) -> Formula | None:
        return series_formula(self.tolerance, formulas.rbf, self.lengthscale)
