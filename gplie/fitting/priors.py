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


def wander_kernel(axes: torch.Size) -> StateSpaceKernel:
    """A sensor's error that fades."""
    return _matern(0.5, axes)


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
    kernel = convert(kernel)
    return deepcopy(kernel) if not batch or len(kernel.batch_shape) > 1 else repeated(kernel, batch, 1)


def repeated(kernel: gpytorch.kernels.Kernel, leading: tuple[int, ...], rank: int) -> gpytorch.kernels.Kernel:
    """A copy whose batch shape is `leading`, and then its own padded to `rank` axes."""
    kernel = deepcopy(kernel)
    parts = {part: part.batch_shape for part in kernel.modules() if isinstance(part, gpytorch.kernels.Kernel)}
    for raw, shape in {raw: own for part, own in parts.items() for raw in part.parameters(False)}.items():
        raw.data = raw.data.expand(*leading, *[1] * (rank - len(shape)), *raw.shape).clone()
    for part, shape in parts.items():
        part.batch_shape = torch.Size([*leading, *[1] * (rank - len(shape)), *shape])
    return kernel


def _matern(nu: float, axes: torch.Size) -> StateSpaceKernel:
    return ScaleKernel(MaternKernel(nu, batch_shape=axes), batch_shape=axes)
