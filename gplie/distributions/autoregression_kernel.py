"""The autoregressions that best forecast a kernel's increments."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..statespace.arma import to_ar_table
from .path import Increments

# A free state's share of the first increment's variance, relative to the rest. Forecasts from enough
# earlier increments do not depend on it, and a larger one would cost them digits.
_WIDE = 1e9


def free_steps(space: Increments) -> int:
    """How many increments it takes to learn the states whose first values are left open."""
    return len({role.derivative for role in space.roles[1:] if role.is_free})


def predictors(space: Increments, dt: Tensor, order: int, length: int) -> tuple[Tensor, Tensor]:
    """Coefficients (..., order + 1, order, dim) and variances (..., order + 1, dim), for steps (..., dim).

    Row j forecasts increment j from those before it, and the last row serves the rest of the path.
    """
    free = free_steps(space)
    if order < free:
        raise ValueError(f"order must be at least {free}, the number of derivatives that kernel leaves free.")
    at_rest = wide = space.advanced(dt)
    if free:
        orders = dt.new_tensor([role.derivative or 0 for role in space.roles])
        is_free = dt.new_tensor([role.is_free for role in space.roles]) * (orders > 0)
        widths = _WIDE * is_free * at_rest.initial[..., :1, 0] / dt[..., None] ** (2 * orders)
        wide = replace(space, initial=space.initial + torch.diag_embed(widths)).advanced(dt)
    # A velocity that is not stationary has spread by the time that the last row is in use.
    if free or length <= order + 2:
        runs = [(at_rest, range(free)), (wide, range(free, order + 1))]
    else:
        late = space.advanced(dt * length).advanced(dt)
        runs = [(at_rest, range(order)), (late, range(order, order + 1))]
    fits = [to_ar_table(start, dt, orders) for start, orders in runs if orders]
    table = torch.cat([pad(fit.ar, (0, order - fit.ar.shape[-1])) for fit in fits], -2).movedim(-3, -1)
    variances = torch.cat([fit.variance for fit in fits], -1).mT
    if not (variances > 1e-26 * variances[..., :1, :]).all():
        raise ValueError(
            f"Under this kernel {order} increments fix the next one, so it has no density. Use a lower "
            "order, a longer dt, or add a rough term such as a scaled BrownianKernel."
        )
    return table, variances
