"""The Matérn process of half-integer order."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .model import Role, StateSpace


def matern(size: int, lengthscale: Tensor) -> StateSpace:
    """Unit variance and order ν = size − ½. State i is the i-th derivative over λⁱ, for λ = √(2ν) / ℓ."""
    parts = (torch.as_tensor(part, device=lengthscale.device) for part in _at_unit_rate(size))
    drift, diffusion, stationary, readout = parts
    rate = math.sqrt(2 * size - 1) / lengthscale
    factor = rate[..., None, None]
    roles = tuple(Role((-1) ** i) for i in range(size))
    return StateSpace(drift * factor, diffusion * factor, stationary, readout, rate.detach(), size, roles)


@cache
def _at_unit_rate(size: int) -> tuple[np.ndarray, ...]:
    """(d/dt + 1)^size x = white noise, whose spectrum is proportional to (1 + ω²)^−size.

    Arrays, because a tensor would remember the inference mode or the transform in which it was first made.
    """
    last = size - 1
    drift = [[float(j == i + 1) for j in range(size)] for i in range(last)]
    drift.append([-float(math.comb(size, j)) for j in range(size)])
    diffusion = [[0.0] * size for _ in range(size)]
    diffusion[last][last] = 2 * 4**last / math.comb(2 * last, last)
    # The spectrum's even moments are the variances of the derivatives.
    moments = [1.0]
    for k in range(last):
        moments.append(moments[-1] * (2 * k + 1) / (2 * (last - k) - 1))
    stationary = [
        [0.0 if (i + j) % 2 else (-1) ** ((i - j) // 2) * moments[(i + j) // 2] for j in range(size)]
        for i in range(size)
    ]
    parts = (drift, diffusion, stationary, [1.0] + [0.0] * last)
    return tuple(map(np.array, parts))
