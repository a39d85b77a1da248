"""Chooses the kernel and the mean velocity by their evidence on the unrolled path."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy

import torch

from ..models.hyperparameters import learned
from ..models.summary import describe
from .draft import Draft
from .priors import candidates, wander_kernel
from .sketch import INERTIA, Sketch, Tick
from .unrolled import STEADY, Levels, Stretches

_POSES_A_PARAMETER = 8
# The filter keeps a covariance for each pose. This bounds their entries, and so the states of a long series.
_MOST_ENTRIES = 3e8
_SMALLEST_KERNEL = 3
# A state more costs time in every later query, so it has to earn this much log-evidence.
_PRICE_OF_A_STATE = 2.0
_STEADY_LAG = 15


def choose_kernel(
    draft: Draft,
    axes: torch.Size,
    stretches: Stretches,
    may_wander: bool,
    tick: Tick,
    levels: Levels = STEADY,
) -> tuple[Sketch, dict[str, float]]:
    """The sketch of the best candidate. Also returns each one's log-evidence, less the winner's."""
    timeline = stretches.unrolled.timeline
    poses_a_problem = int(timeline.count.sum()) / axes[:-1].numel()
    most_states = max((_MOST_ENTRIES / int(timeline.count.max())) ** 0.5 / axes[-1], _SMALLEST_KERNEL)

    def tried(draft: Draft) -> Iterator[tuple[float, Sketch]]:
        wander = getattr(draft.likelihood, "wander", None)
        for kernel in candidates(axes):
            size = kernel.state_space().increments().size + (wander is not None)
            parameters = len(learned(kernel)) + (0 if wander is None else len(learned(wander)))
            if size <= most_states and parameters <= max(poses_a_problem / _POSES_A_PARAMETER, 2):
                sketch = Sketch(draft.with_prior(kernel=kernel.to(timeline.guess)), stretches, tick, levels)
                yield float(sketch.log_evidence.sum()) - _PRICE_OF_A_STATE * size, sketch

    ranked = list(tried(draft))
    if may_wander:
        likelihood = deepcopy(draft.likelihood)
        likelihood.wander = wander_kernel(axes).to(timeline.guess)
        others = tried(draft.with_likelihood(likelihood))
        # Wander has to help the first candidate, before the others are tried with it.
        if (first := next(others, None)) and first[0] > ranked[0][0]:
            ranked = [pair for pair in ranked if _has_inertia(pair[1])] + [first, *others]
    ranked.sort(key=lambda pair: -pair[0])
    best, winner = ranked[0]
    winner.restore()
    return winner, {_name(sketch): score - best for score, sketch in ranked}


def _has_inertia(sketch: Sketch) -> bool:
    """Whether no term of the kernel has taken the place of a wander."""
    sketch.restore()
    shortest = INERTIA * sketch.stretches.unrolled.timeline.typical_step.min()
    return all(
        (each.value >= shortest).all() for each in learned(sketch.kernel) if each.kind == "lengthscale"
    )


def _name(sketch: Sketch) -> str:
    return describe(sketch.kernel) + ", with wander" * (
        getattr(sketch.draft.likelihood, "wander", None) is not None
    )


def choose_mean_velocity(sketch: Sketch) -> None:
    """Gives each axis its average velocity as a mean, where that is worth the price of a parameter."""
    unrolled = sketch.stretches.unrolled
    is_step = (unrolled.place_in_run > 0) & unrolled.timeline.is_anchor
    moves = (
        torch.diff(unrolled.path, dim=1, prepend=unrolled.path[:, :1]).nan_to_num(0.0) * is_step[..., None]
    )
    elapsed = (unrolled.timeline.knots.steps * is_step).sum(1, keepdim=True).expand(-1, moves.shape[-1])
    square, duration = unrolled.move(_STEADY_LAG)

    def pooled(values: torch.Tensor) -> torch.Tensor:
        return values.reshape(sketch.axes).sum_to_size(sketch.problems)

    velocity = (pooled(moves.sum(1)) / pooled(elapsed)).nan_to_num(0.0)
    is_steady = velocity.square() * pooled(duration.square().expand_as(square)) > 0.25 * pooled(square)
    is_steady &= pooled(unrolled.is_moving) > 0
    if not is_steady.any():
        return
    sketch.draft = sketch.draft.with_prior(mean_velocity=velocity * is_steady)
    price = 0.5 * sketch.count.flatten().clamp(min=1).log() + 1
    is_worth_it = sketch.search_again(is_steady.flatten(), price).view_as(velocity)
    sketch.draft = sketch.draft.with_prior(mean_velocity=velocity * is_worth_it)
