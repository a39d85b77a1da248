"""A Gaussian path on knots, and its law between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..chain import Smoothed, recur, sample_deviations
from ..chain.formulas import reverse
from ..compiled.algebra import block, eye, solve, symmetric
from ..compiled.matrixwise import map_matrices
from ..compiled.roots import noise_root
from .indexing import apply, before, take
from .prior import Prior, as_rows, propagators


class Dependence(NamedTuple):
    """How (δ, δ velocity) at some times follow from the chain's state at the knots on either side."""

    left: Tensor
    #: (…, 2 dim, n) each.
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
    smooth: Callable[[], Smoothed]

    @cached_property
    def smoothed(self) -> Smoothed:
        return self.smooth()

    def cross(self, members: Tensor, early: Dependence, late: Dependence) -> Tensor:
        """Cov(δ(early), δ(late)) of shape (Q, dim, dim), for flat pairs of times in the given series."""
        dim, last = self.prior.group.dim, self.times.shape[1] - 1
        covariance, gain, residual = self.smoothed

        def through_right(at: Dependence) -> Tensor:
            return at.on_left[:, :dim] @ gain[members, at.left] + at.on_right[:, :dim]

        onward = covariance[members, (late.left + 1).clamp(max=last)] @ through_right(late).mT
        own = residual[members, late.left] @ late.on_left[:, :dim].mT
        at_left = gain[members, late.left] @ onward + own
        result = self._carry_back(members, early.left + 1, late.left, through_right(early), at_left)
        same = (early.left == late.left).nonzero()[:, 0]
        if len(same):
            between = self.prior.select(members[same]).discretise((late.times - early.times)[same, None])[0][
                :, 0
            ]
            bridges = (late.kept[same] @ between @ early.first_noise[same])[..., 0, 0]
            shared = (early.mix[same] * bridges[:, None]) @ late.mix[same].mT
            inside = (through_right(early) @ onward + early.on_left[:, :dim] @ own)[same] + shared
            result = result.index_put((same,), inside)
        return result

    def sample_knots(self, first: int, last: int, count: int) -> Tensor:
        """Joint deviations (B, last − first + 1, n, count) of the chain's states."""
        covariance, gain, residual = (part[:, first : last + 1] for part in self.smoothed)
        residual = torch.cat([residual[:, :-1], covariance[:, -1:]], 1)
        return sample_deviations(Smoothed(covariance, gain, residual), count)

    @cached_property
    def _gain_tree(self) -> list[Tensor]:
        """Level j holds the products of aligned runs of 2ʲ gains."""
        levels = [self.smoothed.gain]
        while (length := levels[-1].shape[1]) > 1:
            levels.append(levels[-1][:, 0 : length - 1 : 2] @ levels[-1][:, 1::2])
        return levels

    def _carry_back(
        self, members: Tensor, start: Tensor, stop: Tensor, rows: Tensor, columns: Tensor
    ) -> Tensor:
        """rows · (the gains from start up to stop) · columns, in O(log K)."""
        for level in self._gain_tree:
            top = level.shape[1] - 1
            use = (start < stop) & (start % 2 == 1)
            rows = torch.where(use[:, None, None], rows @ level[members, start.clamp(max=top)], rows)
            start = start + use
            use = (start < stop) & (stop % 2 == 1)
            stop = stop - use.long()
            columns = torch.where(use[:, None, None], level[members, stop.clamp(max=top)] @ columns, columns)
            start, stop = start // 2, stop // 2
        return rows @ columns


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
            whole, second = self._bridge.whole_noise, self._bridge.second
            pull = second.mT @ map_matrices(solve, whole, self._surprise.unsqueeze(-1))[0]
            rate = rate + (self.prior.space.diffusion[:, None, :, 0] * pull[..., 0]).sum(-1)
        return apply(self.group.right_jacobian(self.increment), rate)

    def covariance(self, with_velocity: bool) -> Tensor:
        """That of δ, or of (δ, δ velocity), in which the velocity is the smooth part."""
        dim, smoothed = self.group.dim, self.segment.smoothed
        if self._on_knots and not with_velocity:
            return take(smoothed.covariance[..., :dim, :dim], self.left)
        rows = 2 * dim if with_velocity else dim
        at = self.dependence
        readouts = self._readouts[..., : rows // dim, :]
        own = readouts @ self._bridge.covariance @ readouts.mT * self._level
        kinds = range(rows // dim)
        noise = block([[(at.mix * own[..., None, :, i, j]) @ at.mix.mT for j in kinds] for i in kinds])
        knots = (
            take(smoothed.gain, self.left),
            take(smoothed.residual, self.left),
            take(smoothed.covariance, self.right),
        )
        return (
            map_matrices(_project, at.on_left[..., :rows, :], at.on_right[..., :rows, :], *knots)[0] + noise
        )

    def deviations(self, knots: Tensor, first: int) -> Tensor:
        """Joint draws (B, M, dim, count) of δ at sorted times, given those of the knots from `first` on."""
        dim = self.group.dim
        at_left = take(knots, self.left - first)
        if self._on_knots:
            return at_left[..., :dim, :]
        at = self.dependence
        # Each bridge is drawn given the one at the time before, if that is between the same knots.
        follows = self.left == before(self.left)
        follows[:, 0] = False
        bridge = _bridge(
            self.prior, torch.where(follows, self.times - before(self.times), self.elapsed), self.remaining
        )
        root = noise_root(bridge.covariance * self._level)
        white = torch.randn(*root.shape[:-1], knots.shape[-1], dtype=root.dtype, device=root.device)
        carry = bridge.kept @ bridge.first * follows[..., None, None, None]
        wiggle = recur(carry.transpose(1, 2), (root @ white).transpose(1, 2)).transpose(1, 2)[..., 0, :]
        at_right = take(knots, self.right - first)
        return at.on_left[..., :dim, :] @ at_left + at.on_right[..., :dim, :] @ at_right + at.mix @ wiggle

    @cached_property
    def increment(self) -> Tensor:
        """The mean increment since the left knot."""
        return self._local[..., 0] + self.prior.mean_velocity[:, None] * self.elapsed[..., None]

    @cached_property
    def dependence(self) -> Dependence:
        group, dim, bridge = self.group, self.group.dim, self._bridge
        is_straight = take(self.segment.is_straight, self.right)
        whole = take(self.segment.increments, self.right)
        whole_carry = propagators(group, whole, is_straight)[0]
        unmix = group.inverse_right_jacobian(whole * ~is_straight.unsqueeze(-1))
        carry, mix = propagators(group, self.increment, is_straight)
        weights = (self._readouts @ part for part in (bridge.kept @ bridge.first, bridge.gain))
        from_left, from_right = (
            (mix.unsqueeze(-3) @ as_rows(w.transpose(-2, -3))).flatten(-3, -2) for w in weights
        )
        # The step's own increment deviates by J⁻¹ (δ_right − Ad δ_left).
        on_right_pose = from_right[..., :dim] @ unmix
        on_left_pose = torch.nn.functional.pad(carry, (0, 0, 0, dim)) - on_right_pose @ whole_carry
        on_left = torch.cat([on_left_pose, from_left[..., dim:]], -1)
        on_right = torch.cat([on_right_pose, from_right[..., dim:]], -1)
        return Dependence(
            self.left, on_left, on_right, mix, bridge.first_noise * self._level, bridge.kept, self.times
        )

    @cached_property
    def _readouts(self) -> Tensor:
        """The rows (B, 1, dim, 2, m) that read the increment and the velocity from a local state."""
        drift = self.prior.space.drift[:, None, :, :1]
        return block([[eye(drift, drift.shape[-1])[:1]], [drift]])

    @cached_property
    def _level(self) -> Tensor:
        """The factor on the noise between the two knots. The bridge's mean does not depend on it."""
        return self.prior.level(self.times + (self.remaining - self.elapsed) / 2)[..., None, None]

    @cached_property
    def _bridge(self) -> _Bridge:
        return _bridge(self.prior, self.elapsed, self.remaining)

    @cached_property
    def _forecast(self) -> Tensor:
        return apply(self._bridge.first, self.prior.local(take(self.segment.states, self.left)))

    @cached_property
    def _surprise(self) -> Tensor:
        """The right knot's local state, less its forecast from the left knot."""
        drift = self.prior.mean_velocity[:, None] * (self.elapsed + self.remaining)[..., None]
        end = self.prior.local(
            take(self.segment.states, self.right), take(self.segment.increments, self.right) - drift
        )
        return end - apply(self._bridge.second, self._forecast)

    @cached_property
    def _local(self) -> Tensor:
        return self._forecast + apply(self._bridge.gain, self._surprise)


class _Bridge(NamedTuple):
    """A local state y between two others: y = kept · first · y_left + gain · y_right + N(0, covariance)."""

    first: Tensor
    first_noise: Tensor
    second: Tensor
    gain: Tensor
    covariance: Tensor
    kept: Tensor
    whole_noise: Tensor


def _bridge(prior: Prior, elapsed: Tensor, remaining: Tensor) -> _Bridge:
    (first, first_noise), (second, second_noise) = prior.discretise(elapsed), prior.discretise(remaining)
    return _Bridge(first, first_noise, second, *map_matrices(_condition, first_noise, second, second_noise))


def _condition(first_noise: Tensor, second: Tensor, second_noise: Tensor) -> tuple[Tensor, ...]:
    gain, covariance = reverse(first_noise, second, second_noise)
    return (
        gain,
        covariance,
        eye(gain, gain.shape[-1]) - gain @ second,
        second @ first_noise @ second.mT + second_noise,
    )


def _project(
    on_left: Tensor, on_right: Tensor, gain: Tensor, residual: Tensor, covariance: Tensor
) -> tuple[Tensor]:
    through_right = on_left @ gain + on_right
    return (symmetric(through_right @ covariance @ through_right.mT + on_left @ residual @ on_left.mT),)
