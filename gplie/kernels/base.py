"""What all state-space kernels share, and their sums."""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..statespace import StateSpace


class StateSpaceKernel(gpytorch.kernels.Kernel):
    """A kernel over one input, time. A subclass writes `state_space` and inherits all inference."""

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        """The kernel's SDE in float64, with the state's covariance at the time `start`.

        With no `start`, every part that is not stationary begins there, whatever its `origin`.
        """
        raise NotImplementedError

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if x1.shape[-1] != 1:
            raise ValueError(f"A state-space kernel takes one input dimension, got {x1.shape[-1]}.")
        first, second = (x1[..., 0], x2[..., 0]) if diag else (x1, x2.mT)
        earlier, lag = torch.minimum(first, second).double(), (first.double() - second.double()).abs()
        shape = lag.shape[-1 if diag else -2 :]
        start = earlier.min()
        space = self.state_space(start)
        covariance = space.covariance_after((earlier - start).flatten(-len(shape)))
        moved = space.discretise(lag.flatten(-len(shape)))[0] @ covariance
        readout = space.readout[..., None, None, :]
        return (readout @ moved @ readout.mT)[..., 0, 0].unflatten(-1, shape).to(x1.dtype)

    def __add__(self, other: gpytorch.kernels.Kernel) -> gpytorch.kernels.Kernel:
        if not isinstance(other, StateSpaceKernel):
            return super().__add__(other)
        terms = [k.kernels if isinstance(k, AdditiveKernel) else [k] for k in (self, other)]
        return AdditiveKernel(*terms[0], *terms[1])

    def _set_lengthscale(self, value: Any) -> None:
        # GPyTorch would pass a Python number through float32.
        super()._set_lengthscale(torch.as_tensor(value, dtype=torch.float64).to(self.raw_lengthscale))


def require_state_space(kernel: Any) -> StateSpaceKernel:
    if not isinstance(kernel, StateSpaceKernel):
        raise TypeError(
            f"Expected a kernel from gplie.kernels, got {type(kernel).__module__}.{type(kernel).__name__}."
        )
    return kernel


class AdditiveKernel(StateSpaceKernel, gpytorch.kernels.AdditiveKernel):
    """The sum of independent processes, as `a + b` makes it."""

    def __init__(self, *kernels: StateSpaceKernel) -> None:
        super().__init__(*map(require_state_space, kernels))

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return reduce(add, (kernel.state_space(start) for kernel in self.kernels))
