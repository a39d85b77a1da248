"""Predictions for `gpytorch.models.ExactGP`."""

from __future__ import annotations

import inspect
from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator.operators import LinearOperator
from torch import Tensor

from .posterior import PosteriorOperator
from .prior import PriorOperator


def evaluate(distribution: MultivariateNormal) -> MultivariateNormal:
    """The distribution with its kernel evaluated, so that no stock wrapper hides a state-space operator."""
    if type(distribution) is not MultivariateNormal or not distribution.islazy:
        return distribution
    return MultivariateNormal(distribution.mean, distribution.lazy_covariance_matrix.evaluate_kernel())


class PredictionStrategy(DefaultPredictionStrategy):
    """Smooths afresh for each prediction, in O(N + M). It keeps no result that could go stale."""

    def __init__(
        self, train_inputs: Any, train_prior_dist: MultivariateNormal, train_labels: Tensor, likelihood: Any
    ) -> None:
        # The inherited constructor would evaluate the training covariance and keep it.
        self._train_shape = train_prior_dist.event_shape
        self.train_inputs, self.train_prior_dist = train_inputs, train_prior_dist
        self.train_labels, self.likelihood = train_labels, likelihood

    @property
    def lik_train_train_covar(self) -> LinearOperator:
        return self.likelihood(self.train_prior_dist, self.train_inputs).lazy_covariance_matrix

    def get_fantasy_strategy(
        self,
        inputs: Any,
        targets: Tensor,
        full_inputs: Any,
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> PredictionStrategy:
        return type(self)(
            full_inputs, full_output, full_targets, self.likelihood.get_fantasy_likelihood(**kwargs)
        )

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        self._refresh()
        observed = self.likelihood(evaluate(self.train_prior_dist), self.train_inputs)
        train, cross = observed.lazy_covariance_matrix, test_train_covar
        if not (isinstance(train, PriorOperator) and isinstance(cross, PriorOperator)):
            raise TypeError(
                "A state-space kernel needs independent noise, as GaussianLikelihood and "
                f"FixedNoiseGaussianLikelihood give, but the targets' covariance is a {type(train).__name__}."
            )
        if self.train_labels.shape[-1:] != train.shape[-1:]:
            raise ValueError(
                f"Expected targets of shape (..., {train.shape[-1]}), got {tuple(self.train_labels.shape)}."
            )
        posterior = PosteriorOperator.of(
            cross.space,
            cross.start,
            cross.rows,
            cross.rows,
            train_times=train.rows,
            train_values=self.train_labels - observed.mean,
            train_noise=train.noise,
        )
        return test_mean + posterior.mean(), posterior

    def _refresh(self) -> None:
        """Reads the training prior, targets and likelihood again from the model that is predicting.

        GPyTorch hands them over once, and says nothing when a mean, an input warp or a dtype changes in eval
        mode. Nor does it pass the model, so the only way to reach it is through the call that led here.
        """
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not ExactGP.__call__.__code__:
            frame = frame.f_back
        names = {} if frame is None else frame.f_locals
        model = names.get("self")
        if model is not None and model.prediction_strategy is self:
            self.train_inputs, self.train_labels = list(model.train_inputs), model.train_targets
            self.likelihood = model.likelihood
            self.train_prior_dist = model._get_train_prior_distribution(self.train_inputs, **names["kwargs"])
