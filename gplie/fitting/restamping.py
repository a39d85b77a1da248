"""Lets the poses decide between their stamps and an even clock."""

from __future__ import annotations

import numpy as np

from .even_clock import EvenClock, even_clocks
from .raw_rows import RawRows, off_line

# The rows on each side over which the velocity is taken.
_BASELINE = 4
_FEWEST_ROWS = 24
# Steps that differ by less than this part of one are even already.
_EVEN = 1e-3
# Jitter can swap neighbours, by up to this many steps. Rows further out of order were shuffled.
_MOST_SWAP = 3
# Stamps are replaced only on this many standard errors of evidence, and if they add this share to the roughness.
_PLAIN, _WORTH_IT = 4.0, 0.05
# The share of the rows that may be wild, and whose say is therefore capped.
_WILD = 0.05
_MOST_ROUGHER = 4.0


def restamp(rows: RawRows, stamps: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, EvenClock] | None:
    """The rows that get new times, and those, if the poses were plainly sampled evenly.

    `index` has the user's rows that took a tick of the clock, with or without a pose, and `stamps` all times.
    """
    if len(rows) < _FEWEST_ROWS:
        return None
    steps = np.diff(stamps[index])
    if steps.min() < -_MOST_SWAP * steps.mean() or steps.mean() <= 0:
        index = index[np.argsort(stamps[index], kind="stable")]
        steps = np.diff(stamps[index])
    if np.ptp(steps) <= _EVEN * steps.mean():
        return None
    place = np.zeros(len(stamps), int)
    place[index] = np.arange(len(index))
    if (np.diff(place[rows.index]) < 0).any():
        rows = rows[np.argsort(place[rows.index])]
    best, least = None, np.inf
    for clock in even_clocks(stamps[index]):
        if np.abs(np.diff(clock.times) - steps).max() > _EVEN * clock.period:
            roughness = _roughness_on(clock.times[place[rows.index]], rows)
            if roughness < least:
                best, least = (index, clock), roughness
    return best


def _roughness_on(even: np.ndarray, rows: RawRows) -> float:
    """The logarithm of the poses' roughness on the even clock. Infinite unless they plainly prefer it to their stamps.

    If a stamp is right, its pose misses the line through its neighbours on the even clock by as far as the body
    travels in the stamp's own miss. If it is wrong, the two misses are unrelated.
    """
    path = np.cumsum(np.pad(rows.moves, ((1, 0), (0, 0))), 0)
    inner = np.arange(_BASELINE + 1, len(rows) - _BASELINE - 1)
    inner = inner[(even[inner + 1] > even[inner]) & (even[inner] > even[inner - 1])]
    if len(inner) < _FEWEST_ROWS / 2:
        return np.inf
    weight = ((even[inner] - even[inner - 1]) / (even[inner + 1] - even[inner - 1]))[:, None]

    def miss(values: np.ndarray) -> np.ndarray:
        return values[inner] - (1 - weight) * values[inner - 1] - weight * values[inner + 1]

    def velocity(start: np.ndarray) -> np.ndarray:
        elapsed = np.maximum(even[start + _BASELINE] - even[start], even[inner + 1] - even[inner])
        return (path[start + _BASELINE] - path[start]) / elapsed[:, None]

    misses, lateness = miss(path), miss((rows.times - even)[:, None])
    # An exact path has no noise to measure its misses by.
    scale = np.abs(misses).mean(0) + _EVEN * np.abs(rows.moves).mean(0) + 1e-9 * np.abs(rows.moves).max()
    if not scale.all():
        return np.inf
    # The two sides share no noise, so their product has none in it.
    before, after = (lateness * velocity(start) / scale for start in (inner - _BASELINE - 1, inner + 1))
    misses = misses / scale
    roughness, added = np.square(misses).sum(1), (before * after).sum(1)
    gain = _capped(added - (misses * (before + after)).sum(1), lateness)
    is_late = np.square(lateness[:, 0]) > np.square(lateness).mean()
    on_even, on_stamps = (
        np.square(off_line(times, rows.moves)[inner - 1] / scale).sum(1) for times in (even, rows.times)
    )
    is_plain = (
        gain.mean() > _PLAIN * gain.std() / len(gain) ** 0.5
        and gain.mean() > _WORTH_IT * _capped(roughness, lateness).mean()
        # A motion too quick or too rough for its rows has no velocity to judge by.
        and _capped(on_stamps - on_even, lateness).mean() > 0
        # Bursts of readings with true pauses between them are smooth within, and break at their ends.
        and (
            is_late.all()
            or np.median(roughness[is_late]) <= _MOST_ROUGHER * np.median(roughness[~is_late]) + 1
        )
    )
    return float(np.log(scale).sum()) if is_plain else np.inf


def _capped(values: np.ndarray, lateness: np.ndarray) -> np.ndarray:
    """Limited to what is usual among the rows whose stamps are in question."""
    most = np.quantile(np.abs(values[np.abs(lateness[:, 0]) >= np.abs(lateness).mean()]), 1 - _WILD)
    return values.clip(-most, most)
