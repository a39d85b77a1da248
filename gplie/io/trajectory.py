"""What the readers return and the writers take."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..groups import Group
from .stamps import Stamps


def as_array(values: Any) -> np.ndarray:
    """Float64 NumPy from an array or a tensor on any device."""
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values, dtype=np.float64)


def own_rows(values: Any, owners: np.ndarray | None, axis: int) -> np.ndarray:
    """From a batch whose times are on `axis`, each row's values for the body that owns the row."""
    values = as_array(values)
    return values if owners is None or values.ndim == -axis else values[owners, np.arange(len(owners))]


@dataclass(frozen=True, eq=False)
class Source:
    """Where a trajectory came from. Each format adds what its writer needs to give the same file back."""

    format: str
    files: tuple[Path, ...]
    stamps: Stamps

    def has_rows(self, stamps: Stamps) -> bool:
        return stamps.are_corrected or self.has_times(stamps.seconds)

    def has_times(self, seconds: np.ndarray) -> bool:
        return np.array_equal(self.stamps.seconds, seconds)

    def nearest_rows(self, seconds: np.ndarray, usable: np.ndarray | None = None) -> np.ndarray:
        """For each time, the row of the file that is closest to it."""
        if self.has_times(seconds) and (usable is None or usable.all()):
            return np.arange(len(seconds))
        own = self.stamps.seconds
        rows = np.arange(len(own))
        rows = rows[usable] if usable is not None and usable.any() else rows
        rows = rows[np.argsort(own[rows], kind="stable")]
        return rows[np.searchsorted((own[rows[1:]] + own[rows[:-1]]) / 2, seconds)]


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Poses over time. `dataclasses.replace` gives it new ones, and keeps its file's layout for writing.

    Attributes:
        times: float64 seconds (N,), in the order of the file.
        poses: Elements (N, width) of `group`, NaN where missing. Several bodies, or a
            skeleton's joints, are a batch (bodies, N, width).
        covariance: Body-frame covariances (N, dim, dim), if the file has them.
        names: The names of a batch's bodies or joints.
        translations: The positions (joints that move, N, 3) of a skeleton's joints that have them.
    """

    times: Tensor
    poses: Tensor
    group: Group
    covariance: Tensor | None = None
    names: tuple[str, ...] = ()
    translations: Trajectory | None = None
    stamps: Stamps | None = field(default=None, repr=False)
    source: Source | None = field(default=None, repr=False)

    def exact_stamps(self) -> Stamps:
        """The stamps as they were read, unless the times have changed since."""
        seconds = self.times.detach().cpu().double().numpy()
        if self.stamps is not None and np.array_equal(self.stamps.seconds, seconds):
            return self.stamps
        return Stamps.from_seconds(seconds)
