"""Fits a draft's kernel and noise to its unrolled path, at a hundredth of the cost on the group."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..compiled.algebra import eye, symmetric
from ..inference.geometry import like_axes
from ..likelihoods import WrappedGaussianLikelihood
from ..models.coordinates import Coordinates, coordinate, is_logarithmic
from ..models.hyperparameters import Hyperparameter, axes_shape, is_duration, learned, series_shape
from .bfgs import minimise
from .draft import Draft
from .hyperprior import Hyperprior
from .starts import WANDER_STEPS, assign, start_kernel, wander_start
from .trials import Trials, takes_more_axes
from .unrolled import STEADY, Levels, Stretches

#: The starting lengthscales, in typical steps. The best of each group gets a descent.
_TIMESCALES = ((2.5, 6.0), (15.0, 40.0, 120.0))
# Anything faster, in steps, could pass for noise and take its place.
_SHORTEST = {"lengthscale": 0.5, "period_length": 3.0}
# In steps. No data can tell a slower wander from the motion, so it stays in the path.
_LONGEST_WANDER = 30.0
#: In steps. A rigid body's velocity lasts for this long, so beside a wander no lengthscale is shorter.
INERTIA = 3.0
_LEAST_QUALITY = 0.05
# The gain in log-evidence that is not worth another step, and the most steps.
_ROUGH, _FINE = (0.1, 30), (0.03, 50)
_NUDGE = 1e-4
# Trials are evaluated together while Python's overhead matters, and memory does not.
_VALUES_AT_ONCE = 2**17
_ENOUGH_FOR_THE_NOISE = 200
# The noise's hyperprior is centred this far above its start. The data bound it from above but often not from
# below, and too little noise is the worse mistake.
_NOISE_LEAN = 2.0

Tick = Callable[[], object]


class Sketch:
    """The fit of a draft's kernel and noise. Its results are written into those modules.

    Each axis of each series is a problem of its own, unless a parameter is shared between them.
    """

    def __init__(self, draft: Draft, stretches: Stretches, tick: Tick, levels: Levels = STEADY) -> None:
        self.draft, self.kernel, self.stretches, self._tick = draft, draft.prior.kernel, stretches, tick
        self.batch, self.axes = draft.batch, torch.Size([*draft.batch, draft.prior.group.dim])
        noise = _noise_of(draft)
        self._noise = noise if isinstance(noise, Hyperparameter) else None
        wander = getattr(draft.likelihood, "wander", None)
        self._wander = [] if wander is None else learned(wander)
        parameters = learned(self.kernel) + self._wander
        for each in self._wander:
            assign(each, wander_start(each, stretches.unrolled), self.batch)
        if self._noise is not None:
            parameters.append(self._noise)
            assign(self._noise, stretches.unrolled.noise_estimate, self.batch)
        shapes, series = set(map(axes_shape, parameters)), {series_shape(p.module) for p in parameters}
        shared = torch.Size([*(series.pop() if len(series) == 1 else ()), 1])
        self.problems = shapes.pop() if len(shapes) == 1 else shared
        self.coordinates = Coordinates(parameters, self.problems.numel())
        self._trials = cache(partial(Trials, self.batch, self.kernel, noise, wander, self.problems.numel()))
        self._values_at_once = _VALUES_AT_ONCE * all(
            map(takes_more_axes, filter(None, (self.kernel, wander)))
        )
        self.levels = levels
        self._is_open = stretches.count.new_ones(self.problems.numel(), dtype=torch.bool)
        #: The data's Fisher information (problems, P, P), where it was last measured.
        self.information: Tensor
        self.point: Tensor
        self.loss: Tensor
        #: How far apart (problems, P) the logarithms of like axes' values are, once they have been pooled.
        self.spread: Tensor | None = None
        self._starts = [[self._start(timescale) for timescale in group] for group in _TIMESCALES]
        self.weak_prior = self.hyperprior = self._bounded(torch.stack(sum(self._starts, [])).mean(0))
        if any(each.kind == "period_length" for each in parameters):
            self._starts.append([self._start(_TIMESCALES[1][0], in_rhythm=True)])
        self.search()

    def search(self) -> None:
        """Descends from several starts."""
        has_timescale = any(map(is_duration, self.coordinates.parameters))
        groups = self._starts if has_timescale else [self._starts[0][:1]]
        points = torch.stack(sum(groups, [])).clamp(self.hyperprior.lower, self.hyperprior.upper)
        sizes = [len(group) for group in groups]
        tried = zip(points.split(sizes), self._evaluate(points)[0].split(sizes), strict=True)
        curvature = torch.diag_embed(torch.full_like(points[0], 10.0)) / (self.count + 10)
        self._descend(torch.stack([_best(*group)[0] for group in tried]), curvature, _ROUGH)
        self.measure_information()

    def search_again(self, is_changed: Tensor, price: Tensor) -> Tensor:
        """Searches the problems whose model has changed. Keeps, and marks, those that gain more than the price."""
        old, evidence = (self.point, self.loss, self.information), self.log_evidence
        self._is_open = is_changed
        self.search()
        self._is_open = torch.ones_like(is_changed)
        is_better = is_changed & (self.log_evidence - evidence > price)
        for new, before in zip((self.point, self.loss, self.information), old, strict=True):
            new[~is_better] = before[~is_better]
        self.restore()
        return is_better

    def refit(self, stretches: Stretches) -> None:
        """Descends from the last result, after the data or the rest of the model have changed."""
        before = self.count
        self.stretches = stretches
        self.information = self.information * self.count / before.clamp(min=1)
        if ((before == 0) & (self.count > 0)).any():
            self.search()
        self._descend(self.point[None], self.hyperprior.covariance(self.information), _FINE)

    def measure_information(self) -> None:
        """From differences of the gradient at the present point."""
        nudges = _NUDGE * pad(eye(self.point, self.point.shape[1]), (0, 0, 1, 0))
        gradients = self._evaluate(self.point + nudges[:, None])[1]
        hessian = (gradients[1:] - gradients[0]).transpose(0, 1) / _NUDGE
        values, vectors = torch.linalg.eigh(symmetric(hessian).nan_to_num(0.0, 0.0, 0.0))
        self.information = (vectors * values.abs().unsqueeze(1)) @ vectors.mT
        self.restore()

    def pool(self) -> None:
        """Lets like axes share the kernel's values, as far as the data agree that they are the same."""
        dim = self.axes[-1]
        if self.problems[-1:] != (dim,) or dim == 1 or not self.weak_prior.precision.all():
            return
        like = (like_axes(self.draft.prior.group, self.point) > 0).double()
        alone = torch.eye(dim, dtype=like.dtype, device=like.device)
        # A long series needs no help with its noise, which it sees here in the prior's frame and not the body's.
        is_long = self.count.max() > _ENOUGH_FOR_THE_NOISE
        like = torch.stack(
            [alone if each is self._noise and is_long else like for each in self.coordinates.parameters], -1
        )
        covariance = self.weak_prior.covariance(self.information)
        self.hyperprior, self.spread = self.weak_prior.pooled(self.point, covariance, like)
        self.refit(self.stretches)

    def restore(self) -> None:
        self.coordinates.write(self.point)

    @property
    def count(self) -> Tensor:
        """The number of poses (problems, 1, 1) behind each problem."""
        return self._per_problem(self.stretches.count[:, None].expand(-1, self.axes[-1]).double()).view(
            -1, 1, 1
        )

    @property
    def covariance(self) -> Tensor:
        """That of the point (problems, P, P) once all the poses, and not only the stretches, have been used."""
        everything = self._per_problem(
            self.stretches.unrolled.timeline.count[:, None].expand(-1, self.axes[-1])
        )
        return self.hyperprior.covariance(
            self.information * everything.view(-1, 1, 1) / self.count.clamp(min=1)
        )

    @property
    def log_evidence(self) -> Tensor:
        """For each problem, up to a constant, with the hyperparameters integrated out by Laplace's method."""
        precision = self.hyperprior.precision
        occam = self.hyperprior.covariance(self.information).logdet() + precision.clamp(min=1e-3).log().sum(1)
        # An axis at rest would favour whichever kernel happens to start smallest.
        return (0.5 * occam - self.loss).nan_to_num(-math.inf) * (
            self._per_problem(self.stretches.unrolled.is_moving) > 0
        )

    def terms(self, stretches: Stretches, levels: Levels) -> Tensor:
        """`Stretches.terms` (B, dim, 2) at the present values, as a function of the levels alone."""
        with torch.no_grad():
            process, noise = self._trials(1).assemble(self.draft)
        return stretches.terms(process, noise, levels, torch.ones_like(stretches.unrolled.is_moving)[None])

    def _per_problem(self, values: Tensor) -> Tensor:
        return values.reshape(self.axes).sum_to_size(self.problems).flatten()

    def _start(self, timescale: float, in_rhythm: bool = False) -> Tensor:
        start_kernel(self.draft, self.stretches.unrolled, timescale, in_rhythm)
        return self.coordinates.read()

    def _bounded(self, centre: Tensor) -> Hyperprior:
        unrolled, coordinates = self.stretches.unrolled, self.coordinates
        coordinates.write(centre)
        prior = Hyperprior.around(coordinates)
        (centres, _, lowers, uppers), is_moving = map(coordinates.split, prior), []
        for place, each in enumerate(coordinates.parameters):
            is_moving.append(unrolled.is_moving.reshape(self.axes).sum_to_size(axes_shape(each)) > 0)
            least = unrolled.least_noise if each is self._noise else None
            if least is not None and (rounding := self.draft.sensors[0].least_noise) is not None:
                least = least.maximum(rounding.expand(self.axes).reshape_as(least))
            if each is self._noise and is_logarithmic(each):
                centres[place] = centres[place] + _NOISE_LEAN
            if is_duration(each):
                least = (self._shortest(each) * unrolled.timeline.typical_step[:, None]).expand_as(
                    unrolled.is_moving
                )
            elif each.kind == "quality_factor":
                least = torch.full_like(unrolled.noise_floor, _LEAST_QUALITY)
            if least is not None and is_logarithmic(each):
                assign(each, least, self.batch)
                lowers[place] = coordinate(each)
            if any(each is own for own in self._wander) and is_logarithmic(each):
                # The data bound how long it lasts from below, and too little wander is the worse mistake.
                centres[place] = centres[place] + math.log(_LONGEST_WANDER / WANDER_STEPS)
                if is_duration(each):
                    uppers[place] = centres[place]
        # On an axis at rest the evidence grows without end as the variances shrink, so they stay as they start.
        is_free = coordinates.join(is_moving)
        return prior._replace(
            centre=coordinates.join(centres),
            lower=torch.where(is_free, coordinates.join(lowers), centre),
            upper=torch.where(is_free, coordinates.join(uppers), centre),
        )

    def _shortest(self, duration: Hyperparameter) -> float:
        is_motion = self._wander and not any(duration is own for own in self._wander)
        return INERTIA if is_motion and duration.kind == "lengthscale" else _SHORTEST[duration.kind]

    def _evaluate(self, points: Tensor, is_wanted: Tensor | bool = True) -> tuple[Tensor, Tensor]:
        """The losses (T, problems) and the gradients at trial points (T, problems, P)."""
        self._tick()
        wanted = (self._is_open & (self.count.flatten() > 0) & is_wanted).expand(points.shape[:2])
        at_once = max(self._values_at_once // max(self.stretches.values.numel(), 1), 1)
        parts = map(self._evaluate_together, points.split(at_once), wanted.split(at_once))
        losses, gradients = map(torch.cat, zip(*parts, strict=True))
        return losses.view(points.shape[:2]), gradients.view_as(points)

    def _evaluate_together(self, points: Tensor, is_wanted: Tensor) -> tuple[Tensor, Tensor]:
        rows, trials = points.flatten(0, 1), self._trials(len(points))
        if not is_wanted.any():
            return torch.zeros_like(rows[:, 0]), torch.zeros_like(rows)
        shape = (len(points), *[1] * (len(self.axes) - len(self.problems)), *self.problems)
        is_wanted = is_wanted.view(shape).expand(-1, *self.axes).reshape(len(points), -1, self.axes[-1])

        def losses() -> Tensor:
            terms = self.stretches.terms(*trials.assemble(self.draft), self.levels, is_wanted)
            return 0.5 * terms.sum(-1).view(-1, *self.axes).sum_to_size(shape).flatten()

        return trials.coordinates.differentiate(losses, rows)

    def _descend(self, starts: Tensor, curvature: Tensor, effort: tuple[float, int]) -> None:
        """Descends from each of the starts (T, problems, P), and keeps each problem's best result."""
        prior = Hyperprior(*(field.repeat(len(starts), 1) for field in self.hyperprior))

        def objective(rows: Tensor, is_wanted: Tensor) -> tuple[Tensor, Tensor]:
            losses, gradients = self._evaluate(rows.view_as(starts), is_wanted.view(starts.shape[:2]))
            return losses.flatten(), gradients.flatten(0, 1)

        first = starts.flatten(0, 1), curvature.repeat(len(starts), 1, 1)
        point, loss, _ = minimise(prior.added_to(objective), *first, (prior.lower, prior.upper), *effort)
        self.point, self.loss = _best(point.view_as(starts), loss.view(starts.shape[:2]))
        self.restore()


def _best(points: Tensor, losses: Tensor) -> tuple[Tensor, Tensor]:
    """For each problem, the one of the points (T, problems, P) with the lowest loss, and that loss."""
    winner = losses.nan_to_num(math.inf, math.inf, math.inf).argmin(0)
    problems = torch.arange(len(winner), device=winner.device)
    return points[winner, problems], losses[winner, problems]


def learned_noise(likelihood: Any) -> Hyperparameter | None:
    """The likelihood's noise on each axis of a pose, if it is to be learned."""
    own = (each for each in learned(likelihood) if each.kind == "noise" and likelihood.reads_poses)
    return next((each for each in own if each.raw.shape[-1:] == (likelihood.group.dim,)), None)


def _noise_of(draft: Draft) -> Hyperparameter | Tensor:
    """A noise to learn, or else the known variances (B, K, dim)."""
    if (own := learned_noise(draft.likelihood)) is not None:
        return own
    known = draft.problem().on_knots[0].noise
    if known is not None and not learned(draft.likelihood) and learned(draft.prior.kernel):
        return known.covariance.diagonal(dim1=-2, dim2=-1)
    return learned(
        WrappedGaussianLikelihood(draft.prior.group, batch_shape=draft.batch).to(draft.timeline.guess)
    )[0]
