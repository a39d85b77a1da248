"""Processes that swing: damped, undamped, and the harmonics of a periodic kernel."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.special import ive
from torch import Tensor

from .model import MOST_STATES, Role, StateSpace

_PAIR = (Role(1), Role(-1))
# Each number of states is compiled once, so a lengthscale that is being fitted should meet few of them.
_HARMONICS = (2, 4, 6, 8, 11, 15, 20, 31, 42, (MOST_STATES - 1) // 2)


def oscillator(frequency: Tensor, damping: Tensor) -> StateSpace:
    """x'' + damping ω x' + ω² x = white noise, with unit variance. The states are x and x' / ω.

    `frequency` (...) is ω in radians a second, and `damping` (...) is one over the quality factor.
    """
    identity = torch.eye(2, dtype=frequency.dtype, device=frequency.device)
    friction = (frequency * damping)[..., None, None] * identity[1].diag()
    drift = frequency[..., None, None] * _quarter_turn(frequency) - friction
    rate = (frequency * damping.clamp(min=1.0)).detach()
    return StateSpace(drift, 2.0 * friction, identity, identity[0], rate, 2, _PAIR)


def periodic(period: Tensor, lengthscale: Tensor, tolerance: float) -> StateSpace:
    """exp(−2 sin²(π τ / period) / lengthscale) = Σ qⱼ cos(2π j τ / period), cut off within `tolerance`.

    The states are the constant term, then a rotating pair for each harmonic.
    """
    shortest = lengthscale.min().item()
    count = _count_harmonics(shortest, tolerance)
    orders = torch.arange(count + 1, dtype=period.dtype, device=period.device)
    # qⱼ = 2 e⁻ᶻ Iⱼ(z) for z = 1 / lengthscale. Bessel's series has positive terms, so small weights stay so.
    z = 1.0 / lengthscale[..., None, None]
    k = torch.arange(int(1.0 / shortest) + 20, dtype=period.dtype, device=period.device)[:, None]
    logs = (2 * k + orders) * (z / 2).log() - (k + 1).lgamma() - (k + orders + 1).lgamma() - z
    weights = logs.exp().sum(-2)
    variances = torch.cat([weights[..., :1], 2.0 * weights[..., 1:].repeat_interleave(2, -1)], -1)

    turns = torch.kron(orders.diag(), _quarter_turn(period))[1:, 1:]
    frequency = math.tau / period
    return StateSpace(
        frequency[..., None, None] * turns,
        torch.zeros_like(turns),
        variances.diag_embed(),
        period.new_tensor([1.0] + [1.0, 0.0] * count),
        count * frequency.detach(),
        2,
        (Role(1, 0), *_PAIR * count),
    )


def _count_harmonics(lengthscale: float, tolerance: float) -> int:
    weights = 2 * ive(np.arange(_HARMONICS[-1] + 1), np.reciprocal(lengthscale))
    left_out = 1 + weights[0] / 2 - weights.cumsum()
    for count in _HARMONICS:
        if left_out[count] <= tolerance:
            return count
    raise ValueError(
        f"A PeriodicKernel with lengthscale {lengthscale:.3g} needs more than the limit of {MOST_STATES} "
        f"states to reach tolerance={tolerance:g}. Raise tolerance=, or set lengthscale_constraint=."
    )


def _quarter_turn(like: Tensor) -> Tensor:
    return like.new_tensor([[0.0, 1.0], [-1.0, 0.0]])
