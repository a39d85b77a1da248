"""The damped oscillator."""

from __future__ import annotations

import math
from typing import Any

from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..statespace import StateSpace, oscillator
from .base import StateSpaceKernel

# Pickles of a kernel with a prior may name `_read` and `_write` in this module.
from .hyperparameters import _read, _write, register_hyperparameter  # noqa: F401


class OscillatorKernel(StateSpaceKernel):
    """A mass on a spring, with friction, driven by white noise: celerite's SHO term at unit variance.

        x'' + (ω / Q) x' + ω² x = noise        ω = 2π / period_length        Q = quality_factor

    It rings for about Q radians. At Q = ½ it is critically damped and equals a Matérn 3/2, and below that
    it is overdamped. Both hyperparameters have the shape (*batch_shape, 1, 1).
    """

    is_stationary = True

    def __init__(
        self,
        period_length_prior: Prior | None = None,
        period_length_constraint: Interval | None = None,
        quality_factor_prior: Prior | None = None,
        quality_factor_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        shape = (*self.batch_shape, 1, 1)
        register_hyperparameter(self, "period_length", shape, period_length_prior, period_length_constraint)
        register_hyperparameter(
            self, "quality_factor", shape, quality_factor_prior, quality_factor_constraint
        )

    @property
    def period_length(self) -> Tensor:
        """The period that it would have with no friction."""
        return self.raw_period_length_constraint.transform(self.raw_period_length)

    @period_length.setter
    def period_length(self, value: Any) -> None:
        self._assign("period_length", value)

    @property
    def quality_factor(self) -> Tensor:
        return self.raw_quality_factor_constraint.transform(self.raw_quality_factor)

    @quality_factor.setter
    def quality_factor(self, value: Any) -> None:
        self._assign("quality_factor", value)

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        period, quality = (part[..., 0, 0].double() for part in (self.period_length, self.quality_factor))
        return oscillator(math.tau / period, 1.0 / quality)
