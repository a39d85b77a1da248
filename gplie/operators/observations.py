"""Noisy values of a process, as a chain observes them."""

from __future__ import annotations

import math

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor
from torch.nn.functional import pad

from ..chain import Sites
from ..compiled.algebra import eye
from ..compiled.derivatives import is_transformed
from .inputs import take_rows
from .packing import Packing


def shared_design(readout: Tensor) -> Tensor | None:
    """The design of steps that all read `readout` (..., m). The chain is fastest when told it is the first state."""
    is_fixed = readout.ndim == 1 and not (readout.requires_grad or is_transformed(readout))
    is_first = is_fixed and readout.tolist() == [1.0] + [0.0] * (len(readout) - 1)
    return None if is_first else readout[..., None, None, :]


def step_noise(packing: Packing, tasks: int, noise: Tensor | None, task_noise: Tensor | None) -> Tensor:
    """The noise (..., K or 1, width, width) of each step, from the two kinds that an operator holds."""
    width = packing.width
    if noise is None:
        total = packing.times.new_zeros(1, width, width, dtype=torch.float64)
    elif noise.shape[-1] in (1, tasks):
        total = tile(noise.double(), width).diag_embed().unsqueeze(-3)
    else:
        placed = packing.place(noise.double().unsqueeze(-1), 1.0)
        total = placed if width == 1 else placed.squeeze(-1).diag_embed()
    if task_noise is None:
        return total
    runs = eye(total, width // tasks)[:, None, :, None]
    return total + (runs * task_noise[..., None, None, :, None, :]).flatten(-4, -3).flatten(-2)


def tile(noise: Tensor, length: int) -> Tensor:
    """Variances (..., k) that repeat, as (..., length)."""
    if noise.shape[-1] in (1, length):
        return noise.expand(*noise.shape[:-1], length)
    return noise.tile(length // noise.shape[-1])


def without_blanks(sites: Sites) -> Sites:
    """A chain skips a whole step for one NaN. Here such a row reads nothing instead, and so adds nothing."""
    if sites.value.shape[-2] == 1 or (seen := ~sites.value.isnan()).all():
        return sites
    noise = torch.where(seen & seen.mT, sites.noise, eye(sites.noise, seen.shape[-2]))
    return Sites(sites.design * seen, sites.value.where(seen, 0.0), noise)


def in_order(sites: Sites, order: Tensor | None, unobserved: int = 0) -> Sites:
    """The sites, followed by steps that observe nothing, in the order in which a chain visits them."""

    def arrange(field: Tensor, blank: float) -> Tensor:
        field = pad(field, (0, 0, 0, 0, 0, unobserved), value=blank) if unobserved else field
        return take_rows(field.flatten(-2), order).unflatten(-1, field.shape[-2:])

    design, noise = (f if f is None or f.shape[-3] == 1 else arrange(f, 1.0) for f in sites[::2])
    return type(sites)(design, arrange(sites.value, math.nan), noise)


def require_definite(log_determinant: Tensor) -> None:
    if not math.isfinite(log_determinant.detach().sum()):
        raise NotPSDError(
            "The covariance is singular or not finite. Either a hyperparameter or noise is NaN, infinite or "
            "negative, or there is no noise and some values fix others."
        )
