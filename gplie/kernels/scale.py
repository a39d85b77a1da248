"""A kernel with a learned variance."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..statespace import StateSpace
from .base import StateSpaceKernel, require_state_space


class ScaleKernel(StateSpaceKernel, gpytorch.kernels.ScaleKernel):
    """`outputscale` times a kernel, with the arguments and parameters of GPyTorch's."""

    def __init__(self, base_kernel: StateSpaceKernel, *args: Any, **kwargs: Any) -> None:
        super().__init__(require_state_space(base_kernel), *args, **kwargs)

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return self.base_kernel.state_space(start).scaled(self.outputscale.double())

    def _set_outputscale(self, value: Any) -> None:
        # GPyTorch would pass a Python number through float32.
        super()._set_outputscale(torch.as_tensor(value, dtype=torch.float64).to(self.raw_outputscale))
