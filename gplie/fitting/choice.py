"""Chooses the kernel and the mean velocity by their evidence on the unrolled path."""

from __future__ import annotations

import torch

from ..models.hyperparameters import learned
from ..models.summary import describe
from .draft import Draft
from .priors import candidates
from .sketch import Sketch, Tick
from .unrolled import Stretches

_POSES_A_PARAMETER = 8
# The filter keeps a covariance for each pose. This bounds their entries, and so the states of a long series.
_MOST_ENTRIES = 3e8
_SMALLEST_KERNEL = 3
# A state more costs time in every later query, so it has to earn this much log-evidence.
_PRICE_OF_A_STATE = 2.0
_STEADY_LAG = 15


def choose_kernel(
    draft: Draft, axes: torch.Size, stretches: Stretches, tick: Tick
) -> tuple[Sketch, dict[str, float]]:
    """The sketch of the best candidate. Also returns each one's log-evidence, less the winner's."""
    timeline = stretches.unrolled.timeline
    poses_a_problem = int(timeline.count.sum()) / axes[:-1].numel()
    most_states = max((_MOST_ENTRIES / int(timeline.count.max())) ** 0.5 / axes[-1], _SMALLEST_KERNEL)
    sketches, scores = [], []
    for kernel in candidates(axes):
        size, parameters = kernel.state_space().increments().size, len(learned(kernel))
        if size <= most_states and parameters <= max(poses_a_problem / _POSES_A_PARAMETER, 2):
            sketches.append(Sketch(draft.with_prior(kernel=kernel.to(timeline.guess)), stretches, tick))
            scores.append(float(sketches[-1].log_evidence.sum()) - _PRICE_OF_A_STATE * size)
    ranked = sorted(zip(scores, sketches, strict=True), key=lambda pair: -pair[0])
    best, winner = ranked[0]
    winner.restore()
    return winner, {describe(sketch.kernel): score - best for score, sketch in ranked}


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
