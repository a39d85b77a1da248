"""A Gaussian path on knots, and its law between them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..chain import Smoothed, recur, sample_deviations
from ..compiled.algebra import block, eye
from ..compiled.matrixwise import Rows, map_matrices
from ..compiled.roots import above_rounding, noise_root
from . import bridge
from .bridge import Bridge
from .indexing import apply, before, take
from .prior import Prior, propagators
from .smoother import LazySmoother, StoredSmoother, at_knots

#: Bounds the working memory of a query, whatever the number of times or samples.
NUMBERS_AT_ONCE = 2**22


class Dependence(NamedTuple):
    """How δ at some times follows from the chain's state at the knots on either side."""

    left: Tensor
    #: (…, dim, n) each.
    on_left: Tensor
    on_right: Tensor
    #: J at the time, and the parts of the bridge that tie two times between the same knots.
    mix: Tensor
    first_noise: Tensor
    kept: Tensor
    times: Tensor


@dataclass(frozen=True)
class Segment:
    """Between knots, g(t) = gₖ Exp(x(t) − x(tₖ) + μ (t − tₖ)), with x from the Gaussian bridge."""

    prior: Prior
    #: (B, K), and the means at them: poses, the increment into each knot, and chain states.
    times: Tensor
    poses: Tensor
    increments: Tensor
    states: Tensor
    #: The steps (B, K) that turn too far for the Jacobian to hold. Their deviations act after their means.
    is_straight: Tensor
    smoother: StoredSmoother | LazySmoother

    def cross(self, members: Tensor, early: Dependence, late: Dependence) -> Tensor:
        """Cov(δ(early), δ(late)) of shape (Q, dim, dim), for flat pairs of times in the given series."""
        smoother, right = self.smoother, (late.left + 1).clamp(max=self.times.shape[1] - 1)
        gain = smoother.links(members, early.left)[0]
        (through_right,) = map_matrices(_across_step, early.on_left, early.on_right, gain)
        knots = *smoother.links(members, late.left), smoother.covariance(members, right)
        onward, own, at_left = map_matrices(_onto_knots, late.on_left, late.on_right, *knots)
        result = self._carry_back(members, early.left + 1, late.left, through_right, at_left)
        same = (early.left == late.left).nonzero()[:, 0]
        if len(same):
            between = self.prior.select(members[same]).discretise((late.times - early.times)[same, None])[0][
                :, 0
            ]
            bridges = (late.kept[same] @ between @ early.first_noise[same])[..., 0, 0]
            shared = (early.mix[same] * bridges[:, None]) @ late.mix[same].mT
            inside = through_right[same] @ onward[same] + early.on_left[same] @ own[same] + shared
            result = result.index_put((same,), inside)
        return result

    def sample_knots(self, first: int, last: int, count: int) -> Tensor:
        """Joint deviations (B, last − first + 1, n, count) of the chain's states."""
        members, draws = self.members, list[Tensor]()
        for knots in self._windows(first, last + 1)[::-1]:
            gain, residual = (part.gathered() for part in self.smoother.links(members, knots))
            covariance = self.smoother.covariance(members, knots).gathered()
            if not draws:
                residual[:, -1] = covariance[:, -1]
            following = draws[-1][:, 0] if draws else None
            draws.append(sample_deviations(Smoothed(covariance, gain, residual), count, following))
        return torch.cat(draws[::-1], 1)

    @property
    def members(self) -> Tensor:
        """The index (B, 1) of each series."""
        return torch.arange(len(self.times), device=self.times.device).unsqueeze(-1)

    @property
    def columns_at_once(self) -> int:
        """For how many times, or knots, of each series the n × n matrices are held together."""
        return max(NUMBERS_AT_ONCE // (len(self.times) * self.states.shape[-1] ** 2), 1)

    def _windows(self, start: int, stop: int, step: int = 1) -> tuple[Tensor, ...]:
        return torch.arange(start, stop, step, device=self.times.device).split(self.columns_at_once)

    @cached_property
    def _gain_tree(self) -> list[Tensor]:
        """Entry j holds the products of aligned runs of 2ʲ⁺¹ gains. Entries are added as they are needed."""
        return []

    def _gain_products(self, depth: int, members: Tensor, places: Tensor) -> Rows:
        """Those of the aligned runs of 2^depth gains."""
        if depth == 0:
            return self.smoother.links(members, places)[0]
        if depth > len(self._gain_tree):
            products: list[Tensor] = []
            for evens in self._windows(0, (self.times.shape[1] >> (depth - 1)) - 1, 2):
                first, second = (self._gain_products(depth - 1, self.members, evens + i) for i in (0, 1))
                products += map_matrices(_times, first.gathered(), second)
            self._gain_tree.append(torch.cat(products, 1))
        return at_knots(self._gain_tree[depth - 1], members, places)

    def _carry_back(
        self, members: Tensor, start: Tensor, stop: Tensor, rows: Tensor, columns: Tensor
    ) -> Tensor:
        """rows · (the gains from start up to stop) · columns, in O(log K)."""
        sides = [rows, columns.mT.contiguous()]
        for depth in range(self.times.shape[1].bit_length()):
            if not (start < stop).any():
                break
            takes_first = (start < stop) & (start % 2 == 1)
            takes_last = (start + takes_first < stop) & (stop % 2 == 1)
            for side, (takes, place) in enumerate(((takes_first, start), (takes_last, stop - 1))):
                (pairs,) = takes.nonzero(as_tuple=True)
                gains = self._gain_products(depth, members[pairs], place[pairs])
                (product,) = map_matrices((_times, _times_transpose)[side], sides[side][pairs], gains)
                sides[side] = sides[side].index_put((pairs,), product)
            start, stop = (start + 1) // 2, stop // 2
        return sides[0] @ sides[1].mT


def _times(left: Any, right: Any) -> tuple[Any]:
    return (left @ right,)


def _times_transpose(left: Any, right: Any) -> tuple[Any]:
    return (left @ right.mT,)


def _across_step(on_left: Any, on_right: Any, gain: Any) -> tuple[Any]:
    return (on_left @ gain + on_right,)


def _onto_knots(
    on_left: Any, on_right: Any, gain: Any, residual: Any, covariance: Any
) -> tuple[Any, Any, Any]:
    """Cov(the right knot, δ), the share of Cov(the left knot, δ) that is its own, and the whole of that."""
    onward, own = covariance @ (on_left @ gain + on_right).mT, residual @ on_left.mT
    return onward, own, gain @ onward + own


class Points:
    """Times (B, M) inside a segment. Each result is computed when it is read."""

    def __init__(self, segment: Segment, times: Tensor) -> None:
        self.segment, self.prior, self.group, self.times = segment, segment.prior, segment.prior.group, times
        self.left = torch.searchsorted(segment.times, times.detach().contiguous(), right=True) - 1
        self.right = (self.left + 1).clamp(max=segment.times.shape[1] - 1)
        self.elapsed = times - take(segment.times, self.left)
        self.remaining = take(segment.times, self.right) - times
        self._on_knots = not times.requires_grad and not self.elapsed.any()

    def pose(self) -> Tensor:
        start = take(self.segment.poses, self.left)
        return start if self._on_knots else self.group.retract(start, self.increment)

    def velocity(self) -> Tensor:
        """The body-frame derivative of `pose`."""
        rate = self.prior.velocity(self._local)
        if self.prior.is_rough.any():
            # A rough path has no velocity, but its mean does: the pull of the next knot.
            rate = rate + (self.prior.space.diffusion[:, None, :, 0] * self._bridge.pull(*self._ends)).sum(-1)
        return apply(self.group.right_jacobian(self.increment), rate)

    def covariance(self, with_velocity: bool) -> Tensor:
        """That of δ, or of (δ, δ velocity), in which the velocity is the smooth part."""
        smoother, members, dim = self.segment.smoother, self.segment.members, self.group.dim
        if self._on_knots and not with_velocity:
            table, index = smoother.covariance(members, self.left)
            return Rows(table[:, :dim, :dim], index).gathered()
        left, right, own = self._weights(1 + with_velocity)
        knots = *smoother.links(members, self.left), smoother.covariance(members, self.right)
        return map_matrices(bridge.marginal, *self._geometry, left, right, own, *knots)[0]

    def deviations(self, knots: Tensor, first: int, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Joint draws (B, M, dim, count) of δ at sorted times, given those of the knots from `first` on.

        Also gives the bridges' draws at the last time. Times that carry on from that one take them as `carried`.
        """
        at_left = take(knots, self.left - first)
        if self._on_knots:
            return at_left[..., : self.group.dim, :], None
        at = self.dependence
        # Each bridge is drawn given the one at the time before, if that is between the same knots.
        follows = self.left == before(self.left)
        follows[:, 0] = False
        own = Bridge.across(
            self.prior, torch.where(follows, self.times - before(self.times), self.elapsed), self.remaining
        )
        root = noise_root(above_rounding(own.covariance, own.first_noise)) * self._level.sqrt()
        white = torch.randn(*root.shape[:-1], knots.shape[-1], dtype=root.dtype, device=root.device)
        carry = own.carry * follows[..., None, None, None]
        shocks = root @ white
        if carried is not None:
            shocks = torch.cat([carried, shocks[:, 1:]], 1)
        wiggle = recur(carry.transpose(1, 2), shocks.transpose(1, 2)).transpose(1, 2)
        moved = at.on_left @ at_left + at.on_right @ take(knots, self.right - first)
        return moved + at.mix @ wiggle[..., 0, :], wiggle[:, -1:]

    @cached_property
    def increment(self) -> Tensor:
        """The mean increment since the left knot."""
        return self._local[..., 0] + self.prior.mean_velocity[:, None] * self.elapsed[..., None]

    @cached_property
    def dependence(self) -> Dependence:
        own = self._bridge
        on_left, on_right = map_matrices(bridge.dependence, *self._geometry, *self._weights(1)[:2])
        kept = eye(own.gain, own.gain.shape[-1]) - own.gain @ own.second
        return Dependence(
            self.left, on_left, on_right, self._geometry[1], own.first_noise * self._level, kept, self.times
        )

    def _weights(self, kinds: int) -> tuple[Tensor, Tensor, Tensor]:
        """The bridge as the increment sees it, and with two kinds as the velocity does too."""
        drift, own = self.prior.space.drift[:, None, :, :1], self._bridge
        readouts = block([[eye(drift, drift.shape[-1])[:1]], [drift]])[..., :kinds, :]
        left, right, covariance = map_matrices(bridge.read_out, own.carry, own.gain, own.covariance, readouts)
        return (
            left.transpose(2, 3).flatten(2, 3),
            right.transpose(2, 3).flatten(2, 3),
            (covariance * self._level).flatten(-2),
        )

    @cached_property
    def _geometry(self) -> tuple[Tensor, ...]:
        """Ad and J of the increment so far, then Ad and J⁻¹ of the whole step's."""
        is_straight, whole = (
            take(self.segment.is_straight, self.right),
            take(self.segment.increments, self.right),
        )
        unmix = self.group.inverse_right_jacobian(whole * ~is_straight.unsqueeze(-1))
        return (
            *propagators(self.group, self.increment, is_straight),
            propagators(self.group, whole, is_straight)[0],
            unmix,
        )

    @cached_property
    def _level(self) -> Tensor:
        """The factor on the noise between the two knots. The bridge's mean does not depend on it."""
        return self.prior.level(self.times + (self.remaining - self.elapsed) / 2)[..., None, None]

    @cached_property
    def _bridge(self) -> Bridge:
        return Bridge.across(self.prior, self.elapsed, self.remaining)

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        """The local states at the two knots."""
        segment, drift = (
            self.segment,
            self.prior.mean_velocity[:, None] * (self.elapsed + self.remaining)[..., None],
        )
        right = self.prior.local(
            take(segment.states, self.right), take(segment.increments, self.right) - drift
        )
        return self.prior.local(take(segment.states, self.left)), right

    @cached_property
    def _local(self) -> Tensor:
        return self._bridge.mean(*self._ends)
