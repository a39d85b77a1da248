"""A level that varies in time, for motion or noise that comes in bursts and rests."""

from __future__ import annotations

import torch
from torch import Tensor

from .timed import Timed


class Intensity(Timed):
    """Multiplies the noise that drives the kernel by exp(log_level), interpolated linearly in time.

    `times` (..., J) are sorted, in the seconds of `model.sensors`, and `log_levels` is (..., J, 1 or dim).
    The first and last levels hold beyond the ends. Assign one to `model.intensity`, or to `model.noise_intensity`
    to multiply the first sensor's noise instead.
    """

    def __init__(self, times: Tensor, log_levels: Tensor) -> None:
        super().__init__(times)
        if log_levels.shape[-2:-1] != times.shape[-1:] or (times.diff() < 0).any():
            raise ValueError("Expected sorted times (..., J) and log_levels (..., J, 1 or dim).")
        self.batch_shape = log_levels.shape[:-2]
        self.log_levels = torch.nn.Parameter(log_levels.clone())

    def flat(self, batch: torch.Size) -> tuple[Tensor, Tensor]:
        """The times (B, J) and the log-levels (B, J, 1 or dim) of a model with this batch shape."""
        times, levels = self.times, self.log_levels.double()
        times, levels = times.expand(*batch, -1), levels.expand(*batch, -1, -1)
        return times.reshape(-1, times.shape[-1]).contiguous(), levels.reshape(-1, *levels.shape[-2:])
