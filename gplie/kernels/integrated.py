"""The integral of a process."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..statespace import StateSpace
from .anchored import AnchoredKernel
from .base import StateSpaceKernel, require_state_space


class IntegratedKernel(AnchoredKernel):
    """The path whose velocity has `base_kernel`: motion that travels instead of swinging back."""

    def __init__(self, base_kernel: StateSpaceKernel, *args: Any, **kwargs: Any) -> None:
        if require_state_space(base_kernel).active_dims is not None:
            kwargs["active_dims"] = base_kernel.active_dims
        super().__init__(*args, **kwargs)
        self.base_kernel = base_kernel

    def started(self, origin: Tensor | None) -> StateSpace:
        return self.base_kernel.state_space(origin).integrated(self.initial_variance)
