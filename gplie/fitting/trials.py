"""Several trial values of the hyperparameters in one pass, since a small filter costs less than calling it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..inference import Observations, Prior
from ..kernels import StateSpaceKernel
from ..models import LieGP
from ..models.hyperparameters import Hyperparameter
from .coordinates import Coordinates
from .priors import repeated
from .starts import learned


class Trials:
    """A kernel and a noise for a model, with a leading axis of `count` trials. One trial is the originals.

    The noise is a hyperparameter to learn, or known variances (B, K, dim).
    """

    def __init__(
        self,
        model: LieGP,
        kernel: StateSpaceKernel,
        noise: Hyperparameter | Tensor,
        problems: int,
        count: int,
    ) -> None:
        series = model.batch_shape
        self._model, self._batch = model, torch.Size([count, *series])
        if count > 1:
            kernel = repeated(kernel, (count,), len(series) + 1)
        if count > 1 and isinstance(noise, Hyperparameter):
            raw = noise.raw.data.expand(count, *[1] * (len(series) + 1 - noise.raw.ndim), *noise.raw.shape)
            noise = noise._replace(raw=torch.nn.Parameter(raw.clone()))
        self._kernel, self._noise = kernel, noise
        parameters = learned(kernel) + ([noise] if isinstance(noise, Hyperparameter) else [])
        self.coordinates = Coordinates(parameters, count * problems)

    def assemble(self, data: Observations) -> tuple[Prior, Tensor]:
        """The prior and the noise, as `Stretches.terms` takes them."""
        velocity, noise, dim = self._model.mean_velocity.double(), self._noise, data.group.dim
        if isinstance(noise, Hyperparameter):
            noise = noise.value.expand(*self._batch, dim).reshape(-1, 1, dim)
        return Prior.build(data.group, self._kernel.state_space(), velocity, self._batch, data), noise


def takes_more_axes(kernel: StateSpaceKernel) -> bool:
    """Whether it is sure to. A user's own kernel need not have been written for batches."""
    return all(
        type(part).__module__.startswith(("gplie.", "gpytorch.", "torch.")) for part in kernel.modules()
    )
