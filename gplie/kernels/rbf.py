"""The squared-exponential kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..statespace import StateSpace, rbf
from .base import SERIES_TOLERANCE, StateSpaceKernel, check_tolerance


class RBFKernel(StateSpaceKernel):
    """k(τ) = exp(−τ² / 2ℓ²), to within `tolerance` at every lag. The default takes 20 states."""

    has_lengthscale = True
    tolerance = SERIES_TOLERANCE

    def __init__(self, *args: Any, tolerance: float = SERIES_TOLERANCE, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tolerance = check_tolerance(tolerance)

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return rbf(self.lengthscale[..., 0, 0].double(), self.tolerance)
