"""A module that holds times."""

from __future__ import annotations

import torch
from torch import Tensor


class Timed(torch.nn.Module):
    """Its `times` are held as bits, so that they stay float64 when the model is cast."""

    def __init__(self, times: Tensor) -> None:
        super().__init__()
        self.register_buffer("time_bits", times.double().contiguous().view(torch.int64).clone())

    @property
    def times(self) -> Tensor:
        return self.get_buffer("time_bits").view(torch.float64)
