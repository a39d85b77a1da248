"""A model's evidence as a density that can be set beside another model's."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..fitting.fit import fit
from ..groups import Group
from ..inference import Splits, solve
from ..models import Intensity, LieGP
from .split import Split


class Incomparable(ValueError):
    """Says why a row's evidence would mislead."""


class Evidence(NamedTuple):
    """The log-evidence of a whole batch, and the number of its readings.

    `flat_restarts` are the (member, time) at which a position starts afresh. Each conditions on one more pose.
    """

    value: float
    readings: int
    flat_restarts: tuple[tuple[int, float], ...]


@torch.no_grad()
def measure(model: LieGP) -> Evidence:
    """From a cold start. Angles that start afresh after a gap are uniform, so the pose there is paid for."""
    solution = solve(model.problem(), Splits.LOST_GAPS)
    value, count = float(solution.log_evidence().sum()), int(solution.problem.timeline.count.sum())
    knots = solution.problem.knots
    members, times = knots.is_split.nonzero()[:, 0].tolist(), knots.times[knots.is_split].tolist()
    volume = math.prod(_volume(factor) for factor in model.prior_group.factors if any(factor.angular))
    if volume < math.inf:
        return Evidence(value - len(times) * math.log(volume), count, ())
    return Evidence(value, count, tuple(zip(members, times, strict=True)))


def _volume(factor: Group) -> float:
    """Under the Haar measure that is Lebesgue's on the tangent space at the identity."""
    if not all(factor.angular):
        return math.inf
    return factor.period * (4 * math.pi if factor.quaternions else 1)


def log_evidence(model: LieGP, split: Split) -> float:
    """Of the split's seen poses given the first, in nats a pose, against the measure of the model's own group."""
    if any(role.is_free and role.derivative for role in model.covar_module.state_space().roles):
        raise Incomparable("Its first velocity has an arbitrarily wide prior.")
    if model.jumps is not None:
        raise Incomparable("Its pose starts afresh at a jump, so it does not explain the pose there.")
    if model.intensity is not None or model.noise_intensity is not None:
        model = _without_bursts(model, split)
    if any(isinstance(part, Intensity) for part in model.modules()):
        raise Incomparable("Its levels of noise are fitted to the poses, and not integrated out.")
    evidence, count = measure(model), int(split.is_seen.sum())
    if evidence.readings != count:
        raise Incomparable(f"It explains {evidence.readings} poses, and was given {count}.")
    if evidence.flat_restarts:
        raise Incomparable("Its position starts afresh after a gap, so it does not explain the pose there.")
    return evidence.value / (count - 1)


def _without_bursts(model: LieGP, split: Split) -> LieGP:
    """Bursts have a fitted level for every few poses, which would flatter the evidence."""
    return fit(
        split.times,
        model.train_targets,
        model.group,
        kernel=model.covar_module,
        likelihood=model.likelihood,
        prior_group=model.prior_group,
        mean_velocity=model.mean_velocity.detach(),
        progress=False,
    )
