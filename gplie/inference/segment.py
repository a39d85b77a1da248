"""A Gaussian path on knots, and its law between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..chain import Smoothed, recur, sample_deviations
from ..compiled.algebra import block, eye
from ..compiled.matrixwise import map_matrices
from ..compiled.roots import above_rounding, noise_root
from . import bridge
from .bridge import Bridge
from .geometry import propagators
from .indexing import apply, before, take
from .process import Process
from .smoother import NUMBERS_AT_ONCE, Smoother


class Kinds(NamedTuple):
    """What a covariance is of after δ: the changes of this many rates, and then one sensor's own process."""

    derivatives: int = 0
    sensor: int | None = None

    @property
    def further(self) -> int:
        return self.derivatives + (self.sensor is not None)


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

    process: Process
    #: (B, K), and the means at them: poses and chain states.
    times: Tensor
    poses: Tensor
    states: Tensor
    #: The steps (B, K) that turn too far for the Jacobian to hold. Their deviations act after their means.
    is_straight: Tensor
    #: Each is called when first needed: for the increment into each knot, for the covariances, and for those
    #: (B, K, dim, dim) of δ at the knots where they come cheaper.
    find_increments: Callable[[], Tensor]
    find_smoother: Callable[[], Smoother]
    find_pose_covariances: Callable[[], Tensor | None] = lambda: None

    @cached_property
    def increments(self) -> Tensor:
        return self.find_increments()

    @cached_property
    def smoother(self) -> Smoother:
        return self.find_smoother()

    @cached_property
    def pose_covariances(self) -> Tensor | None:
        return self.find_pose_covariances()

    def cross(self, members: Tensor, early: Dependence, late: Dependence) -> Tensor:
        """Cov(δ(early), δ(late)) of shape (Q, dim, dim), for flat pairs of times in the given series."""
        smoother, right = self.smoother, (late.left + 1).clamp(max=self.times.shape[1] - 1)
        gain = smoother.links(members, early.left)[0]
        (through_right,) = map_matrices(_across_step, early.on_left, early.on_right, gain)
        knots = *smoother.links(members, late.left), smoother.covariance(members, right)
        onward, own, at_left = map_matrices(_onto_knots, late.on_left, late.on_right, *knots)
        result = smoother.carry_back(members, early.left + 1, late.left, through_right, at_left)
        same = (early.left == late.left).nonzero()[:, 0]
        if len(same):
            between = self.process.select(members[same]).discretise((late.times - early.times)[same, None])[
                0
            ][:, 0]
            bridges = (late.kept[same] @ between @ early.first_noise[same])[..., 0, 0]
            shared = (early.mix[same] * bridges[:, None]) @ late.mix[same].mT
            inside = through_right[same] @ onward[same] + early.on_left[same] @ own[same] + shared
            result = result.index_put((same,), inside)
        return result

    def sample_knots(self, first: int, last: int, count: int) -> Tensor:
        """Joint deviations (B, last − first + 1, n, count) of the chain's states."""
        members, draws = self.members, list[Tensor]()
        for knots in torch.arange(first, last + 1, device=members.device).split(self.columns_at_once)[::-1]:
            (gain, residual), covariance = (
                self.smoother.links(members, knots),
                self.smoother.covariance(members, knots),
            )
            if not draws:
                residual = torch.cat([residual[:, :-1], covariance[:, -1:]], 1)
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
        self.segment, self.process, self.group, self.times = (
            segment,
            segment.process,
            segment.process.group,
            times,
        )
        self.left = torch.searchsorted(segment.times, times.detach().contiguous(), right=True) - 1
        self.elapsed = times - take(segment.times, self.left)
        self._on_knots = not times.requires_grad and not self.elapsed.any()

    @classmethod
    def after(cls, segment: Segment, left: Tensor, elapsed: Tensor) -> Points:
        """The times that are `elapsed` past the knots `left`."""
        start = take(segment.times, left)
        points = cls(segment, start)
        points.times, points.left, points.elapsed, points._on_knots = start + elapsed, left, elapsed, False
        points.remaining = take(segment.times, points.right) - start - elapsed
        return points

    @cached_property
    def right(self) -> Tensor:
        return (self.left + 1).clamp(max=self.segment.times.shape[1] - 1)

    @cached_property
    def remaining(self) -> Tensor:
        return take(self.segment.times, self.right) - self.times

    def pose(self) -> Tensor:
        start = take(self.segment.poses, self.left)
        return start if self._on_knots else self.group.retract(start, self.increment)

    def rate(self, order: int) -> Tensor:
        """The body-frame derivative of `pose`, or with an order of two the derivative of that."""
        process, jacobian = self.process, self.group.right_jacobian
        rates = process.rates(self._local, order)
        if process.lacks_derivative(order).any():
            # A rough path has no such derivative, but its mean does: the pull of the next knot.
            drift, diffusion = process.space.drift[:, None], process.space.diffusion[:, None]
            pull = self._bridge.pull(*self._ends)
            push, change = apply(diffusion, pull), apply(diffusion, apply(drift.mT, pull))
            shares = push[..., 0], (apply(drift, push) - change)[..., 0]
            rates = [rate + share for rate, share in zip(rates, shares, strict=False)]
        if order == 1:
            return apply(jacobian(self.increment), rates[0])
        primals = tuple(part.contiguous() for part in (self.increment, rates[0]))
        return torch.func.jvp(lambda x, rate: apply(jacobian(x), rate), primals, tuple(rates))[1]

    def reading(self, weights: Tensor) -> Tensor:
        """The mean (B, M, dim) of a sensor's own process, which these weights (B, dim, m) read."""
        return (weights[:, None] * self._local).sum(-1)

    def covariance(self, kinds: Kinds) -> Tensor:
        """The joint one of δ and the further kinds. Of a rate, it is the smooth part's."""
        segment, members = self.segment, self.segment.members
        if self._on_knots and not kinds.further:
            if segment.pose_covariances is not None:
                return take(segment.pose_covariances, self.left)
            return self.process.state.pose_block(segment.smoother.covariance(members, self.left))
        knots = *segment.smoother.links(members, self.left), segment.smoother.covariance(members, self.right)
        return map_matrices(bridge.marginal, *self._mixing(kinds), *self._weights(kinds), *knots)[0]

    def deviations(
        self, knots: Tensor, first: int, carried: Tensor | None, sensor: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """Joint draws (B, M, dim, count) of δ at sorted times, given those of the knots from `first` on.

        With a `sensor`, those of its own process follow as dim more rows. Also gives the bridges' draws at the last
        time. Times that carry on from that one take them as `carried`.
        """
        at_left, kinds = take(knots, self.left - first), Kinds(sensor=sensor)
        if self._on_knots and sensor is None:
            return self.process.state.pose(at_left.mT).mT, None
        # Each bridge is drawn given the one at the time before, if that is between the same knots.
        follows = self.left == before(self.left)
        follows[:, 0] = False
        own = Bridge.across(
            self.process, torch.where(follows, self.times - before(self.times), self.elapsed), self.remaining
        )
        root = noise_root(self._at_level(above_rounding(own.covariance, own.first_noise)))
        white = torch.randn(*root.shape[:-1], knots.shape[-1], dtype=root.dtype, device=root.device)
        carry = own.carry * follows[..., None, None, None]
        shocks = root @ white
        if carried is not None:
            shocks = torch.cat([carried, shocks[:, 1:]], 1)
        wiggle = recur(carry.transpose(1, 2), shocks.transpose(1, 2)).transpose(1, 2)
        on_left, on_right = self._on_ends(kinds)
        wiggles = [self._geometry[1] @ wiggle[..., 0, :]]
        if sensor is not None:
            wiggles.append((self.process.readout(sensor)[:, None, :, None] @ wiggle)[..., 0, :])
        moved = on_left @ at_left + on_right @ take(knots, self.right - first)
        return moved + torch.cat(wiggles, -2), wiggle[:, -1:]

    @cached_property
    def increment(self) -> Tensor:
        """The mean increment since the left knot."""
        return self._local[..., 0] + self.process.mean_velocity[:, None] * self.elapsed[..., None]

    @cached_property
    def dependence(self) -> Dependence:
        own = self._bridge
        on_left, on_right = self._on_ends(Kinds())
        kept = eye(own.gain, own.gain.shape[-1]) - own.gain @ own.second
        return Dependence(
            self.left, on_left, on_right, self._geometry[1], self._at_level(own.first_noise), kept, self.times
        )

    def _on_ends(self, kinds: Kinds) -> tuple[Tensor, ...]:
        return map_matrices(bridge.dependence, *self._mixing(kinds), *self._weights(kinds)[:2])

    def _mixing(self, kinds: Kinds) -> tuple[Tensor, ...]:
        """The geometry, with a J for the increment and each rate. A sensor's own process is not turned."""
        carry, mix, *whole = self._geometry
        mixes = [mix] * (1 + kinds.derivatives) + [eye(mix, self.group.dim)] * (kinds.sensor is not None)
        return carry, block([[own] for own in mixes]) if kinds.further else mix, *whole

    def _weights(self, kinds: Kinds) -> tuple[Tensor, Tensor, Tensor]:
        """The bridge as the increment sees it, and as the further kinds do."""
        process, own = self.process, self._bridge
        rows = [process.derivative(order + 1) for order in range(kinds.derivatives)]
        rows += [] if kinds.sensor is None else [process.readout(kinds.sensor)]
        first = eye(own.gain, process.state.layers)[:1]
        readouts = block([[first], *([row[:, None, :, None]] for row in rows)])
        left, right, covariance = map_matrices(
            bridge.read_out, own.carry, own.gain, self._at_level(own.covariance), readouts
        )
        return left.transpose(2, 3).flatten(2, 3), right.transpose(2, 3).flatten(2, 3), covariance.flatten(-2)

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

    def _at_level(self, covariance: Tensor) -> Tensor:
        """Scaled as the noise between the two knots is. The bridge's mean does not depend on that."""
        return self.process.at_level(covariance, self.times + (self.remaining - self.elapsed) / 2)

    @cached_property
    def _bridge(self) -> Bridge:
        return Bridge.across(self.process, self.elapsed, self.remaining)

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        """The local states at the two knots."""
        segment, drift = (
            self.segment,
            self.process.mean_velocity[:, None] * (self.elapsed + self.remaining)[..., None],
        )
        right = self.process.state.local(
            take(segment.states, self.right), take(segment.increments, self.right) - drift
        )
        return self.process.state.local(take(segment.states, self.left)), right

    @cached_property
    def _local(self) -> Tensor:
        return self._bridge.mean(*self._ends)
