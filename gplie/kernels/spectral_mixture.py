"""The spectral mixture kernel."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import gpytorch
from torch import Tensor

from ..statespace import MOST_STATES, StateSpace, oscillator, rbf
from ..statespace.blocks import Block
from ..statespace.model import TooManyStates
from . import formulas
from .base import SERIES_TOLERANCE, Formula, StateSpaceKernel, check_tolerance, series_formula

# GPyTorch's own example has four mixtures, which are past the usual limit.
_MOST_STATES = 2 * MOST_STATES


class SpectralMixtureKernel(StateSpaceKernel, gpytorch.kernels.SpectralMixtureKernel):
    """k(τ) = Σ w exp(−2π²σ²τ²) cos(2πμτ), with each term within `tolerance`. The default takes 40 states for each.

    w, σ and μ are GPyTorch's `mixture_weights`, `mixture_scales` and `mixture_means`.
    """

    tolerance = SERIES_TOLERANCE

    def __init__(
        self, num_mixtures: int | None = None, *args: Any, tolerance: float = SERIES_TOLERANCE, **kwargs: Any
    ) -> None:
        super().__init__(num_mixtures, *args, **kwargs)
        self.tolerance = check_tolerance(tolerance)

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        parts = self.mixture_weights, self.mixture_means[..., 0, 0], self.mixture_scales[..., 0, 0]
        bands = [
            (
                rbf(1.0 / (math.tau * scale), self.tolerance)
                * oscillator(math.tau * mean, mean.new_zeros(()))
            ).scaled(weight)
            for weight, mean, scale in zip(*(part.double().unbind(-1) for part in parts), strict=True)
        ]
        if len(bands) * bands[0].size > _MOST_STATES:
            raise TooManyStates(
                f"{len(bands)} mixtures need {bands[0].size} states each, and the limit is {_MOST_STATES} in all. Use "
                "fewer, a larger tolerance=, or a sum of OscillatorKernels, which take 2 states each."
            )
        blocks = (Block(1, bands[0].size, is_turning=True),) * len(bands)
        return replace(reduce(StateSpace.beside, bands), blocks=blocks)

    def formula(self) -> Formula | None:
        weights = self.mixture_weights[..., None, None]
        return series_formula(
            self.tolerance, formulas.spectral_mixture, weights, self.mixture_means, self.mixture_scales
        )

    def _set_mixture_weights(self, value: Any) -> None:
        self._assign("mixture_weights", value)

    def _set_mixture_means(self, value: Any) -> None:
        self._assign("mixture_means", value)

    def _set_mixture_scales(self, value: Any) -> None:
        self._assign("mixture_scales", value)
