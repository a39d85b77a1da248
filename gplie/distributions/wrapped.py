"""The law of Exp(v) for a Gaussian v: p(e) = Σ N(v; 0, Σ) / |det J(v)| over all v with Exp(v) = e.

In each factor of a group the branches of Log are evenly spaced along a line, and 1 / det J is a polynomial
in the angle along it. So the sum is that of a Gaussian times a polynomial over a lattice.
"""

from __future__ import annotations

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..groups import Group
from .lattice import headroom, lattice_sum

# The outer branches of a rotation diverge, integrably, at the identity. Below this angle they are left out.
_SMALLEST_WINDING_ANGLE = 1e-7
# A distance between branches at which only the principal one counts.
_OUT_OF_REACH = 1e40


class _Winding(NamedTuple):
    """A factor that has angles, with the positions of its axes and of those angles in a tangent."""

    factor: Group
    axes: list[int]
    angles: list[int]

    def growth(self, v: Tensor) -> Tensor:
        """period / angle, or zero where the other branches carry no extra weight."""
        angle = torch.linalg.vector_norm(v[..., self.angles], dim=-1)
        counts = (angle > _SMALLEST_WINDING_ANGLE) & (self.factor.winding_power > 0)
        return torch.where(counts, self.factor.period / torch.where(counts, angle, 1.0), 0.0)

    def step(self, v: Tensor) -> Tensor:
        """The tangent (n, dim) from one branch to the next."""
        axes = torch.eye(v.shape[-1], dtype=v.dtype, device=v.device)
        along = axes[self.angles[0]].expand_as(v)
        if self.factor.winding_power == 0:
            return self.factor.period * along
        growth = self.growth(v)[:, None]
        turning = self.factor.turning(torch.where(growth > 0, v, along)[:, self.axes]) @ axes[self.axes]
        return torch.where(growth > 0, growth, _OUT_OF_REACH) * turning


def wrapped_log_density(
    group: Group, v: Tensor, covariance: Tensor, principal: bool = False, mean: Tensor | None = None
) -> Tensor:
    """log p(Exp(v)) against Haar measure, for v = Log(e) (..., dim) and a covariance (..., dim, dim).

    With `principal`, only the term of v itself. The Gaussian has the `mean` (..., dim), or else zero.
    """
    root, failed = torch.linalg.cholesky_ex(covariance)
    if failed.any():
        raise ValueError("covariance must be positive definite to give a density.")
    identity = torch.eye(group.dim, dtype=v.dtype, device=v.device)
    whitener = torch.linalg.solve_triangular(root, identity, upper=False)
    centred = v if mean is None else v - mean
    distance = torch.einsum("...ij,...j->...i", whitener, centred).square().sum(-1)
    exponent = -0.5 * distance
    windings = [] if principal else _windings(group)
    if windings and (winds := _may_wind(windings, v, mean, covariance, distance)).any():
        # A leading axis lets a mask index a single value too.
        mask, shape = winds[None], (1, *winds.shape, group.dim)
        matrices = (m.expand(*shape, group.dim)[mask] for m in (covariance, whitener))
        vectors = (vector.expand(shape)[mask] for vector in (v, centred))
        exponent = exponent.masked_scatter(winds, _sum(windings, *vectors, *matrices))
    normaliser = root.diagonal(dim1=-2, dim2=-1).log().sum(-1) + 0.5 * group.dim * math.log(math.tau)
    return exponent - normaliser - (0.0 if group.is_abelian else group.log_det_jacobian(v))


def _windings(group: Group) -> list[_Winding]:
    windings, start = [], 0
    for factor in group.factors:
        axes = list(range(start, start + factor.dim))
        if any(factor.angular):
            windings.append(_Winding(factor, axes, [axis for axis in axes if group.angular[axis]]))
        start += factor.dim
    return windings


@torch.no_grad()
def _may_wind(
    windings: list[_Winding], v: Tensor, mean: Tensor | None, covariance: Tensor, distance: Tensor
) -> Tensor:
    """False where a bound shows that the principal branch is the whole sum."""
    growth = torch.stack([winding.growth(v) for winding in windings], -1)
    limit = distance + headroom(growth, v.new_tensor([w.factor.winding_power for w in windings]))
    winds = torch.zeros_like(limit, dtype=torch.bool)
    for factor, _, angles in windings:
        nearest = factor.period - torch.linalg.vector_norm(v[..., angles], dim=-1)
        if mean is not None:
            nearest = (nearest - torch.linalg.vector_norm(mean[..., angles], dim=-1)).clamp(min=0)
        widest = covariance[..., angles, :][..., angles].abs().sum(-1).amax(-1)
        winds |= nearest.square() < limit * widest
    return winds & limit.isfinite()


def _sum(
    windings: list[_Winding], v: Tensor, centred: Tensor, covariance: Tensor, whitener: Tensor
) -> Tensor:
    """log Σ exp(−½ |whitener (vₖ − mean)|²) det J(v) / det J(vₖ) for rows (n, dim), block by block."""
    linked = (covariance != 0).any(0)
    for winding in windings:
        linked[winding.axes[0], winding.axes] = True
    count, labels = connected_components(np.array(linked.tolist()), directed=False)
    total, scores = v.new_zeros(len(v)), torch.zeros_like(v)
    for label in range(count):
        axes = (labels == label).nonzero()[0].tolist()
        inside = [winding for winding in windings if winding.axes[0] in axes]
        block = whitener[:, axes][:, :, axes]
        white = (block @ centred[:, axes, None])[..., 0]
        if inside:
            basis = torch.stack([winding.step(v)[:, axes] for winding in inside], 1) @ block.mT
            growth = torch.stack([winding.growth(v) for winding in inside], 1)
            shares = [w.factor.winding_shares(v[:, w.axes]) for w in inside]
            part, turns = _mixed_sum(white, basis, growth, shares)
            white = white + (turns[:, None] @ basis)[:, 0]
        else:
            part = -0.5 * white.square().sum(-1)
        total = total + part
        scores[:, axes] = (white[:, None] @ block)[:, 0]
    # Zero, but it carries the gradient to the covariances between blocks.
    apart = torch.as_tensor(labels[:, None] != labels, device=v.device)
    return total + 0.5 * (scores[:, None] @ (covariance * apart) @ scores[..., None])[:, 0, 0]


def _mixed_sum(
    white: Tensor, basis: Tensor, growth: Tensor, shares: list[dict[int, Any]]
) -> tuple[Tensor, Tensor]:
    """`lattice_sum` where each factor's weight is a sum of powers, in these shares."""
    choices = list(product(*shares))
    sums = [lattice_sum(white, basis, growth, list(powers)) for powers in choices]
    if len(sums) == 1:
        return sums[0]
    parts, turns = (torch.stack(each) for each in zip(*sums, strict=True))
    mixing: list[Any] = [
        math.prod(share[n] for share, n in zip(shares, powers, strict=True)) for powers in choices
    ]
    largest = parts.detach().amax(0)
    weights = torch.stack(mixing) * (parts - largest).exp()
    total = weights.sum(0)
    return largest + total.log(), (weights[..., None] * turns).sum(0) / total[:, None]
