"""Square roots of the noise that a step adds."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from .algebra import square_root

_NEGLIGIBLE = 1e-15


def above_rounding(noise: Tensor, whole: Tensor) -> Tensor:
    """A noise that is what conditioning left of `whole`, raised by the rounding of that."""
    return noise + _NEGLIGIBLE * whole.detach().diagonal(dim1=-2, dim2=-1).abs().diag_embed()


def noise_root(noise: Tensor) -> Tensor:
    """A square root of each step's noise.

    With many states, rounding leaves a short step's noise slightly indefinite, and its Cholesky factor is
    then far too large. Such a step gets the least extra variance that mends it.
    """
    variances = noise.detach().diagonal(dim1=-2, dim2=-1)
    largest, extra = variances.amax(-1, keepdim=True), torch.zeros_like(variances)
    # A share of each state's own variance spares the smoothest states, so it is tried first.
    for scale, share in product((variances.abs(), largest), (1e-15, 1e-13, 1e-11, 1e-9, 1e-7)):
        root = square_root(noise + extra.diag_embed())
        excess = root.detach().square().sum(-1) - variances - extra
        broken = (excess > 1e-9 * variances + _NEGLIGIBLE * largest).any(-1, keepdim=True)
        if not broken.any():
            return root
        extra = torch.where(broken, share * scale, extra)
    raise ValueError("The kernel's variance is negative, or it is too smooth for float64.")
