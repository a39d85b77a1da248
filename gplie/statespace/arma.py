"""The recursion that a process obeys when it is sampled at a fixed step.

At small steps neighbouring samples are almost equal, and formulas in terms of autocovariances lose every
digit. So both conversions filter the state instead, whose A and Q are accurate at any step.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiled.algebra import block, eye, square_root, symmetric
from ..compiled.roots import noise_root
from .model import StateSpace

# A history of 2⁶⁴ samples. Each doubling squares what is left of the first state's influence.
_MOST_DOUBLINGS = 64
_ROUNDING = 1e-15
_TOLERANCE = 1e-6
_TOO_SMOOTH = (
    "These coefficients cannot be found to six digits in float64: the kernel is too smooth for so short a "
    "step. Use a longer dt, a lower order, or a kernel with fewer states."
)


class Arma(NamedTuple):
    """xₜ = Σᵢ ar[i] xₜ₋₁₋ᵢ + eₜ + Σⱼ ma[j] eₜ₋₁₋ⱼ, with independent eₜ ~ N(0, variance).

    The shapes are (..., p), (..., q) and (...).
    """

    ar: Tensor
    ma: Tensor
    variance: Tensor


def to_arma(space: StateSpace, dt: Tensor | float) -> Arma:
    """The exact, invertible ARMA(m, m − 1) of a process with m states."""
    return _converted(_exact_recursion, space, dt)


def to_ar(space: StateSpace, dt: Tensor | float, order: int) -> Arma:
    """The Yule-Walker solution for a stationary process: the best forecast from `order` earlier samples."""
    if not isinstance(order, int) or order < 0:
        raise ValueError(f"order must be a whole number, zero or more, got {order!r}.")
    ar, ma, variance = to_ar_table(space, dt, range(order, order + 1))
    return Arma(ar.squeeze(-2), ma.squeeze(-2), variance.squeeze(-1))


def to_ar_table(space: StateSpace, dt: Tensor | float, orders: range) -> Arma:
    """`to_ar` for each of the ascending `orders`, in one pass. They make the last batch axis.

    The coefficients are padded with zeros to the highest order.
    """
    return _converted(partial(_best_forecasts, orders), space, dt)


def _converted(
    convert: Callable[[StateSpace, Tensor, Tensor], Arma], space: StateSpace, dt: Tensor | float
) -> Arma:
    """`convert(space, A, Q)`, if it comes out the same when A and Q are rounded differently."""
    step = torch.as_tensor(dt, dtype=torch.float64, device=space.drift.device)
    if not ((step > 0) & step.isfinite()).all():
        raise ValueError(f"dt must be positive and finite, got {dt}.")
    transition, noise = (part.squeeze(-3) for part in space.discretise(step[..., None]))
    result = convert(space, transition, noise)
    with torch.no_grad():
        nudge = 1.0 + _ROUNDING * eye(noise, space.size)
        other = convert(space, transition * nudge, noise * nudge)
        first, second = (
            torch.cat([r.ar, r.ma, torch.ones_like(r.variance)[..., None]], -1) for r in (result, other)
        )
        agree = (first - second).abs().amax(-1) <= _TOLERANCE * first.abs().amax(-1)
        if noise.any():
            agree &= (result.variance - other.variance).abs() <= _TOLERANCE * result.variance
    if not agree.all():
        raise ValueError(_TOO_SMOOTH)
    return result


def _exact_recursion(space: StateSpace, transition: Tensor, noise: Tensor) -> Arma:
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
    if not (
        closed.isfinite().all() and (torch.linalg.eigvals(closed.detach()).abs() <= 1 + _TOLERANCE).all()
    ):
        raise ValueError(_TOO_SMOOTH)
    return Arma(-_characteristic(transition), _characteristic(closed)[..., :-1], variance[..., 0, 0])


def _best_forecasts(orders: range, space: StateSpace, transition: Tensor, noise: Tensor) -> Arma:
    readout, fresh, highest = space.readout[..., None, :], noise_root(noise), orders[-1]
    batch = torch.broadcast_shapes(transition.shape[:-2], space.batch_shape)
    # With no noise, as many samples as there are states fix the process. More would add only rounding error.
    useful = highest if noise.any() else space.size
    # The state is `weights` times the samples so far, newest first, plus `root` times white noise.
    root = square_root(space.initial)
    weights, rows, variances = root[..., :0], [], []
    for order in orders:
        while weights.shape[-1] < min(order, useful):
            weights, root = _observe(readout, weights, root)
            weights, root = transition @ weights, block([[transition @ root, fresh]])
        row = torch.nn.functional.pad((readout @ weights).squeeze(-2), (0, highest - weights.shape[-1]))
        rows.append(row.expand(*batch, highest))
        variances.append((readout @ root).square().sum((-2, -1)).expand(batch))
    ar = torch.stack(rows, -2)
    return Arma(ar, ar[..., :0], torch.stack(variances, -1))


def _observe(readout: Tensor, weights: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
    """The state's weights and root once the present sample is known too."""
    seen = readout @ root
    gain = _project(root, seen)
    # A reflection gathers what the sample reveals into one column. Dropping it leaves no rounding error.
    length = seen.norm(dim=-1, keepdim=True).copysign(seen[..., :1])
    mirror = torch.cat([seen[..., :1] + length, seen[..., 1:]], -1)
    reflected = root - 2.0 * _project(root, mirror) @ mirror
    return block([[gain, weights - gain @ (readout @ weights)]]), reflected[..., 1:]


def _project(rows: Tensor, direction: Tensor) -> Tensor:
    """How much of the row `direction` each row holds."""
    size = direction @ direction.mT
    return rows @ direction.mT / torch.where(size > 0, size, 1.0)


def _steady_prediction(transition: Tensor, noise: Tensor, readout: Tensor) -> Tensor:
    """The state's covariance given all earlier samples, by doubling the length of the history."""
    cross, seen = noise @ readout.mT, readout @ transition
    variance = readout @ cross
    # A run of samples, given the state before it: how that state carries to the run's end, the covariance
    # left there, and the information that the run holds about that state.
    carry = transition - cross / variance @ seen
    left, information = noise - cross / variance @ cross.mT, seen.mT / variance @ seen
    for _ in range(_MOST_DOUBLINGS):
        discount = torch.linalg.inv_ex(eye(left, left.shape[-1]) + left @ information)[0]
        left, information, carry = (
            left + symmetric(carry @ discount @ left @ carry.mT),
            information + symmetric(carry.mT @ information @ discount @ carry),
            carry @ discount @ carry,
        )
        if (carry.abs() < 1e-12).all():
            return transition @ left @ transition.mT + noise
    raise ValueError(_TOO_SMOOTH)


def _characteristic(matrix: Tensor) -> Tensor:
    """c with det(z I − matrix) = zᵐ + c[0] zᵐ⁻¹ + …, by Faddeev and LeVerrier, smooth at repeated roots."""
    size = matrix.shape[-1]
    product, coefficients = matrix, []
    for k in range(1, size + 1):
        coefficients.append(-product.diagonal(dim1=-2, dim2=-1).sum(-1) / k)
        product = matrix @ product + coefficients[-1][..., None, None] * matrix
    return torch.stack(coefficients, -1)
