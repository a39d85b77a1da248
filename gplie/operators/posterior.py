"""The covariance of a state-space process after it has been observed."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import torch
from linear_operator.operators import LinearOperator
from torch import Tensor

from ..chain import Chain, DenseSteps, Steps
from .base import MarkovOperator
from .inputs import flat_positions, invert, join_times, sort_times, take_rows
from .observations import require_definite, scalar_sites
from .prior import steps_from
from .ranges import compose_ranges

_TRAINING = ("train_times", "train_values", "train_noise")


class PosteriorOperator(MarkovOperator):
    """The process given `train_values` (..., N) at `train_times`, each with its `train_noise`.

    One smoother runs over the training times and the queries together. The posterior is again a chain,
    backwards in time, and composing its steps leaves a chain through the queries alone.
    """

    _EVENT_AXES: ClassVar[dict[str, int]] = MarkovOperator._EVENT_AXES | dict.fromkeys(_TRAINING, 1)
    # The smoother at `rows`, and whether it was built with gradients on.
    _smoothed: tuple[bool, tuple[Chain, Tensor]] | None = None

    def mean(self) -> Tensor:
        """The posterior mean at `rows`, for a prior mean of zero."""
        if not self.shape[-2]:
            return self.rows.new_zeros(self.shape[:-1])
        chain, positions = self._smooth(self.rows)
        means = chain.means()
        with torch.no_grad():
            require_definite(chain.terms()[1])
        return self._read(means.flatten(0, -3)[positions]).squeeze(-1).to(self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_smoothed": None}

    def _variances(self) -> Tensor:
        chain, positions = self._smooth(self.times)
        return self._variance_of(chain.marginals().flatten(0, -3)[positions])

    def _chain_through(self, times: Tensor) -> tuple[Steps, Tensor | None]:
        chain, positions = self._smooth(times)
        smoothed = chain.covariances()
        gain, residual = smoothed.gain.flatten(0, -3), smoothed.definite_residual.flatten(0, -3)
        stop, order = (len(gain) - positions).sort()
        first = torch.nn.functional.pad(stop[..., :-1], (1, 0))
        transition, noise = compose_ranges((gain.flip(0), residual.flip(0)), first, stop)
        return DenseSteps(transition, noise.new_zeros(1, noise.shape[-1], 1), noise), order

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        if not (other > 0).all():
            return super()._mul_constant(other)
        return self._scaled(other, "noise", "train_noise")

    def _with_noise(self, noise: Tensor) -> Self:
        noisy = super()._with_noise(noise)
        noisy._smoothed = self._smoothed
        return noisy

    def _smooth(self, times: Tensor) -> tuple[Chain, Tensor]:
        """The chain through the training times and these, and where in its flattened batch each one lies."""
        if times is not self.rows:
            return self._merge(times)
        if self._smoothed is None or self._smoothed[0] < torch.is_grad_enabled():
            self._smoothed = torch.is_grad_enabled(), self._merge(times)
        return self._smoothed[1]

    def _merge(self, times: Tensor) -> tuple[Chain, Tensor]:
        space, batch, fields = self.space, self.batch_shape, self.fields
        models = self._batch_of(*_TRAINING, "drift", "diffusion", "initial", "readout", "rate")
        models = (1,) * (len(batch) - len(models)) + models
        # Batches of queries to one model share its chain, so they cost N + B·M and not B·N.
        axes = sorted(range(len(batch)), key=lambda axis: models[axis] == 1)
        shape = (*batch, times.shape[-1])
        slots = torch.arange(math.prod(shape), device=self.device).view(shape)
        slots = slots.permute(*axes, -1).reshape(*models, -1)

        queries = times.expand(shape).flatten()[slots]
        merged, order = sort_times(join_times(fields["train_times"].double(), queries.double()))
        known, count = fields["train_times"].shape[-1], slots.shape[-1]
        values = torch.nn.functional.pad(fields["train_values"], (0, count), value=math.nan)
        noise = fields["train_noise"]
        if noise is not None and noise.shape[-1] > 1:
            noise = torch.nn.functional.pad(noise, (0, count), value=1.0)
        sites = scalar_sites(space.readout, take_rows(values[..., None], order), noise, order)

        ranks = torch.arange(known + count, device=self.device) if order is None else invert(order)
        assert ranks is not None
        flat = flat_positions(ranks[..., known:].expand_as(slots), known + count)
        positions = flat.new_empty(slots.numel()).index_put((slots,), flat).view(shape)
        return Chain(steps_from(space, self.start, merged), sites), positions
