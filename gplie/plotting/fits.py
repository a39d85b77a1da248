"""A fitted model beside its data, on one page."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch

from ..groups import Group
from ..io.objects import as_array
from ..models import LieGP
from ..models.inputs import as_tensor
from .paths import path_space, plot_path
from .series import plot_series

_GRID_POINTS = 2000
# The chance that a pose which follows the model is marked as an outlier.
_OUTLIER_LEVEL = 1e-5


def plot_fit(model: LieGP, times: Any, poses: Any, group: Group, truth: Any = None) -> dict[str, Any]:
    """Draws a model of one series, with the `times` (N,) and `poses` (N, width) that it was fitted to.

    Returns the axes: "series" as from `plot_series`, and "path" as from `plot_path` if the group has one.
    """
    if as_tensor(poses, "poses", group).ndim != 2:
        raise ValueError("plot_fit takes one series of poses (N, width). For a batch, use plot_batch.")
    return next(plot_batch(model, times, poses, group, truth))


def plot_batch(
    model: LieGP, times: Any, poses: Any, group: Group, truth: Any = None
) -> Iterator[dict[str, Any]]:
    """As `plot_fit`, with a figure for each member of a batch, drawn when the iterator reaches it."""
    poses, clock = as_array(as_tensor(poses, "poses", group)), model.clock
    times = np.broadcast_to(as_array(clock.seconds(times)), poses.shape[:-1])
    first, last = np.nanmin(times, -1), np.nanmax(times, -1)
    times = np.where(np.isnan(times), last[..., None], times)
    # The data's own times resolve fast motion, and the even grid fills the gaps.
    grid = np.sort(np.concatenate([times, np.linspace(first, last, _GRID_POINTS, axis=-1)], -1), -1)
    curve = model.predict(clock.stamps(torch.tensor(grid)))
    outliers = _outliers(model, clock.stamps(torch.tensor(times)), poses, group)
    times, grid = times + clock.origin, grid + clock.origin
    means, covariances, space = as_array(curve.mean), as_array(curve.covariance), path_space(group)
    for k in np.ndindex(poses.shape[:-2]):
        figure = plt.figure(figsize=(15 if space else 10, 2 + 1.3 * max(group.dim, 2)), layout="constrained")
        panels: Any = figure.subfigures(1, 2, width_ratios=(3, 2)) if space else [figure]
        series = panels[0].subplots(group.dim, sharex=True)
        observed = (times[k], poses[k])
        axes = {
            "series": plot_series(
                group, grid[k], means[k], covariances[k], observed, outliers[k], truth, series
            )
        }
        if space:
            ax = panels[1].add_subplot(projection="3d" if space.point_dim == 3 else None)
            axes["path"] = plot_path(group, means[k], covariances[k], poses[k], ax=ax, outliers=outliers[k])
        yield axes


def _outliers(model: LieGP, stamps: Any, poses: np.ndarray, group: Group) -> np.ndarray:
    """The rows that the fit set aside. Without such a report on these rows, those far from the mean."""
    if "outliers" in model.fit_report and model.train_targets.shape == poses.shape:
        is_out = np.zeros(poses.shape[:-1], bool)
        for k in np.ndindex(poses.shape[:-2]):
            is_out[k][reduce(getitem, k, model.fit_report["outliers"])] = True
        return is_out
    expected = model.predict(stamps, observation_noise=True)
    return ~as_array(expected.contains(poses, 1 - _OUTLIER_LEVEL)).astype(bool)
