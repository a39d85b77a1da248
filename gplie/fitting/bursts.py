"""Learns how the motion's process noise, and the sensor's noise, vary in time.

Each log-level is a Matérn ½ process that like axes share, plus one for each axis. The path is integrated out,
and the levels are found by Fisher scoring, in which each step is itself a smoothing problem.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..chain import Chain, Sites
from ..inference import Timeline
from ..inference.geometry import like_axes
from ..inference.indexing import positions
from ..inference.process import interpolate_levels
from ..models import Intensity
from ..statespace import matern
from .sketch import Sketch
from .unrolled import Levels

_STEPS_A_NODE = 5
_NODES_IN_A_GAP = 4
_FEWEST_POSES = 100
# A level lasts for as long as the data take to resolve this many kicks of the process noise.
_KICKS = 12.0
_FIRST_VARIANCE, _VARIANCES = 0.5, (1e-3, 6.0)
_ITERATIONS = 4
_LEAST_GAIN = 3.0


class _Levels(NamedTuple):
    """A posterior (B, dim, J), with the prior's variance (B, dim) and what it costs in log-evidence."""

    mean: Tensor
    variance: Tensor
    prior_variance: Tensor
    cost: Tensor


def learn_intensities(sketch: Sketch, of_noise: bool) -> None:
    """Gives the sketch's draft the intensities that raise the evidence, and refits the kernel under them.

    The two are learned together, as twice the axes, since either could pass for the other.
    """
    unrolled, whole = sketch.stretches.unrolled, sketch.stretches.unrolled.stretches()
    timeline, dim = unrolled.timeline, unrolled.timeline.group.dim
    is_counted = unrolled.is_moving & (timeline.count >= _FEWEST_POSES)[:, None]
    if not is_counted.any():
        return
    times, like = _nodes(timeline), torch.block_diag(*[like_axes(timeline.group, timeline.guess)] * 2)
    nothing = times.new_zeros(len(times), 2 * dim, times.shape[1])
    shared = own = _Levels(nothing, nothing, nothing[..., 0] + _FIRST_VARIANCE, nothing[..., 0])
    is_live = torch.cat([is_counted, is_counted & of_noise & ~_is_mostly_rounding(sketch)], 1)

    def at_knots(logs: Tensor) -> Levels:
        parts = zip(
            logs.split(dim, 1),
            is_live.split(dim, 1),
            (timeline.knots.middles, timeline.knots.times),
            strict=True,
        )
        return Levels(
            *(
                interpolate_levels(times, (own * live[..., None]).mT, at) if live.any() else None
                for own, live, at in parts
            )
        )

    def evidence_at(logs: Tensor) -> tuple[Tensor, Tensor]:
        terms = sketch.terms(whole, at_knots(logs))
        return -0.5 * (terms.detach().sum(-1) * is_counted).sum(1), terms

    def measure(logs: Tensor) -> tuple[Tensor, Tensor]:
        """At each node, the kicks' squared size and their effective number."""
        logs = logs.detach().requires_grad_()
        size, number = (
            torch.autograd.grad(part.sum(), logs, retain_graph=True)[0]
            for part in evidence_at(logs)[1].unbind(-1)
        )
        return -size, number.clamp(min=0)

    size, number = measure(nothing)
    duration = times[:, -1:] - times[:, :1]
    timescale = (_KICKS * duration / (number.sum(-1) @ like)).minimum(duration)
    pooled = (like > 0).to(like.dtype)
    for iteration in range(2 * _ITERATIONS):
        weight = 0.4 * number + 0.25 * (size - number).clamp(min=0) + 1e-9
        target = shared.mean + own.mean + 0.5 * (size - number) / weight
        for _ in range(2):
            total = pooled @ weight
            shared = _smooth(times, pooled @ ((target - own.mean) * weight) / total, total, timescale, shared)
            own = _smooth(times, target - shared.mean, weight, timescale, own)
        logs = shared.mean + own.mean
        if iteration == _ITERATIONS - 1:
            cost = (own.cost + shared.cost * like.diagonal()) * is_live + _LEAST_GAIN / dim
            # Neither, the motion's, the noise's, or both.
            subsets = nothing.new_tensor(
                [[0, 0], [1, 0], [0, 1], [1, 1]][: 2 + 2 * of_noise]
            ).repeat_interleave(dim, 1)
            with torch.no_grad():
                gains = torch.stack(
                    [evidence_at(logs * chosen[:, None])[0] - cost @ chosen for chosen in subsets]
                )
            is_live = is_live & (subsets[gains.nan_to_num(-math.inf).argmax(0)] > 0)
            sketch.levels = at_knots(logs)
            if not is_live.any():
                return
            sketch.refit(sketch.stretches)
        if iteration < 2 * _ITERATIONS - 1:
            size, number = measure(logs)
    # Error bars need the level's mean, which exceeds its mode most where the data say least.
    logs = logs + (shared.variance + own.variance) / 2
    is_end = ((times == times[:, :1]) | (times == times[:, -1:]))[:, None]
    average = (logs.exp() * ~is_end).sum(-1, keepdim=True) / (~is_end).sum(-1, keepdim=True).clamp(min=1)
    logs = torch.where(is_end, level_ahead(logs, average), logs).masked_fill(~is_live[..., None], 0.0)
    sketch.levels = at_knots(logs)
    motion, noise = (
        Intensity(times.view(*sketch.batch, -1), own.mT.reshape(*sketch.batch, -1, dim)).requires_grad_(False)
        if live.any()
        else None
        for own, live in zip(logs.split(dim, 1), is_live.split(dim, 1), strict=True)
    )
    sketch.draft = sketch.draft.with_prior(intensity=motion, noise_intensity=noise)


def _is_mostly_rounding(sketch: Sketch) -> Tensor:
    """The axes (B, dim) whose noise is mostly that of rounding, which is steady."""
    least, dim = sketch.draft.sensors[0].least_noise, sketch.axes[-1]
    if least is None or not hasattr(sketch.draft.likelihood, "noise"):
        return torch.zeros_like(sketch.stretches.unrolled.is_moving)
    return (sketch.draft.likelihood.noise < 2 * least).reshape(-1, dim)


def level_ahead(last: Tensor, average: Tensor) -> Tensor:
    """The log-level that holds for all forecasts, from the last one and the average level. A rest does not last."""
    return torch.logaddexp(last, average.log()) - math.log(2)


def _nodes(timeline: Timeline) -> Tensor:
    """Times (B, J) a few steps apart, with a few in each gap. A shorter series repeats its last."""
    steps = timeline.knots.steps / (_STEPS_A_NODE * timeline.typical_step[:, None])
    # Where steps are uneven, the nodes follow the rows and not the clock.
    steps = torch.where(steps > 1, steps.clamp(max=_NODES_IN_A_GAP), (steps > 0) / _STEPS_A_NODE)
    progress = steps.cumsum(1)
    counts = (progress[:, -1:] + 0.01).floor().clamp(min=1)
    fractions = positions(steps.new_empty(len(steps), int(counts.max()) + 1)) / counts
    wanted = fractions.clamp(max=1.0) * progress[:, -1:]
    right = torch.searchsorted(progress, wanted).clamp(max=steps.shape[1] - 1)
    short = ((progress.gather(1, right) - wanted) / steps.gather(1, right)).nan_to_num(0.0)
    return (
        (timeline.knots.times.gather(1, right) - short * timeline.knots.steps.gather(1, right))
        .cummax(1)
        .values
    )


def _smooth(times: Tensor, target: Tensor, weight: Tensor, timescale: Tensor, last: _Levels) -> _Levels:
    """The levels given targets with these precisions, and MacKay's update of their prior variance."""
    space = matern(1, timescale).scaled(last.prior_variance)
    chain = Chain(
        space.steps(times[:, None]), Sites(None, target[..., None, None], 1 / weight[..., None, None])
    )
    mean, variance = chain.means()[..., 0, 0], chain.marginals()[..., 0, 0]
    roughness, resolved = (mean * weight * (target - mean)).sum(-1), (weight * variance).sum(-1)
    cost = 0.5 * (roughness + chain.terms()[1] + weight.log().sum(-1))
    # One imagined level that agrees with the first guess keeps a short series from an extreme.
    prior_variance = (last.prior_variance * roughness + _FIRST_VARIANCE) / (resolved + 1)
    return _Levels(mean, variance, prior_variance.clamp(*_VARIANCES), cost)
