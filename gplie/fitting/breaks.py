"""Finds the steps at which the poses break from their velocity, with no model of the motion.

A break that a later one undoes opens a flipped run. One that stays is a jump of the sensor's frame. Real motion,
however quick, spreads over neighbouring steps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn.functional import pad

from ..groups import Group
from ..inference import Timeline
from ..inference.geometry import like_axes, turn
from ..inference.indexing import before
from ..inference.layout import LONGEST_TURN
from ..likelihoods.screening import typical_square

# The steps on each side that give a step's velocity, and against which it must stand out.
_REACH = 3
_FEWEST_POSES, _FALSE_ALARMS = 15, 1e-20
# As squares: a miss is a break if its neighbours' are this much smaller, and is undone if this part is left.
_STANDS_OUT, _LEFT_OVER = 5.0**2, 0.3**2
# The least square of a jump, over that of a usual step.
_LEAST_JUMP = 2.0**2
# In poses, and as a part of the series. A longer run is kept, between two jumps.
_LONGEST_RUN, _LONGEST_SHARE = 90, 1 / 3
# The steps on each side that are a burst's surroundings, and the least correlation of its steps with the next.
# That of wild poses' steps is −½.
_SURROUNDINGS, _SMOOTH = 10, 0.2


class Breaks(NamedTuple):
    """Marks on the knots (B, K) of a timeline with one sensor of poses."""

    #: The first pose after each jump.
    is_jump: Tensor
    is_flipped: Tensor
    #: The poses in a brief, smooth excursion.
    is_burst: Tensor
    #: The largest squared miss of a nearby step from the velocity around it, in variances (B, dim) of `scale`.
    largest_miss: Tensor
    scale: Tensor

    @property
    def is_by_jump(self) -> Tensor:
        return _window(self.is_jump.double(), _REACH + 1).nansum(-1) > 0


@torch.no_grad()
def find_breaks(timeline: Timeline) -> Breaks:
    group, steps = timeline.group, timeline.steps
    is_step = timeline.is_anchor & (steps > 0)
    velocity = (timeline.moves / steps.unsqueeze(-1)).masked_fill(~is_step.unsqueeze(-1), torch.nan)
    nearby = _neighbours(velocity)
    expected = ((nearby.nanmedian(-1).values - (-nearby).nanmedian(-1).values) / 2).nan_to_num(0.0)
    predicted = group.retract(before(timeline.guess), expected * steps.unsqueeze(-1))
    misses = group.difference(predicted, timeline.guess).masked_fill(~is_step.unsqueeze(-1), torch.nan)
    # Honest motion strays further from its velocity across a gap.
    stretch = (steps / timeline.median_step[:, None]).clamp(min=1.0).unsqueeze(-1) ** 2
    scale = typical_square((misses / stretch).square()) @ like_axes(group, misses)
    scale = scale + timeline.rounding.square() + 1e-300
    usual = _window(velocity, _SURROUNDINGS).nanmedian(-1).values.nan_to_num(0.0)
    excess = (timeline.moves - usual * steps.unsqueeze(-1)) / scale.sqrt().unsqueeze(1)
    # At a corner the neighbours agree on no velocity, but each step keeps to that of its own side.
    sizes = (misses.square() / scale.unsqueeze(1)).sum(-1).fmin(excess.square().sum(-1))
    rivals = (_STANDS_OUT * _neighbours(sizes) > sizes.unsqueeze(-1)).sum(-1)
    is_break = is_step & (sizes > chdtri(group.dim, _FALSE_ALARMS) * stretch[..., 0] ** 2) & (rivals <= 1)
    is_break &= (timeline.count >= _FEWEST_POSES)[:, None]

    is_jump, is_flipped = is_break & (rivals == 0), torch.zeros_like(is_break)
    member, knot = is_break.nonzero(as_tuple=True)
    offsets = group.between(predicted[member, knot], timeline.guess[member, knot])
    within = group.between(timeline.guess[member[:-1], knot[:-1]], timeline.guess[member[:-1], knot[1:] - 1])
    lengths, has_rival = knot.diff(), rivals[member, knot] > 0
    is_run = (member.diff() == 0) & _undoes(group, offsets, within, scale[member[:-1]])
    is_run &= lengths <= (_LONGEST_SHARE * timeline.count[member[:-1]]).clamp(max=_LONGEST_RUN)
    is_run &= (has_rival[:-1] == (lengths <= _REACH)) & (has_rival[1:] == (lengths <= _REACH))
    places = torch.stack([member, knot], 1).tolist()
    for run in _disjoint(is_run.cpu().numpy(), lengths.cpu().numpy()):
        (series, first), (_, end) = places[run : run + 2]
        is_jump[series, first] = is_jump[series, end] = False
        is_flipped[series, first:end] = True
    # A tracker's own corrections are no longer than the body's steps, and are part of its wander.
    moves = timeline.moves.masked_fill(~is_step.unsqueeze(-1), torch.nan)
    missed, moved = (part.square() @ like_axes(group, part) for part in (misses, moves))
    is_jump &= (missed > _LEAST_JUMP * moved.nanmedian(1, keepdim=True).values).any(-1)
    # A first or last pose that lies off is as likely to be wild.
    place = timeline.is_anchor.cumsum(1) - 1
    is_jump &= (place >= _REACH) & (place <= timeline.count[:, None] - _REACH)
    largest = _window(excess.square().sum(-1), _SURROUNDINGS).nan_to_num(0.0).amax(-1)
    # Long turns do not add up as vectors, so those of wild poses can seem to agree.
    is_gentle = ~(_window(turn(group, timeline.moves), _REACH) > LONGEST_TURN).any(-1)
    return Breaks(is_jump, is_flipped, _bursts(excess / stretch) & is_gentle, largest, scale)


def _bursts(excess: Tensor) -> Tensor:
    """From the steps' whitened distances (B, K, dim) from the velocity of their surroundings."""
    squares, products = excess.square().sum(-1), pad((excess[:, :-1] * excess[:, 1:]).sum(-1), (0, 1))
    # A pose's own steps are the one up to it and the next.
    energy, smooth = _window(squares, _REACH)[..., 1:].nansum(-1), _window(products, _REACH - 1).nansum(-1)
    usual = _window(squares, _SURROUNDINGS).nanmedian(-1).values.clamp(min=excess.shape[-1])
    is_spread = (_STANDS_OUT * _window(squares, _REACH + 1) > energy.unsqueeze(-1) / _REACH).sum(-1) > _REACH
    return is_spread & (smooth > _SMOOTH * energy) & (energy > 2 * _REACH * _STANDS_OUT * usual)


def _window(values: Tensor, reach: int) -> Tensor:
    """Each of (B, K, ...) with those around it, along a new last axis. Past the ends they are NaN."""
    return pad(values, (0, 0) * (values.ndim - 2) + (reach, reach), value=torch.nan).unfold(
        1, 2 * reach + 1, 1
    )


def _neighbours(values: Tensor) -> Tensor:
    windows = _window(values, _REACH)
    return torch.cat([windows[..., :_REACH], windows[..., _REACH + 1 :]], -1)


def _undoes(group: Group, offsets: Tensor, within: Tensor, scale: Tensor) -> Tensor:
    """Whether each offset undoes the one before, in the body's frame or, given the motion `within`, in the world's."""
    first, second = offsets[:-1], offsets[1:]
    carried = group.compose(group.compose(within, second), group.inverse(within))
    whole, *left = (
        (group.log(own).square() / scale).sum(-1)
        for own in (first, group.compose(first, second), group.compose(first, carried))
    )
    return torch.minimum(*left) < _LEFT_OVER * whole


def _disjoint(is_run: np.ndarray, lengths: np.ndarray) -> list[int]:
    """Neighbouring runs share a break, so only one is real. Chooses the most runs, and of those the fewest poses."""
    gains = is_run * (1 - lengths / (np.abs(lengths).sum() + 1))
    best = np.zeros(len(gains) + 2)
    for index in reversed(range(len(gains))):
        best[index] = max(best[index + 1], gains[index] + best[index + 2])
    chosen, index = [], 0
    while index < len(gains):
        if best[index] > best[index + 1]:
            chosen.append(index)
            index += 1
        index += 1
    return chosen
