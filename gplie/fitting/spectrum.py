"""The rhythms of a motion, from which an oscillator starts. Its evidence has a narrow peak at each."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..inference import Timeline

_MOST_STEPS = 4096
_OVERSAMPLING = 4
_FEWEST_CYCLES = 1.5
# Two peaks are at least this factor apart in frequency.
_APART = 1.6
# Noise alone seldom reaches this many times its mean power.
_ABOVE_NOISE = 6


def spectral_peaks(timeline: Timeline, moves: Tensor, noise: Tensor) -> Tensor:
    """Two periods (B, dim, 2), from the moves (B, K, dim) into each knot, or NaN, and the noise's variance."""
    knots, step = timeline.knots, timeline.typical_step[:, None]
    ticks = ((knots.middles - knots.times[:, :1]) / step).round().long()
    size = min(int(ticks.max()) + 1, _MOST_STEPS)
    moves = moves.masked_fill((ticks >= size).unsqueeze(-1), torch.nan)
    elapsed = knots.steps.unsqueeze(-1) * moves.isfinite()
    moves = (moves - elapsed * moves.nansum(1, True) / elapsed.sum(1, True)).nan_to_num(0.0, 0.0, 0.0)
    grid = moves.new_zeros(len(moves), _OVERSAMPLING * size, moves.shape[-1])
    grid.scatter_add_(1, ticks.clamp(max=size - 1).unsqueeze(-1).expand_as(moves), moves)
    frequency = torch.fft.rfftfreq(grid.shape[1], dtype=grid.dtype, device=grid.device)
    # Moves are differences, which raise white noise most at the highest frequencies.
    noise_power = size * (2 * (math.pi * frequency).sin()).square() * noise.unsqueeze(-1)
    power = torch.fft.rfft(grid.mT).abs().square() - _ABOVE_NOISE * noise_power
    power, peaks = power.masked_fill(frequency < _FEWEST_CYCLES / size, -math.inf), []
    for _ in range(2):
        peaks.append(frequency[power.argmax(-1)].clamp(min=1 / size))
        power = power.masked_fill(
            (frequency / peaks[-1].unsqueeze(-1)).log().abs() < math.log(_APART), -math.inf
        )
    return step.unsqueeze(-1) / torch.stack(peaks, -1)
