"""Σₖ exp(−½ |a + B k|²) Πⱼ (1 + cⱼ kⱼ)^pⱼ over all whole vectors k, to rounding error.

Gram-Schmidt turns the exponent into one square for each kⱼ given the later ones, so the terms that matter
can be listed one coordinate at a time (Fincke and Pohst). Along a coordinate whose terms are dense the sum
equals an integral, and Gauss-Hermite nodes give that exactly. So neither a narrow nor a wide Gaussian
takes many terms.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

#: Terms this many nats below the largest are lost to rounding.
NEGLIGIBLE = 34.0
# With terms 1/1.5 standard deviations apart, sum and integral differ by exp(−2π² 1.5²) = 5e-20.
_DENSE_SPACING = 1 / 1.5
_MOST_TERMS = 1 << 22


class _TooManyTerms(Exception):
    pass


class _Triangular(NamedTuple):
    """|a + B k|² less a constant, as Σⱼ (spacingⱼ (kⱼ + offsetⱼ + couplingⱼ · k))², for n rows."""

    spacing: Tensor
    offset: Tensor
    #: (n, m, m), and zero on and below the diagonal.
    coupling: Tensor
    #: Which coordinates are integrated. They come first.
    is_dense: Tensor

    def rows(self, index: Tensor) -> _Triangular:
        return _Triangular(*(part[index] for part in self))


def headroom(growth: Tensor, powers: Tensor) -> Tensor:
    """How far |a + B k|² can lie above its least value in a term that still counts, given c and p."""
    return 2 * (NEGLIGIBLE + (powers * (growth.log1p() + 2)).sum(-1))


def lattice_sum(shift: Tensor, basis: Tensor, growth: Tensor, powers: list[int]) -> tuple[Tensor, Tensor]:
    """The logarithm (n,) of the sum, and the mean (n, m) of k under its terms.

    a is `shift` (n, d), the columns of B are the rows of `basis` (n, m, d), and c is `growth` (n, m).
    The `powers` p are even.
    """
    try:
        return _lattice_sum(shift, basis, growth, powers)
    except _TooManyTerms:
        if len(shift) == 1:
            raise ValueError(
                f"The covariance couples {len(powers)} wide angles, and their windings take over "
                f"{_MOST_TERMS} terms. Use a covariance with independent blocks, or a narrower one."
            ) from None
    halves = zip(shift.chunk(2), basis.chunk(2), growth.chunk(2), strict=True)
    totals, means = zip(*(lattice_sum(*half, powers) for half in halves), strict=True)
    return torch.cat(totals), torch.cat(means)


def _lattice_sum(shift: Tensor, basis: Tensor, growth: Tensor, powers: list[int]) -> tuple[Tensor, Tensor]:
    form, order, remainder = _triangulate(shift, basis)
    exponents = shift.new_tensor(powers)
    with torch.no_grad():
        limit = _least_cost(form) + headroom(growth, exponents)
    row, k, cost, log_weight = _enumerate(form, limit, sum(powers) // 2 + 1)
    k = k.gather(1, order.argsort(1)[row])
    # A node may fall on a root of the polynomial.
    polynomial = (exponents * ((1 + growth[row] * k).square() + 1e-300).log()).sum(-1)
    terms = log_weight + 0.5 * (polynomial - cost)
    largest = torch.full_like(limit, -math.inf).scatter_reduce(0, row, terms.detach(), "amax")
    shares = (terms - largest[row]).exp()
    total = torch.zeros_like(limit).index_add(0, row, shares)
    mean = torch.zeros_like(growth).index_add(0, row, shares[:, None] * k) / total[:, None]
    return total.log() + largest - 0.5 * remainder, mean


def _triangulate(shift: Tensor, basis: Tensor) -> tuple[_Triangular, Tensor, Tensor]:
    """Gram-Schmidt, shortest vector first. Also gives that order, and the part of |a|² that no k changes."""
    rows = torch.arange(len(shift), device=shift.device)
    is_used = torch.zeros_like(basis[..., 0], dtype=torch.bool)
    levels = []
    for _ in range(basis.shape[1]):
        chosen = basis.detach().square().sum(-1).masked_fill(is_used, math.inf).argmin(-1)
        is_used = is_used.scatter(1, chosen[:, None], True)
        vector = basis[rows, chosen]
        squared = vector.square().sum(-1)
        offset = (shift * vector).sum(-1) / squared
        coupling = ((basis * vector[:, None]).sum(-1) / squared[:, None]).masked_fill(is_used, 0.0)
        shift, basis = shift - offset[:, None] * vector, basis - coupling[..., None] * vector[:, None]
        levels.append((chosen, squared.sqrt(), offset, coupling))
    order, spacing, offset, coupling = (torch.stack(part, 1) for part in zip(*levels, strict=True))
    coupling = coupling.gather(2, order[:, None].expand_as(coupling))
    is_dense = (spacing < _DENSE_SPACING).cumprod(1).bool()
    # With no direction left over, what remains of a is rounding error.
    remainder = shift.square().sum(-1) * (basis.shape[1] < basis.shape[2])
    return _Triangular(spacing, offset, coupling, is_dense), order, remainder


def _least_cost(form: _Triangular) -> Tensor:
    """An upper bound on the least exponent, near enough that few terms lie below it."""
    bound = _enumerate(form, None, 1)[2]
    # Rounding each coordinate in turn can miss by far under a strong correlation.
    trial = 2 * NEGLIGIBLE
    while form.coupling.any() and len(index := (bound > trial).nonzero()[:, 0]):
        row, _, cost, _ = _enumerate(form.rows(index), torch.full_like(bound[index], trial), 1)
        bound = bound.scatter_reduce(0, index[row], cost, "amin")
        trial *= 4
    return bound


def _enumerate(form: _Triangular, limit: Tensor | None, nodes: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The row, k, exponent and log quadrature weight of each term whose exponent is within `limit`.

    With no limit, each row gets the one k found by rounding.
    """
    count, size = form.offset.shape
    points, weights = (form.offset.new_tensor(part) for part in hermegauss(nodes))
    row = torch.arange(count, device=points.device)
    k, cost, log_weight = points.new_zeros(count, 0), points.new_zeros(count), points.new_zeros(count)
    for j in reversed(range(size)):
        spacing, is_dense = form.spacing[row, j], form.is_dense[row, j]
        centre = -form.offset[row, j] - (form.coupling[row, j, j + 1 :] * k).sum(-1)
        with torch.no_grad():
            if limit is None:
                first = last = centre.round()
            else:
                # The slack keeps the best term of an exponent whose rounding error exceeds the headroom.
                reach = (limit[row] * (1 + 1e-12) - cost).clamp(min=0).sqrt() / spacing
                first, last = (centre - reach).ceil(), (centre + reach).floor()
            counts = torch.where(is_dense, nodes, last - first + 1)
            if counts.sum() > max(_MOST_TERMS, count):
                raise _TooManyTerms
            counts = counts.long()
            parent = torch.repeat_interleave(counts)
            rank = torch.arange(len(parent), device=row.device) - (counts.cumsum(0) - counts)[parent]
        row, centre, spacing, is_dense = row[parent], centre[parent], spacing[parent], is_dense[parent]
        node, whole = rank.clamp(max=nodes - 1), first[parent] + rank
        k = torch.cat([torch.where(is_dense, centre + points[node] / spacing, whole)[:, None], k[parent]], 1)
        cost = cost[parent] + torch.where(is_dense, 0.0, spacing * (whole - centre)).square()
        log_weight = log_weight[parent] + torch.where(is_dense, (weights[node] / spacing).log(), 0.0)
    return row, k, cost, log_weight
