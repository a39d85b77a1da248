"""The discrete autoregression as a predictor: the most probable missing poses, with Laplace's covariance."""

from __future__ import annotations

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu
from torch import Tensor

from ..distributions import LieAutoregressive
from ..distributions.autoregression import innovations
from .predictions import Law, Prediction, geodesic
from .split import Split

# Steps may be this far from a whole number of typical ones, and this share of them farther.
_JITTER, _UNEVEN_SHARE = 0.25, 0.1
_MOST_SLOTS_A_POSE = 4
# With fewer, the fit all but interpolates them, and its covariance collapses.
_RUNS_A_PARAMETER = 4
_ITERATIONS, _SETTLED = 20, 1e-3
# The finite-difference step, in deviations of the innovation.
_NUDGE = 1e-3
_RIDGE = 1e-14
_POSES_AT_ONCE = 64


def autoregressive(order: int, split: Split) -> dict[str, Prediction]:
    try:
        return _predict(order, split)
    except RuntimeError as error:
        if not isinstance(error, torch.linalg.LinAlgError) and "singular" not in str(error):
            raise
        raise ValueError("The motion is too regular to fit the autoregression's covariance.") from error


def _predict(order: int, split: Split) -> dict[str, Prediction]:
    group, slots, is_seen = split.group, _slots(split.times.cpu()), split.is_seen.cpu()
    grid = torch.full((int(slots[-1]) + 1, group.width), torch.nan, dtype=torch.float64)
    grid[slots[is_seen]] = split.poses.cpu()[is_seen]
    index, is_free = torch.arange(len(grid)), grid.isnan().any(-1)
    runs, needed = (
        int((~is_free).unfold(0, order + 2, 1).all(1).sum()),
        _RUNS_A_PARAMETER * (order + group.dim),
    )
    if runs < needed:
        raise ValueError(
            f"The autoregression needs {needed} runs of {order + 2} poses, and there are {runs}."
        )
    law = LieAutoregressive.fit(group, grid, order)
    filled = geodesic(group, index.double(), grid, index.double())
    targets = {name: slots[task.rows.cpu()] for name, task in split.tasks.items()}
    inside = [targets["interpolation"], targets["gap"]]
    found = _complete(law, filled, is_free, index > order, torch.cat(inside))
    parts = zip(*(field.split(list(map(len, inside))) for field in found), strict=True)
    laws = {name: Law(*part) for name, part in zip(targets, parts, strict=False)}

    # The forecasts stand end to end in one path, and no innovation reaches across a join.
    origins, past = slots[split.tasks["forecast"].origins.cpu()], 2 * (order + 1)
    ahead = targets["forecast"] - origins
    rows = (origins[:, None] + torch.arange(1 - past, 1)).clamp(min=0)
    path = filled[rows]
    recent = list(group.difference(path[:, :-1], path[:, 1:]).unbind(1))
    for _ in range(int(ahead.max())):
        still = group.identity(len(path), dtype=path.dtype)
        recent.append(-innovations(group, still, recent[: -order - 1 : -1], law.coefficients))
    path = torch.cat([path[:, :-1], group.develop(torch.stack(recent[past - 1 :], 1), path[:, -1])], 1)
    is_free = torch.nn.functional.pad(is_free[rows], (0, path.shape[1] - past), value=True)
    is_scored = (torch.arange(path.shape[1]) > order).repeat(len(path))
    ends = torch.arange(len(path)) * path.shape[1] + past - 1 + ahead
    laws["forecast"] = Law(*_complete(law, path.flatten(0, 1), is_free.flatten(), is_scored, ends))
    return {name: own.on(group) for name, own in laws.items()}


def _slots(times: Tensor) -> Tensor:
    """Each row's place on an even grid."""
    steps = times.diff()
    steps = steps / steps[steps > 0].median()
    whole = torch.where(steps > 0, steps.round().clamp(min=1), 0.0)
    if (
        (steps - whole).abs() > _JITTER
    ).double().mean() > _UNEVEN_SHARE or whole.sum() > _MOST_SLOTS_A_POSE * len(times):
        raise ValueError("The discrete autoregression needs evenly spaced times.")
    return torch.nn.functional.pad(whole.long().cumsum(0), (1, 0))


def _complete(
    law: LieAutoregressive, path: Tensor, is_free: Tensor, is_scored: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Gauss-Newton on the free poses of a path (T, width), given the innovations that end at scored ones."""
    group, dim, span, path = law.group, law.group.dim, law.order + 2, path.clone()
    place = is_free.cumsum(0) - 1
    windows = is_scored.nonzero() + torch.arange(1 - span, 1)
    windows = windows[is_free[windows].any(1)]
    root = torch.linalg.cholesky(law.covariance)
    window, lag = is_free[windows].nonzero().T
    nudges = torch.zeros(dim, len(lag), span, dim, dtype=path.dtype)
    nudges[:, torch.arange(len(lag)), lag] = _NUDGE * root.T[:, None]
    pointers = np.searchsorted(window.numpy(), np.arange(len(windows) + 1))
    size = int(is_free.sum()) * dim

    def whitened(poses: Tensor) -> Tensor:
        moves = group.between(poses[..., :-1, :], poses[..., 1:, :])
        lags = group.log(moves[..., :-1, :]).flip(-2).unbind(-2)
        return innovations(group, moves[..., -1, :], lags, law.coefficients) @ root.inverse().T

    # The unknowns are in units of the innovation's root, so that nothing depends on the data's scale.
    for _ in range(_ITERATIONS):
        residuals = whitened(path[windows])
        slopes = (whitened(group.retract(path[windows[window]], nudges)) - residuals[window]) / _NUDGE
        blocks = slopes.permute(1, 2, 0).numpy(), place[windows[window, lag]].numpy(), pointers
        jacobian = sparse.bsr_array(blocks, shape=(len(windows) * dim, size))
        information = (jacobian.T @ jacobian + _RIDGE * sparse.eye_array(size)).tocsc()
        step = splu(information).solve(-(jacobian.T @ residuals.flatten().numpy()))
        path[is_free] = group.retract(path[is_free], torch.tensor(step).view(-1, dim) @ root.T)
        if np.abs(jacobian @ step).max() < _SETTLED:
            break
    return path[targets], root @ _inverse_blocks(information, place[targets].numpy(), dim) @ root.T


def _inverse_blocks(information: sparse.csc_array, wanted: np.ndarray, dim: int) -> Tensor:
    """Diagonal blocks of the inverse. Holes that share no innovation are solved apart."""
    entries = information.tocoo()
    links = sparse.coo_array((np.ones(entries.nnz), (entries.row // dim, entries.col // dim)))
    labels = connected_components(links, directed=False)[1]
    blocks, axes = np.empty((len(wanted), dim, dim)), np.arange(dim)
    for label in np.unique(labels[wanted]):
        members, own = np.flatnonzero(labels == label), np.flatnonzero(labels[wanted] == label)
        columns = (members[:, None] * dim + axes).ravel()
        factor = splu(information[:, columns][columns].tocsc())
        for some in np.array_split(own, -(-len(own) // _POSES_AT_ONCE)):
            at, count = np.searchsorted(members, wanted[some]), np.arange(len(some))
            units = np.zeros((len(members), dim, len(some), dim))
            units[at, :, count] = np.eye(dim)
            blocks[some] = factor.solve(units.reshape(len(columns), -1)).reshape(units.shape)[at, :, count]
    return torch.tensor(blocks + blocks.swapaxes(1, 2)) / 2
