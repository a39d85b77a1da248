"""Composes the transform between two frames of a tree such as TF's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce

import numpy as np
import torch

from ..groups import SE3

# A parent and its child.
Link = tuple[str, str]


def find_chain(links: Collection[Link], start: str, end: str) -> list[tuple[Link, bool]]:
    """The links from one frame to another, and whether each is walked backwards. Empty if none leads there."""
    chains: dict[str, list[tuple[Link, bool]]] = {start: []}
    for frame in (queue := [start]):
        for link in links:
            if frame in link and (other := link[link[0] == frame]) not in chains:
                chains[other] = [*chains[frame], (link, link[0] != frame)]
                queue.append(other)
    return chains.get(end, [])


def compose_chain(chain: Sequence[tuple[np.ndarray, np.ndarray, bool]]) -> tuple[np.ndarray, np.ndarray]:
    """Stamps and poses, from each link's stamps, poses and direction. A link with one pose is static.

    The stamps are those of the link with the most. As in TF, the others are interpolated and never extrapolated.
    """
    moving = [counts for counts, _, _ in chain if len(counts) > 1]
    # Of links that are equally busy, the one nearest to the body gives the stamps.
    counts = max(reversed(moving), key=len)
    counts = counts[(counts >= max(map(np.min, moving))) & (counts <= min(map(np.max, moving)))]
    steps = [(_interpolate(own, poses, counts), is_backwards) for own, poses, is_backwards in chain]
    return counts, reduce(
        SE3().compose, [SE3().inverse(step) if back else step for step, back in steps]
    ).numpy()


def _interpolate(counts: np.ndarray, poses: np.ndarray, at: np.ndarray) -> torch.Tensor:
    """Positions along lines and rotations along great circles."""
    counts, rows = np.unique(counts, return_index=True)
    before = (np.searchsorted(counts, at, "right") - 1).clip(0)
    after = np.where(counts[before] == at, before, np.minimum(before + 1, len(counts) - 1))
    share = (at - counts[before]) / np.maximum(counts[after] - counts[before], 1) * (after > before)
    group, first, second = SE3().decoupled, *(torch.from_numpy(poses[rows[k]]) for k in (before, after))
    return group.retract(first, torch.from_numpy(share)[:, None] * group.difference(first, second))
