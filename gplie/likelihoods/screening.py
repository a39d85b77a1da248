"""Finds wild poses with no model of the motion."""

from __future__ import annotations

import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn.functional import pad

from ..groups import Group

_CUBIC = 5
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


def peaks(scores: Tensor, threshold: float) -> Tensor:
    """The scores (B, N) above the threshold that no close one exceeds. A wild pose raises its neighbours'."""
    scores = scores.nan_to_num(0.0)
    return (scores > threshold) & (scores >= pad(scores, (2, 2)).unfold(1, 5, 1).amax(-1))


def screen(group: Group, times: Tensor, poses: Tensor, is_valid: Tensor) -> Tensor:
    """Which of the valid poses (B, N, width), sorted in time, lie far off the curve through their neighbours."""
    is_wild = torch.zeros_like(is_valid)
    if times.shape[1] < _NEARBY:
        return is_wild
    for _ in range(_MOST_ROUNDS):
        is_kept = is_valid & ~is_wild
        order = (~is_kept).byte().argsort(dim=1, stable=True)
        stamps = times.masked_fill(~is_kept, torch.nan).gather(1, order)
        kept = poses.take_along_dim(order.unsqueeze(-1), 1).nan_to_num(1.0)
        path = pad(group.difference(kept[:, :-1], kept[:, 1:]), (0, 0, 1, 0)).cumsum(1)
        spans = stamps[:, _CUBIC - 1 :] - stamps[:, : 1 - _CUBIC]
        # Honest motion strays further from a cubic that spans a gap.
        stretch = (spans / spans.nanmedian(1, keepdim=True).values).clamp(min=1.0)
        squares = off_polynomial(stamps, path) / stretch.square().unsqueeze(-1)
        scale = typical_square(squares).unsqueeze(1)
        misses = against_neighbours((squares / scale.masked_fill(scale == 0, 1.0)).sum(-1), group.dim)
        # A wild pose spoils all five cubics that pass through it, and its neighbours fewer.
        scores = pad(misses, (_CUBIC - 1,) * 2, value=torch.nan).log().unfold(1, _CUBIC, 1).nanmean(-1).exp()
        found = peaks(scores.masked_fill(stamps.isnan(), 0.0), chdtri(group.dim, _FALSE_ALARMS))
        found &= is_kept.sum(1, keepdim=True) >= _NEARBY
        if not found.any():
            break
        is_wild |= torch.empty_like(found).scatter_(1, order, found)
    return is_wild
