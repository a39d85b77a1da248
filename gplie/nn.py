"""A path prior as a loss for neural networks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import checks, kernels
from .distributions import LieProcess
from .distributions.path import kernel_batch
from .distributions.process import read_mean_velocity, read_noise
from .groups import Group


class PathPrior(torch.nn.Module):
    """The negative log-density of a path under a `LieProcess`: a smoothness loss in nats.

    `noise` holds the variances (..., dim), or one variance, of the jitter that a path is allowed. With
    None, every pose is taken as exact. The kernel's hyperparameters are parameters of this module, as are
    `noise` and `mean_velocity` if they are given as a `Parameter`.
    """

    noise: Tensor | None
    mean_velocity: Tensor | None

    def __init__(self, group: Group, kernel: Any, noise: Any = None, mean_velocity: Any = None) -> None:
        super().__init__()
        self.group, self.covar_module = checks.require_group(group), kernels.convert(kernel)
        kernel_batch(group, self.covar_module)
        device = checks.placement(noise, mean_velocity, *self.parameters())["device"]
        for name, value, read in (
            ("noise", noise, read_noise),
            ("mean_velocity", mean_velocity, read_mean_velocity),
        ):
            tensor = None if value is None else read(group, value, device).detach().clone()
            if isinstance(value, torch.nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, tensor)

    def forward(self, times: Any, poses: Tensor) -> Tensor:
        """One loss for each path, from times (..., N) and poses (..., N, width).

        Quaternions are normalised first, so a network's raw outputs will do.
        """
        device = checks.placement(poses)["device"]
        if hasattr(times, "dtype"):
            times = torch.as_tensor(times, device=device)
        process = LieProcess(
            self.group, self.covar_module, times, self.noise, mean_velocity=self.mean_velocity
        )
        checks.shaped("poses", poses, *process.event_shape, device=device)
        return -process.log_prob(poses)

    def extra_repr(self) -> str:
        return repr(self.group)
