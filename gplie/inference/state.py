"""Where each named slot lies in the chain's state."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class State:
    """Layers of `dim` numbers, one for each tangent axis: the pose's error δ, the motion's, then each sensor's.

    One axis's share of every layer is its "local state". There the first entry is an increment, in place of δ.
    """

    dim: int
    #: The layers of the motion's kernel, and of each sensor's own process.
    motion: int
    sensors: tuple[int, ...] = ()

    @property
    def layers(self) -> int:
        return 1 + self.motion + sum(self.sensors)

    @property
    def size(self) -> int:
        return self.dim * self.layers

    def of_sensor(self, index: int) -> slice:
        """The layers of a sensor's own process."""
        first = 1 + self.motion + sum(self.sensors[:index])
        return slice(first, first + self.sensors[index])

    def pose(self, states: Tensor) -> Tensor:
        """δ (…, dim), from chain states (…, n)."""
        return states[..., : self.dim]

    def pose_block(self, covariances: Tensor) -> Tensor:
        return covariances[..., : self.dim, : self.dim]

    def without_pose(self, states: Tensor) -> Tensor:
        """The same states with δ = 0, as they are once the reference has moved by δ."""
        return torch.nn.functional.pad(states[..., self.dim :], (self.dim, 0))

    def motion_alone(self, states: Tensor) -> Tensor:
        """The same states with zeros in all but the motion's slot."""
        end = self.dim * (1 + self.motion)
        return torch.nn.functional.pad(states[..., self.dim : end], (self.dim, self.size - end))

    def local(self, states: Tensor, increment: Tensor | None = None) -> Tensor:
        """The local states (…, dim, layers) of chain states (…, n), with the given increment or none."""
        blocks = states.unflatten(-1, (-1, self.dim)).mT
        first = torch.zeros_like(blocks[..., 0]) if increment is None else increment
        return torch.cat([first.unsqueeze(-1), blocks[..., 1:]], -1)

    def rows(self, weights: Tensor) -> Tensor:
        """The matrix (…, dim, n) that applies each axis's weights (…, dim, layers) to its local state."""
        return torch.diag_embed(weights.mT).movedim(-3, -2).flatten(-2)
