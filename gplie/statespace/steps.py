"""A chain's steps straight from the SDE and the times, so that a sweep never stores A or Q."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from ..chain.model import Reader, accumulate
from ..compiled.algebra import where
from ..compiled.matrix import Matrix
from ..compiled.trace import Scalar, when
from .discretise import discretise
from .series import TracedSeries


class SdeSteps(NamedTuple):
    """Sorted `times` (..., N, 1, 1), `rate` (..., 1, 1, 1) and matrices (..., 1, m, m).

    `initial` is the state's covariance at the first time. Two optional fields change the noise of the step up to
    each later time. `levels` (..., N, 1, 1 or m) multiplies it, and may differ between independent states. The constant
    `jumps` (..., N, 1, 1) adds to its first variance.
    """

    drift: Any
    diffusion: Any
    initial: Any
    rate: Any
    depth: int
    times: Any
    levels: Any = None
    jumps: Any = None

    @property
    def size(self) -> int:
        return self.drift.shape[-1]

    def dense(self) -> tuple[Any, Any, Any]:
        steps = self.times[..., 0, 0].diff()
        matrices = self.drift[..., 0, :, :], self.diffusion[..., 0, :, :]
        transition, noise = discretise(*matrices, self.rate[..., 0, 0, 0], self.depth, steps)
        if self.levels is not None:
            noise = noise * self.levels[..., 1:, :, :]
        if self.jumps is not None:
            noise = noise + pad(self.jumps[..., 1:, :, :], (0, self.size - 1) * 2)
        batch = torch.broadcast_shapes(noise.shape[:-3], self.initial.shape[:-3])
        initial, transition, noise = (m.expand(*batch, -1, -1, -1) for m in (self.initial, transition, noise))
        transition = torch.cat([torch.zeros_like(initial), transition], -3)
        return transition, torch.zeros_like(initial[..., :1]), torch.cat([initial, noise], -3)

    def reader(self, length: Any, gradients: Any) -> Reader:
        return _SdeReader(self, length, gradients)


class _SdeReader:
    def __init__(self, steps: SdeSteps, length: Scalar, gradients: SdeSteps) -> None:
        self.steps, self.gradients = steps, gradients
        self.series = TracedSeries(
            steps.drift[0], steps.diffusion[0], steps.rate[0].item(), steps.depth, length, self._step
        )

    def at(self, k: Scalar) -> tuple[Any, Any, Any]:
        self.transition, self.noise = self.series.at(self._step(k))
        noise = self._at_level(k, self.noise)
        if self.steps.jumps is not None:
            noise = noise.clone()
            noise.put(0, 0, noise.item() + self.steps.jumps[k].item())
        # Step 0 has length zero, and its transition acts on a state that is zero.
        with when(k < 1):
            noise[...] = self.steps.initial[0]
        return self.transition, Matrix.zeros(self.steps.size, 1), noise

    def pull(self, k: Scalar, transition: Any, shift: Any, noise: Any) -> None:
        with when(k < 1):
            accumulate(self.gradients.initial, 0, noise)
        if self.gradients.levels is not None:
            with when(k > 0):
                shares, size = noise * self.noise, self.gradients.levels.shape[1]
                self.gradients.levels.add(
                    k, shares.sum() if size == 1 else (Matrix.zeros(1, size) + 1.0) @ shares
                )
        noise = self._at_level(k, noise)
        if self._learns_the_kernel:
            self.series.pull(transition, noise)
        if self.gradients.times is not None:
            with when(k > 0):
                to_step = self.series.step_gradient(self.transition, transition, noise)
                self.gradients.times.add(k, to_step)
                self.gradients.times.add(k - 1, -to_step)

    def finish(self) -> None:
        if self._learns_the_kernel:
            for buffer, gradient in zip(self.gradients[:2], self.series.finish(), strict=True):
                accumulate(buffer, 0, gradient)

    @property
    def _learns_the_kernel(self) -> bool:
        return self.gradients.drift is not None or self.gradients.diffusion is not None

    def _at_level(self, k: Scalar, noise: Matrix) -> Matrix:
        if self.steps.levels is None:
            return noise
        levels = self.steps.levels[k]
        return noise * (levels.item() if levels.shape[1] == 1 else levels)

    def _step(self, k: Scalar) -> Scalar:
        return self.steps.times[k].item() - self.steps.times[where(k > 0, k - 1, 0)].item()
