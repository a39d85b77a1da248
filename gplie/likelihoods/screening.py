"""Finds wild poses with no model of the motion."""

from __future__ import annotations

from itertools import combinations

import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn.functional import pad

from ..groups import Group

_CUBIC = 5
_REACH = 3
_NEARBY = 15
_QUANTILE = 0.25
_FALSE_ALARMS = 1e-5
_MOST_ROUNDS = 10


def off_polynomial(times: Tensor, path: Tensor, points: int = _CUBIC, stride: int = 1) -> Tensor:
    """For windows (B, W, dim) of the path, the squared miss of a polynomial with one term fewer than points.

    For white noise its mean is the variance. It is NaN where a value is NaN or a time is repeated.
    """
    if times.shape[1] < points:
        return path[:, :1] * torch.nan
    window = times.unfold(1, points, stride)
    apart = window.unsqueeze(-1) - window.unsqueeze(-2)
    apart.diagonal(dim1=-2, dim2=-1).fill_(1.0)
    weights = (1 / apart.prod(-1)).unsqueeze(-2)
    return (weights * path.unfold(1, points, stride)).sum(-1).square() / weights.square().sum(-1)


def median_variance(squares: Tensor) -> Tensor:
    """The variance (B, dim) behind squared normals (B, N, dim), even if a few are wild."""
    return (squares.nanmedian(1).values / chdtri(1, 0.5)).nan_to_num(0.0)


def typical_square(squares: Tensor) -> Tensor:
    """As `median_variance`, but not zero when only most of them are."""
    return median_variance(squares).maximum(squares.nanmean(1).nan_to_num(0.0) / 100)


def against_neighbours(distances: Tensor, dim: int) -> Tensor:
    """Chi-squares (B, N), scaled down where those before or those after are large too: that is a burst."""
    windows = pad(distances, (_NEARBY, _NEARBY), value=torch.nan).unfold(1, _NEARBY, 1).sort(-1).values
    counts = (~windows.isnan()).sum(-1, keepdim=True)
    # A low quantile, since each wild pose spoils several of its neighbours.
    low = windows.gather(-1, (counts * _QUANTILE).long()).masked_fill(counts <= _NEARBY // 2, 0.0)[..., 0]
    nearby = torch.maximum(low[:, : -_NEARBY - 1], low[:, _NEARBY + 1 :])
    return distances / (nearby / chdtri(dim, 1 - _QUANTILE)).clamp(min=1.0)


def peaks(scores: Tensor, threshold: float, reach: int = 2) -> Tensor:
    """The scores (B, N) above the threshold that no close one exceeds. A wild pose raises its neighbours'."""
    scores = scores.nan_to_num(0.0)
    return (scores > threshold) & (scores >= pad(scores, (reach, reach)).unfold(1, 2 * reach + 1, 1).amax(-1))


def screen(group: Group, times: Tensor, poses: Tensor, is_valid: Tensor) -> Tensor:
    """Which of the valid poses (B, N, width), sorted in time, lie far off the curve through their neighbours."""
    is_wild = torch.zeros_like(is_valid)
    if times.shape[1] < _NEARBY:
        return is_wild
    for _ in range(_MOST_ROUNDS):
        is_kept = is_valid & ~is_wild
        order = (~is_kept).byte().argsort(dim=1, stable=True)
        stamps = times.masked_fill(~is_kept, torch.nan).gather(1, order)
        found = _wildest(group, stamps, poses.take_along_dim(order.unsqueeze(-1), 1).nan_to_num(1.0))
        found &= is_kept.sum(1, keepdim=True) >= _NEARBY
        if not found.any():
            break
        is_wild |= torch.empty_like(found).scatter_(1, order, found)
    return is_wild


def _wildest(group: Group, times: Tensor, poses: Tensor) -> Tensor:
    """The wild poses that no close one outdoes. Unused places come last, and their times are NaN."""
    threshold = chdtri(group.dim, _FALSE_ALARMS)
    spans = times[:, _CUBIC - 1 :] - times[:, : 1 - _CUBIC]
    # Honest motion strays further from a cubic that spans a gap.
    stretch = (spans / spans.nanmedian(1, keepdim=True).values).clamp(min=1.0)
    squares = off_polynomial(times, _unrolled(group, poses)) / stretch.square().unsqueeze(-1)
    scale = typical_square(squares).unsqueeze(1)
    scale = scale.masked_fill(scale == 0, 1.0)
    misses = (squares / scale).sum(-1)

    # A good pose between two wild ones spoils all its cubics too, but it fits once they are passed over.
    blame = _of_each_pose(misses)
    is_suspect = blame > threshold
    blame[is_suspect] = blame[is_suspect].fmin(_least_miss(group, times, poses, is_suspect, scale))
    blame[~is_suspect] = 0.0
    # Many wild poses together spoil every cubic, as a burst of motion does. Only their blame differs.
    stands_out = against_neighbours(blame, group.dim) > threshold
    stands_out |= _of_each_pose(against_neighbours(misses, group.dim)) > threshold
    return peaks(blame * stands_out, 0.0, _CUBIC - 1)


def _of_each_pose(misses: Tensor) -> Tensor:
    """A wild pose spoils all five cubics that pass through it, and its neighbours fewer."""
    return pad(misses, (_CUBIC - 1,) * 2, value=torch.nan).log().unfold(1, _CUBIC, 1).nanmean(-1).exp()


def _least_miss(group: Group, times: Tensor, poses: Tensor, is_suspect: Tensor, scale: Tensor) -> Tensor:
    """For each suspect, the chi-square of the cubic that fits it best with any four of its nearest poses."""
    member, centre = is_suspect.nonzero(as_tuple=True)
    stamps = pad(times, (_REACH, _REACH), value=torch.nan)
    least = times.new_full(centre.shape, torch.nan)
    for offsets in combinations(range(-_REACH, _REACH + 1), _CUBIC):
        if 0 in offsets and len(centre):
            rows = centre[:, None] + centre.new_tensor(offsets)
            path = _unrolled(group, poses[member[:, None], rows.clamp(0, times.shape[1] - 1)])
            squares = off_polynomial(stamps[member[:, None], rows + _REACH], path) / scale[member]
            least = least.fmin(squares.sum((1, 2)))
    return least


def _unrolled(group: Group, poses: Tensor) -> Tensor:
    return pad(group.difference(poses[:, :-1], poses[:, 1:]), (0, 0, 1, 0)).cumsum(1)
