"""Judges stamps and labels by the poses: put in order, the rows of one body make one continuous path."""

from __future__ import annotations

import numpy as np
import torch

from ..groups import Group
from .table import Where

# Swapping two neighbours makes the steps around them at most this many times as long.
_ZIGZAG = 3
# With fewer rows to a stamp, they are repeated readings.
ROWS_TO_A_COARSE_STAMP = 3
_FEWEST_COARSE_STAMPS = 5


def check_stamps(seconds: np.ndarray, poses: np.ndarray, group: Group, where: Where) -> None:
    """Refuses stamps that contradict the poses (..., N, width). Shuffled rows of one path pass."""
    if (np.diff(seconds) > 0).all():
        return
    for path in poses.reshape(-1, *poses.shape[-2:]):
        rows = np.flatnonzero(~np.isnan(path).any(1))
        _check_order(rows, seconds, path, group, where)
        _check_resolution(rows, seconds, path, group, where)


def separates_bodies(labels: np.ndarray, seconds: np.ndarray, poses: np.ndarray, group: Group) -> bool:
    """Whether rows with different labels (integers) are different bodies, and not stretches of one path."""
    rows = np.flatnonzero(~np.isnan(poses).any(1))
    together = rows[np.argsort(seconds[rows], kind="stable")]
    apart = together[np.argsort(labels[together], kind="stable")]
    changes, stays = np.diff(labels[together]) != 0, np.diff(labels[apart]) == 0
    if not changes.any() or 2 * stays.sum() < len(rows):
        return False
    if 2 * (np.diff(seconds[together])[changes] == 0).sum() > max(changes.sum(), len(rows) / 2):
        return True
    across = _distances(group, poses, together[:-1][changes], together[1:][changes]).mean(0)
    return bool(
        (across > _ZIGZAG * _distances(group, poses, apart[:-1][stays], apart[1:][stays]).mean(0)).any()
    )


def _check_order(rows: np.ndarray, seconds: np.ndarray, path: np.ndarray, group: Group, where: Where) -> None:
    """Sorting by a clock that stepped back blends two stretches, and so makes the path longer."""
    steps = np.diff(seconds[rows])
    if not (steps < 0).any():
        return
    order = np.argsort(seconds[rows], kind="stable")
    is_new = np.abs(np.diff(order)) != 1
    is_lost = np.abs(np.diff(np.argsort(order))) != 1
    as_written = _distances(group, path, rows[:-1], rows[1:])
    gained = _distances(group, path, rows[order[:-1][is_new]], rows[order[1:][is_new]]).sum(0)
    lost = np.maximum(as_written[is_lost].sum(0), is_lost.sum() * as_written.mean(0))
    if (gained > _ZIGZAG * lost * (1 + 1e-9)).any():
        raise ValueError(
            f"{where(int(rows[steps.argmin() + 1]))}: the clock steps back by {-steps.min():.6g} s, and in the "
            "order of their stamps the poses do not make one path. Split the recording here, or mend the stamps."
        )


def _check_resolution(
    rows: np.ndarray, seconds: np.ndarray, path: np.ndarray, group: Group, where: Where
) -> None:
    """A body that travels while its stamp stands still has stamps that were rounded."""
    stands = np.diff(seconds[rows]) == 0
    starts = np.flatnonzero(np.r_[True, ~stands])
    if not _FEWEST_COARSE_STAMPS <= len(starts) <= len(rows) / ROWS_TO_A_COARSE_STAMP:
        return
    travel = _distances(group, path, rows[starts], rows[np.r_[starts[1:], len(rows)] - 1]).mean(0)
    if (travel > _ZIGZAG * _distances(group, path, rows[:-1][stands], rows[1:][stands]).mean(0)).any():
        raise ValueError(
            f"{where(int(rows[stands.argmax() + 1]))}: about {len(rows) / len(starts):.0f} poses share each stamp "
            "while the body moves, so the stamps have lost digits. Export them in full, or give --input-rate HZ."
        )


def _distances(group: Group, poses: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Lengths and angles (n, 2) between pairs of rows. They have no common unit, so each is judged alone."""
    steps = group.decoupled.difference(
        torch.from_numpy(poses[first]), torch.from_numpy(poses[second])
    ).numpy()
    angular = np.array(group.angular)
    return np.stack([np.linalg.norm(steps[:, axes], axis=1) for axes in (~angular, angular)], 1)
