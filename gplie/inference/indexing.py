"""Picking rows of batched series."""

from __future__ import annotations

import torch
from torch import Tensor


def take(series: Tensor, index: Tensor) -> Tensor:
    """series[b, index[b, j]], for a series (B, N, ...) and an index (B, M)."""
    if len(series) == 1:
        return series[0].index_select(0, index[0]).unsqueeze(0)
    offsets = series.shape[1] * torch.arange(len(series), device=index.device)
    return (
        series.flatten(0, 1).index_select(0, (index + offsets[:, None]).flatten()).unflatten(0, index.shape)
    )


def before(series: Tensor) -> Tensor:
    """Each row's predecessor. The first row is its own."""
    return torch.cat([series[:, :1], series[:, :-1]], 1)


def after(series: Tensor) -> Tensor:
    """Each row's successor. The last row is its own."""
    return torch.cat([series[:, 1:], series[:, -1:]], 1)


def positions(like: Tensor) -> Tensor:
    """0, 1, 2, … along the second axis, of shape (B, N)."""
    return torch.arange(like.shape[1], device=like.device).expand(like.shape[:2])


def nearest_marked(marked: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest true entry at or before, and at or after, each one. Past the ends, the other side's."""
    index, length = positions(marked), marked.shape[1]
    left = torch.where(marked, index, -1).cummax(1).values
    right = torch.where(marked, index, length).flip(1).cummin(1).values.flip(1)
    left, right = torch.where(left < 0, right, left), torch.where(right == length, left, right)
    return left.clamp(0, length - 1), right.clamp(0, length - 1)


def apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector.unsqueeze(-1)).squeeze(-1)


def outer(vector: Tensor) -> Tensor:
    return vector.unsqueeze(-1) * vector.unsqueeze(-2)


def flatten_batch(tensor: Tensor, batch: torch.Size, event_axes: int) -> Tensor:
    """The tensor with its leading axes stretched to `batch`, and then joined into one."""
    if not batch:
        return tensor.unsqueeze(0)
    event = tensor.shape[-event_axes:]
    return tensor.expand(*batch, *event).reshape(-1, *event)
