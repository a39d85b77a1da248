"""The order of the work: a pilot fit, the choice of prior, and the finish on the group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..inference import ConvergenceError, Solution, Splits, solve
from ..inference.indexing import before
from .bursts import learn_intensities
from .choice import choose_kernel, choose_mean_velocity
from .draft import Draft
from .outliers import MOST_REVIEWS, WORTH_A_REFIT, Outliers
from .refine import refine
from .sketch import Sketch, Tick
from .unrolled import STEADY, Stretches, Unrolled

# The most poses, of each series and of a whole batch, on which priors are compared.
_SAMPLE = (1500, 4500)
# The winner is sketched on this many poses of each series, or this share. The finish on the group uses all.
_ENOUGH, _ENOUGH_SHARE = 10_000, 0.05
# Noise with this many times its usual variance has a say in the choice of kernel.
_LOUD = 20.0


class Pilot(NamedTuple):
    sketch: Sketch
    #: The smoothed poses at the timeline's knots, if they were found.
    path: Tensor | None
    #: The timeline's steps that needed knots inside them.
    is_bent: Tensor | None
    log_evidence: float


def fit_pilots(
    drafts: Sequence[Draft], outliers: Outliers | None, tick: Tick
) -> tuple[Pilot, dict[str, float]]:
    """Fits each draft's own kernel, while sorting out the outliers, and keeps the best.

    The drafts differ in their prior's group. Also gives each one's log-evidence, less the winner's.
    """

    def fit_one(draft: Draft) -> tuple[Pilot, Solution | None]:
        return _fit_pilot(outliers.left_out_of(draft) if outliers else draft, tick)

    pilot, solution = fit_one(drafts[0])
    for _ in range(MOST_REVIEWS):
        change = None if outliers is None or solution is None else outliers.review(solution)
        if change is None:
            break
        # A solution is most of the memory, so each goes before the next is made.
        del solution
        pilot, solution = fit_one(drafts[0])
        if change < WORTH_A_REFIT:
            break
    del solution
    pilots = [pilot, *(fit_one(draft)[0] for draft in drafts[1:])]
    best = max(pilots, key=lambda pilot: (pilot.log_evidence, float(pilot.sketch.log_evidence.sum())))
    if len(pilots) == 1 or any(pilot.path is None for pilot in pilots):
        return best, {}
    return best, {repr(own.sketch.draft.prior.group): own.log_evidence - best.log_evidence for own in pilots}


class Choices(NamedTuple):
    """What a fit is free to add to the prior and the noise."""

    mean_velocity: bool
    intensity: bool
    noise: bool


def choose_prior(
    pilot: Pilot, axes: torch.Size, free: Choices, tick: Tick
) -> tuple[Sketch, dict[str, float]]:
    """The sketch of the best kernel and noise. Also gives each one's log-evidence, less the winner's."""
    if free.mean_velocity:
        choose_mean_velocity(pilot.sketch)
    draft = pilot.sketch.draft
    unrolled = Unrolled(
        draft.timeline, pilot.path, draft.is_jump if pilot.is_bent is None else draft.is_jump | pilot.is_bent
    )
    # A rigid body has inertia, so what is rough is the sensor's. A plain angle or vector may be rough itself.
    may_wander, levels = free.noise and not draft.prior.group.is_abelian, STEADY
    for is_last in (False, True):
        sketch, scores = choose_kernel(draft, axes, unrolled.stretches(*_SAMPLE), may_wander, tick, levels)
        sketch.refit(_enough_of(unrolled))
        if free.intensity and draft.likelihood.reads_poses:
            learn_intensities(sketch, free.noise)
        # Under a steady noise, a burst of it will have made a rough kernel win.
        if (
            is_last
            or sketch.levels.noise is None
            or sketch.levels.noise.max() < _LOUD * sketch.levels.noise.median()
        ):
            break
        levels = sketch.levels
    sketch.measure_information()
    sketch.pool()
    return sketch, scores


def keep_kernel(pilot: Pilot) -> Sketch:
    """The pilot's own sketch, on enough of the poses."""
    sketch = pilot.sketch
    sketch.restore()
    sketch.refit(_enough_of(sketch.stretches.unrolled))
    sketch.measure_information()
    return sketch


def finish(draft: Draft, sketch: Sketch, outliers: Outliers | None, tick: Tick) -> Draft:
    """Maximises the evidence on the group, and lets the better model have its say on the outliers."""
    refine(draft, sketch, tick)
    return outliers.settle(draft, lambda kept: refine(kept, sketch, tick)) if outliers else draft


def _fit_pilot(draft: Draft, tick: Tick) -> tuple[Pilot, Solution | None]:
    sketch = Sketch(draft, Unrolled(draft.timeline, None, draft.is_jump).stretches(_SAMPLE[0]), tick)
    if draft.likelihood.reads_poses:
        try:
            with torch.no_grad():
                solution = solve(draft.problem(), Splits.LOST_GAPS)
                return Pilot(sketch, *_at_readings(solution), float(solution.log_evidence().sum())), solution
        except ConvergenceError:
            pass
    return Pilot(sketch, None, None, -math.inf), None


def _enough_of(unrolled: Unrolled) -> Stretches:
    return unrolled.stretches((_ENOUGH_SHARE * unrolled.timeline.count).clamp(min=_ENOUGH))


def _at_readings(solution: Solution) -> tuple[Tensor, Tensor]:
    """The solution's poses at the timeline's knots, and which of those come after knots that were added."""
    timeline, is_reading = solution.problem.timeline, solution.problem.knots.sensor == 0
    path = timeline.guess.index_put((timeline.is_anchor,), solution.reference.poses[is_reading])
    return path, timeline.is_anchor.index_put((timeline.is_anchor,), ~before(is_reading)[is_reading])
