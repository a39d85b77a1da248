"""The squared-exponential kernel, as the SDE of a rational approximation to its spectrum.

The spectrum is exp(−ω²/2) = (N / D)², where N / D is a Padé approximant of exp(−x) at x = ω²/4. As a
square it is never negative, so the approximation is itself a kernel. N is even in ω, so the process reads
only states that keep their sign when time runs backwards.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np
import torch
from numpy.polynomial import polynomial
from scipy.linalg import expm
from torch import Tensor

from .model import Role, StateSpace

_MOST_POLES = 12


def rbf(lengthscale: Tensor, tolerance: float) -> StateSpace:
    """Unit variance, and within `tolerance` of exp(−τ² / 2ℓ²) at every lag τ."""
    drift, readout, radius = _smallest_model(tolerance)
    size, unit = len(readout), lengthscale.new_tensor(drift)
    factor = 1.0 / lengthscale[..., None, None]
    return StateSpace(
        unit * factor,
        -(unit + unit.mT) * factor,
        torch.eye(size, dtype=unit.dtype, device=unit.device),
        unit.new_tensor(readout),
        radius / lengthscale.detach(),
        size,
        tuple(Role((-1) ** i) for i in range(size)),
    )


@cache
def _smallest_model(tolerance: float) -> tuple[np.ndarray, np.ndarray, float]:
    for poles in range(1, _MOST_POLES + 1):
        drift, readout = min((_ladder(zeros, poles) for zeros in range(poles // 2 + 1)), key=_error)
        if _error((drift, readout)) <= tolerance:
            return drift, readout, float(abs(np.linalg.eigvals(drift)).max())
    raise ValueError(f"An RBFKernel cannot reach tolerance={tolerance:g}. Use 1e-10 or more.")


def _ladder(zeros: int, poles: int) -> tuple[np.ndarray, np.ndarray]:
    """The drift and readout at unit lengthscale, in Routh's form, whose stationary covariance is I."""
    denominator = [math.comb(poles, j) / math.perm(poles + zeros, j) for j in range(poles + 1)]
    stable = -np.sqrt(-4 * polynomial.polyroots(denominator).astype(complex))
    characteristic = polynomial.polyfromroots(np.tile(stable, 2)).real[::-1]
    upper, lower, ratios = characteristic[::2], characteristic[1::2], np.empty(2 * poles)
    for i in reversed(range(2 * poles)):
        ratios[i] = upper[0] / lower[0]
        upper, lower = lower, upper[1:] - ratios[i] * np.pad(lower[1:], (0, len(upper) - len(lower)))
    coupling = np.diag((ratios[1:] * ratios[:-1]) ** -0.5, 1)
    drift = coupling - coupling.T
    drift[-1, -1] = -1 / ratios[-1]
    readout = sum(
        math.comb(zeros, j) / math.perm(poles + zeros, j) * np.linalg.matrix_power(drift @ drift / 4, j)
        for j in range(zeros + 1)
    )
    first = np.asarray(readout)[0]
    return drift, first / np.linalg.norm(first)


def _error(model: tuple[np.ndarray, np.ndarray]) -> float:
    """The largest error in the kernel, with a margin for the lags between those tried."""
    drift, readout = model
    lags = np.arange(240) * 0.05
    step, moved, values = expm(drift * lags[1]), readout, []
    for _ in lags:
        values.append(readout @ moved)
        moved = step @ moved
    return 1.05 * abs(np.array(values) - np.exp(-(lags**2) / 2)).max()
