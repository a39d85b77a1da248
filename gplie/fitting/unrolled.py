"""A cheap stand-in for the Lie model: the poses' increments added up, as one scalar GP for each axis."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..chain import Chain, Sites
from ..inference import Observations, Prior, doubtful_gaps
from ..inference.indexing import positions, take

_LONGEST_STRETCH = 500
_MOST_POSES = 4000
_FLAT = 1e10


@dataclass(frozen=True)
class Unrolled:
    """S stretches of each series, none across a gap of doubtful winding. Unused places hold NaN."""

    #: (B, 1, S, L) and (B, dim, S, L), each from zero at its stretch's start.
    times: Tensor
    values: Tensor

    @classmethod
    def of(cls, data: Observations) -> Unrolled:
        index, is_anchor = positions(data.knots.times), data.is_anchor
        is_cut = doubtful_gaps(data) | (index == 0)
        run_start = torch.where(is_cut, index, 0).cummax(1).values
        starts_stretch = ((index - run_start) % _LONGEST_STRETCH == 0) & (data.knots.sensor >= 0)
        stretch = starts_stretch.cumsum(1) - 1
        lengths = torch.zeros_like(index).scatter_add_(1, stretch, (data.knots.sensor >= 0).long())
        length, counts = int(lengths.max()), stretch[:, -1:] + 1
        kept = min(int(counts.max()), max(_MOST_POSES // length, 1))
        # Evenly spread over each series. One with too few leaves the rest empty.
        slots = positions(index[:, :kept])
        chosen = torch.where(counts > kept, slots * counts // kept, slots)
        first = torch.searchsorted(stretch, chosen.contiguous()).clamp(max=index.shape[1] - 1)
        offsets = torch.arange(length, device=index.device)
        size = take(lengths, chosen).unsqueeze(-1)
        rows = (first.unsqueeze(-1) + torch.minimum(offsets, size - 1).clamp(min=0)).flatten(1)
        times, path, is_seen = (
            take(f, rows).unflatten(1, (kept, length))
            for f in (data.knots.times, data.moves.cumsum(1), is_anchor)
        )
        path = (path - path[:, :, :1]).masked_fill(~(is_seen & (offsets < size)).unsqueeze(-1), torch.nan)
        return cls((times - times[..., :1]).unsqueeze(1), path.movedim(-1, 1).contiguous())

    @property
    def count(self) -> Tensor:
        """The number of poses (B,) in use."""
        return (~self.values[:, 0].isnan()).sum((1, 2))

    def log_evidence(self, prior: Prior, noise: Tensor) -> Tensor:
        """That of each axis (B, dim), for noise variances (B, dim), given each stretch's first pose."""
        space, width = prior.space, _FLAT * noise.detach()
        initial = space.initial + torch.nn.functional.pad(width[..., None, None], (0, space.size - 1) * 2)
        matrices = {
            "drift": space.drift,
            "diffusion": space.diffusion,
            "initial": initial,
            "rate": space.rate,
        }
        steps = replace(space, **{name: m.unsqueeze(2) for name, m in matrices.items()}).steps(self.times)
        values = self.values - prior.mean_velocity[..., None, None] * self.times
        chain = Chain(steps, Sites(None, values[..., None, None], noise[..., None, None, None, None]))
        in_use = (~self.values.isnan()).any(-1).sum(-1)
        return chain.log_likelihood().sum(-1) + 0.5 * in_use * (math.tau * width).log()

    def noise_estimate(self) -> Tensor:
        """A variance (B, dim), from how far each value lies off the cubic through its four neighbours."""
        if self.times.shape[-1] < 5:
            return self.mean_square_move(1)[0] / 100
        times, values = self.times.unfold(-1, 5, 1), self.values.unfold(-1, 5, 1)
        gaps = (
            times.unsqueeze(-1) - times.unsqueeze(-2) + torch.eye(5, dtype=times.dtype, device=times.device)
        )
        weights = 1 / gaps.prod(-1)
        squares = ((weights * values).sum(-1).square() / weights.square().sum(-1)).flatten(2)
        # The median of a squared standard normal.
        return (
            (squares.nanmedian(-1).values / 0.455)
            .nan_to_num(0.0)
            .maximum(squares.nanmean(-1).nan_to_num(0.0) / 100)
        )

    def mean_square_move(self, lag: int) -> tuple[Tensor, Tensor]:
        """The mean square (B, dim) of the move over this many rows, and the time (B, 1) that it takes."""
        moves, elapsed = (part[..., lag:] - part[..., :-lag] for part in (self.values, self.times))
        elapsed = elapsed.masked_fill(moves[:, :1].isnan(), torch.nan)
        return moves.square().nanmean((2, 3)).nan_to_num(0.0), elapsed.nanmean((2, 3)).nan_to_num(0.0)
