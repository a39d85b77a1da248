"""Learns how heavy the tails of predictions are, from blocks of poses that are held out."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from scipy.special import chdtri, fdtri
from torch import Tensor

from ..inference import ConvergenceError, Problem, Solution, lay_out, solve
from ..inference.indexing import nearest_marked, take
from ..inference.passes import passes_over
from ..models import Dispersion, Intensity, LiePosterior
from ..models.assembly import assemble
from ..models.dispersion import GAUSSIAN, squared_distance
from .draft import Draft

#: In poses: a block's length, the margin in which levels have seen it too, and how often it recurs.
_BLOCKS = ((4, 3, 24), (10, 6, 39))
_PHASES, _WINDOW = 3, 1500
# Poses at each end of a window stay, so that no block is a forecast.
_ENDS = 5
_OUTSIDE = 0.05
_FREEDOMS = 1 / np.linspace(1 / 100, 1 / 3, 100)
# A series is worth as many degrees of freedom as it has poses, less these, which its hyperparameters use up.
_USED_UP = 3


@torch.no_grad()
def learn_dispersion(draft: Draft) -> tuple[Dispersion | None, float | None]:
    """For a draft with one sensor of poses. Also gives the share of held-out poses in their Gaussian 95% regions."""
    own, dim = draft.likelihood.batch_shape, draft.likelihood.group.dim
    distances = _held_out_distances(draft)
    counts = draft.timeline.count.view(own.numel(), -1).sum(1).tolist()
    by_series = distances.reshape(len(_BLOCKS), own.numel(), -1).swapaxes(0, 1)
    laws = np.array([_law(series, count, dim) for series, count in zip(by_series, counts, strict=True)])
    known = distances[~np.isnan(distances)]
    coverage = float((known < chdtri(dim, _OUTSIDE)).mean()) if len(known) else None
    if (laws[:, 1] == GAUSSIAN).all():
        return None, coverage
    return Dispersion(*draft.timeline.guess.new_tensor(laws.T).view(2, *own)), coverage


def _law(distances: np.ndarray, count: int, dim: int) -> tuple[float, float]:
    """The scale and degrees of freedom whose 95% region holds for each length of block. None is narrowed."""
    most = max(count - _USED_UP, _FREEDOMS[-1])
    laws = [(1.0, most if most < _FREEDOMS[0] else GAUSSIAN)]
    freedoms = _FREEDOMS.clip(max=most)
    for own, (length, *_) in zip(distances, _BLOCKS, strict=True):
        own = own[~np.isnan(own)]
        # The poses of a block miss together, so it counts once.
        doubt = (_OUTSIDE * (1 - _OUTSIDE) * length / max(len(own), 1)) ** 0.5
        if (own > chdtri(dim, _OUTSIDE)).sum() > (_OUTSIDE + doubt) * len(own):
            median, edge = np.quantile(own, [0.5, 1 - _OUTSIDE]) / dim
            edges = fdtri(dim, freedoms, 1 - _OUTSIDE)
            best = np.abs(edges / fdtri(dim, freedoms, 0.5) * median - edge).argmin()
            laws.append((edge / edges[best], freedoms[best]))
    return max(laws, key=lambda law: law[0] * fdtri(dim, law[1], 1 - _OUTSIDE))


def _held_out_distances(draft: Draft) -> np.ndarray:
    """Squared distances (blocks, B, n), or NaN. Each phase of each block has a window, and all are one batch."""
    timeline, sensor, group = draft.timeline, draft.sensors[0], draft.likelihood.group
    times, count = timeline.knots.times.contiguous(), timeline.count[:, None]
    readings = take(sensor.readings.reshape(len(times), -1, group.width), timeline.knots.row)
    length, margin, period = count.new_tensor(_BLOCKS).repeat_interleave(_PHASES, 0).T[..., None, None]
    slots, places = (
        torch.arange(size, device=count.device) for size in (len(length), min(_WINDOW, times.shape[1]))
    )
    phase = slots[:, None, None] % _PHASES
    # The windows of each length of block are spread over the series.
    start = (count - _WINDOW).clamp(min=0) * (2 * phase + slots[:, None, None] // _PHASES) // (len(slots) - 1)

    def is_near_a_block(rows: Tensor, reach: Tensor | int) -> Tensor:
        return (rows + phase * period // _PHASES + reach) % period < length + 2 * reach

    rows = start + places
    is_held = is_near_a_block(rows, 0) & (places >= _ENDS) & (places < count.clamp(max=_WINDOW) - _ENDS)
    if not is_held.any():
        return np.full((len(_BLOCKS), len(times), 1), np.nan)
    is_padding, rows = rows >= count, rows.minimum(count - 1)
    seconds, poses = (torch.stack([take(part, own) for own in rows]) for part in (times, readings))

    def unseen(intensity: Intensity | None) -> Intensity | None:
        if intensity is None:
            return None
        nodes, levels = intensity.flat(draft.batch)
        is_hidden = is_near_a_block(torch.searchsorted(times, nodes), margin)
        bridged = torch.stack([_bridged(nodes, levels, own) for own in is_hidden])
        return Intensity(
            nodes.view(*draft.batch, -1), bridged.view(len(slots), *draft.batch, *levels.shape[1:])
        )

    shape, prior = (len(slots), *draft.batch, -1), draft.prior
    poses = poses.masked_fill(is_padding[..., None], torch.nan)
    windows = [
        replace(sensor, times=seconds.view(shape), readings=poses.view(*shape, group.width), least_noise=None)
    ]
    whole = assemble(prior, windows)
    prior = prior._replace(intensity=unseen(prior.intensity), noise_intensity=unseen(prior.noise_intensity))
    solution = _without(is_held.flatten(0, 1), whole, assemble(prior, windows, whole.timeline))
    index = (~is_held).byte().argsort(dim=-1, stable=True)[..., : int(is_held.sum(-1).max())]
    asked, truth = seconds.gather(-1, index).view(shape), poses.take_along_dim(index[..., None], -2)
    posterior = LiePosterior(solution, torch.float64, asked, asked, draft.likelihood.typical_covariance())
    distances = squared_distance(
        group, posterior.mean, posterior.covariance, truth.view(*shape, group.width).nan_to_num(1.0)
    )
    distances = distances.view_as(index).masked_fill(~is_held.gather(-1, index), torch.nan)
    return distances.unflatten(0, (len(_BLOCKS), _PHASES)).transpose(1, 2).flatten(2).cpu().numpy()


def _without(is_held: Tensor, whole: Problem, unseen: Problem) -> Solution:
    """One linear pass about the path of all rows. A search could be led far astray by a glitch beside a block."""
    try:
        solution = solve(whole)
        knots, reference = solution.problem.knots, solution.reference
    except ConvergenceError:
        knots, reference = lay_out(whole)
    knots = knots._replace(sensor=knots.sensor.masked_fill(take(is_held, knots.row), -1))
    passes = passes_over(unseen.on(knots), reference)
    passes.run()
    return Solution(passes)


def _bridged(nodes: Tensor, levels: Tensor, is_hidden: Tensor) -> Tensor:
    """Log-levels (B, J, dim) in which those that were learned from a block are replaced by their neighbours'."""
    left, right = nearest_marked(~is_hidden)
    first, last = take(nodes, left), take(nodes, right)
    share = ((nodes - first) / (last - first)).nan_to_num(0.0, 0.0, 0.0).clamp(0, 1)
    return torch.lerp(take(levels, left).exp(), take(levels, right).exp(), share[..., None]).log()
