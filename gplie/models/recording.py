"""Everything that a model has observed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..groups import Group
from ..inference import Observations, Sensor
from ..likelihoods import LieLikelihood
from ..likelihoods.base import clean_poses
from .clock import Clock
from .series import Series, as_tensor


@dataclass(frozen=True)
class Recording:
    """One series for each sensor, on one clock, and a first guess at the poses of the first sensor's rows."""

    clock: Clock
    series: tuple[Series, ...] = ()
    initial_path: Tensor | None = None

    def with_first(self, series: Series, group: Group, initial_path: Any) -> Recording:
        is_missing = series.values.isnan().any(-1)
        is_empty = is_missing.all(-1)
        if is_empty.any():
            which = (
                f" in series {', '.join(map(str, is_empty.nonzero()[0].tolist()))}" if is_empty.ndim else ""
            )
            raise ValueError(f"There is no valid pose{which}: at least one row must be free of NaN.")
        if initial_path is not None:
            path, length = (
                as_tensor(initial_path, "initial_path").detach().to(series.values),
                is_missing.shape[-1],
            )
            if path.shape[-2:] != (length, group.width) or not (path.isfinite().all(-1) | is_missing).all():
                raise ValueError(
                    f"initial_path must be finite, of shape (..., {length}, {group.width}); got {tuple(path.shape)}."
                )
            initial_path = clean_poses(group, path).clone()
        return Recording(self.clock, (series, *self.series[1:]), initial_path)

    def extended(self, rows: Sequence[Series]) -> Recording:
        """With more poses for the first sensor, each its own first guess."""
        batch = torch.broadcast_shapes(*{series.times.shape[:-1] for series in (self.series[0], *rows)})
        parts = [series.flat(batch) for series in (self.series[0], *rows)]
        times, values = (torch.cat(field, 1) for field in zip(*parts, strict=True))
        first = Series(times.view(*batch, -1), values.view(*batch, *values.shape[1:]))
        guess = self.initial_path
        if guess is not None:
            guess = torch.cat([guess.expand(*batch, -1, -1), first.values[..., guess.shape[-2] :, :]], -2)
        return Recording(self.clock, (first, *self.series[1:]), guess)

    def to(self, device: torch.device) -> Recording:
        series = tuple(Series(*(tensor.to(device) for tensor in part)) for part in self.series)
        return Recording(
            self.clock, series, None if self.initial_path is None else self.initial_path.to(device)
        )

    def batch_shapes(self, arguments: Sequence[tuple[Tensor, ...]]) -> dict[str, torch.Size]:
        """Those of the readings and of each likelihood's site arguments, under names for an error."""
        shapes = {}
        for index, (part, own) in enumerate(zip(self.series, arguments, strict=True)):
            suffix, length = f" of sensor {index}" if index else "", part.times.shape[-1]
            shapes[f"observations{suffix}"] = part.times.shape[:-1]
            for rows in {argument.shape[-3] for argument in own} - {1, length}:
                raise ValueError(
                    f"The likelihood{suffix} has values for {rows} rows, and there are {length} times."
                )
            shapes[f"likelihood{suffix}"] = torch.Size(
                np.broadcast_shapes(*(argument.shape[:-3] for argument in own))
            )
        return shapes

    def sensors(
        self, batch: torch.Size, likelihoods: Sequence[LieLikelihood], arguments: Sequence[tuple[Tensor, ...]]
    ) -> list[Sensor]:
        return [
            Sensor(likelihood, part.flat(batch).values, tuple(_flatten(a.double(), batch, 3) for a in own))
            for likelihood, part, own in zip(likelihoods, self.series, arguments, strict=True)
        ]

    @torch.no_grad()
    def merge(self, group: Group, batch: torch.Size, sensors: Sequence[Sensor]) -> Observations:
        guess = None if self.initial_path is None else _flatten(self.initial_path, batch, 2)
        return Observations.merge(
            group, [part.flat(batch).times.detach() for part in self.series], sensors, guess
        )


def _flatten(tensor: Tensor, batch: torch.Size, event_axes: int) -> Tensor:
    event = tensor.shape[-event_axes:]
    return tensor.expand(*batch, *event).reshape(-1, *event)
