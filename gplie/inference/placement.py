"""Finds where a path from dead reckoning lies, for sensors that see it from outside.

Such a guess starts anywhere and drifts, so a search of the whole path at once ends in whichever mode is nearest. Here
several starting orientations each follow the readings from the beginning, a stretch at a time, and the evidence picks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..groups import Group
from .geometry import angular_axes, unwound
from .linearise import Linearisation, Reference
from .passes import passes_over
from .problem import Problem
from .timeline import Knots

_HEADINGS, _ORIENTATIONS = 8, 24
# The first stretch has this many readings of the pose for each axis. Each later one is longer by half, or by this
# part of the series if that is less.
_FIRST_READINGS, _LONGEST_STRETCH = 4, 1 / 16
_MOST_PASSES, _LONGEST_TURN = 12, 0.5
# In standard deviations: a step that ends a stretch's search, and a distance within which two paths are one.
_SETTLED, _SAME = 0.1, 1.0
# A path is given up when its log-evidence is this far below the best.
_HOPELESS = 30.0


@torch.no_grad()
def place(problem: Problem, start: Reference) -> Reference:
    """A reference near the best mode that was found."""
    group = unwound(problem.frame.named)
    paths = [group.compose(turn, start.poses) for turn in _orientations(problem.frame.named, start.poses)]
    for length in _lengths(problem):
        early = problem.on(Knots(*(field[:, :length] for field in problem.knots)))
        found = [_follow(early, path[:, :length]) for path in paths]
        evidence = torch.stack([own[1] for own in found]).nan_to_num(-math.inf, -math.inf)
        kept: list[int] = []
        for index in evidence.clamp(min=-1e300).sum(1).argsort(descending=True).tolist():
            is_alive = evidence[index] > evidence.amax(0) - _HOPELESS
            for other in kept:
                apart = problem.frame.own.difference(
                    found[other][0].poses[:, -1], found[index][0].poses[:, -1]
                )
                is_alive &= (apart.abs() > _SAME * found[other][2].clamp(max=_LONGEST_TURN / 4)).any(-1)
            kept += [index] * (bool(is_alive.any()) or not kept)
        paths = [_carried_on(group, found[index][0].poses, start.poses) for index in kept]
    best, members = evidence[kept].argmax(0), torch.arange(len(start.poses), device=start.poses.device)
    return Reference(torch.stack(paths)[best, members])


def _orientations(group: Group, like: Tensor) -> Tensor:
    """Elements (C, 1, 1, width) that turn the world about its origin, spread evenly."""
    is_angle, count = angular_axes(group, like.device), sum(group.angular)
    if count <= 1:
        angles = torch.arange(_HEADINGS if count else 1, dtype=like.dtype, device=like.device) * (
            math.tau / _HEADINGS
        )
        return group.exp(angles[:, None, None, None] * is_angle)
    points = torch.quasirandom.SobolEngine(group.dim).draw(_ORIENTATIONS, dtype=like.dtype).to(like.device)
    return group.exp(((points + 0.5) % 1 - 0.5)[:, None, None] * math.tau * is_angle / 1.5)


def _lengths(problem: Problem) -> Iterator[int]:
    """The numbers of knots up to which the path is followed."""
    knots = problem.knots
    reads_pose = torch.tensor(
        [*(own.pose for own in problem.timeline.needs), False], device=knots.times.device
    )
    seen, total = reads_pose[knots.sensor].cumsum(1), knots.times.shape[1]
    length = int((seen < seen[:, -1:].clamp(max=_FIRST_READINGS * problem.state.dim)).sum(1).max()) + 1
    while length < total:
        yield length
        length += math.ceil(min(length / 2, _LONGEST_STRETCH * total))
    yield total


def _follow(problem: Problem, poses: Tensor) -> tuple[Reference, Tensor, Tensor]:
    """A few passes. Gives the reference, its evidence (B,), and the standard deviations (B, dim) of its last pose."""
    passes = passes_over(problem, Reference(poses))
    for _ in range(_MOST_PASSES):
        size, turn, _ = poses.new_tensor(passes.run()).unbind(-1)
        deviations = passes.deviations(problem.state.dim)[:, -1]
        if not (size > _SETTLED).any():
            break
        passes.place(passes.moved(passes.change(), (_LONGEST_TURN / turn).clamp(max=1.0)[:, None, None]))
    return passes.reference, Linearisation(problem, passes.reference).log_evidence(), deviations


def _carried_on(group: Group, early: Tensor, reckoned: Tensor) -> Tensor:
    """The early poses, and then the dead reckoning from the last of them."""
    later = reckoned[:, early.shape[1] - 1 :]
    return torch.cat([early[:, :-1], group.compose(early[:, -1:], group.between(later[:, :1], later))], 1)
