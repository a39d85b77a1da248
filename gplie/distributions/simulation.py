"""Draws from the continuous-time prior, on steps fine enough that the times asked for do not matter."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..chain import recur
from ..compiled.algebra import square_root
from ..groups import Group
from ..inference.geometry import factor_mask
from .path import Increments

# The most variance that a rotation may gain in one fine step, in rad². One Exp a step then leaves the
# path's variances wrong by about a twelfth of this, relatively.
_TOLERANCE = 0.01
_MOST_STEPS = 50_000_000
_NUMBERS_AT_ONCE = 1 << 22


def simulate(group: Group, space: Increments, mean_velocity: Tensor, times: Tensor, count: int) -> Tensor:
    """Paths (count, ..., N, width) from the identity, at sorted times (..., N) that have the whole batch."""
    steps = times.diff()
    pieces = _pieces(group, space, mean_velocity, times)
    fine = (steps / pieces).repeat_interleave(pieces, -1)
    is_kept = torch.zeros(fine.shape[-1], dtype=torch.bool, device=times.device)
    is_kept[pieces.cumsum(0) - 1] = True
    axes = (*times.shape[:-1], group.dim)

    def draw(covariance: Tensor, *length: int) -> Tensor:
        white = torch.randn(*axes, *length, space.size, count, dtype=times.dtype, device=times.device)
        return square_root(covariance) @ white

    state = draw(space.initial)
    pose = group.identity(count, *axes[:-1], dtype=times.dtype, device=times.device)
    kept = [pose.unsqueeze(-2)]
    # Blocks only bound the memory. Within one, time is a scan.
    block = max(_NUMBERS_AT_ONCE // max(math.prod(axes) * space.size * (count + space.size), 1), 1)
    for first in range(0, fine.shape[-1], block):
        some = fine[..., None, first : first + block]
        transition, noise = space.discretise(some)
        carried = pad((transition[..., 0, :, :] @ state).unsqueeze(-3), (0, 0, 0, 0, 0, some.shape[-1] - 1))
        states = recur(transition, draw(noise, some.shape[-1]) + carried)
        path = group.develop((states[..., 0, :].movedim(-1, 0) + mean_velocity[..., None] * some).mT, pose)
        kept.append(path[..., 1:, :][..., is_kept[first : first + block], :])
        state, pose = states[..., -1, :, :], path[..., -1, :]
    return torch.cat(kept, -2)


@torch.no_grad()
def _pieces(group: Group, space: Increments, mean_velocity: Tensor, times: Tensor) -> Tensor:
    """Into how many equal parts (N − 1,) to cut each step.

    One Exp misses the area that the increments sweep out within its step. That area must be small at every
    finer scale too: a path that only wiggles still drifts by it.
    """
    steps = times.diff()
    if group.is_abelian or steps.numel() == 0:
        return torch.ones(steps.shape[-1], dtype=torch.long, device=times.device)
    span = (times[..., -1:] - times[..., :1]).clamp(min=1e-100)
    ladder = span * torch.exp2(torch.arange(-100, 1, dtype=times.dtype, device=times.device) / 2)
    # The state is at its widest at the end.
    variance = space.advanced(span).covariance_after(ladder.unsqueeze(-2))[..., 0, 0]
    variance = (variance + (mean_velocity[..., None] * ladder.unsqueeze(-2)).square()).cummax(-1).values
    variance = variance * factor_mask(group, lambda factor: not factor.is_abelian, "dim", times)[:, None]
    turn = (variance * times.new_tensor(group.angular)[:, None]).amax(-2, keepdim=True)
    missed = turn * variance * (span / ladder).unsqueeze(-2)
    spread = variance[..., -1:] + (missed * (turn <= 1)).amax(-1, keepdim=True)
    is_fine = ((turn <= _TOLERANCE) & (missed <= _TOLERANCE * spread)).all(-2).cumprod(-1).bool()
    longest = torch.where(is_fine, ladder, ladder[..., :1]).amax(-1, keepdim=True)
    pieces = (steps / longest).ceil().clamp(min=1).reshape(-1, steps.shape[-1]).amax(0)
    if not pieces.sum() <= max(_MOST_STEPS, len(pieces)):
        raise ValueError(
            f"The path turns so much over these times that a sample takes {pieces.sum():.3g} steps, and the "
            f"limit is {_MOST_STEPS:.3g}. Check the units of times and the scale of kernel."
        )
    return pieces.long()
