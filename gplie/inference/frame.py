"""The one way from the prior's group to the user's, which differ under a decoupled prior."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..compiled.algebra import block
from ..groups import Group
from ..groups.formulas import Rows, Vector, multiply
from .geometry import bending, bracket, on_device
from .indexing import apply


@dataclass(frozen=True)
class Frame:
    """The group that the user `named`, and the prior's `own`: the same one, or its decoupled form."""

    named: Group
    own: Group

    @property
    def is_same(self) -> bool:
        return self.named == self.own

    def covariance(self, poses: Tensor, covariance: Tensor) -> Tensor:
        """That of δ, in the named group."""
        if self.is_same:
            return covariance
        change = self.named.from_decoupled(poses)
        return change @ covariance @ change.mT

    def carry(self, matrix: Tensor, early: Tensor, late: Tensor) -> Tensor:
        """In the prior's group, a named matrix that takes δ at the early poses to δ at the late ones."""
        if self.is_same:
            return matrix
        return torch.linalg.solve(self.named.from_decoupled(late), matrix @ self.named.from_decoupled(early))

    def design_formula(self, design: Rows, pose: Vector) -> Rows:
        """A design on the named group's δ, as one on the prior's."""
        return design if self.is_same else multiply(design, self.named.from_decoupled_formula(pose))

    def rates(self, poses: Tensor, rates: Sequence[Tensor]) -> list[Tensor]:
        """The body velocity, and its derivative if that is given too, in the named group."""
        if self.is_same or not rates:
            return list(rates)
        change = self.named.from_decoupled(poses)
        named = [apply(change, rate) for rate in rates]
        if len(named) > 1:
            named[1] = named[1] + apply(self._swing(named[0]), named[0])
        return named

    def convert(self, rows: Tensor, poses: Tensor, rates: Sequence[Tensor]) -> Tensor:
        """`rows` (…, r, k · dim) on the named δ and the changes of the rates, as rows on the prior's own."""
        if self.is_same:
            return rows
        change = self.named.from_decoupled(poses)
        nothing, grid = torch.zeros_like(change), [[change]]
        if rates:
            velocity = apply(change, rates[0])
            grid = [[change, nothing], [self._swing(velocity) @ change, change]]
        if len(rates) > 1:
            on_velocity = self._swing(velocity) - bracket(self.named, velocity) * self._translations(poses)
            on_pose = on_velocity @ grid[1][0] + self._swing(apply(change, rates[1])) @ change
            grid = [*([*row, nothing] for row in grid), [on_pose, on_velocity @ change, change]]
        return rows @ block(grid)

    def _swing(self, rate: Tensor) -> Tensor:
        """Turning the body by δ turns its view of a translation that is fixed in the world, by this times δ."""
        return bracket(self.named, rate * self._translations(rate))

    def _translations(self, like: Tensor) -> Tensor:
        return ~on_device(bending(self.named), like.device)
