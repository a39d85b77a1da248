"""Square roots of the noise that a step adds."""

from __future__ import annotations

from itertools import product
from typing import Any

import torch
from torch import Tensor

from .algebra import square_root, symmetric
from .matrixwise import map_matrices

_NEGLIGIBLE = 1e-15


def above_rounding(noise: Tensor, whole: Tensor) -> Tensor:
    """A noise that is what conditioning left of `whole`, raised by the rounding of that."""
    raised = noise.clone()
    raised.diagonal(dim1=-2, dim2=-1).add_(whole.detach().diagonal(dim1=-2, dim2=-1).abs(), alpha=_NEGLIGIBLE)
    return raised


def cholesky(covariance: Tensor) -> Tensor:
    """`square_root` of the symmetric part, compiled where it can be."""
    return map_matrices(_root, covariance)[0]


def _root(covariance: Any) -> tuple[Any]:
    return (square_root(symmetric(covariance)),)


def noise_root(noise: Tensor) -> Tensor:
    """A square root of each step's noise.

    With many states, rounding leaves a short step's noise slightly indefinite, and its Cholesky factor is
    then far too large. Such a step gets the least extra variance that mends it.
    """
    variances = noise.detach().diagonal(dim1=-2, dim2=-1)
    largest, extra = variances.amax(-1, keepdim=True), torch.zeros_like(variances)
    # A share of each state's own variance spares the smoothest states, so it is tried first.
    for scale, share in product((variances.abs(), largest), (1e-15, 1e-13, 1e-11, 1e-9, 1e-7)):
        root = cholesky(noise + extra.diag_embed() if extra.any() else noise)
        excess = torch.linalg.vector_norm(root.detach(), dim=-1).square() - variances - extra
        broken = (excess > 1e-9 * variances + _NEGLIGIBLE * largest).any(-1, keepdim=True)
        if not broken.any():
            return root
        extra = torch.where(broken, share * scale, extra)
    raise ValueError("The kernel's variance is negative, or it is too smooth for float64.")
