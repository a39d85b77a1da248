"""What the laws of paths share."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..groups import Group
from ..kernels.base import require_state_space
from ..statespace import StateSpace
from .element import GroupDistribution


class PathDistribution(GroupDistribution):
    """A law of paths (..., N, width). Samples begin at `start`, and a density is given the first pose."""

    def __init__(
        self, group: Group, length: int, start: Any, placed: dict[str, Any], **batches: tuple[int, ...]
    ) -> None:
        self.start = None
        if start is not None:
            self.start = checks.finite(
                "start", checks.elements("start", group, start, device=placed["device"])
            )
            batches["start"] = self.start.shape[:-1]
        super().__init__(group, checks.broadcast(**batches), (length, group.width), placed)


class Increments(StateSpace):
    """A process in increment form whose first state is the last step's increment, not their sum."""

    @classmethod
    def of(cls, space: StateSpace) -> Increments:
        increments = space.increments()
        return cls(*(getattr(increments, field.name) for field in fields(increments)))

    def discretise(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        transition, noise = super().discretise(steps)
        return torch.nn.functional.pad(transition[..., 1:], (1, 0)), noise


def kernel_batch(group: Group, kernel: Any) -> torch.Size:
    """The kernel's batch shape without its last axis, which is the tangent axis."""
    shape = require_state_space(kernel).batch_shape
    if shape and shape[-1] not in (1, group.dim):
        raise ValueError(
            f"The last batch axis of kernel is the tangent axis, so on {group} it must be 1 or {group.dim}; "
            f"got batch_shape={tuple(shape)}."
        )
    return shape[:-1]
