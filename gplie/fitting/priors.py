"""The priors among which the automatic fit chooses."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy

import gpytorch
import torch

from ..kernels import IntegratedKernel, MaternKernel, OscillatorKernel, ScaleKernel, StateSpaceKernel, convert


def pilot_kernel(axes: torch.Size) -> StateSpaceKernel:
    """A prior that suits most motion well enough to find its outliers and its group."""
    return IntegratedKernel(_matern(1.5, axes))


def candidates(axes: torch.Size) -> Iterator[StateSpaceKernel]:
    """Kernels with values of their own for each axis. A sum's faster term comes first."""

    def oscillator() -> StateSpaceKernel:
        return ScaleKernel(OscillatorKernel(batch_shape=axes), batch_shape=axes)

    yield pilot_kernel(axes)
    yield IntegratedKernel(_matern(0.5, axes))
    yield IntegratedKernel(_matern(2.5, axes))
    yield IntegratedKernel(_matern(3.5, axes))
    yield _matern(1.5, axes)
    yield _matern(2.5, axes)
    yield IntegratedKernel(oscillator())
    yield IntegratedKernel(_matern(0.5, axes) + _matern(1.5, axes))
    yield oscillator() + IntegratedKernel(_matern(0.5, axes))
    yield oscillator() + IntegratedKernel(oscillator())


def for_batch(kernel: gpytorch.kernels.Kernel, batch: torch.Size) -> gpytorch.kernels.Kernel:
    """A copy of the kernel, with its own values for each series unless it has series axes already."""
    kernel = deepcopy(convert(kernel))
    if not batch or len(kernel.batch_shape) > 1:
        return kernel
    for part in (module for module in kernel.modules() if isinstance(module, gpytorch.kernels.Kernel)):
        for raw in part.parameters(recurse=False):
            own = raw.data if part.batch_shape else raw.data[None]
            raw.data = own.expand(*batch, *own.shape).clone()
        part.batch_shape = batch + (part.batch_shape or (1,))
    return kernel


def _matern(nu: float, axes: torch.Size) -> StateSpaceKernel:
    return ScaleKernel(MaternKernel(nu, batch_shape=axes), batch_shape=axes)
