"""The path beyond a knot, where no observation constrains it. Time runs away from the knot."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..chain import CoupledSteps, recur, spread
from ..compiled.algebra import eye
from ..compiled.prefix import prefix_scan
from ..compiled.roots import noise_root
from ..groups import Group
from .blocks import Blocks
from .ensemble import Forecasts, corrections, move
from .geometry import bracket, propagators, turn
from .indexing import apply, before, positions, take
from .process import Process
from .segment import Segment
from .smoother import Smoother

# Knots are evenly spaced at first, then ever wider apart, so that any horizon takes few of them.
FINE_TURN = 0.25
# What a fine step may miss, in standard deviations of where it ends.
_MISS_LEFT = 0.1
_FINE_STEPS = 256
_GROWTH = 1.08
_LONGEST_BENT_TURN = 1.0
_FARTHEST = 1e15


class Forecast:
    """Continues P paths from their anchors: poses (P, width), chain states (P, n) and their covariances.

    The knots depend on the model and not on the horizon (P,), which only says how many are needed.
    """

    def __init__(
        self,
        process: Process,
        pose: Tensor,
        state: Tensor,
        covariance: Tensor,
        typical_step: Tensor,
        horizon: Tensor,
    ) -> None:
        self.process, self.group, self.covariance = process, process.group, covariance
        self.start = process.state.local(state)
        with torch.no_grad():
            fine, longest_bent = self._step_limits(typical_step)
            times = fine[:, None] * _unit_grid(self.group, float((horizon / fine).max()), fine)
        self.steps = times - before(times)
        self.transition, self.noise = process.discretise(self.steps)
        local = self._mean_states(self.transition)
        increments = (self.transition[..., 0, 1:] * before(local)[..., 1:]).sum(-1)
        increments = increments + process.mean_velocity[:, None] * self.steps[..., None]
        poses = self.group.develop(increments[:, 1:], pose)
        is_straight = self.steps > longest_bent[:, None]
        self.segment = Segment(
            process, times, poses, local.mT.flatten(-2), is_straight, lambda: increments, self._smoother
        )

    @cached_property
    def from_anchor(self) -> Tensor:
        """The matrices (P, K, n, n) that take the anchor's deviation to each knot's."""
        transition = self._chain[0]
        return recur(
            transition,
            pad(eye(transition, transition.shape[-1])[None], (0, 0, 0, 0, 0, transition.shape[1] - 1)),
        )

    def correction(self, times: Tensor) -> Tensor:
        """The matrices M (P, Q, dim, dim) for which M Σ Mᵀ is the full model's spread, if Σ is the linear one."""
        if self.group.is_abelian:
            return eye(times, self.group.dim).expand(*times.shape, -1, -1)
        knots, matrices = self.segment.times, self._ensemble[0]
        right = torch.searchsorted(knots, times.detach().contiguous()).clamp(1, knots.shape[1] - 1)
        remaining = ((take(knots, right) - times) / take(self.steps, right))[..., None, None]
        return torch.lerp(take(matrices, right), take(matrices, right - 1), remaining)

    def sample(self, deviations: Tensor, spread: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """Joint draws (P, Q, count, width) from the full model, given the anchors' deviations (P, n, count).

        Those and the shocks are multiplied by `spread` (P, count).
        Also gives the deviations (P, Q, dim, m, count) of the local states.
        """
        segment, group, dim = self.segment, self.group, self.group.dim
        knot_count = segment.times.shape[1]
        merged, order = torch.cat([segment.times, times], 1).sort(dim=1, stable=True)
        place = torch.empty_like(order).scatter_(1, order, positions(order))
        transition, noise = self.process.discretise(merged - before(merged))
        if not group.is_abelian and knot_count > _FINE_STEPS + 1:
            coarse = (merged - segment.times[:, _FINE_STEPS, None]).clamp(min=0)
            drift = self._ensemble[1][:, None] * (coarse - before(coarse))[..., None]
            noise = noise + pad(drift[..., None, None], (0, noise.shape[-1] - 1) * 2)
        root = noise_root(noise)
        shocks = root @ torch.randn(
            *root.shape[:-1], deviations.shape[-1], dtype=root.dtype, device=root.device
        )
        shocks, deviations = shocks * spread[:, None, None, None], deviations * spread[:, None]
        start = self.process.state.local(deviations.mT).movedim(1, -1)
        local = _run_axes(transition, torch.cat([start[:, None], shocks[:, 1:]], 1))
        sampled = local[..., 0, :].mT
        mean = self._mean_states(transition)[..., 0]
        mean = (mean + self.process.mean_velocity[:, None] * merged[..., None]).unsqueeze(-2)

        def motion(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
            first, last = take(place, start), take(place, end)
            expected, deviation = (take(path, last) - take(path, first) for path in (mean, sampled))
            return move(group, expected, deviation, take(segment.is_straight, step)[..., None, None])

        knots = positions(segment.times)
        first = group.retract(segment.poses[:, :1], deviations[:, :dim].mT)
        moves = torch.cat([first[:, None], motion(knots[:, :-1], knots[:, 1:], knots[:, 1:])], 1)
        (path,) = prefix_scan(lambda earlier, later: [group.compose(earlier[0], later[0])], [moves], -3)
        left = torch.searchsorted(segment.times, times.detach().contiguous(), right=True) - 1
        rest = motion(left, knot_count + positions(times), (left + 1).clamp(max=knot_count - 1))
        return group.compose(take(path, left), rest), take(local, place[:, knot_count:])

    def _mean_states(self, transition: Tensor) -> Tensor:
        shocks = pad(self.start[:, None], (0, 0, 0, 0, 0, transition.shape[1] - 1))
        return _run_axes(transition, shocks.unsqueeze(-1)).squeeze(-1)

    def _step_limits(self, typical_step: Tensor) -> tuple[Tensor, Tensor]:
        """The first knots' spacing, and the longest step that one Exp can take."""
        if self.group.is_abelian:
            return typical_step, torch.full_like(typical_step, torch.inf)
        ladder = typical_step[:, None] * torch.exp2(
            torch.arange(-12, 51, dtype=torch.float64, device=typical_step.device)
        )
        transition, noise = self.process.discretise(ladder)
        weights = pad(transition[..., 0, 1:], (1, 0))
        mean = (weights * self.start[:, None]).sum(-1) + self.process.mean_velocity[:, None] * ladder[
            ..., None
        ]
        dim, order = self.start.shape[1:]
        own = self.covariance.view(-1, order, dim, order, dim).diagonal(dim1=2, dim2=4).movedim(-1, 1)
        variance = noise[..., 0, 0] + (apply(own[:, None], weights) * weights).sum(-1)
        turns = turn(self.group, (mean.square() + variance).sqrt()).cummax(1).values

        def longest(limit: float) -> Tensor:
            return torch.where(turns <= limit, ladder, ladder[:, :1]).amax(1)

        # The two halves of a step do not commute, and one Exp misses two thirds of their bracket.
        half = before(mean)
        miss = 2 / 3 * apply(bracket(self.group, half), mean - half)
        is_exact = (miss.square() <= _MISS_LEFT**2 * variance).all(-1).cumprod(1).bool()
        exact = torch.where(is_exact, ladder, 0.0).amax(1).clamp(min=typical_step)
        fine = longest(FINE_TURN).minimum(longest_fine_step(self.process, typical_step))
        return fine.minimum(exact), longest(_LONGEST_BENT_TURN)

    @cached_property
    def _steps(self) -> CoupledSteps:
        carry, mix = self._propagators
        nothing, noise = torch.zeros_like(mix[..., :1]), self.noise.flatten(-2)
        return CoupledSteps(carry, mix, nothing, nothing, noise[:, :1], self.transition.flatten(-2), noise)

    @cached_property
    def _chain(self) -> tuple[Tensor, Tensor]:
        transition, _, noise = self._steps.dense()
        return transition, torch.cat([self.covariance[:, None], noise[:, 1:]], 1)

    @cached_property
    def _propagators(self) -> tuple[Tensor, Tensor]:
        return propagators(self.group, self.segment.increments, self.segment.is_straight)

    def _smoother(self) -> Smoother:
        """With nothing to observe, the filter's covariances are the smoother's."""
        covariance = spread(*self._chain)
        return Smoother(self._steps, covariance, covariance, Blocks(1, self.group.dim))

    @cached_property
    def _ensemble(self) -> tuple[Tensor, Tensor]:
        segment = self.segment
        parts = segment.times, segment.increments, segment.is_straight, *self._propagators
        return corrections(
            self.group, Forecasts(self.covariance, *parts, self.transition, self.noise), _FINE_STEPS
        )


def longest_fine_step(process: Process, typical_step: Tensor) -> Tensor:
    """Wiggles that a longer step (B,) skipped over would not add their drift."""
    return (0.5 / process.space.rate.amax(1)).clamp(typical_step, 64 * typical_step)


def _run_axes(transition: Tensor, shocks: Tensor) -> Tensor:
    """Each axis's local states (P, K, dim, m, count), whose first entry adds up the increments."""
    return recur(transition.transpose(1, 2), shocks.transpose(1, 2)).transpose(1, 2)


def _unit_grid(group: Group, reach: float, like: Tensor) -> Tensor:
    """Knot times from 0 to past `reach`, in units of the first step."""
    if not reach < _FARTHEST:
        raise ValueError(
            f"A time is more than {_FARTHEST:g} steps from the data. Check the units of the times."
        )
    even, growth = (1, 4.0) if group.is_abelian else (_FINE_STEPS, _GROWTH)
    growing = math.log1p(max(reach - even, 0) * (growth - 1)) / math.log(growth)
    index = torch.arange(math.floor(min(reach, even) + growing) + 2, dtype=like.dtype, device=like.device)
    return index.clamp(max=even) + (growth ** (index - even).clamp(min=0) - 1) * growth / (growth - 1)
