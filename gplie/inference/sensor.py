"""One sensor's times and readings, with the likelihood that ties them to the path."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .indexing import flatten_batch, take
from .sites import BodyState, PoseNoise, Site


@dataclass(frozen=True)
class Sensor:
    """Seconds (..., N) and readings (..., N, width), checked and in float64. A missing row is all NaN.

    In a `Problem` they have one batch axis, and `batch` is the shape that it stands for.
    """

    times: Tensor
    readings: Tensor
    likelihood: Any
    #: A first guess (..., N, group.width) at the pose of each row, in place of the likelihood's own.
    initial_path: Tensor | None = None
    batch: torch.Size = torch.Size()
    #: The likelihood's present values, if it is a law of poses that inference can compile.
    noise: PoseNoise | None = None
    #: For a fit: the variance (..., dim) that the readings' rounding adds, and so the least noise to learn.
    least_noise: Tensor | None = None

    @property
    def is_present(self) -> Tensor:
        return ~self.readings.isnan().all(-1)

    def flat(self, batch: torch.Size, noise: PoseNoise | None) -> Sensor:
        return Sensor(
            flatten_batch(self.times, batch, 1),
            flatten_batch(self.readings, batch, 2),
            self.likelihood,
            None if self.initial_path is None else flatten_batch(self.initial_path, batch, 2),
            batch,
            noise and noise.map(lambda matrices: flatten_batch(matrices.double(), batch, 3)),
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> Sensor:
        """With `function` applied to each tensor."""
        return replace(
            self,
            times=function(self.times),
            readings=function(self.readings),
            initial_path=None if self.initial_path is None else function(self.initial_path),
            noise=self.noise and self.noise.map(function),
        )

    def rows(self, index: Tensor) -> Sensor:
        """The rows (B, M). A value that serves all rows stays one."""
        return self.map(lambda part: part if part.shape[1] < self.times.shape[1] else take(part, index))

    def tensors(self) -> list[Tensor]:
        """Those that a gradient can reach, if the likelihood is all in `noise`."""
        law = [part for part in self.noise or () if isinstance(part, Tensor)]
        return [self.times, self.readings, *law]

    def site(self, poses: Tensor, rate: Callable[[int], Tensor]) -> Site:
        """The likelihood's site at each row, from the body there.

        It sees its rows in the order and the batch shape that the user gave, so any tensor of its own lines up.
        """

        def shaped(flat: Tensor) -> Tensor:
            return flat.view(*self.batch, *flat.shape[1:])

        # A missing row must not put NaN into a gradient, so another stands in for it.
        is_present = self.is_present
        stand_in = take(self.readings, is_present.byte().argmax(1, keepdim=True)).detach()
        stand_in = stand_in.masked_fill(~is_present.any(1)[:, None, None], 1.0)
        readings = torch.where(is_present.unsqueeze(-1), self.readings, stand_in)
        body = BodyState(shaped(poses), lambda order: shaped(rate(order)))
        site = self.likelihood.linearise(body, shaped(readings))
        shape = torch.Size([*self.batch, poses.shape[1]])
        try:
            fields = [
                field.double().expand(*shape, *field.shape[field.ndim - event :])
                for field, event in zip(site, (2, 1, 2, 0), strict=True)
            ]
        except RuntimeError:
            raise ValueError(
                f"{type(self.likelihood).__name__} gave results of shape {tuple(site.value.shape)} for readings of "
                f"shape {(*shape, readings.shape[-1])}. If its parameters have batch axes, set its batch_shape."
            ) from None
        return Site(*(field.reshape(*poses.shape[:2], *field.shape[len(shape) :]) for field in fields))
