"""Finds the rows in which a logger or a frozen tracker repeats an old reading under a new stamp."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .copies import FEWEST_TIMES
from .raw_rows import RawRows

# A repeat that rounding gives less often than this is no accident.
_UNLIKELY = 1e-4
# A logger has a habit of repeating if it does so for this share of the readings, beyond any accidents.
_HABIT = 0.1
# A jump is this many times as fast as the steps that follow it. A pause of up to this many readings is brief.
_JUMP = 3
# Enough steps, or runs, to say what is usual.
_SEVERAL = 8


def held_rows(rows: RawRows, resolution: np.ndarray) -> np.ndarray:
    """Marks the rows (n,) that are no new reading. `resolution` (dim,) is the step of any rounding, or zero."""
    runs = rows.runs
    if not FEWEST_TIMES <= len(runs.first) < len(rows):
        return np.zeros(len(rows), bool)
    chance = _chance_of_a_repeat(rows, resolution)
    is_moving = chance < 0.5
    surplus = (runs.length[is_moving] > 1).sum() - 2 * chance[is_moving].sum()
    has_habit = surplus > max(_HABIT * is_moving.sum(), FEWEST_TIMES)
    usual = np.quantile(runs.length, 0.5, method="lower") if has_habit else 1
    is_held = has_habit & is_moving & (runs.length <= _JUMP * usual)
    is_held |= (chance ** (runs.length - 1) < _UNLIKELY) & _catches_up(rows, runs.length / usual)
    # A value that comes back after a wild pose was being read all along.
    values = rows.poses[runs.first]
    comes_back = (values[2:] == values[:-2]).all(1)
    is_held &= ~(np.r_[comes_back, False, False] | np.r_[False, False, comes_back])
    return runs.by_row(is_held) & (runs.place > 0)


def _chance_of_a_repeat(rows: RawRows, resolution: np.ndarray) -> np.ndarray:
    """For each run, about how often a body that moves as it does there stays within one step of the rounding."""
    moves, is_known = np.abs(rows.moves[rows.runs.exits]), resolution > 0
    others = np.linalg.norm(moves[:, ~is_known], axis=1)
    if is_known.any() and others.any():
        # A quaternion hides its digits, but has about as many as the position beside it.
        finest = min(2 * resolution[is_known].min(), others[others > 0].min())
        resolution = np.where(is_known, resolution, finest)
    moves = np.pad(moves, ((1, 1), (0, 0)), "edge")
    size = np.maximum(moves[1:], moves[:-1])
    return np.divide(resolution, size, out=np.ones_like(size), where=size > resolution).prod(1)


def _catches_up(rows: RawRows, readings: np.ndarray) -> np.ndarray:
    """After a freeze as long as this many `readings`, the pose jumps. After a rest it sets off."""
    moves, steps = rows.moves[rows.runs.exits], np.diff(rows.times)
    scale = np.abs(moves).mean(0)
    for axes in (np.array(rows.group.angular), ~np.array(rows.group.angular)):
        scale[axes] = scale[axes].sum() or 1.0
    # A step across a gap is long without being fast.
    velocity = moves / scale / np.maximum(steps[rows.runs.exits], steps.mean())[:, None]
    following = sliding_window_view(np.pad(velocity, ((0, _SEVERAL), (0, 0)), "reflect")[1:], _SEVERAL, 0)
    is_jump = np.square(velocity).sum(1) > _JUMP**2 * np.square(following).sum(1).mean(1)
    # The jump after a brief freeze is small, but it is just what a steady body has covered meanwhile.
    steady = (np.pad(velocity, ((1, 0), (0, 0)))[:-1] + following[..., 0]) / 2
    missed = (readings[:-1, None] - 1) * steady
    scatter = np.linalg.norm(following[..., 0] - steady, axis=1) + np.linalg.norm(
        velocity - steady - missed, axis=1
    )
    return np.r_[is_jump | (scatter < np.linalg.norm(missed, axis=1) * 2 / _JUMP), False]
