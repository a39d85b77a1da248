"""Each coordinate against time."""

from __future__ import annotations

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from ..groups import Group
from ..io.objects import as_array
from .coordinates import PlottedCoordinates, one_series, spread

# More marks than this only darken the picture.
_MOST_MARKS = 20_000
OUTLIER_LOOK: dict[str, Any] = {"color": "C3", "markersize": 5, "mew": 0.9, "zorder": 5, "label": "outlier"}
_GAP_IN_STEPS = 5
_MOST_GAPS = 500


def thin(count: int) -> slice:
    return slice(None, None, 1 + count // _MOST_MARKS)


def _thin_in_time(times: np.ndarray) -> np.ndarray:
    """Rows of sorted times to draw. Thinning by count alone would skip the few rows inside a gap."""
    evenly = np.searchsorted(times, np.linspace(times[0], times[-1], _MOST_MARKS))
    return np.union1d(np.arange(len(times))[thin(len(times))], evenly)


def plot_series(
    group: Group,
    times: Any,
    poses: Any,
    covariance: Any = None,
    observed: tuple[Any, Any] | None = None,
    outliers: Any = None,
    truth: tuple[Any, Any] | None = None,
    axes: Any = None,
) -> np.ndarray:
    """Draws one panel for each of the group's axes, and returns them (dim,).

    Angles are in degrees, and run on past ±180° rather than jump.

    Args:
        times, poses: The curve, (N,) and (N, width).
        covariance: Its body-frame covariance (N, dim, dim), drawn as a band of two standard deviations.
        observed: Times and poses to draw as dots. Gaps between them are shaded.
        outliers: Which of the observed poses to cross out.
        truth: Times and poses to draw as a dashed line.
    """
    times, poses, rows = _in_order(group, times, poses)
    plotted = PlottedCoordinates(group, poses)
    if axes is None:
        size = (9, 1 + 1.5 * max(group.dim, 2))
        axes = plt.subplots(group.dim, sharex=True, figsize=size, layout="constrained")[1]
    axes = np.ravel(axes)
    # Epoch stamps would leave no digits for the ticks.
    origin = times[0] if abs(times[0]) > 10 * np.ptp(times) else 0.0

    def draw(at: np.ndarray, values: np.ndarray, style: str, **look: Any) -> None:
        few = _thin_in_time(at)
        for ax, column in zip(axes, values[few].T, strict=True):
            ax.plot(at[few] - origin, column, style, **look)

    def beside_curve(at: np.ndarray, others: np.ndarray) -> np.ndarray:
        return plotted(others, np.stack([np.interp(at, times, column) for column in plotted.path.T], 1))

    draw(times, plotted.path, "-", color="C0", linewidth=1.2, zorder=3, label="mean")
    if covariance is not None:
        few = _thin_in_time(times)
        mean = plotted.path[few]
        variance = spread(group, poses[few], as_array(covariance)[rows[few]], lambda g: plotted(g, mean))
        half = 2 * np.sqrt(np.einsum("nii->ni", variance))
        # Half a turn either way is every angle.
        half = np.minimum(half, np.where(group.angular, 180.0, np.inf))
        for ax, low, high in zip(axes, (mean - half).T, (mean + half).T, strict=True):
            ax.fill_between(times[few] - origin, low, high, color="C0", alpha=0.3, linewidth=0, label="±2σ")
    if truth is not None:
        at, true, _ = _in_order(group, *truth)
        draw(at, beside_curve(at, true), "--", color="C1", linewidth=1, zorder=4, label="truth")
    if observed is not None:
        at, seen, rows = _in_order(group, *observed)
        values = beside_curve(at, seen)
        draw(at, values, ".", color="0.45", markersize=2.5, label="observed")
        if outliers is not None and (odd := np.asarray(outliers)[rows]).any():
            draw(at[odd], values[odd], "x", **OUTLIER_LOOK)
        for ax in axes:
            _shade_gaps(ax, at - origin)
    for ax, label in zip(axes, plotted.labels, strict=True):
        ax.set_ylabel(label)
        ax.margins(x=0.005)
    axes[-1].set_xlabel(f"seconds since {origin:.3f}" if origin else "time (s)")
    axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False, markerscale=2)
    return axes


def _in_order(group: Group, times: Any, poses: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that are not missing, by time: their times, poses and row numbers."""
    times, poses = as_array(times), one_series(group, poses)
    if times.shape != poses.shape[:1]:
        raise ValueError(f"There are {len(poses)} poses, and times of shape {times.shape}.")
    rows = np.flatnonzero(~np.isnan(poses).any(1))
    rows = rows[np.argsort(times[rows], kind="stable")]
    return times[rows], poses[rows], rows


def _shade_gaps(ax: Any, times: np.ndarray) -> None:
    steps = np.diff(times)
    if not steps.any():
        return
    longest = np.argsort(steps)[-_MOST_GAPS:]
    gaps = [
        (times[k], steps[k]) for k in longest[steps[longest] > _GAP_IN_STEPS * np.median(steps[steps > 0])]
    ]
    if gaps:
        ax.broken_barh(
            gaps, (0, 1), transform=ax.get_xaxis_transform(), facecolor="0.92", zorder=0, label="gap"
        )
