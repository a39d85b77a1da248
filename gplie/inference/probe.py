"""Calls a likelihood once before any search, to learn what it reads and to catch one that is wrong."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiled.algebra import solve
from .sensor import Sensor
from .sites import Site

# The sites are taken this far from the guess, since a pose's slope is zero at the pose itself.
_ASIDE = 0.03
# Any of these may confirm the slope. The second suits a site in float32, and the third a very sharp one.
_NUDGES = (1e-4, 1e-2, 1e-7)
# Far above what a difference quotient loses, and what the volume of Exp adds to a pose's slope.
_TOLERANCE = 0.1


class Needs(NamedTuple):
    """What a sensor reads of the body: the pose, and the highest derivative."""

    pose: bool = True
    derivative: int = 0
    #: Whether its site's design or noise changes as the body moves.
    bends: bool = False


@torch.no_grad()
def probe(sensor: Sensor, poses: Tensor) -> Needs:
    """From a guess (B, N, width) at the poses of its rows."""
    group, name, is_present = sensor.likelihood.group, type(sensor.likelihood).__name__, sensor.is_present
    generator = torch.Generator(poses.device).manual_seed(0)
    aside, along = torch.randn(
        2, 3, *poses.shape[:2], group.dim, generator=generator, dtype=poses.dtype, device=poses.device
    )
    poses = group.retract(poses, _ASIDE * aside[0])

    def site_at(nudge: float) -> Site:
        moved = group.retract(poses, nudge * along[0])
        return sensor.site(moved, lambda order: _ASIDE * aside[order] + nudge * along[order])

    site = site_at(0.0)
    kinds, rest = divmod(site.design.shape[-1], group.dim)
    if rest or not 1 <= kinds <= len(along):
        raise ValueError(f"{name}'s design must have {group.dim} or {2 * group.dim} columns on {group}.")
    for field, part in zip(Site._fields, site, strict=True):
        if not part[is_present].isfinite().all():
            raise ValueError(
                f"{name} gives a site whose {field} is NaN or infinite, near the first guess at the path."
            )
    change = site.design @ torch.cat(along[:kinds].unbind(), -1).unsqueeze(-1)
    stated = (change * solve(site.noise, site.value.unsqueeze(-1))[0]).sum((-2, -1))[is_present]
    for nudge in _NUDGES:
        nudged = site_at(nudge)
        above, below = (own.log_density()[is_present] for own in (nudged, site_at(-nudge)))
        found = (above - below) / (2 * nudge)
        if (found - stated).norm() <= _TOLERANCE * found.norm() + 1e-13 / nudge * (above.abs() + 1).norm():
            break
    else:
        raise ValueError(
            f"{name}'s site disagrees with itself: its design gives {stated.norm() / found.norm():.3g} times the slope "
            "that its own density has as the body moves, or a slope in another direction. Correct the design, or "
            "subclass ResidualLikelihood, which derives it from a residual that reads only its own row of the state."
        )
    bends = not (nudged.design.equal(site.design) and nudged.noise.equal(site.noise))
    return Needs(bool(site.design[..., : group.dim][is_present].any()), kinds - 1, bends)
