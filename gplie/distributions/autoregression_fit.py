"""Maximum likelihood for the autoregression, from windows of p + 1 displacements."""

from __future__ import annotations

import torch
from torch import Tensor

from ..groups import Group
from .autoregression import innovations
from .wrapped import wrapped_log_density

# Each round whitens the problem about the last one's answer, so that few iterations are left to do.
_ROUNDS = 3
_ITERATIONS = 40
# Lags that are this nearly collinear are not told apart.
_RIDGE = 1e-14
_ROUNDING = 1e-12


def least_squares(group: Group, displacements: Tensor, lags: Tensor, per_axis: bool) -> tuple[Tensor, Tensor]:
    """Coefficients (p, dim or 1) and covariance, from displacements (T, width) and their lags (p, T, dim).

    The regression treats displacements as if they commuted.
    """
    design, target = lags.permute(2, 1, 0), group.log(displacements).mT[..., None]
    if not per_axis:
        scale = target.square().mean(1, keepdim=True).sqrt().clamp(min=1e-300)
        design, target = ((part / scale).flatten(0, 1)[None] for part in (design, target))
    coefficients = (torch.linalg.pinv(design) @ target)[..., 0].mT
    residuals = innovations(group, displacements, lags.unbind(), coefficients)
    covariance = residuals.mT @ residuals / len(residuals)
    # Residuals this small are the rounding of the displacements, not noise.
    rounding = _ROUNDING**2 * group.log(displacements).square().mean(0)
    if torch.linalg.cholesky_ex(covariance - rounding.diag()).info:
        raise _too_regular(group)
    return coefficients, covariance


def maximum_likelihood(
    group: Group, displacements: Tensor, lags: Tensor, per_axis: bool
) -> tuple[Tensor, Tensor]:
    """The same, for the exact density: with the order of the factors, the windings and the Jacobian."""
    estimate = least_squares(group, displacements, lags, per_axis)
    try:
        for _ in range(_ROUNDS):
            estimate = _refine(group, displacements, lags, *estimate)
    except torch.linalg.LinAlgError as error:
        raise _too_regular(group) from error
    return estimate


@torch.enable_grad()
def _refine(
    group: Group, displacements: Tensor, lags: Tensor, coefficients: Tensor, covariance: Tensor
) -> tuple[Tensor, Tensor]:
    root = torch.linalg.cholesky(covariance)
    information = (
        torch.einsum("jta,ktb->jakb", lags, lags) * covariance.inverse()[:, None] / len(displacements)
    )
    information = information.sum_to_size(*coefficients.shape * 2).flatten(2).flatten(0, 1)
    whitener = torch.linalg.cholesky(
        information + (_RIDGE * information.diagonal() + 1e-300).diag()
    ).inverse()
    shift = covariance.new_zeros(coefficients.numel(), requires_grad=True)
    stretch = torch.zeros_like(covariance, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [shift, stretch], max_iter=_ITERATIONS, tolerance_change=1e-12, line_search_fn="strong_wolfe"
    )

    def current() -> tuple[Tensor, Tensor]:
        # The bound keeps a trial step from making the covariance singular.
        factor = root @ (stretch.tril(-1) + (3 * (stretch.diagonal() / 3).tanh()).exp().diag())
        return coefficients + (shift @ whitener).view_as(coefficients), factor @ factor.mT

    def loss() -> Tensor:
        optimiser.zero_grad()
        weights, spread = current()
        residuals = innovations(group, displacements, lags.unbind(), weights)
        value = -wrapped_log_density(group, residuals, spread).mean()
        value.backward()
        return value

    optimiser.step(loss)
    weights, spread = current()
    return weights.detach(), spread.detach()


def _too_regular(group: Group) -> ValueError:
    return ValueError(f"paths are too short, or too regular along some axis of {group}, to fit a covariance.")
