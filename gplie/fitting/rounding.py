"""Finds the step to which readings were rounded, and what a value that dwells on one step says."""

from __future__ import annotations

import numpy as np
import torch
from scipy.ndimage import maximum_filter1d, median_filter, minimum_filter1d

from ..groups import Group
from .copies import FEWEST_TIMES
from .raw_rows import RawRows, Runs, off_line

_FEWEST_CHANGES, _ENOUGH_CHANGES = 8, 2000
# Moves are on a grid if this share of them are this near it, in steps. Wrapping an angle can put one off it.
_NEARLY_ALL, _NEAR = 0.97, 0.05
# Beyond this many steps, an error in the step's own size would add up. If few moves are less, it is negligible.
_MOST_STEPS, _SMALL_SHARE = 20, 0.1
# Anything below this part of a move is the rounding of arithmetic.
_EXACT = 1e-9
# The sum of the squared weights of a fourth difference.
_FOURTH_DIFFERENCE = 70
# Where this share of the rows flicker, the noise is large enough to make the rounding's errors independent.
_DITHERED, _LONGEST_FLICKER = 0.12, 501
# A dtype's rounding matters above these parts of a typical move and of the noise.
_OF_A_MOVE, _OF_THE_NOISE = 1e-3, 0.1


def resolution_of(rows: RawRows) -> np.ndarray:
    """The step (dim,) of each of `rows.moves`' axes, or zero where no rounding shows."""
    steps = np.zeros(rows.group.dim)
    for axes, _, is_plain in _factors(rows.group):
        moves = rows.moves[:, axes]
        steps[axes] = [_grid_step(rows.times, own) for own in moves.T] if is_plain else _least_turn(moves)
    return steps


def dtype_resolution(rows: RawRows, dtype: torch.dtype) -> np.ndarray:
    """The step (dim,) of coordinates so far from zero that the dtype is too coarse for their motion, or zero."""
    steps = np.zeros(rows.group.dim)
    for axes, columns, is_plain in _factors(rows.group) if dtype != torch.float64 else ():
        if is_plain:
            exponent = np.frexp(np.abs(rows.poses[:, columns]).max(0))[1]
            own, moves = np.ldexp(torch.finfo(dtype).eps, exponent - 1), rows.moves[:, axes]
            noise = np.abs(np.diff(moves, axis=0)).mean(0) / 2
            matters = (own > _OF_A_MOVE * np.abs(moves).mean(0).max()) & (own > _OF_THE_NOISE * noise)
            steps[axes] = own * matters * moves.any(0)
    return steps


def rounding_variance(rows: RawRows, resolution: np.ndarray) -> np.ndarray:
    """What it adds (dim,) to a pose in the body frame, on average over the series."""
    poses = torch.from_numpy(rows.poses[:: len(rows) // _ENOUGH_CHANGES + 1, None])
    moved = rows.group.decoupled.retract(poses, torch.from_numpy(np.diag(resolution / 12**0.5)))
    return rows.group.difference(poses, moved).square().sum(1).mean(0).numpy()


def without_stairs(rows: RawRows, resolution: np.ndarray) -> np.ndarray:
    """The poses, with each coordinate that dwells moved within its step towards the moments that it changes.

    At such a moment it is known exactly: it is halfway between the two values. A fit to the stairs themselves
    would take them for motion.
    """
    shifts = np.zeros((len(rows), rows.group.dim))
    for axes, _, is_plain in _factors(rows.group):
        for axis in np.arange(rows.group.dim)[axes][(resolution[axes] > 0) & is_plain]:
            levels = np.cumsum(np.r_[0, np.rint(rows.moves[:, axis] / resolution[axis])])
            steady = _without_flicker(levels)
            shifts[:, axis] = resolution[axis] * (steady - levels + _place_in_step(np.diff(steady)))
    poses, is_moved = rows.poses.copy(), shifts.any(1)
    if is_moved.any():
        poses[is_moved] = rows.group.decoupled.retract(
            torch.from_numpy(poses[is_moved]), torch.from_numpy(shifts[is_moved])
        ).numpy()
    return poses


def dwelling_rows(rows: RawRows, resolution: np.ndarray) -> np.ndarray:
    """Marks the rows (n,) that only repeat their neighbours' rounding error, which would seem to average out.

    About one row is left for the time in which the body usually travels a step, so a rest does not become a gap.
    """
    runs, is_rounded = rows.runs, resolution > 0
    if not (is_rounded.any() and FEWEST_TIMES <= len(runs.first) < len(rows)):
        return np.zeros(len(rows), bool)
    spacing = min(map(_rows_a_step, (rows.moves[:, is_rounded] / resolution[is_rounded]).T))
    share = runs.by_row(np.clip(np.rint(runs.length / spacing), 1, runs.length) / runs.length)
    place, length = runs.place, runs.by_row(runs.length)
    is_kept = np.floor((place + 1) * share + 0.5) > np.floor(place * share + 0.5)
    # The end of a dwell beside far quicker changes says when the body stopped or set off.
    neighbours = np.pad(runs.length, 1)
    is_kept |= (place == 0) & (4 * runs.by_row(neighbours[:-2]) < length)
    is_kept |= (place == length - 1) & (4 * runs.by_row(neighbours[2:]) < length)
    return ~is_kept


def _factors(group: Group) -> list[tuple[slice, slice, bool]]:
    """Each factor's tangent axes and columns, and whether those are the same plain numbers."""
    factors, axis, column = [], 0, 0
    for own in group.decoupled.factors:
        is_plain = own.is_abelian and own.dim == own.width and not own.scales
        factors.append((slice(axis, axis + own.dim), slice(column, column + own.width), is_plain))
        axis, column = axis + own.dim, column + own.width
    return factors


def _grid_step(times: np.ndarray, moves: np.ndarray) -> float:
    """The largest step of which one coordinate's moves are whole multiples."""
    changes = moves[moves != 0]
    if len(changes) < _FEWEST_CHANGES:
        return 0.0
    # A fast body never moves by a single step, but its moves differ by one.
    every = len(changes) // _ENOUGH_CHANGES + 1
    sizes = np.sort(np.abs(np.r_[changes[::every], np.diff(changes)[::every]]))
    starts = np.flatnonzero(sizes > 1.5 * np.r_[0, sizes[:-1]])
    ends = np.searchsorted(sizes, (1 + _NEAR) * sizes[starts])
    for start, end in zip(starts[::-1], ends[::-1], strict=True):
        if end - start < FEWEST_TIMES or sizes[start] < _EXACT * sizes[-1]:
            continue
        step = sizes[start:end].mean()
        counts = sizes[start : np.searchsorted(sizes, _MOST_STEPS * step)] / step
        if (
            len(counts) >= max(_FEWEST_CHANGES, _SMALL_SHARE * len(sizes))
            and (np.abs(counts - np.rint(counts)) < _NEAR).mean() >= _NEARLY_ALL
            and (np.abs(changes) > step / 2).mean() >= _NEARLY_ALL
        ):
            return float(step) * _is_ragged(times, moves / step)
    return 0.0


def _is_ragged(times: np.ndarray, moves: np.ndarray) -> bool:
    """Whether moves, in steps, show a good part of the noise of rounding. Exact steady motion is on a grid too.

    It is smooth from row to row if its stamps are wrong, and in time if they are uneven.
    """
    misses = np.diff(moves, 3) / _FOURTH_DIFFERENCE**0.5, off_line(times, moves[:, None])
    return all(np.square(own).clip(max=0.25).sum() > np.count_nonzero(moves) / 12 / 4 for own in misses)


def _least_turn(moves: np.ndarray) -> float:
    """The step of rotations, whose grid is lost in a quaternion: dwells of any length all end in the least turn."""
    angles = np.linalg.norm(moves, axis=1)
    runs = Runs.between(angles > _EXACT)
    length, exits = runs.length[:-1], angles[runs.exits]
    if (length > 1).sum() < _FEWEST_CHANGES:
        return 0.0
    short, long = np.quantile(length[length > 1], [0.1, 0.9])
    step = np.median(exits[length > 1])
    # A logger's repeats are all about as long.
    return float(step) * (long > short + 1 and step < 1.5 * np.quantile(exits, 0.1))


def _place_in_step(moves: np.ndarray) -> np.ndarray:
    """Where each row (n,) lies within its step, from -½ to ½, given the moves (n - 1,) in whole steps."""
    runs = Runs.between(moves != 0)
    crossing = np.pad(moves[runs.exits] * (np.abs(moves[runs.exits]) == 1), 1)
    neighbours, place = np.pad(runs.length, 1, "edge"), runs.place + 0.5

    def near_the_edge(distance: np.ndarray, beyond: np.ndarray) -> np.ndarray:
        # It passes the edge about as fast as it crossed the step beyond, and may then rest anywhere.
        return (0.5 - distance / runs.by_row(np.minimum(runs.length, 2 * beyond - 1))).clip(min=0)

    entering = runs.by_row(crossing[:-1]) * near_the_edge(place, neighbours[:-2])
    leaving = runs.by_row(crossing[1:]) * near_the_edge(runs.by_row(runs.length) - place, neighbours[2:])
    return leaving - entering


def _without_flicker(levels: np.ndarray) -> np.ndarray:
    """A little noise makes a slow value flicker as it passes from one step to the next. This leaves one change."""
    window = min(int(_rows_a_step(np.diff(levels))), _LONGEST_FLICKER) | 1
    is_slow = maximum_filter1d(levels, window) - minimum_filter1d(levels, window) <= 2
    steady = np.where(is_slow, median_filter(levels, window, mode="nearest"), levels)
    return steady if (steady != levels).mean() < _DITHERED else levels


def _rows_a_step(moves: np.ndarray) -> float:
    """How long a coordinate usually takes to travel a step, leaving out any flicker to and fro."""
    changes = moves[np.abs(moves) > 0.5]
    travel = (np.abs(changes[1:]) - (changes[1:] * changes[:-1] < 0)).clip(min=0).sum()
    return float(len(moves) / max(travel, _FEWEST_CHANGES))
