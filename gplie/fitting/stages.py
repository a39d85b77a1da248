"""The order of the work: a pilot fit, the choice of prior, and the finish on the group."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inference import ConvergenceError, Linearisation, Observations, Splits
from ..likelihoods import PoseLikelihood, WrappedGaussianLikelihood
from ..models import LieGP
from ..models.solutions import solve_model
from .bursts import learn_intensity
from .choice import choose_kernel, choose_mean_velocity
from .outliers import MOST_REVIEWS, WORTH_A_REFIT, Outliers
from .refine import refine
from .report import estimates, outlier_rows
from .sketch import Sketch, Tick, learned_noise
from .starts import assign
from .unrolled import Stretches, Unrolled

# The most poses, of each series and of a whole batch, on which priors are compared.
_SAMPLE = (1500, 4500)
# The winner is sketched on this many poses of each series, or this share. The finish on the group uses all.
_ENOUGH, _ENOUGH_SHARE = 10_000, 0.05


class _Pilot(NamedTuple):
    sketch: Sketch
    #: The smoothed poses at the data's knots, if they were found.
    path: Tensor | None
    log_evidence: float


class Stages:
    """Fits one of `models`, which differ only in their prior's group."""

    def __init__(self, times: Any, values: Tensor, models: list[LieGP], is_robust: bool, tick: Tick) -> None:
        self.times, self.tick, self.model = times, tick, models[0]
        self.report: dict[str, Any] = {}
        self.outliers: Outliers | None = None
        # A likelihood that is slow to solve and needs a good start is left to the last stage.
        given = models[0].likelihood
        self._deferred = given if isinstance(given, PoseLikelihood) and given.has_moving_curvature else None
        if self._deferred is not None:
            for model in models:
                stand_in = WrappedGaussianLikelihood(
                    model.group, batch_shape=getattr(given, "batch_shape", ())
                )
                model.likelihood = stand_in.to(values)
        is_plain = models[0].recording.initial_path is None and models[0].batch_shape == values.shape[:-2]
        if is_plain and (is_robust or self._deferred):
            self.outliers = Outliers(times, values, models[0].observations)
        self._pilot = self._fit_pilots(models)
        self.sketch = self._pilot.sketch
        self.model = self.sketch.model

    def choose_prior(self, axes: torch.Size, has_mean_velocity: bool, has_intensity: bool) -> None:
        model = self.model
        if has_mean_velocity:
            choose_mean_velocity(self.sketch)
        unrolled = Unrolled(model.observations, self._pilot.path)
        self.sketch, self.report["kernels"] = choose_kernel(
            model, axes, unrolled.stretches(*_SAMPLE), self.tick
        )
        self.sketch.refit(_enough_of(unrolled))
        if has_intensity and isinstance(model.likelihood, PoseLikelihood):
            learn_intensity(self.sketch)
        self.sketch.measure_information()
        self.sketch.pool()

    def finish(self) -> LieGP:
        model, outliers = self.model, self.outliers
        if self._deferred is not None:
            self._use_given(self._deferred)
        try:
            self._refine()
        except ConvergenceError:
            if self.sketch is self._pilot.sketch:
                raise
            # A prior that is very sure of itself can fail in a gap, which the sketch did not see.
            self.sketch, model.intensity = self._pilot.sketch, None
            self.sketch.restore()
            del self.report["kernels"]
            self._refine()
        self.report["estimates"] = estimates(self.sketch)
        if outliers is not None:
            self.report["outliers"] = outlier_rows(outliers.by_row)
            if outliers.is_out.any() and isinstance(model.likelihood, WrappedGaussianLikelihood):
                outliers.take_back(model)
        model.fit_report = self.report
        return model

    def _refine(self) -> None:
        model = self.model
        if self.sketch is self._pilot.sketch:
            self.sketch.refit(_enough_of(self.sketch.stretches.unrolled))
            self.sketch.measure_information()
        refine(model, self.sketch, self.tick)
        if self.outliers is not None:
            self.outliers.settle(model, lambda: refine(model, self.sketch, self.tick))

    def _fit_pilots(self, models: list[LieGP]) -> _Pilot:
        """Fits each model's own kernel, while sorting out the outliers, and keeps the best."""
        outliers = self.outliers
        if outliers is not None and outliers.is_out.any():
            models[0].set_train_data(self.times, outliers.kept)
        pilot, solution = self._fit_pilot(models[0])
        for _ in range(MOST_REVIEWS):
            change = None if outliers is None or solution is None else outliers.review(models[0], solution)
            if change is None:
                break
            # A solution is most of the memory, so each goes before the next is made.
            del solution
            pilot, solution = self._fit_pilot(models[0])
            if change < WORTH_A_REFIT:
                break
        del solution
        pilots = [pilot]
        for model in models[1:]:
            if outliers is not None and outliers.is_out.any():
                model.set_train_data(self.times, outliers.kept)
            pilots.append(self._fit_pilot(model)[0])
        best = max(pilots, key=lambda pilot: (pilot.log_evidence, float(pilot.sketch.log_evidence.sum())))
        if len(pilots) > 1 and all(pilot.path is not None for pilot in pilots):
            self.report["groups"] = {
                repr(pilot.sketch.model.prior_group): pilot.log_evidence - best.log_evidence
                for pilot in pilots
            }
        return best

    def _fit_pilot(self, model: LieGP) -> tuple[_Pilot, Linearisation | None]:
        stretches = Unrolled(model.observations).stretches(_SAMPLE[0])
        sketch = Sketch(model, stretches, self.tick)
        if isinstance(model.likelihood, PoseLikelihood):
            try:
                solution = solve_model(model, Splits.LOST_GAPS)
                with torch.no_grad():
                    evidence = float(solution.log_evidence().sum())
                return _Pilot(sketch, _at_readings(solution, model.observations), evidence), solution
            except ConvergenceError:
                pass
        return _Pilot(sketch, None, -math.inf), None

    def _use_given(self, likelihood: PoseLikelihood) -> None:
        model = self.model
        noise = model.likelihood.noise.detach().expand(self.sketch.axes)
        model.likelihood = likelihood
        if self.outliers is not None:
            model.set_train_data(self.times, self.outliers.values)
            self.outliers = None
        if (own := learned_noise(model)) is not None:
            assign(own, noise, self.sketch.batch)


def _enough_of(unrolled: Unrolled) -> Stretches:
    return unrolled.stretches((_ENOUGH_SHARE * unrolled.data.count).clamp(min=_ENOUGH))


def _at_readings(solution: Linearisation, data: Observations) -> Tensor:
    """The solution's poses at the data's knots, without those that were added in gaps."""
    return data.guess.index_put((data.is_anchor,), solution.poses[solution.problem.knots.sensor == 0])
