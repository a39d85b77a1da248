"""Paths in the plane, in space and on the sphere."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch

from ..groups import SE2, SE3, Euclidean, Group
from ..io.objects import as_array
from .coordinates import one_series, spread
from .series import OUTLIER_LOOK, thin

_CIRCLE = np.stack([np.cos(np.linspace(0, 2 * np.pi, 49)), np.sin(np.linspace(0, 2 * np.pi, 49))])
_AXIS_COLOURS = ("C3", "C2", "C0")


def path_space(group: Group) -> Group | None:
    """The group whose action draws this one's path from the start of its elements, if there is one."""
    rigid = {SE2().decoupled: SE2(), SE3().decoupled: SE3()}
    space = rigid.get(group, group.factors[0])
    return space if space.point_dim in (2, 3) and space.dim > 1 else None


def plot_path(
    group: Group,
    poses: Any,
    covariance: Any = None,
    observed: Any = None,
    frames: int = 20,
    ax: Any = None,
    outliers: Any = None,
) -> Any:
    """Draws the path of poses (N, width) in 2-D or 3-D, and returns the axes.

    At `frames` places along it are the body's axes (x red, y green, z blue) and, with a body-frame
    `covariance` (N, dim, dim), ellipses of two standard deviations, enlarged by the factor in the legend if
    they would be too small to see. A rotation is drawn as the tip of its z axis on the unit sphere.
    `observed` poses are dots, and crosses where the mask `outliers` is true.
    """
    space = path_space(group)
    if space is None:
        raise ValueError(f"{group} has no path in the plane or in space. Use plot_series.")
    poses, size, on_sphere = one_series(group, poses), space.point_dim, all(space.angular)
    point = torch.tensor([0.0, 0.0, float(on_sphere)], dtype=torch.float64)[:size]

    def place(some: np.ndarray, offset: Any = 0.0) -> np.ndarray:
        return space.act(torch.tensor(some[:, : space.width]), point + offset).numpy()

    ax = ax or plt.figure(layout="constrained").add_subplot(projection="3d" if size == 3 else None)
    line = place(poses[thin(len(poses))])
    extent = 2.0 if on_sphere else float(np.max(np.nanmax(line, 0) - np.nanmin(line, 0))) or 1.0
    if observed is not None:
        seen = one_series(group, observed)
        ax.plot(*place(seen[thin(len(seen))]).T, ".", color="0.6", markersize=2)
        if np.any(outliers):
            ax.plot(*place(seen[np.asarray(outliers)]).T, "x", **OUTLIER_LOOK)
    ax.plot(*line.T, color="0.15", linewidth=1)
    rows = np.flatnonzero(~np.isnan(poses).any(1))
    marks = rows[np.linspace(0, len(rows) - 1, min(frames, len(rows))).astype(int)]
    if covariance is not None and len(marks):
        # The least certain place is the one that must not fall between frames.
        few, covariance = rows[thin(len(rows))], as_array(covariance)
        marks = np.append(
            marks, few[np.einsum("nii->n", spread(group, poses[few], covariance[few], place)).argmax()]
        )
        _ellipses(ax, place(poses[marks]), spread(group, poses[marks], covariance[marks], place), extent)
    if not isinstance(space, Euclidean):
        for axis, colour in zip(torch.eye(size, dtype=torch.float64), _AXIS_COLOURS, strict=False):
            ends = [place(poses[marks]), place(poses[marks], 0.06 * extent * axis)]
            _strokes(ax, np.stack(ends, 1), color=colour, linewidth=1.3)
    if on_sphere:
        draw_sphere(ax)
        face(ax, line)
        ax.set_title("tip of the body's z axis")
    else:
        ax.set(**{f"{name}label": name for name in "xyz"[:size]})
        _equal_scales(ax, line, extent)
    return ax


def _equal_scales(ax: Any, line: np.ndarray, extent: float) -> None:
    if line.shape[1] == 2:
        ax.set_aspect("equal", adjustable="datalim")
        return
    low, high = np.nanmin(line, 0) - 0.1 * extent, np.nanmax(line, 0) + 0.1 * extent
    for name, start, end in zip("xyz", low, high, strict=True):
        ax.set(**{f"{name}lim": (start, end)})
        getattr(ax, f"{name}axis").labelpad = 10
        ax.locator_params(name, nbins=round(5 * (end - start) / extent) + 1)
    ax.set_box_aspect(high - low, zoom=0.82)


def draw_sphere(ax: Any) -> None:
    ax.computed_zorder = False  # The grid stays behind the paths.
    around, down = np.meshgrid(np.linspace(0, 2 * np.pi, 49), np.linspace(0, np.pi, 25))
    surface = np.sin(down) * np.cos(around), np.sin(down) * np.sin(around), np.cos(down)
    ax.plot_wireframe(*surface, rstride=4, cstride=4, color="0.85", linewidth=0.5, zorder=0)
    ax.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
    ax.set_box_aspect((1, 1, 1), zoom=1.4)
    ax.set_axis_off()


def face(ax: Any, points: np.ndarray) -> None:
    """Turns the sphere to the side that the points (N, 3) are on."""
    x, y, z = np.nanmean(points, 0)
    ax.view_init(np.degrees(np.arctan2(z, np.hypot(x, y))), np.degrees(np.arctan2(y, x)))


def _ellipses(ax: Any, centres: np.ndarray, covariances: np.ndarray, extent: float) -> None:
    """An ellipsoid is drawn as its three principal ellipses."""
    variances, directions = np.linalg.eigh(covariances)
    radii = 2 * np.sqrt(variances.clip(0))[:, None, :] * directions
    largest = 2 * np.sqrt(variances.max())
    factor = max(1.0, 10 ** np.floor(np.log10(0.15 * extent / largest))) if largest > 0 else 1.0
    pairs = combinations(range(centres.shape[1]), 2)
    rings = np.concatenate([centres[..., None] + factor * radii[..., pair] @ _CIRCLE for pair in pairs])
    label = "2σ" if factor == 1 else f"2σ, drawn {factor:,.0f} times as large"
    _strokes(ax, rings.transpose(0, 2, 1), color="C4", linewidth=0.9, label=label)
    ax.legend(loc="upper right", frameon=False)


def _strokes(ax: Any, strokes: np.ndarray, **look: Any) -> None:
    """Many short lines (count, points, 2 or 3) as one, broken by NaN."""
    broken = np.pad(strokes, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
    ax.plot(*broken.reshape(-1, strokes.shape[-1]).T, **look)
