"""One step of each pass. The sweep traces these, and the scan calls them on all steps at once.

The backward pass is the modified Bryson-Frazier smoother. λ and Λ are the gradient and the negative
Hessian of the later observations' log-likelihood in the state's mean, and give every other gradient.
"""

from __future__ import annotations

from typing import Any

from ..compiled.algebra import block, eye, pad_rows, scale_diagonal, solve, symmetric
from .model import Filtered, Sites
from .signed import solver

# An update subtracts near equals when a state was far less sure before it. Raising that state's variance by its
# rounding keeps the difference from turning negative. The errors of a whole row can add up, so this is for each state.
_ROUNDING = 2**-50


def observe(site: Sites, matrix: Any) -> Any:
    """H matrix."""
    if site.design is None:
        return matrix[..., : site.value.shape[-2], :]
    return site.design @ matrix[..., : site.design.shape[-1], :]


def _lift(site: Sites, matrix: Any, size: int) -> Any:
    """Hᵀ matrix, with a row for every state."""
    return pad_rows(matrix if site.design is None else site.design.mT @ matrix, size)


def _observe_columns(site: Sites, matrix: Any) -> Any:
    """matrix Hᵀ."""
    if site.design is None:
        return matrix[..., :, : site.value.shape[-2]]
    return matrix[..., :, : site.design.shape[-1]] @ site.design.mT


def sandwich(matrix: Any, covariance: Any) -> Any:
    """matrix covariance matrixᵀ, by products from the left alone, which a sparse transition can do cheaply."""
    return matrix @ (matrix @ covariance).mT


def predict(mean: Any, covariance: Any, transition: Any, shift: Any, noise: Any) -> tuple[Any, Any]:
    return transition @ mean + shift, sandwich(transition, covariance) + noise


def update(mean: Any, covariance: Any, site: Sites) -> tuple[Filtered, Any, Any]:
    """Conditions on an observation. Also gives vᵀS⁻¹v and the pivots of S."""
    noise = site.noise
    innovation, cross = site.value - observe(site, mean), observe(site, covariance)
    precision, pivots = solver(site)(_observe_columns(site, cross) + noise, eye(noise, noise.shape[-1]))
    gain, weighted = precision @ cross, precision @ innovation
    size, rows = covariance.shape[-1], noise.shape[-1]
    if site.design is None:
        # The observed rows of (I − KH) P are R Kᵀ, in which nothing cancels.
        seen = noise @ gain
        reduced = seen
        if size > rows:
            rest = scale_diagonal(covariance[..., rows:, rows:], 1 + size * _ROUNDING)
            rest = rest - gain[..., :, rows:].mT @ cross[..., :, rows:]
            reduced = block([[seen], [block([[seen[..., :, rows:].mT, rest]])]])
    else:
        # Joseph's form in two stages. The second is zero but for the first's rounding, which it repairs.
        reduced = scale_diagonal(covariance, 1 + size * _ROUNDING, site.design.shape[-1]) - gain.mT @ cross
        reduced = reduced - (_observe_columns(site, reduced) - gain.mT @ noise) @ gain
        if (read := site.design.shape[-1]) < size:
            # The second stage has repaired the columns that were read, and not the rows.
            reduced = block([[reduced[..., :, :read].mT], [reduced[..., read:, :]]])
        reduced = symmetric(reduced)
    filtered = Filtered(mean + gain.mT @ innovation, reduced, gain, precision, weighted)
    return filtered, innovation.mT @ weighted, pivots


def absorb_gradient(later: Any, site: Sites, step: Filtered) -> tuple[Any, Any]:
    """u and λ, from the λ̃ of later steps."""
    residual = step.weighted - step.gain @ later
    return residual, later + _lift(site, residual, later.shape[-2])


def absorb_hessian(later: Any, site: Sites, step: Filtered) -> tuple[Any, Any]:
    """D and Λ, from the Λ̃ of later steps."""
    size = later.shape[-2]
    projected = step.gain @ later
    half = later - _lift(site, projected, size)
    half_gain = step.gain @ half.mT - _lift(site, step.precision, size).mT
    hessian = half.mT - _lift(site, half_gain, size)
    return step.precision + projected @ step.gain.mT, hessian


def step_gradients(
    weights: tuple[Any, Any], gradient: Any, hessian: Any, transition: Any, mean: Any, covariance: Any
) -> tuple[Any, Any, Any]:
    """∂F, ∂b and ∂Q of a·Σ vᵀS⁻¹v + b·Σ log det S, for weights (a, b) and the previous step's m and C."""
    quadratic, log_determinant = weights
    pull = gradient * -quadratic
    noise = hessian * log_determinant + pull @ gradient.mT
    return (pull @ mean.mT + noise @ (transition @ covariance)) * 2.0, pull * 2.0, noise


def site_gradients(
    weights: tuple[Any, Any],
    residual: Any,
    precision: Any,
    later: tuple[Any, Any],
    step: Filtered,
    site: Sites,
) -> Sites:
    """∂H, ∂z and ∂R of the same sum, from u, D and (λ̃, Λ̃)."""
    quadratic, log_determinant = weights
    pull = residual * quadratic
    noise = precision * log_determinant - pull @ residual.mT
    if site.design is None:
        return Sites(None, pull * 2.0, noise)
    read = site.design.shape[-1]
    columns = step.covariance[..., :, :read]
    smoothed = step.mean[..., :read, :] + columns.mT @ later[0]
    spread = step.gain[..., :, :read] - step.gain @ later[1] @ columns
    design = (spread * log_determinant - pull @ smoothed.mT) * 2.0
    return Sites(design, pull * 2.0, noise)


def reverse(covariance: Any, transition: Any, noise: Any, solve: Any = solve) -> tuple[Any, Any]:
    """The gain and residual covariance of sₖ given sₖ₊₁, from Cₖ, Fₖ₊₁ and Qₖ₊₁.

    The residual is (I − EF) C (I − EF)ᵀ + E Q Eᵀ, in two stages as in `update`. C − C Λ̃ C would be cheaper,
    and turns negative after long gaps.
    """
    covariance, cross, predicted = _joint(covariance, transition, noise)
    gain = solve(predicted, cross)[0]
    reduced = covariance - cross.mT @ gain
    return gain.mT, reduced - gain.mT @ (transition @ reduced - noise @ gain)


def reverse_gain(covariance: Any, transition: Any, noise: Any, solve: Any = solve) -> Any:
    """`reverse`'s gain alone."""
    _, cross, predicted = _joint(covariance, transition, noise)
    return solve(predicted, cross)[0].mT


def pull_mean(mean: Any, covariance: Any, transition: Any, shift: Any, noise: Any, following: Any) -> Any:
    """How far sₖ₊₁ = `following` moves the mean of sₖ: `reverse`'s gain times the surprise, by a cheaper solve."""
    _, cross, predicted = _joint(covariance, transition, noise)
    return cross.mT @ solve(predicted, following - (transition @ mean + shift))[0]


def _joint(covariance: Any, transition: Any, noise: Any) -> tuple[Any, Any, Any]:
    """The covariances of sₖ, of sₖ₊₁ with it, and of sₖ₊₁."""
    # With no process noise, the filter's early rounding stays as a skew part, which the gains would multiply up.
    covariance = symmetric(covariance)
    cross = transition @ covariance
    return covariance, cross, transition @ cross.mT + noise
