"""The covariance of a state-space process after it has been observed."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import torch
from linear_operator.operators import LinearOperator
from torch import Tensor

from ..chain import Chain, DenseSteps, SignedSites, Steps
from .base import MarkovOperator, read, variance_of
from .inputs import flat_positions, invert, join_times, sort_times
from .observations import in_order, require_definite, step_noise
from .packing import pack
from .prior import PriorOperator
from .ranges import compose_ranges

_TRAINING = {
    **dict.fromkeys(("train_times", "train_outputs", "train_values", "train_noise"), 1),
    "train_task_noise": 2,
}
_PROCESS = ("drift", "diffusion", "initial", "readout", "rate", "mixing")
_DOUBLES_AT_ONCE = 2**22


class PosteriorOperator(MarkovOperator):
    """The process given `train_values` (..., N) at `train_times`, each with its `train_noise`.

    One smoother runs over the training times and the queries together. The posterior is again a chain,
    backwards in time, and composing its steps leaves a chain through the queries alone.
    """

    _EVENT_AXES: ClassVar[dict[str, int]] = MarkovOperator._EVENT_AXES | _TRAINING
    # The smoother at `rows`, and whether it was built with gradients on.
    _smoothed: tuple[bool, tuple[Chain, Tensor]] | None = None

    @classmethod
    def given(
        cls, train: PriorOperator, values: Tensor, cross: PriorOperator, is_signed: bool = False
    ) -> Self:
        """The posterior at the rows of `cross`, whose columns are the rows of `train`.

        `is_signed` admits negative noise, as long as the posterior is proper.
        """
        known = {"times": train.rows, "values": values, "noise": train.noise, "task_noise": train.task_noise}
        training = {f"train_{name}": part for name, part in known.items()}
        return cls._at_rows_of(cross, training | {"train_tasks": train.tasks, "train_is_signed": is_signed})

    def in_states_of(self, cross: PriorOperator) -> Self:
        """The same posterior, from another form of the same cross-covariance."""
        return self._at_rows_of(cross, {k: v for k, v in self.fields.items() if k.startswith("train_")})

    @classmethod
    def _at_rows_of(cls, cross: PriorOperator, training: dict[str, Any]) -> Self:
        fields = cross.fields | training | {"columns": cross.rows}
        if cross.is_mixed:
            # GPyTorch copies the training inputs for each batch of queries, and one copy serves.
            outputs = fields["column_outputs"]
            for axis in range(outputs.ndim - 1):
                first = outputs.narrow(axis, 0, 1)
                outputs = first if (outputs == first).all() else outputs
            fields |= {"train_outputs": outputs, "column_outputs": fields["row_outputs"]}
        return cls(**fields)

    def reading(self, readouts: Tensor) -> Self:
        """The posterior of other readouts (..., M or 1, m) of the state, at the same times."""
        count, known = self.shape[-1], self.fields["train_times"].shape[-1]
        table = self.fields["readout"].double().unsqueeze(-2) * self.fields.get("mixing", 1.0)
        outputs = table.shape[-2] + torch.arange(count, device=self.device) % readouts.shape[-2]
        return self._replace(
            readout=table.new_ones(table.shape[-1]),
            mixing=join_times(table.mT, readouts.mT).mT,
            row_outputs=outputs,
            column_outputs=outputs,
            train_outputs=self.fields.get("train_outputs", outputs.new_zeros(known)),
        )

    def mean(self) -> Tensor:
        """The posterior mean at `rows`, for a prior mean of zero."""
        if not self.shape[-2]:
            return self.rows.new_zeros(self.shape[:-1])
        chain, positions = self._smooth(self.rows)
        means = chain.means()
        with torch.no_grad():
            require_definite(chain.terms()[1])
        return read(self.readouts("row"), means.flatten(0, -3)[positions]).squeeze(-1).to(self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_smoothed": None}

    def _variances(self) -> Tensor:
        chain, positions = self._smooth(self.times)
        marginals, readouts = chain.marginals().flatten(0, -3), self.readouts("row")
        # Many rows may read one step, and each takes a copy of its matrix. Each part's gradient is a whole table.
        numbers = max(_DOUBLES_AT_ONCE, marginals.numel() * marginals.requires_grad)
        size = numbers // (self.batch_shape.numel() * marginals[0].numel()) + 1
        readouts = readouts.expand(*readouts.shape[:-2], positions.shape[-1], -1)
        parts = zip(readouts.split(size, -2), positions.split(size, -1), strict=True)
        return torch.cat([variance_of(own, marginals[at]) for own, at in parts], -1)

    def _chain_through(self, times: Tensor) -> tuple[Steps, Tensor | None]:
        chain, positions = self._smooth(times)
        smoothed = chain.covariances()
        gain, residual = smoothed.gain.flatten(0, -3), smoothed.definite_residual.flatten(0, -3)
        stop, order = (len(gain) - positions).sort()
        first = torch.nn.functional.pad(stop[..., :-1], (1, 0))
        transition, noise = compose_ranges((gain.flip(0), residual.flip(0)), first, stop)
        return DenseSteps(transition, noise.new_zeros(1, noise.shape[-1], 1), noise), order

    def _root(self, noise: Tensor) -> Tensor:
        try:
            return super()._root(noise)
        except ValueError:
            # Where some states fix others, as on a line through zero, a step's noise is rounding of either sign.
            variances, axes = torch.linalg.eigh(noise.detach())
            return super()._root((axes * variances.abs().unsqueeze(-2)) @ axes.mT + (noise - noise.detach()))

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        if not (other > 0).all():
            return super()._mul_constant(other)
        return self._scaled(other, "noise", "task_noise", "train_noise", "train_task_noise")

    def _with_noise(self, **noises: Tensor) -> Self:
        noisy = super()._with_noise(**noises)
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
        models = self._batch_of(*_TRAINING, *_PROCESS)
        models = (1,) * (len(batch) - len(models)) + models
        # Batches of queries to one model share its chain, so they cost N + B·M and not B·N.
        axes = sorted(range(len(batch)), key=lambda axis: models[axis] == 1)
        shape = (*batch, times.shape[-1])
        slots = torch.arange(math.prod(shape), device=self.device).view(shape)
        slots = slots.permute(*axes, -1).reshape(*models, -1)

        asked = pack(times.expand(shape).flatten()[slots], 1, slots.shape[-1] if self.is_mixed else 1)
        tasks = fields.get("train_tasks", 1)
        train = self._pack(fields["train_times"], tasks)
        merged, order = sort_times(join_times(train.times.double(), asked.times.double()))
        known, count = train.times.shape[-1], asked.times.shape[-1]
        noise = step_noise(train, tasks, fields["train_noise"], fields.get("train_task_noise"))
        sites = in_order(self._sites("train", train, fields["train_values"][..., None], noise), order, count)

        ranks = torch.arange(known + count, device=self.device) if order is None else invert(order)
        assert ranks is not None
        ranks = ranks[..., known:].expand(*models, -1)
        if asked.slots is not None:
            ranks = ranks.gather(-1, asked.slots // asked.width)
        flat = flat_positions(ranks, known + count)
        positions = flat.new_empty(slots.numel()).index_put((slots,), flat).view(shape)
        sites = SignedSites(*sites) if fields.get("train_is_signed") else sites
        return Chain(space.steps_since(self.start, merged), sites), positions
