"""All sensors' readings in the order of time, and a first guess at the path. No hyperparameter changes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..groups import Group
from .geometry import like_axes
from .indexing import before, nearest_marked, positions, take
from .probe import Needs, probe
from .sensor import Sensor

# Moves below this part of the coordinates are their rounding.
_ROUNDING = 1e-14


class Knots(NamedTuple):
    """Sorted times (B, K) at which the path is held. A shorter series repeats its last time."""

    times: Tensor
    #: The sensor that has a reading here, or −1, and the row of that reading.
    sensor: Tensor
    row: Tensor
    #: Whether the path's angles start afresh here, because the past says nothing of them.
    is_split: Tensor

    @classmethod
    def sorted(cls, times: Tensor, sensor: Tensor, row: Tensor) -> Knots:
        """From entries in any order. One whose time is infinite is left out."""
        if not (times[:, 1:] >= times[:, :-1]).all():
            times, order = times.sort(dim=1, stable=True)
            sensor, row = take(sensor, order), take(row, order)
        is_padding = times.isinf()
        if is_padding.any():
            counts = (~is_padding).sum(1, keepdim=True)
            longest = int(counts.max())
            times, sensor, row, is_padding = (part[:, :longest] for part in (times, sensor, row, is_padding))
            times, sensor = (
                torch.where(is_padding, take(times, counts - 1), times),
                sensor.masked_fill(is_padding, -1),
            )
        return cls(times, sensor, row, torch.zeros_like(is_padding))

    @property
    def steps(self) -> Tensor:
        """The time since the previous knot."""
        return self.times - before(self.times)

    @property
    def middles(self) -> Tensor:
        return (self.times + before(self.times)) / 2

    @property
    def last_real(self) -> Tensor:
        """Each knot's own index (B, K), or for padding that of the last knot before it."""
        index = positions(self.times)
        return torch.minimum(index, (index * ((self.sensor >= 0) | (self.steps > 0))).amax(1, keepdim=True))

    def select(self, members: Tensor | slice) -> Knots:
        return Knots(*(field[members] for field in self))

    def rows_of(self, index: int) -> Tensor:
        """A sensor's row (B, K) at each knot. Where it has none, another of its rows stands in."""
        is_own = self.sensor == index
        return torch.where(is_own, self.row, torch.where(is_own, self.row, 0).amax(1, keepdim=True))

    def places_of(self, index: int, length: int) -> Tensor:
        """The knot (B, length) of each of a sensor's rows, or the first for a missing one."""
        rows = torch.where(self.sensor == index, self.row, length)
        return rows.new_zeros(len(rows), length + 1).scatter_(1, rows, positions(rows))[:, :-1]


@dataclass(frozen=True)
class Timeline:
    """One knot for each reading, and a first guess at the path in the prior's `group`."""

    group: Group
    knots: Knots
    #: (B, K, width). It holds at the knots (B, K) that are anchors, and the others repeat the last of those.
    guess: Tensor
    is_anchor: Tensor
    #: What each sensor reads of the body.
    needs: tuple[Needs, ...]
    #: Whether the guess is dead reckoning, which says nothing of where the path lies.
    is_adrift: bool = False
    #: Whether there is one sensor, whose rows are the knots.
    is_aligned: bool = False

    @classmethod
    @torch.no_grad()
    def merge(cls, group: Group, sensors: Sequence[Sensor]) -> Timeline:
        first = sensors[0]
        if len(sensors) == 1 and _is_orderly(first):
            times, rows = first.times.detach(), positions(first.times)
            is_anchor = torch.ones_like(times, dtype=torch.bool)
            knots = Knots(times, torch.zeros_like(rows), rows, ~is_anchor)
            leader, is_aligned, guess = 0, True, _guess_of(first)
        else:
            knots = Knots.sorted(
                torch.cat([own.times.masked_fill(~own.is_present, torch.inf) for own in sensors], 1),
                torch.cat(
                    [torch.full_like(own.times, i, dtype=torch.long) for i, own in enumerate(sensors)], 1
                ),
                torch.cat([positions(own.times) for own in sensors], 1),
            )
            leader, is_aligned = _leader(sensors, knots), False
            is_anchor = knots.sensor == leader
            # The leader's own rows, in order and then repeating its last, and the latest of them at each knot.
            seen = is_anchor.cumsum(1)
            own = torch.searchsorted(seen, torch.minimum(positions(sensors[leader].times) + 1, seen[:, -1:]))
            guess = take(_guess_of(sensors[leader].rows(take(knots.row, own))), (seen - 1).clamp(min=0))
        needs = tuple(
            Needs(bends=own.noise.tails is not None)
            if own.noise
            else probe(own, take(guess, knots.places_of(i, own.times.shape[1])))
            for i, own in enumerate(sensors)
        )
        is_adrift = sensors[leader].initial_path is None and not needs[leader].pose
        return cls(
            group, knots, guess, is_anchor, needs, is_adrift and any(n.pose for n in needs), is_aligned
        )

    def select(self, members: Tensor | slice) -> Timeline:
        parts = self.knots.select(members), self.guess[members], self.is_anchor[members]
        return Timeline(self.group, *parts, self.needs, self.is_adrift, self.is_aligned)

    @cached_property
    def count(self) -> Tensor:
        """The number of readings (B,)."""
        return (self.knots.sensor >= 0).sum(1)

    @cached_property
    def steps(self) -> Tensor:
        return self.knots.steps

    @cached_property
    def moves(self) -> Tensor:
        """The first guess's increments (B, K, dim)."""
        return self.group.difference(before(self.guess), self.guess)

    @cached_property
    def median_step(self) -> Tensor:
        """That (B,) of the steps that are not zero, or a second if there are none."""
        return self.steps.masked_fill(self.steps == 0, torch.nan).nanmedian(1).values.nan_to_num(1.0)

    @cached_property
    def typical_step(self) -> Tensor:
        """Their lower quartile (B,), which even many gaps do not raise."""
        is_out = (self.steps == 0) | (self.steps > self.median_step[:, None])
        return self.steps.masked_fill(is_out, torch.nan).nanmedian(1).values.nan_to_num(1.0)

    @cached_property
    def rounding(self) -> Tensor:
        """The size (B, 1) of a move that may be only the rounding of the coordinates."""
        return _ROUNDING * self.guess.abs().amax((1, 2)).unsqueeze(-1)

    @cached_property
    def mean_square_move(self) -> Tensor:
        """The mean square (B, dim) of a move in a typical step, over the like axes of each factor."""
        is_anchor, times = self.is_anchor, self.knots.times
        elapsed = times - take(times, before(nearest_marked(is_anchor)[0]))
        shrink = (self.typical_step[:, None] / elapsed).clamp(max=1.0) * is_anchor
        squares = (self.moves * shrink[..., None]).square().sum(1) / (
            is_anchor.sum(1, keepdim=True) - 1
        ).clamp(min=1)
        pooled = squares @ like_axes(self.group, squares)
        return torch.where(pooled > self.rounding.square(), pooled, 1.0)


def _is_orderly(sensor: Sensor) -> bool:
    """Whether its rows are sorted, with none missing."""
    return bool((sensor.times[:, 1:] >= sensor.times[:, :-1]).all() & ~sensor.readings.sum().isnan())


def _leader(sensors: Sequence[Sensor], knots: Knots) -> int:
    """The sensor that gives the first guess: one that comes with a path, or the first to read poses in every series."""
    given = [i for i, own in enumerate(sensors) if own.initial_path is not None]
    of_poses = [i for i, own in enumerate(sensors) if own.noise or own.likelihood.reads_poses]
    return next((i for i in given + of_poses if (knots.sensor == i).any(1).all()), 0)


def _guess_of(sensor: Sensor) -> Tensor:
    if sensor.initial_path is not None:
        return sensor.initial_path.detach()
    return sensor.likelihood.initial_path(sensor.times.detach(), sensor.readings.detach())
