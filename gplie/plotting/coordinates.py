"""Poses as numbers that a person can read off an axis, and uncertainty carried over to them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np
import torch

from ..groups import Group
from ..io.encoding import Encoding
from ..io.objects import as_array, tangent_names

_STEP = 1e-5


def one_series(group: Group, poses: Any) -> np.ndarray:
    values = as_array(poses)
    if values.ndim != 2 or values.shape[1] != group.width or np.isnan(values).any(1).all():
        raise ValueError(
            f"A plot takes one series of poses (N, {group.width}), not all NaN; got {values.shape}."
        )
    return values


def spread(group: Group, poses: np.ndarray, covariance: Any, place: Callable[[Any], Any]) -> np.ndarray:
    """The covariance (N, k, k) of `place(pose)`, to first order in a body-frame perturbation."""
    steps = _STEP * torch.eye(group.dim, dtype=torch.float64)
    moved = [as_array(place(group.retract(torch.tensor(poses), step).numpy())) for step in steps]
    jacobian = np.stack([(there - as_array(place(poses))) / _STEP for there in moved], -1)
    return jacobian @ as_array(covariance) @ jacobian.transpose(0, 2, 1)


class PlottedCoordinates:
    """Positions, and angles in degrees that are continuous along `path` (N, width), which has no NaN.

    A rotation of space takes the Euler sequence that stays farthest from gimbal lock on this path.
    """

    def __init__(self, group: Group, path: np.ndarray) -> None:
        self._parts: list[tuple[slice, Encoding | None]] = []
        self.labels: list[str] = []
        names, start = iter(tangent_names(group)), 0
        for factor in group.factors:
            scales = len(factor.scales)
            part, linear = slice(start, start + factor.width - scales), factor.angular.count(False) - scales
            labels = [next(names) for _ in range(factor.dim - scales)]
            rotation = "heading" if any(factor.angular) else ""
            if factor.quaternions:
                rotation = _best_sequence(path[:, part][:, linear:])
                turns = [f"turn {k + 1}, about {axis}" for k, axis in enumerate(rotation.lower())]
                labels[linear:] = ["yaw", "pitch", "roll"] if rotation == "ZYX" else turns
            self._parts.append((part, Encoding(linear, rotation, degrees=True)))
            self.labels += labels[:linear] + [f"{label} (°)" for label in labels[linear:]]
            start += factor.width
            if scales:
                self._parts.append((slice(part.stop, start), None))
                self.labels += [next(names) for _ in range(scales)]
        self.path = self(path)
        angular = list(group.angular)
        self.path[:, angular] = np.unwrap(self.path[:, angular], period=360, axis=0)

    def __call__(self, poses: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
        """Coordinates (N, dim), on the branch nearest to the coordinates `like`."""
        columns: list[np.ndarray] = []
        for part, encoding in self._parts:
            if encoding is None:
                columns.append(np.log(poses[:, part]))
                continue
            start, size = sum(column.shape[1] for column in columns), encoding.group.dim
            columns.append(
                encoding.encode(poses[:, part], None if like is None else like[:, start : start + size])
            )
        return np.concatenate(columns, 1)


def _best_sequence(quaternions: np.ndarray) -> str:
    sample = quaternions[:: 1 + len(quaternions) // 2000]

    def tilt(sequence: str) -> float:
        # ZYX is yaw, pitch and roll, and wins unless it comes near the lock.
        return max(np.abs(Encoding(0, sequence).encode(sample)[:, 1]).max(), 1.2)

    return min(map("".join, permutations("ZYX")), key=tilt)
