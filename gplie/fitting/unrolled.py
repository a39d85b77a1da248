"""A cheap stand-in for the Lie model: the poses' increments added up, as one scalar GP for each axis."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..chain import Chain, Sites
from ..inference import Process, Timeline, doubtful_gaps
from ..inference.geometry import like_axes
from ..inference.indexing import before, positions
from ..likelihoods.screening import median_variance, off_polynomial, typical_square
from .spectrum import spectral_peaks

_LONGEST_STRETCH = 500
_FLAT, _FLAT_JUMP = 1e10, 1e4
# Noise is never taken to be below this part of a typical move, or the rounding of the coordinates.
_FINEST_NOISE = 1e-7
# Differences over this many points leave little of a smooth motion.
_CUBIC, _HIGH_ORDER = 5, 11
_FEWEST_WINDOWS, _ENOUGH_WINDOWS = 20, 4000
_LEAST_SHARE_OF_NOISE = 0.15
# Two standard deviations of the logarithm of the mean of n overlapping squares, times √n.
_LUCKIEST = 4.0


class Levels(NamedTuple):
    """Factors (B, K, dim) on the noise that drives the motion up to each knot, and on the sensor's there."""

    motion: Tensor | None = None
    noise: Tensor | None = None


STEADY = Levels()


class Unrolled:
    """The path (B, K, dim) at each knot, NaN where unseen. It holds within runs between gaps of doubtful winding."""

    def __init__(
        self, timeline: Timeline, smoothed: Tensor | None = None, is_bent: Tensor | None = None
    ) -> None:
        """Adding up the increments of noisy poses turns their noise into a random walk, if they turn fast.

        Those of a `smoothed` path (B, K, width), with the residuals put back, do not. The steps (B, K) that are
        `is_bent` swerve too much for one increment to stand for them.
        """
        self.timeline, difference = timeline, timeline.group.difference
        if smoothed is None:
            path = timeline.moves.cumsum(1)
        else:
            path = difference(before(smoothed), smoothed).cumsum(1) + difference(smoothed, timeline.guess)
        self.path = path.masked_fill(~timeline.is_anchor.unsqueeze(-1), torch.nan)
        index = positions(timeline.knots.times)
        is_cut = doubtful_gaps(timeline) if is_bent is None else doubtful_gaps(timeline) | is_bent
        self.place_in_run = index - torch.where(is_cut, index, 0).cummax(1).values
        self._moves: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def noise_floor(self) -> Tensor:
        """The least noise variance (B, dim). Without one, a body at rest would have infinite evidence."""
        return _FINEST_NOISE**2 * self.timeline.mean_square_move + self.timeline.rounding.square()

    @cached_property
    def is_moving(self) -> Tensor:
        """The axes (B, dim) on which anything happens."""
        return self.move(1)[0] > self.noise_floor

    @cached_property
    def noise_estimate(self) -> Tensor:
        """A variance (B, dim), from how far the values lie off the cubics through their neighbours."""
        squares = off_polynomial(self.timeline.knots.times, self.path)
        own = typical_square(squares)
        own = torch.where(own > 0, own, self.move(1)[0] / 100)
        # A few cubics can fit well by chance, so a short series leans on its like axes.
        count = squares.isfinite().sum(1)
        pooled = own @ like_axes(self.timeline.group, own) * self.is_moving
        own = torch.where(count < _FEWEST_WINDOWS, torch.maximum(own, pooled), own)
        return torch.where(self._roughness > 0, torch.minimum(own, self._roughness), own) + self.noise_floor

    @cached_property
    def least_noise(self) -> Tensor:
        """A bound (B, dim) on the variance. A kernel that is too rough would explain all noise as motion."""
        return _LEAST_SHARE_OF_NOISE * torch.minimum(self._roughness, self.noise_estimate) + self.noise_floor

    @cached_property
    def most_noise(self) -> Tensor:
        """A bound (B, dim) on the variance. White noise shows whole in the misses of any polynomial, beside any motion.

        Without it, the evidence may call a live axis noise, to explain why another is dead.
        """
        times, bounds = self.timeline.knots.times, []
        for points in (_CUBIC, _HIGH_ORDER):
            squares = off_polynomial(times, self.path, points, times.shape[1] // _ENOUGH_WINDOWS + 1)
            chance = (_LUCKIEST / squares.isfinite().sum(1).sqrt()).exp()
            bounds.append(((squares.nanmean(1) + self.noise_floor) * chance).nan_to_num(math.inf, math.inf))
        return torch.minimum(*bounds)

    @cached_property
    def _roughness(self) -> Tensor:
        """The variance (B, dim) of white noise with the path's high-order differences. Zero for a short one."""
        times = self.timeline.knots.times
        squares = off_polynomial(times, self.path, _HIGH_ORDER, times.shape[1] // _ENOUGH_WINDOWS + 1)
        return median_variance(squares) * (squares.isfinite().sum(1) >= _FEWEST_WINDOWS)

    @cached_property
    def rhythms(self) -> Tensor:
        """The periods (B, dim, 2) of the two highest peaks in the velocity's spectrum, the highest first."""
        moves = self.path.diff(dim=1, prepend=self.path[:, :1])
        moves = moves.masked_fill((self.place_in_run == 0).unsqueeze(-1), torch.nan)
        return spectral_peaks(self.timeline, moves, self.noise_estimate)

    def move(self, lag: int) -> tuple[Tensor, Tensor]:
        """The mean square (B, dim) of the move over about this many rows, and the time (B, 1) that it takes."""
        if lag not in self._moves:
            times = self.timeline.knots.times
            lags = (
                (self.place_in_run * self.timeline.is_anchor)
                .amax(1, keepdim=True)
                .div(2)
                .long()
                .clamp(1, lag)
            )
            earlier = (positions(times) - lags).clamp(min=0)
            moves = self.path - self.path.take_along_dim(earlier.unsqueeze(-1), 1)
            moves = moves.masked_fill((self.place_in_run < lags).unsqueeze(-1), torch.nan)
            elapsed = (times - times.gather(1, earlier)).masked_fill(moves[..., 0].isnan(), torch.nan)
            elapsed = elapsed.nanmean(1, keepdim=True).clamp(min=self.timeline.typical_step[:, None])
            self._moves[lag] = (
                moves.square().nanmean(1).nan_to_num(0.0),
                torch.where(elapsed.isnan(), self.timeline.typical_step[:, None], elapsed),
            )
        return self._moves[lag]

    def stretches(self, most_of_each: Tensor | float = math.inf, most_in_all: float = math.inf) -> Stretches:
        """About this many poses, evenly spread over each series and over the batch."""
        knots = self.timeline.knots
        is_real = knots.sensor >= 0
        index = positions(knots.times)
        length = min(_LONGEST_STRETCH, 2 * int(is_real.sum()) // len(index) + 1, index.shape[1])
        is_first = (index % length == 0) & is_real
        share = (most_of_each / self.timeline.count).clamp(max=1.0)
        series_share = min(most_in_all / float((share * self.timeline.count).sum()), 1.0)
        is_kept = (
            _every(is_first.cumsum(1) - 1, share[:, None])
            & _every(positions(knots.times.T)[0], series_share)[:, None]
        )
        owner, first = (is_first & is_kept).nonzero(as_tuple=True)
        rows = first[:, None] + torch.arange(length, device=owner.device)
        is_outside, rows, member = rows >= index.shape[1], rows.clamp(max=index.shape[1] - 1), owner[:, None]
        times, path = knots.times[member, rows], self.path[member, rows]
        path = (path - path[:, :1].nan_to_num(0.0)).masked_fill(is_outside.unsqueeze(-1), torch.nan)
        # The path starts afresh after a doubtful gap. Its velocity carries on, and with it any slow rhythm.
        is_cut = (self.place_in_run[member, rows] == 0) & ~is_outside
        width = path.nan_to_num(0.0).square().amax(1) + _FLAT_JUMP * self.noise_estimate[owner]
        jumps = _FLAT_JUMP * width.unsqueeze(-1) * is_cut.unsqueeze(1)
        return Stretches(self, owner, rows, times - times[:, :1], path.mT.contiguous(), jumps)


def _every(index: Tensor, share: Tensor | float) -> Tensor:
    """Picks this share of the whole numbers, evenly and starting with zero."""
    return (index * share).floor() > ((index - 1) * share).floor()


@dataclass(frozen=True)
class Stretches:
    """M pieces of an unrolled path, each from zero at its start. Unused places hold NaN."""

    unrolled: Unrolled = field(repr=False)
    #: Each piece's series (M,), and its knots and times (M, L).
    owner: Tensor
    rows: Tensor
    times: Tensor
    #: (M, dim, L): the path, and the variance by which it may jump in the step up to each knot.
    values: Tensor
    jumps: Tensor

    @cached_property
    def count(self) -> Tensor:
        """The number of poses (B,) in use."""
        own = (~self.values[:, 0].isnan()).sum(1)
        return torch.zeros_like(self.unrolled.timeline.count).index_add(0, self.owner, own)

    def terms(self, process: Process, noise: Tensor, levels: Levels, is_wanted: Tensor) -> Tensor:
        """Minus twice the log-evidence of the wanted axes (T, B, dim), given each stretch's first pose.

        The process holds T trials of each series. The result is two terms (T · B, dim, 2): the misfit, and the
        log-determinant. `noise` is (T · B or B, K or 1, dim).
        """
        trial, piece, axis = is_wanted[:, self.owner].nonzero(as_tuple=True)
        member, times = trial * is_wanted.shape[1] + self.owner[piece], self.times[piece]

        def along(per_knot: Tensor) -> Tensor:
            rows = self.rows[piece] if per_knot.shape[1] > 1 else 0
            return per_knot[member[:, None] % len(per_knot), rows, axis[:, None], None, None]

        own = {
            name: getattr(process.space, name)[member, axis]
            for name in ("drift", "diffusion", "initial", "rate")
        }
        width = _FLAT * noise.detach().nanmean(1)[member % len(noise), axis]
        own["initial"] = own["initial"] + pad(width[:, None, None], (0, process.space.size - 1) * 2)
        # The depth only bounds a series' length. With one value for each size, kernels share compiled code.
        steps = replace(process.space, depth=process.space.size, **own).steps(times)
        steps = steps._replace(jumps=self.jumps[piece, axis, :, None, None])
        motion, sensor = (None if own is None else along(own)[..., 0] for own in levels)
        if (factors := process.on_layers(motion, sensor)) is not None:
            steps = steps._replace(levels=factors.expand(*steps.times.shape[:-1], -1))
        design, white = None, along(noise) if sensor is None else along(noise) * sensor.unsqueeze(-1)
        if any(process.state.sensors):
            design = (process.readout(0)[member, axis] + process.space.readout)[:, None, None]
        values = self.values[piece, axis] - process.mean_velocity[member, axis, None] * times
        misfit, log_determinant, _ = Chain(steps, Sites(design, values[..., None, None], white)).terms()
        terms = torch.stack([misfit, log_determinant - width.log()], -1)
        return terms.new_zeros(*process.mean_velocity.shape, 2).index_put(
            (member, axis), terms, accumulate=True
        )
