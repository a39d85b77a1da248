"""The evidence of outputs that are all seen at all times: turned, they are independent scalar series."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..chain import Chain, Sites
from ..compiled.algebra import eye
from ..compiled.derivatives import needs_gradient
from ..statespace import StateSpace
from ..statespace.blocks import split_copies
from .inputs import sort_times, take_rows
from .observations import in_order, shared_design
from .packing import Packing


def split_channels(space: StateSpace) -> tuple[Tensor, StateSpace]:
    """The covariance of the channels and the process that each follows, from a state that is one block."""
    ((copies, size, _),) = space.blocks
    covariance, drift, diffusion, initial = split_copies(copies, space.drift, space.diffusion, space.initial)
    return covariance, StateSpace(
        drift, diffusion, initial, space.readout[..., :size], space.rate, space.depth, space.roles[:size]
    )


def as_grid(packing: Packing, outputs: Tensor) -> tuple[Packing, Tensor] | None:
    """A packing in which every step holds the same outputs (..., width) in the same order, if there is one."""
    if packing.times.shape[-1] * packing.width != outputs.shape[-1]:
        return None
    grid = packing.place(outputs[..., None], -1).squeeze(-1)
    if not (grid == grid[..., :1, :]).all() and packing.slots is not None:
        grid, order = grid.sort(stable=True)
        ranks = packing.take(order.argsort()[..., None]).squeeze(-1)
        packing = packing._replace(slots=packing.slots - packing.slots % packing.width + ranks)
    return (packing, grid[..., 0, :]) if (grid == grid[..., :1, :]).all() else None


def rotated_terms(
    space: StateSpace, start: float | None, times: Tensor, covariance: Tensor, noise: Tensor, values: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The quadratic form and the log-determinant, with a graph that is right to first order.

    `values` (..., K, R) at `times` (..., K) have the `covariance` (..., R, R) times the process's, and the `noise`
    (..., K or 1, R, R). There is no answer unless that is definite and the same at all times.
    """
    root, failed = torch.linalg.cholesky_ex(noise.detach()[..., 0, :, :])
    if failed.any() or not covariance.isfinite().all() or (noise != noise[..., :1, :, :]).any():
        return None
    whiten = torch.linalg.solve_triangular(root, eye(root, root.shape[-1]), upper=False)
    variances, axes = torch.linalg.eigh(whiten @ covariance.detach() @ whiten.mT)
    variances = variances.maximum(torch.finfo(root.dtype).eps * variances[..., -1:])
    turn = axes.mT @ whiten
    # With the turn held fixed, these two are zero, and carry the gradients.
    signal = turn @ (covariance - covariance.detach()) @ turn.mT
    spread = turn.unsqueeze(-3) @ (noise - noise.detach()) @ turn.mT.unsqueeze(-3)
    own_signal, own_spread = (matrix.diagonal(dim1=-2, dim2=-1) for matrix in (signal, spread))

    times, order = sort_times(times)
    each = replace(
        space,
        **{name: getattr(space, name).unsqueeze(-3) for name in ("drift", "diffusion", "initial")},
        readout=space.readout.unsqueeze(-2) if space.readout.ndim > 1 else space.readout,
        rate=space.rate[..., None],
    ).scaled(variances + own_signal)
    turned = turn @ take_rows(values, order).mT
    noises = in_order(Sites(None, values[..., None], 1.0 + own_spread[..., None]), order).noise
    sites = Sites(shared_design(each.readout), turned[..., None, None], noises.transpose(-3, -2)[..., None])
    chain = Chain(each.steps_since(start, times.unsqueeze(-2)), sites)
    quadratic, determinant, _ = (term.sum(-1) for term in chain.terms())
    determinant = determinant + 2 * times.shape[-1] * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    if not needs_gradient(covariance, noise):
        return quadratic, determinant

    # The chains miss what a change would couple them by: −uᵢᵀ K uⱼ for the signal and −uᵢᵀ uⱼ for the noise,
    # where uⱼ is the residual of series j, and K uⱼ its smoothed mean over its variance.
    with torch.no_grad():
        smoothed = (chain.means().squeeze(-1) @ each.readout[..., None]).squeeze(-1)
        residuals = turned - smoothed
        coupling = residuals @ smoothed.mT / variances.unsqueeze(-2)
        if noise.shape[-3] == 1:
            products = (residuals @ residuals.mT).unsqueeze(-3)
        else:
            residuals = take_rows(residuals.mT, None if order is None else order.argsort()).unsqueeze(-1)
            products = residuals * residuals.mT
    apart = 1.0 - eye(root, root.shape[-1])
    missed = (signal * coupling + (spread * products).sum(-3)) * apart
    return quadratic - missed.sum((-2, -1)), determinant
