"""The even clock that stamps would be on, if they were late by chance or came in packets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import maximum_filter1d, uniform_filter1d

#: With fewer rows to an arrival, stamps are said to jitter.
PACKET = 1.5
_FEWEST_PACKETS = 8
# A step that is too long by this many periods may have lost a frame. But where a logger polls its sensor, a
# packet with a row less has lost none, and only the poses can tell the two apart.
_SLACKS = (0.5, 1.5)
# Rows of one packet are closer than this part of the mean step, taken over this many rows.
_TOGETHER, _LONGEST_PACKET = 0.25, 256
# The stamps on each side of a long step that say whether the rows caught up again, or frames were lost.
_WITNESSES = 8
# Two clocks drift apart, so their difference is smoothed over the most of these many stamps that it allows.
_WINDOWS = (2187, 729, 243, 81, 27, 9)
_SURE = 3.0
# In periods.
_NEGLIGIBLE = 0.01
_DEVIATIONS_A_MEDIAN = 1.48


class EvenClock(NamedTuple):
    times: np.ndarray
    period: float
    #: The mean number of rows that arrive together.
    packet: float


def even_clocks(stamps: np.ndarray) -> list[EvenClock]:
    """Those that suit stamps (n,) in the order of their readings. Lost frames and pauses keep their places.

    The last row of a packet waited least, so a clock goes through those.
    """
    span = min(_LONGEST_PACKET, len(stamps) // 3)
    mean_step = np.median(stamps[span:] - stamps[:-span]) / span
    is_last = np.r_[np.abs(np.diff(stamps)) > _TOGETHER * mean_step, True]
    last, packet = np.flatnonzero(is_last), np.cumsum(is_last) - is_last
    if len(last) < _FEWEST_PACKETS:
        return []
    size, clocks = len(stamps) / len(last), []
    if size >= PACKET:
        is_whole = ~_is_cut_short(last, stamps[last])
        last, packet = last[is_whole], (np.cumsum(is_whole) - 1)[packet]
    ticks, arrivals = last.astype(float), stamps[last]
    for slack in _SLACKS[: 1 + (size >= PACKET)]:
        if (period := _period(ticks, arrivals, slack)) > 0:
            lost, run = _lost_frames(ticks, arrivals, period, slack)
            period = _slope(ticks + lost, arrivals, run)
            if (offsets := _drift(arrivals - period * (ticks + lost), run, period)) is not None:
                times = period * (np.arange(len(stamps)) + lost[packet]) + offsets[packet]
                clocks.append(EvenClock(np.maximum.accumulate(times), period, size))
    return clocks


def _is_cut_short(last: np.ndarray, arrivals: np.ndarray) -> np.ndarray:
    """The packets whose last rows were lost to a pause or to the end of the log. The one before sets their times."""
    counts, steps = np.diff(last), np.diff(arrivals)
    is_pause = np.r_[steps > 1.5 * np.median(steps), True]
    return np.r_[False, (counts < np.median(counts)) & ~is_pause[:-1] & is_pause[1:]]


def _period(ticks: np.ndarray, arrivals: np.ndarray, slack: float) -> float:
    """From the steps in which no frame seems to be lost."""
    counts, steps = np.diff(ticks), np.diff(arrivals)
    rough = np.median(steps / counts)
    excess = np.abs(steps - rough * counts)
    is_usual = excess <= max(rough * slack, _SURE * _DEVIATIONS_A_MEDIAN * np.median(excess))
    return float(steps[is_usual].sum() / counts[is_usual].sum())


def _lost_frames(
    ticks: np.ndarray, arrivals: np.ndarray, period: float, slack: float
) -> tuple[np.ndarray, np.ndarray]:
    """How many frames were lost before each stamp, and its run. A pause of no whole number starts a new run."""
    delay = arrivals / period - ticks
    excess = np.diff(delay)
    jitter = _DEVIATIONS_A_MEDIAN * np.median(np.abs(excess)) / 2**0.5
    long = np.flatnonzero((excess > slack) | (excess == maximum_filter1d(excess, _WITNESSES + 1)))
    sides = sliding_window_view(np.pad(delay, _WITNESSES - 1, "edge"), _WITNESSES)
    shift = np.median(sides[long + _WITNESSES], 1) - np.median(sides[long], 1)
    is_break = np.zeros(len(delay), bool)
    is_break[long[shift > max(slack, _SURE * jitter * (2 / _WITNESSES) ** 0.5)] + 1] = True
    piece = np.cumsum(is_break)
    period = _slope(ticks, arrivals, piece)
    count = np.bincount(piece)
    gaps = np.diff(np.bincount(piece, arrivals / period - ticks) / count)
    doubt = _SURE * jitter * np.sqrt(1 / count[1:] + 1 / count[:-1])
    # Packets of one size are lost whole.
    unit = np.gcd.reduce(np.diff(ticks).astype(int))
    lost = unit * np.rint(gaps / unit)
    is_whole = (np.abs(gaps - lost) <= doubt) & (doubt < unit / 2)
    return np.r_[0, np.cumsum(lost)][piece], np.r_[0, np.cumsum(~is_whole)][piece]


def _slope(ticks: np.ndarray, arrivals: np.ndarray, run: np.ndarray) -> float:
    """Of parallel lines, one through each run."""
    x, y = (_centred(values - values[0], run) for values in (ticks, arrivals))
    return float(x @ y / (x @ x))


def _centred(values: np.ndarray, run: np.ndarray) -> np.ndarray:
    return values - (np.bincount(run, values) / np.bincount(run))[run]


def _drift(offsets: np.ndarray, run: np.ndarray, period: float) -> np.ndarray | None:
    """The smoothest version of the offsets that leaves only independent errors. None if the rate itself varies."""
    own = _centred(offsets, run)
    independent = np.square(np.diff(own)).mean() / 2 + (_NEGLIGIBLE * period) ** 2
    for window in _WINDOWS:
        errors = own - uniform_filter1d(uniform_filter1d(own, window), window)
        if np.square(errors).mean() <= (1.1 + _SURE / len(own) ** 0.5) * independent:
            return offsets - errors
    return None
