"""Fits a model's kernel and noise to its unrolled path, at a hundredth of the cost on the group."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..inference import Prior
from ..inference.observations import like_axes
from ..likelihoods import PoseLikelihood, WrappedGaussianLikelihood
from ..models import LieGP
from ..models.hyperparameters import Hyperparameter, axes_shape, is_duration, series_shape
from .bfgs import Minimum, minimise
from .coordinates import Coordinates, coordinate, is_logarithmic
from .hyperprior import Hyperprior
from .starts import assign, learned, start_kernel
from .unrolled import Stretches

#: The starting lengthscales, in typical steps. The best of each group gets a descent.
_TIMESCALES = ((2.5, 6.0), (15.0, 40.0, 120.0))
# Anything faster, in steps, could pass for noise and take its place.
_SHORTEST = {"lengthscale": 0.5, "period_length": 3.0}
_LEAST_QUALITY = 0.05
# The gain in log-evidence that is not worth another step, and the most steps.
_ROUGH, _FINE = (0.1, 30), (0.03, 50)
_NUDGE = 1e-4
_ENOUGH_FOR_THE_NOISE = 200
# The noise's hyperprior is centred this far above its start. The data bound it from above but often not from
# below, and too little noise is the worse mistake.
_NOISE_LEAN = 2.0

Tick = Callable[[], object]


class Sketch:
    """The fit of the kernel that the model has when this is made. Its results are written into the model.

    Each axis of each series is a problem of its own, unless a parameter is shared between them.
    """

    def __init__(self, model: LieGP, stretches: Stretches, tick: Tick) -> None:
        self.model, self.kernel, self.stretches, self._tick = model, model.covar_module, stretches, tick
        self.batch, self.axes = model.batch_shape, torch.Size([*model.batch_shape, model.group.dim])
        self._noise, self._known_noise = _noise_of(model)
        parameters = learned(self.kernel)
        if self._noise is not None:
            parameters.append(self._noise)
            assign(self._noise, stretches.unrolled.noise_estimate, self.batch)
        shapes, series = set(map(axes_shape, parameters)), {series_shape(p.module) for p in parameters}
        shared = torch.Size([*(series.pop() if len(series) == 1 else ()), 1])
        self.problems = shapes.pop() if len(shapes) == 1 else shared
        self.coordinates = Coordinates(parameters, self.problems.numel())
        self._is_open = stretches.count.new_ones(self.problems.numel(), dtype=torch.bool)
        #: The data's Fisher information (problems, P, P) at the present point.
        self.information: Tensor
        #: How far apart (problems, P) the logarithms of like axes' values are, once they have been pooled.
        self.spread: Tensor | None = None
        self._starts = [[self._start(timescale) for timescale in group] for group in _TIMESCALES]
        self.weak_prior = self.hyperprior = self._bounded(torch.stack(sum(self._starts, [])).mean(0))
        self.search()

    def search(self) -> None:
        """Descends from several starts."""
        curvature = torch.diag_embed(torch.full_like(self._starts[0][0], 10.0)) / (self.count + 10)
        has_timescale = any(map(is_duration, self.coordinates.parameters))
        results: list[Minimum] = []
        for group in self._starts if has_timescale else [self._starts[0][:1]]:
            points = [point.clamp(self.hyperprior.lower, self.hyperprior.upper) for point in group]
            start = _best([Minimum(point, self._objective(point)[0], curvature) for point in points])
            results.append(self._descend(start.point, curvature, _ROUGH))
        self._settle(_best(results))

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
        self._settle(self._descend(self.point, self.hyperprior.covariance(self.information), _FINE))

    def pool(self) -> None:
        """Lets like axes share the kernel's values, as far as the data agree that they are the same."""
        dim = self.axes[-1]
        if self.problems[-1:] != (dim,) or dim == 1 or not self.weak_prior.precision.all():
            return
        like = (like_axes(self.model.group, self.point) > 0).double()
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
        self.model.covar_module = self.kernel
        self.coordinates.write(self.point)

    @property
    def count(self) -> Tensor:
        """The number of poses (problems, 1, 1) behind each problem."""
        return self._per_problem(self.stretches.count[:, None].expand(-1, self.axes[-1]).double()).view(
            -1, 1, 1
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

    def terms(self, is_wanted: Tensor | None = None) -> Tensor:
        """`Stretches.terms` at the model's present values, for the wanted problems."""
        data, model = self.stretches.unrolled.data, self.model
        prior = Prior.build(
            data.group, self.kernel.state_space(), model.mean_velocity.double(), self.batch, data
        )
        if model.intensity is not None:
            prior = Prior(prior.group, prior.space, prior.mean_velocity, model.intensity.flat(self.batch))
        dim, noise = self.axes[-1], self._known_noise
        if self._noise is not None:
            noise = self._noise.value.expand(self.axes).reshape(-1, 1, dim)
        is_wanted = self._is_open if is_wanted is None else is_wanted
        assert noise is not None
        return self.stretches.terms(
            prior, noise, is_wanted.view(self.problems).expand(self.axes).reshape(-1, dim)
        )

    def _per_problem(self, values: Tensor) -> Tensor:
        return values.reshape(self.axes).sum_to_size(self.problems).flatten()

    def _start(self, timescale: float) -> Tensor:
        start_kernel(self.model, self.stretches.unrolled, timescale)
        return self.coordinates.read()

    def _bounded(self, centre: Tensor) -> Hyperprior:
        unrolled, coordinates = self.stretches.unrolled, self.coordinates
        coordinates.write(centre)
        prior = Hyperprior.around(coordinates)
        centres, lowers, is_moving = coordinates.split(prior.centre), coordinates.split(prior.lower), []
        for place, each in enumerate(coordinates.parameters):
            is_moving.append(unrolled.is_moving.reshape(self.axes).sum_to_size(axes_shape(each)) > 0)
            least = unrolled.least_noise if each is self._noise else None
            if each is self._noise and is_logarithmic(each):
                centres[place] = centres[place] + _NOISE_LEAN
            if is_duration(each):
                least = (_SHORTEST[each.kind] * unrolled.data.typical_step[:, None]).expand_as(
                    unrolled.is_moving
                )
            elif each.kind == "quality_factor":
                least = torch.full_like(unrolled.noise_floor, _LEAST_QUALITY)
            if least is not None and is_logarithmic(each):
                assign(each, least, self.batch)
                lowers[place] = coordinate(each)
        # On an axis at rest the evidence grows without end as the variances shrink, so they stay as they start.
        is_free = coordinates.join(is_moving)
        return prior._replace(
            centre=coordinates.join(centres),
            lower=torch.where(is_free, coordinates.join(lowers), centre),
            upper=torch.where(is_free, prior.upper, centre),
        )

    def _objective(self, point: Tensor, is_wanted: Tensor | bool = True) -> tuple[Tensor, Tensor]:
        self._tick()
        wanted = self._is_open & is_wanted
        if not (wanted & (self.count.flatten() > 0)).any():
            return torch.zeros_like(point[:, 0]), torch.zeros_like(point)
        return self.coordinates.differentiate(
            lambda: self._per_problem(0.5 * self.terms(wanted).sum(-1)), point
        )

    def _descend(self, start: Tensor, curvature: Tensor, effort: tuple[float, int]) -> Minimum:
        prior = self.hyperprior
        return minimise(
            prior.added_to(self._objective), start, curvature, (prior.lower, prior.upper), *effort
        )

    def _settle(self, best: Minimum) -> None:
        """Keeps a minimum, with the data's information (problems, P, P) there from differences of gradients."""
        self.point, self.loss = best.point, best.loss
        nudges = _NUDGE * torch.eye(best.point.shape[1], dtype=best.point.dtype, device=best.point.device)
        gradient = self._objective(best.point)[1]
        hessian = torch.stack([self._objective(best.point + nudge)[1] - gradient for nudge in nudges], 1)
        values, vectors = torch.linalg.eigh(((hessian + hessian.mT) / (2 * _NUDGE)).nan_to_num(0.0, 0.0, 0.0))
        self.information = (vectors * values.abs().unsqueeze(1)) @ vectors.mT
        self.restore()


def _best(results: list[Minimum]) -> Minimum:
    """For each problem, the one with the lowest loss."""
    winner = torch.stack([result.loss.nan_to_num(math.inf) for result in results]).argmin(0)
    problems = torch.arange(len(winner), device=winner.device)
    return Minimum(*(torch.stack(field)[winner, problems] for field in zip(*results, strict=True)))


def learned_noise(model: LieGP) -> Hyperparameter | None:
    """The likelihood's noise on each axis of a pose, if it is to be learned."""
    if not isinstance(model.likelihood, PoseLikelihood):
        return None
    own = (each for each in learned(model.likelihood) if each.kind == "noise")
    return next((each for each in own if each.raw.shape[-1:] == (model.group.dim,)), None)


def _noise_of(model: LieGP) -> tuple[Hyperparameter | None, Tensor | None]:
    """A noise to learn, or else the known variances (B, K, dim)."""
    if (own := learned_noise(model)) is not None:
        return own, None
    _, sensors, data = model.assemble()
    if (
        isinstance(model.likelihood, PoseLikelihood)
        and not learned(model.likelihood)
        and learned(model.covar_module)
    ):
        return None, data.knots.readings(0, sensors[0]).arguments[0].diagonal(dim1=-2, dim2=-1)
    return learned(WrappedGaussianLikelihood(model.group, batch_shape=model.batch_shape).to(data.guess))[
        0
    ], None
