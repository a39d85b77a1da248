"""Decides which rows are outliers, while the fit works on the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn.functional import pad

from ..compiled.algebra import solve
from ..inference import Solution, Splits
from ..inference import solve as solve_problem
from ..inference.indexing import take
from ..likelihoods import ContaminatedLikelihood, WrappedGaussianLikelihood
from ..likelihoods.screening import against_neighbours, peaks, screen
from ..models import Jumps
from .breaks import find_breaks
from .draft import Draft
from .report import outlier_rows

_FALSE_ALARMS = 1e-9
# In typical steps, in rows, and in mean squares of a step's move.
_GAP, _BESIDE, _SLIGHT = 4.0, 4, 0.1
# The step to a wild pose misses by its whole error. This part of the square rules that out.
_UNSHOWN = 0.3
_LEAST_RATE, _MOST_RATE = 1e-9, 0.49
MOST_REVIEWS = 4
#: New outliers force a new fit if they held this part of all the misfit.
WORTH_A_REFIT = 0.1


class Outliers:
    """The verdict (B, K) on each of the knots of a draft with one sensor of poses."""

    def __init__(self, draft: Draft) -> None:
        self.values, self.timeline = draft.sensors[0].readings, draft.timeline
        timeline = draft.timeline
        self._breaks = breaks = find_breaks(timeline)
        is_wild = screen(
            timeline.group, timeline.knots.times, timeline.guess, timeline.is_anchor & ~breaks.is_flipped
        )
        self.is_out = breaks.is_flipped | (is_wild & ~breaks.is_burst & ~breaks.is_by_jump)
        times = timeline.knots.times.masked_fill(~breaks.is_jump, torch.inf).sort(1).values
        most = int(breaks.is_jump.sum(1).max())
        self.jumps = Jumps(times[:, :most].reshape(*draft.batch, most)) if most else None
        self._threshold = chdtri(timeline.group.dim, _FALSE_ALARMS)
        self._predicted = timeline.guess
        is_gap = timeline.knots.steps > _GAP * timeline.typical_step[:, None]
        self._is_by_gap = pad(is_gap, (_BESIDE - 1, _BESIDE)).unfold(1, 2 * _BESIDE, 1).any(-1)

    def report(self) -> dict[str, list[Any]]:
        marks = {"outliers": self.is_out, "jumps": self._breaks.is_jump}
        return {name: outlier_rows(self._by_row(own)) for name, own in marks.items()}

    def left_out_of(self, draft: Draft) -> Draft:
        """The draft with the jumps, and with the outliers missing and no other rows."""
        draft = draft.with_prior(jumps=self.jumps)
        kept = self.values.masked_fill(self._by_row(self.is_out).unsqueeze(-1), torch.nan)
        return (
            draft
            if kept.isnan().equal(draft.sensors[0].readings.isnan())
            else draft.with_sensor(readings=kept)
        )

    def settle(self, draft: Draft, refit: Callable[[Draft], object] = lambda _: None) -> Draft:
        """Reviews until no verdict changes. The last round can only take poses back."""
        for remaining in reversed(range(MOST_REVIEWS)):
            with torch.no_grad():
                change = self.review(solve_problem(draft.problem(), Splits.LOST_GAPS), may_add=remaining > 0)
            if change is None:
                break
            draft = self.left_out_of(draft)
            if change > WORTH_A_REFIT:
                refit(draft)
        return draft

    @torch.no_grad()
    def review(self, solution: Solution, may_add: bool = True) -> float | None:
        """Judges each pose by what the others predict of it.

        Gives None if nothing changed, or else the largest part of a series' misfit that new outliers held.
        """
        is_kept, is_reading = self.timeline.is_anchor & ~self.is_out, solution.problem.knots.sensor == 0
        errors, distances = (
            torch.zeros_like(self.timeline.moves),
            torch.full_like(self.timeline.knots.times, torch.nan),
        )
        errors[is_kept], distances[is_kept] = (part[is_reading] for part in solution.left_out())
        total = distances.nansum(1)
        if self.is_out.any():
            errors[self.is_out], distances[self.is_out] = self._predict_those_out(solution)
        scores = against_neighbours(distances, self.timeline.group.dim)
        # Beside a gap, a miss that is small against the motion is more likely the prior's fault than the pose's.
        is_slight = (errors.square() / solution.problem.timeline.mean_square_move[:, None]).mean(-1) < _SLIGHT
        is_wild = (scores > self._threshold) & ~(is_slight & self._is_by_gap)
        is_wild &= ~self._is_motion(errors)
        is_new = peaks(scores * (is_kept & is_wild), self._threshold) & may_add
        is_out = is_new | (self.is_out & is_wild) | self._breaks.is_flipped
        if torch.equal(is_out, self.is_out):
            return None
        self.is_out = is_out
        return float(((distances * is_new).nansum(1) / total).nan_to_num(0.0).max())

    @torch.no_grad()
    def taken_back(self, draft: Draft) -> Draft:
        """The draft with every pose again, under a likelihood that expects such outliers, if it has one."""
        if not (self.is_out.any() and isinstance(draft.likelihood, WrappedGaussianLikelihood)):
            return draft
        group, noise, batch = draft.likelihood.group, draft.likelihood.noise, self.values.shape[:-2]
        own = noise.shape[:-1]

        def pooled(values: Tensor) -> Tensor:
            return values.view(*batch, -1).sum_to_size(*own, values.shape[-1])

        path = torch.where(self.is_out[..., None], self._predicted, self.timeline.guess)
        count = pooled(self.is_out.sum(1, keepdim=True))
        squares = pooled(group.difference(path, self.timeline.guess).square().sum(1)) / count.clamp(min=1)
        likelihood = ContaminatedLikelihood(group, batch_shape=own, wander=draft.likelihood.wander).to(noise)
        likelihood.noise, likelihood.outlier_noise = noise, squares + noise
        likelihood.outlier_rate = (count / pooled(self.timeline.count[:, None])).clamp(
            _LEAST_RATE, _MOST_RATE
        )
        # The posterior has a mode for each choice of outliers. Starting here keeps the one that was found.
        return draft.with_sensor(
            readings=self.values, likelihood=likelihood, initial_path=self._to_rows(path, self.values)
        )

    def _is_motion(self, errors: Tensor) -> Tensor:
        """The poses in a burst, after a jump, or at a corner, where the error shows in no step."""
        breaks = self._breaks
        squares = (errors.square() / breaks.scale.unsqueeze(1)).sum(-1)
        return breaks.is_burst | breaks.is_jump | (breaks.largest_miss < _UNSHOWN * squares)

    def _by_row(self, marks: Tensor) -> Tensor:
        return self._to_rows(marks[..., None], self.values[..., :1].isinf())[..., 0]

    def _predict_those_out(self, solution: Solution) -> tuple[Tensor, Tensor]:
        """The errors and squared distances of the poses that the solution has not seen, in order."""
        problem, timeline, group = solution.problem, self.timeline, solution.problem.frame.named
        places = (~self.is_out).byte().argsort(dim=1, stable=True)[:, : int(self.is_out.sum(1).max())]
        times = take(timeline.knots.times, places)
        query, sensor = solution.at(times), problem.sensors[0].rows(take(timeline.knots.row, places))
        law = problem.at_its_level(sensor, times).noise
        assert law is not None
        mean, covariance, noise = (
            query.sensed(problem.frame, 0),
            query.sensed_covariance(problem.frame, 0),
            law.covariance,
        )
        error, is_out = group.difference(mean, take(timeline.guess, places)), take(self.is_out, places)
        distance = (error * solve(covariance + noise, error.unsqueeze(-1))[0].squeeze(-1)).sum(-1)
        self._predicted = timeline.guess.index_put((self.is_out,), mean[is_out])
        return error[is_out], distance[is_out]

    def _to_rows(self, at_knots: Tensor, elsewhere: Tensor) -> Tensor:
        """Values (B, K, n) put in their rows of a copy of `elsewhere` (*batch, N, n)."""
        result = elsewhere.reshape(len(at_knots), -1, at_knots.shape[-1]).clone()
        member, knot = self.timeline.is_anchor.nonzero(as_tuple=True)
        result[member, self.timeline.knots.row[member, knot]] = at_knots[member, knot]
        return result.view_as(elsewhere)
