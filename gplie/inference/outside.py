"""Times that are forecast from a knot: those beyond the data's ends, and those in a split gap."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiled.algebra import eye
from .forecast import Forecast
from .geometry import bracket, turning
from .indexing import apply, outer, take
from .segment import Dependence, Kinds, Points


class _Slots(NamedTuple):
    """Where some flat times sit in a forecast's table of times (P, Q)."""

    row: Tensor
    column: Tensor


class Outside:
    """The flat list of times that are forecast from a knot, forwards or backwards.

    In a split gap the nearer end is forecast, and the two halves are bent to meet in the middle.
    """

    def __init__(
        self, inside: Points, times: Tensor, typical_step: Tensor, where: tuple[Tensor, ...], in_split: Tensor
    ) -> None:
        self.group, self.where, self.in_split, self.shape = inside.group, where, in_split, times.shape
        segment, members, times = inside.segment, where[0], times[where]
        left, right, knot_count = inside.left[where], inside.right[where], segment.times.shape[1]
        start, end = segment.times[members, left], segment.times[members, right]
        is_backward = torch.where(in_split, 2 * times > start + end, times < start)
        anchor, other = (
            torch.where(in_split & is_backward, right, left),
            torch.where(is_backward, left, right),
        )
        self._in_jump = torch.zeros_like(in_split)
        if inside.process.jumps is not None:
            self._in_jump = inside.process.jumps_before(segment.times)[members, right]
        self.elapsed = (times - segment.times[members, anchor]).abs()
        self.half = torch.where(in_split, (end - start) / 2, 1.0)
        self.sign = 1.0 - 2.0 * is_backward.unsqueeze(-1).to(times.dtype)

        # Each time in a split gap also needs the gap's middle, as forecast from its own end and the other.
        own = 2 * (members * knot_count + anchor) + is_backward
        facing = 2 * (members * knot_count + other) + ~is_backward
        keys, rows = torch.cat([own, torch.where(in_split, facing, own)]).unique(return_inverse=True)
        own_row, facing_row = rows.chunk(2)
        self.slots = _Slots(own_row, 1 + _rank_within(own_row))
        self.middles = (
            _Slots(own_row, torch.zeros_like(own_row)),
            _Slots(facing_row, torch.zeros_like(own_row)),
        )
        table = times.new_zeros(len(keys), int(self.slots.column.max()) + 1).index_put(
            self.slots, self.elapsed
        )
        for middle in self.middles:
            table = table.index_put(middle, self.half.detach() * in_split)
        self.table = table

        self.members, self.anchors = keys // 2 // knot_count, keys // 2 % knot_count
        backward = (keys % 2 == 1).unsqueeze(-1)
        # The noise has the level of the step that is forecast into, or beyond the ends that of the last knot.
        beside = (self.anchors + 1 - 2 * backward[:, 0]).clamp(0, knot_count - 1)
        halfway = (segment.times[self.members, self.anchors] + segment.times[self.members, beside]) / 2
        process = inside.process.select(self.members).held_at(halfway)
        parity = times.new_tensor([role.parity for role in process.space.roles]).repeat_interleave(
            self.group.dim
        )
        self.parity = torch.where(backward, parity, 1.0)
        self.forecast = Forecast(
            replace(
                process, mean_velocity=torch.where(backward, -process.mean_velocity, process.mean_velocity)
            ),
            segment.poses[self.members, self.anchors],
            segment.states[self.members, self.anchors] * self.parity,
            segment.smoother.covariance(self.members, self.anchors) * outer(self.parity),
            typical_step[self.members],
            table.detach().amax(1),
        )
        self.points = Points(self.forecast.segment, table)
        self.size = table.numel() + self.forecast.steps.numel()

    def replaced(self, size: str) -> Tensor:
        """The entries (Q, size) that are forecast. In a split gap, plain vectors keep their bridge unless they jump."""
        return (~self.in_split | self._in_jump).unsqueeze(-1) | turning(self.group, size, self.table)

    def pose(self) -> Tensor:
        return self.group.retract(self._poses[self.slots], self._bend)

    def rate(self, order: int) -> Tensor:
        rate = apply(self._carry, self.points.rate(order)[self.slots]) + self._bend_rate(order)
        if order == 2:
            # The bend also turns the forecast's own velocity.
            velocity = apply(self._carry, self.points.rate(1)[self.slots])
            rate = rate + apply(bracket(self.group, velocity), self._bend_rate(1))
        return rate * self.sign**order

    def reading(self, sensor: int) -> Tensor:
        return self.points.reading(self.forecast.process.readout(sensor))[self.slots]

    def covariance(self, kinds: Kinds) -> Tensor:
        changes, offsets = [self._carry @ self.forecast.correction(self.table)[self.slots]], [self._bend]
        for order in range(1, kinds.derivatives + 1):
            changes.append(self._carry * self.sign.unsqueeze(-1) ** order)
            offsets.append(self._bend_rate(order) * self.sign**order)
        if kinds.sensor is not None:
            changes.append(eye(self._carry, self.group.dim).expand_as(self._carry))
            offsets.append(torch.zeros_like(self._bend))
        change = torch.diag_embed(torch.stack(changes, -1), dim1=-4, dim2=-2).flatten(-2).flatten(-3, -2)
        return change @ self.points.covariance(kinds)[self.slots] @ change.mT + outer(torch.cat(offsets, -1))

    def sample(self, deviations: Tensor, spread: Tensor, sensor: int | None) -> tuple[Tensor, Tensor | None]:
        """Poses (Q, count, width) and any sensor's own process, given the anchors' deviations (P, n, count)."""
        poses, local = self.forecast.sample(deviations * self.parity.unsqueeze(-1), spread, self.table)
        poses = self.group.retract(poses[self.slots], self._share[:, None] * self._miss(poses))
        if sensor is None:
            return poses, None
        own = (self.forecast.process.readout(sensor)[:, None, :, None] @ local)[..., 0, :].mT
        return poses, own[self.slots] + self.reading(sensor).unsqueeze(-2)

    def extend(self, at: Dependence, marginal: Tensor) -> tuple[Dependence, Tensor]:
        """Writes into the inside's dependence and covariance those of the times beyond the ends."""
        own, from_anchor = self.points.dependence, self.forecast.from_anchor
        on_anchor = own.on_left @ take(from_anchor, own.left) + own.on_right @ take(
            from_anchor, self.points.right
        )
        beyond = ~self.in_split
        where, slots = tuple(i[beyond] for i in self.where), tuple(i[beyond] for i in self.slots)
        on_left = at.on_left.index_put(where, (on_anchor * self.parity[:, None, None])[slots])
        return at._replace(on_left=on_left), marginal.index_put(where, self.points.covariance(Kinds())[slots])

    def pair_up(self, cross: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        """Mends the cross-covariance of pairs in one forecast, and gives each pair's correction."""
        flat = torch.arange(len(self.in_split), device=cross.device).masked_fill(self.in_split, -1)
        early, late = flat.new_full(self.shape, -1).index_put(self.where, flat).chunk(2, 1)
        is_shared = (early >= 0) & (late >= 0) & (self.slots.row[early] == self.slots.row[late])
        lag = self.elapsed.clone()
        if is_shared.any():
            pair = early[is_shared], late[is_shared]
            is_backward = self.sign[pair[0], 0] < 0
            near, far = torch.where(is_backward, pair[1], pair[0]), torch.where(is_backward, pair[0], pair[1])
            at = (Dependence(*(f[self.slots][i] for f in self.points.dependence)) for i in (near, far))
            own = self.forecast.segment.cross(self.slots.row[near], *at)
            cross = cross.index_put((is_shared,), torch.where(is_backward[:, None, None], own.mT, own))
            lag[far], lag[near] = self.elapsed[far] - self.elapsed[near], 0.0
        # The linear model's error builds up over the time that the pair spends beyond the data.
        corrections = self.forecast.correction(self.table.index_put(self.slots, lag))[self.slots]
        first, second = (
            torch.where((i >= 0)[..., None, None], corrections[i], eye(cross, self.group.dim))
            for i in (early, late)
        )
        return cross, second @ carry @ first @ carry.inverse()

    @cached_property
    def _poses(self) -> Tensor:
        return self.points.pose()

    def _miss(self, poses: Tensor) -> Tensor:
        """What separates the two ends' forecasts of a split gap's middle."""
        return self.group.difference(poses[self.middles[0]], poses[self.middles[1]])

    @cached_property
    def _share(self) -> Tensor:
        """The part (Q, 1) of the miss that is made up by each time: none at the end, half in the middle."""
        return (0.5 * (self.elapsed / self.half).square() * self.in_split).unsqueeze(-1)

    @cached_property
    def _bend(self) -> Tensor:
        return self._share * self._miss(self._poses)

    def _bend_rate(self, order: int) -> Tensor:
        """The bend grows with the square of the time."""
        return 2 * self._bend / self.elapsed.unsqueeze(-1) ** order

    @cached_property
    def _carry(self) -> Tensor:
        return self.group.adjoint(self.group.exp(-self._bend))


def _rank_within(groups: Tensor) -> Tensor:
    """How many earlier entries have the same value as each one."""
    ordered, order = groups.sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(0, order, ranks)
