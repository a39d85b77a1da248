"""Several trial values of the hyperparameters in one pass, since a small filter costs less than calling it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..inference import Process
from ..kernels import StateSpaceKernel
from ..models.coordinates import Coordinates
from ..models.hyperparameters import Hyperparameter, learned
from .draft import Draft
from .priors import repeated


class Trials:
    """A kernel and a noise for a batch of series, with a leading axis of `count` trials. One trial is the originals.

    The noise is a hyperparameter to learn, or known variances (B, K, dim).
    """

    def __init__(
        self,
        series: torch.Size,
        kernel: StateSpaceKernel,
        noise: Hyperparameter | Tensor,
        wander: StateSpaceKernel | None,
        problems: int,
        count: int,
    ) -> None:
        self._batch = torch.Size([count, *series])
        if count > 1:
            kernel = repeated(kernel, (count,), len(series) + 1)
            wander = None if wander is None else repeated(wander, (count,), len(series) + 1)
        if count > 1 and isinstance(noise, Hyperparameter):
            raw = noise.raw.data.expand(count, *[1] * (len(series) + 1 - noise.raw.ndim), *noise.raw.shape)
            noise = noise._replace(raw=torch.nn.Parameter(raw.clone()))
        self._kernel, self._noise, self._wander = kernel, noise, wander
        parameters = (
            learned(kernel)
            + ([] if wander is None else learned(wander))
            + ([noise] if isinstance(noise, Hyperparameter) else [])
        )
        self.coordinates = Coordinates(parameters, count * problems)

    def assemble(self, draft: Draft) -> tuple[Process, Tensor]:
        """The process and the noise, as `Stretches.terms` takes them."""
        velocity, noise, dim = draft.prior.mean_velocity.double(), self._noise, draft.prior.group.dim
        if isinstance(noise, Hyperparameter):
            noise = noise.value.expand(*self._batch, dim).reshape(-1, 1, dim)
        wander = [None if self._wander is None else self._wander.state_space()]
        return Process.build(self._kernel.state_space(), velocity, self._batch, draft.timeline, wander), noise


def takes_more_axes(kernel: StateSpaceKernel) -> bool:
    """Whether it is sure to. A user's own kernel need not have been written for batches."""
    return all(
        type(part).__module__.startswith(("gplie.", "gpytorch.", "torch.")) for part in kernel.modules()
    )
