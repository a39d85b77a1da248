"""Noisy values of a scalar process, as a chain observes them."""

from __future__ import annotations

import math

from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..chain import Sites
from ..compiled.derivatives import is_transformed
from .inputs import take_rows


def scalar_sites(readout: Tensor, values: Tensor, noise: Tensor | None, order: Tensor | None) -> Sites:
    """Sites for values (..., N, 1) in the chain's order, and noise (..., N or 1) that is not yet in it."""
    noise = values.new_zeros(1, 1) if noise is None else noise.unsqueeze(-1)
    if noise.shape[-2] > 1:
        noise = take_rows(noise, order)
    # The chain is fastest when told that the process is its first state.
    is_fixed = readout.ndim == 1 and not (readout.requires_grad or is_transformed(readout))
    is_first = is_fixed and readout.tolist() == [1.0] + [0.0] * (len(readout) - 1)
    design = None if is_first else readout[..., None, None, :]
    return Sites(design, values.double().unsqueeze(-1), noise.double().unsqueeze(-1))


def require_definite(log_determinant: Tensor) -> None:
    if not math.isfinite(log_determinant.detach().sum()):
        raise NotPSDError(
            "The covariance is singular or not finite. Either a hyperparameter or noise is NaN, infinite or "
            "negative, or there is no noise and some values fix others."
        )
