"""The recursion that a process obeys when it is sampled at a fixed step.

At small steps neighbouring samples are almost equal, and formulas in terms of autocovariances lose every
digit. So both conversions filter the state instead, whose A and Q are accurate at any step.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiled.algebra import block, eye, square_root, symmetric
from .model import StateSpace

# A history of 2⁶⁴ samples. Each doubling squares what is left of the first state's influence.
_MOST_DOUBLINGS = 64


class Arma(NamedTuple):
    """xₜ = Σᵢ ar[i] xₜ₋₁₋ᵢ + eₜ + Σⱼ ma[j] eₜ₋₁₋ⱼ, with independent eₜ ~ N(0, variance).

    The shapes are (..., p), (..., q) and (...).
    """

    ar: Tensor
    ma: Tensor
    variance: Tensor


def to_arma(space: StateSpace, dt: Tensor | float) -> Arma:
    """The exact, invertible ARMA(m, m − 1) of a process with m states."""
    transition, noise = _step(space, dt)
    scale = noise.detach().diagonal(dim1=-2, dim2=-1).sqrt()[..., None]
    if not (scale > 0).all():
        raise ValueError(
            "Part of this kernel is drawn once and gets no new noise, as a Constant, Cosine or Periodic term "
            "is, so no ARMA has its autocovariance. Use an OscillatorKernel, multiply by a MaternKernel, or "
            "call to_ar."
        )
    # In units of one step's noise, all entries are of like size however short the step.
    transition, noise = transition * scale.mT / scale, noise / scale / scale.mT
    readout = space.readout[..., None, :] * scale.mT
    cross = _steady_prediction(transition, noise, readout) @ readout.mT
    variance = readout @ cross
    closed = transition - cross / variance @ (readout @ transition)
    # The closed loop's eigenvalues are the roots of the moving average, and one zero.
    return Arma(-_characteristic(transition), _characteristic(closed)[..., :-1], variance[..., 0, 0])


def to_ar(space: StateSpace, dt: Tensor | float, order: int) -> Arma:
    """The Yule-Walker solution for a stationary process: the best forecast from `order` earlier samples."""
    if not isinstance(order, int) or order < 0:
        raise ValueError(f"order must be a whole number, zero or more, got {order!r}.")
    transition, noise = _step(space, dt)
    readout, fresh = space.readout[..., None, :], square_root(noise)
    # With no noise, as many samples as there are states fix the process. More would add only rounding error.
    used = order if noise.any() else min(order, space.size)
    # The state is `weights` times the samples so far, newest first, plus `root` times white noise.
    root = square_root(space.initial)
    weights = root[..., :0]
    for _ in range(used):
        seen = readout @ root
        variance = seen @ seen.mT
        gain = root @ seen.mT / torch.where(variance > 0, variance, 1.0)
        weights = transition @ block([[gain, weights - gain @ (readout @ weights)]])
        root = block([[transition @ (root - gain @ seen), fresh]])
    variance = (readout @ root).square().sum((-2, -1))
    ar = torch.nn.functional.pad((readout @ weights).squeeze(-2), (0, order - used))
    batch = torch.broadcast_shapes(transition.shape[:-2], variance.shape)
    return Arma(ar.expand(*batch, order), ar.new_zeros(*batch, 0), variance.expand(batch))


def _step(space: StateSpace, dt: Tensor | float) -> tuple[Tensor, Tensor]:
    step = torch.as_tensor(dt, dtype=torch.float64, device=space.drift.device)
    if not ((step > 0) & step.isfinite()).all():
        raise ValueError(f"dt must be positive and finite, got {dt}.")
    transition, noise = space.discretise(step[..., None])
    return transition.squeeze(-3), noise.squeeze(-3)


def _steady_prediction(transition: Tensor, noise: Tensor, readout: Tensor) -> Tensor:
    """The state's covariance given all earlier samples, by doubling the length of the history."""
    cross, seen = noise @ readout.mT, readout @ transition
    variance = readout @ cross
    # A run of samples, given the state before it: how that state carries to the run's end, the covariance
    # left there, and the information that the run holds about that state.
    carry = transition - cross / variance @ seen
    left, information = noise - cross / variance @ cross.mT, seen.mT / variance @ seen
    for _ in range(_MOST_DOUBLINGS):
        discount = torch.linalg.inv(eye(left, left.shape[-1]) + left @ information)
        left, information, carry = (
            left + symmetric(carry @ discount @ left @ carry.mT),
            information + symmetric(carry.mT @ information @ discount @ carry),
            carry @ discount @ carry,
        )
        if (carry.abs() < 1e-12).all():
            return transition @ left @ transition.mT + noise
    raise ValueError(
        "The moving average cannot be found in float64: the kernel is too smooth for so short a step. "
        "Use a longer dt, or a kernel with fewer states."
    )


def _characteristic(matrix: Tensor) -> Tensor:
    """c with det(z I − matrix) = zᵐ + c[0] zᵐ⁻¹ + …, by Faddeev and LeVerrier, smooth at repeated roots."""
    size = matrix.shape[-1]
    product, coefficients = matrix, []
    for k in range(1, size + 1):
        coefficients.append(-product.diagonal(dim1=-2, dim2=-1).sum(-1) / k)
        product = matrix @ product + coefficients[-1][..., None, None] * matrix
    return torch.stack(coefficients, -1)
