"""The times at which a sensor's frame jumped."""

from __future__ import annotations

import torch
from torch import Tensor

from .timed import Timed


class Jumps(Timed):
    """The pose starts afresh at the first reading from each of these times on, and its velocity carries on.

    `times` (..., J) are sorted, in the seconds of `model.sensors`, and padded with infinity.
    Assign one to `model.jumps`.
    """

    def __init__(self, times: Tensor) -> None:
        super().__init__(times)
        if times.ndim == 0 or not (times[..., 1:] >= times[..., :-1]).all() or times.isnan().any():
            raise ValueError("Expected sorted times (..., J).")

    def flat(self, batch: torch.Size) -> Tensor:
        """The times (B, J) of a model with this batch shape."""
        return self.times.expand(*batch, -1).reshape(batch.numel(), -1).contiguous()
