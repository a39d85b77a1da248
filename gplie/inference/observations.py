"""All sensors' readings, merged in time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..groups import Group
from ..likelihoods import LieLikelihood, PoseLikelihood
from .indexing import before, nearest_marked, positions, take

# Moves below this part of the coordinates are their rounding.
_ROUNDING = 1e-14


class Sensor(NamedTuple):
    """A likelihood with its readings (B, N, width) and its site's arguments, each (B, N or 1, rows, columns)."""

    likelihood: LieLikelihood
    values: Tensor
    arguments: tuple[Tensor, ...]

    def select(self, members: Tensor | slice) -> Sensor:
        return Sensor(self.likelihood, self.values[members], tuple(a[members] for a in self.arguments))

    def rows(self, index: Tensor) -> Sensor:
        arguments = tuple(a if a.shape[1] == 1 else take(a, index) for a in self.arguments)
        return Sensor(self.likelihood, take(self.values, index), arguments)


class Knots(NamedTuple):
    """Sorted times (B, K) at which the path is held. A shorter series repeats its last time."""

    times: Tensor
    #: The sensor that has a reading here, or −1, and the row of that reading.
    sensor: Tensor
    row: Tensor
    #: Whether the path's angles start afresh here, because the past says nothing of them.
    is_split: Tensor

    @property
    def steps(self) -> Tensor:
        """The time since the previous knot."""
        return self.times - before(self.times)

    @property
    def middles(self) -> Tensor:
        return (self.times + before(self.times)) / 2

    def select(self, members: Tensor | slice) -> Knots:
        return Knots(*(field[members] for field in self))

    def readings(self, index: int, sensor: Sensor) -> Sensor:
        """A sensor's reading at each knot. Where it has none, another of its rows stands in, free of NaN."""
        is_own = self.sensor == index
        stand_in = torch.where(is_own, self.row, 0).amax(1, keepdim=True)
        readings = sensor.rows(torch.where(is_own, self.row, stand_in))
        readings.values.masked_fill_(~is_own.any(1)[:, None, None], 1.0)
        return readings


@dataclass(frozen=True)
class Observations:
    """What the data alone decide: one knot for each reading, and a first guess at the path."""

    group: Group
    knots: Knots
    #: The sensor whose knots have a first guess. The others' are filled in between.
    guide: int
    #: (B, K, width), meaningful at the guide's knots.
    guess: Tensor

    @classmethod
    def merge(
        cls, group: Group, times: Sequence[Tensor], sensors: Sequence[Sensor], initial_path: Tensor | None
    ) -> Observations:
        """From each sensor's times (B, N), in any order. `initial_path` has a pose for each of the first's."""
        pairs = list(zip(times, sensors, strict=True))
        stamps = torch.cat([t.masked_fill(s.values.isnan().any(-1), torch.inf) for t, s in pairs], 1)
        owners = torch.cat([torch.full_like(t, i, dtype=torch.long) for i, t in enumerate(times)], 1)
        rows = torch.cat([positions(t) for t in times], 1)
        if not (stamps[:, 1:] >= stamps[:, :-1]).all():
            stamps, order = stamps.sort(dim=1, stable=True)
            owners, rows = take(owners, order), take(rows, order)
        counts = stamps.isfinite().sum(1, keepdim=True)
        stamps, owners, rows = (field[:, : int(counts.max())] for field in (stamps, owners, rows))
        is_padding = stamps.isinf()
        stamps = torch.where(is_padding, take(stamps, counts - 1), stamps)
        knots = Knots(stamps, owners.masked_fill(is_padding, -1), rows, torch.zeros_like(is_padding))

        whole = [i for i, sensor in enumerate(sensors) if isinstance(sensor.likelihood, PoseLikelihood)]
        whole = [i for i in whole if (knots.sensor == i).any(1).all()]
        guide = whole[0] if whole and initial_path is None else 0
        # The guide's own rows, in order and then repeating its last, and the latest of them at each knot.
        is_anchor = knots.sensor == guide
        latest = (is_anchor.cumsum(1) - 1).clamp(min=0)
        own = torch.searchsorted(
            is_anchor.cumsum(1), torch.minimum(positions(times[guide]), latest[:, -1:]) + 1
        )
        if initial_path is None:
            likelihood, values, _ = sensors[guide]
            path = likelihood.initial_path(take(stamps, own), take(values.detach(), take(rows, own)))
        else:
            path = take(initial_path, take(rows, own))
        return cls(group, knots, guide, take(path, latest))

    @property
    def is_anchor(self) -> Tensor:
        return self.knots.sensor == self.guide

    @cached_property
    def count(self) -> Tensor:
        """The number of readings (B,)."""
        return (self.knots.sensor >= 0).sum(1)

    @cached_property
    def moves(self) -> Tensor:
        """The first guess's increments (B, K, dim)."""
        return self.group.difference(before(self.guess), self.guess)

    @cached_property
    def typical_step(self) -> Tensor:
        """The lower quartile (B,) of the steps that are not zero, or a second if there are none."""
        steps = self.knots.steps
        steps = steps.masked_fill(steps == 0, torch.nan)
        median = steps.nanmedian(1, keepdim=True).values
        return steps.masked_fill(steps > median, torch.nan).nanmedian(1).values.nan_to_num(1.0)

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


def like_axes(group: Group, like: Tensor) -> Tensor:
    """The matrix (dim, dim) that averages over the angular, or the linear, axes of each factor."""
    kinds = like.new_tensor(
        [2 * i + angular for i, part in enumerate(group.factors) for angular in part.angular]
    )
    same = (kinds[:, None] == kinds).to(like.dtype)
    return same / same.sum(0)
