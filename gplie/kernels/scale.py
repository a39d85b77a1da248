"""A kernel with a learned variance."""

from __future__ import annotations

from typing import Any

import gpytorch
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
        self._assign("outputscale", value)
