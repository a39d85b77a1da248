"""Decides which rows are outliers, while the fit works on the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn.functional import pad

from ..compiled.algebra import solve
from ..inference import Linearisation, Observations, PathPosterior, Splits
from ..inference.indexing import take
from ..likelihoods import ContaminatedLikelihood
from ..likelihoods.screening import against_neighbours, peaks, screen
from ..models import LieGP
from ..models.calibration import left_out
from ..models.solutions import solve_model

_FALSE_ALARMS = 1e-9
# In typical steps, in rows, and in mean squares of a step's move.
_GAP, _BESIDE, _SLIGHT = 4.0, 4, 0.1
_LEAST_RATE, _MOST_RATE = 1e-9, 0.49
MOST_REVIEWS = 4
#: New outliers force a new fit if they held this part of all the misfit.
WORTH_A_REFIT = 0.1


class Outliers:
    """The verdict (B, K) on each of the data's knots. Those that are out are missing from the model."""

    def __init__(self, times: Any, values: Tensor, data: Observations) -> None:
        self.times, self.values, self.data = times, values, data
        self.is_out = screen(data.group, data.knots.times, data.guess, data.is_anchor)
        self._threshold = chdtri(data.group.dim, _FALSE_ALARMS)
        self._predicted = data.guess
        is_gap = data.knots.steps > _GAP * data.typical_step[:, None]
        self._is_by_gap = pad(is_gap, (_BESIDE - 1, _BESIDE)).unfold(1, 2 * _BESIDE, 1).any(-1)

    @property
    def by_row(self) -> Tensor:
        """(*batch, N)."""
        return self._to_rows(self.is_out[..., None], self.values[..., :1].isinf())[..., 0]

    @property
    def kept(self) -> Tensor:
        return self.values.masked_fill(self.by_row.unsqueeze(-1), torch.nan)

    def settle(self, model: LieGP, refit: Callable[[], object] = lambda: None) -> None:
        """Reviews until no verdict changes. The last round can only take poses back."""
        for remaining in reversed(range(MOST_REVIEWS)):
            change = self.review(model, solve_model(model, Splits.LOST_GAPS), may_add=remaining > 0)
            if change is None:
                break
            if change > WORTH_A_REFIT:
                refit()

    @torch.no_grad()
    def review(self, model: LieGP, solution: Linearisation, may_add: bool = True) -> float | None:
        """Judges each pose by what the others predict of it, and updates the model's data.

        Gives None if nothing changed, or else the largest part of a series' misfit that new outliers held.
        """
        is_kept, is_reading = self.data.is_anchor & ~self.is_out, solution.problem.knots.sensor == 0
        errors, distances = (
            torch.zeros_like(self.data.moves),
            torch.full_like(self.data.knots.times, torch.nan),
        )
        errors[is_kept], distances[is_kept] = (part[is_reading] for part in left_out(solution))
        total = distances.nansum(1)
        if self.is_out.any():
            errors[self.is_out], distances[self.is_out] = self._predict_those_out(model, solution)
        scores = against_neighbours(distances, model.group.dim)
        # Beside a gap, a miss that is small against the motion is more likely the prior's fault than the pose's.
        is_slight = (errors.square() / model.observations.mean_square_move[:, None]).mean(-1) < _SLIGHT
        is_wild = (scores > self._threshold) & ~(is_slight & self._is_by_gap)
        is_new = peaks(scores * (is_kept & is_wild), self._threshold) & may_add
        is_out = is_new | (self.is_out & is_wild)
        if torch.equal(is_out, self.is_out):
            return None
        self.is_out = is_out
        model.set_train_data(self.times, self.kept)
        return float(((distances * is_new).nansum(1) / total).nan_to_num(0.0).max())

    @torch.no_grad()
    def take_back(self, model: LieGP) -> None:
        """Gives the model every pose again, under a likelihood that expects such outliers."""
        group, noise, batch = model.group, model.likelihood.noise, self.values.shape[:-2]
        own = noise.shape[:-1]

        def pooled(values: Tensor) -> Tensor:
            return values.view(*batch, -1).sum_to_size(*own, values.shape[-1])

        path = torch.where(self.is_out[..., None], self._predicted, self.data.guess)
        count = pooled(self.is_out.sum(1, keepdim=True))
        squares = pooled(group.difference(path, self.data.guess).square().sum(1)) / count.clamp(min=1)
        likelihood = ContaminatedLikelihood(group, batch_shape=own).to(noise)
        likelihood.noise, likelihood.outlier_noise = noise, squares + noise
        likelihood.outlier_rate = (count / pooled(self.data.count[:, None])).clamp(_LEAST_RATE, _MOST_RATE)
        model.likelihood = likelihood
        # The posterior has a mode for each choice of outliers. Starting here keeps the one that was found.
        model.set_train_data(self.times, self.values, self._to_rows(path, self.values))

    def _predict_those_out(self, model: LieGP, solution: Linearisation) -> tuple[Tensor, Tensor]:
        """The errors and squared distances of the poses that the solution has not seen, in order."""
        group, data = model.group, self.data
        places = (~self.is_out).byte().argsort(dim=1, stable=True)[:, : int(self.is_out.sum(1).max())]
        query = PathPosterior(solution, data.typical_step).at(take(data.knots.times, places))
        mean, covariance = query.pose(), query.covariance()
        if group != model.prior_group:
            change = group.from_decoupled(mean)
            covariance = change @ covariance @ change.mT
        noise = model.assemble()[1][0].rows(take(data.knots.row, places)).arguments[0]
        error, is_out = group.difference(mean, take(data.guess, places)), take(self.is_out, places)
        distance = (error * solve(covariance + noise, error.unsqueeze(-1))[0].squeeze(-1)).sum(-1)
        self._predicted = data.guess.index_put((self.is_out,), mean[is_out])
        return error[is_out], distance[is_out]

    def _to_rows(self, at_knots: Tensor, elsewhere: Tensor) -> Tensor:
        """Values (B, K, n) put in their rows of a copy of `elsewhere` (*batch, N, n)."""
        result = elsewhere.reshape(len(at_knots), -1, at_knots.shape[-1]).clone()
        member, knot = self.data.is_anchor.nonzero(as_tuple=True)
        result[member, self.data.knots.row[member, knot]] = at_knots[member, knot]
        return result.view_as(elsewhere)
