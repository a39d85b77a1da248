"""The periodic kernel."""

from __future__ import annotations

from typing import Any

import gpytorch
from torch import Tensor

from ..statespace import StateSpace, periodic
from . import formulas
from .base import SERIES_TOLERANCE, Formula, StateSpaceKernel, check_tolerance, series_formula


class PeriodicKernel(StateSpaceKernel, gpytorch.kernels.PeriodicKernel):
    """k(τ) = exp(−2 sin²(π τ / period_length) / lengthscale), to within `tolerance` at every lag.

    It is a sum of harmonics, and takes more of them as the lengthscale shrinks.
    """

    tolerance = SERIES_TOLERANCE

    def __init__(self, *args: Any, tolerance: float = SERIES_TOLERANCE, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tolerance = check_tolerance(tolerance)

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        period, lengthscale = (part[..., 0, 0].double() for part in (self.period_length, self.lengthscale))
        return periodic(period, lengthscale, self.tolerance)

    def formula(self) -> Formula | None:
        return series_formula(self.tolerance, formulas.periodic, self.period_length, self.lengthscale)

    def _set_period_length(self, value: Any) -> None:
        self._assign("period_length", value)
