"""One series' poses as they were logged, and the runs in which they stay the same."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ..groups import Group


class Runs(NamedTuple):
    """Stretches of rows with one value. A row that differs from both neighbours is a run of one."""

    first: np.ndarray
    length: np.ndarray

    @classmethod
    def between(cls, is_change: np.ndarray) -> Runs:
        """From the steps (n - 1,) at which the value changes."""
        first = np.flatnonzero(np.r_[True, is_change])
        return cls(first, np.diff(first, append=len(is_change) + 1))

    @property
    def exits(self) -> np.ndarray:
        """The step that ends each run but the last."""
        return self.first[1:] - 1

    @property
    def place(self) -> np.ndarray:
        """Each row's place in its run."""
        return np.arange(self.length.sum()) - self.by_row(self.first)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.length)


def off_line(times: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """How far each inner row is from the line through its neighbours (n - 2, dim), given the moves (n - 1, dim).

    It is scaled so that white noise keeps its size, however uneven the times (n,).
    """
    span = times[2:] - times[:-2]
    share = np.divide(np.diff(times)[:-1], span, out=np.full_like(span, 0.5), where=span != 0)[:, None]
    return ((1 - share) * moves[:-1] - share * moves[1:]) / np.sqrt(1 + share**2 + (1 - share) ** 2)


@dataclass(frozen=True)
class RawRows:
    """Valid poses (n, width) at times (n,). `index` has their numbers among the user's rows."""

    group: Group
    index: np.ndarray
    times: np.ndarray
    poses: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: np.ndarray) -> RawRows:
        return RawRows(self.group, self.index[rows], self.times[rows], self.poses[rows])

    @cached_property
    def is_change(self) -> np.ndarray:
        return (self.poses[1:] != self.poses[:-1]).any(1)

    @cached_property
    def runs(self) -> Runs:
        return Runs.between(self.is_change)

    @cached_property
    def moves(self) -> np.ndarray:
        """The steps (n - 1, dim). Positions are along the world's axes, on which they were written."""
        poses = torch.from_numpy(self.poses)
        return self.group.decoupled.difference(poses[:-1], poses[1:]).numpy() * self.is_change[:, None]
