"""What kernels that are not stationary share: a time at which they start."""

from __future__ import annotations

import math
from typing import Any, Self

import torch
from torch import Tensor

from ..statespace import StateSpace
from .base import StateSpaceKernel


class AnchoredKernel(StateSpaceKernel):
    """A process that has `initial_variance` at the time `origin`, and is not defined before it.

    By default that variance is zero. On a group the process starts at the first pose instead, and by
    default wide, so that a body already in motion pays nothing for it.
    """

    def __init__(self, origin: float = 0.0, initial_variance: float | None = None, **kwargs: Any) -> None:
        if initial_variance is not None and not 0 <= initial_variance < math.inf:
            raise ValueError(f"initial_variance must be finite and not negative, got {initial_variance}.")
        super().__init__(**kwargs)
        self.origin = float(origin)
        self.initial_variance = None if initial_variance is None else float(initial_variance)
        self._device, self._dtype = torch.get_default_device(), torch.get_default_dtype()

    @property
    def device(self) -> torch.device:
        return super().device or self._device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype if next(self.parameters(), None) is None else super().dtype

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Self:
        # The module has no parameter of its own to tell where it has been moved.
        moved = fn(torch.zeros(0, device=self._device, dtype=self._dtype))
        self._device, self._dtype = moved.device, moved.dtype
        return super()._apply(fn, *args, **kwargs)

    def __getitem__(self, index: Any) -> Self:
        # GPyTorch reads the new batch shape off the parameters, and there are none here.
        kernel = super().__getitem__(index)
        if self.batch_shape:
            kernel.batch_shape = torch.empty(self.batch_shape, device=self._device)[index].shape
        return kernel

    def started(self, origin: Tensor | None) -> StateSpace:
        """The process at its own origin, which is None on a group."""
        raise NotImplementedError

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        if start is None:
            return self.started(None)
        if (start < self.origin).any():
            raise ValueError(
                f"{type(self).__name__} starts at origin={self.origin}, but got the time "
                f"{start.min().item()}. Set origin= at or before every input."
            )
        return self.started(start.new_full((), self.origin)).advanced(start - self.origin)
