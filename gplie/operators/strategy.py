"""Predictions for `gpytorch.models.ExactGP`."""

from __future__ import annotations

import inspect
from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator.operators import LinearOperator
from torch import Tensor

from .gaussian import evaluate, is_linear, unwrap
from .independent import IndependentOperator
from .lazy import LazyKernelOperator
from .new_sites import NewSitesOperator
from .posterior import PosteriorOperator
from .prior import PriorOperator


def condition(
    train: LinearOperator, values: Tensor, test: LinearOperator, cross: LinearOperator, **options: Any
) -> tuple[Tensor, LinearOperator] | None:
    """The posterior mean and covariance, from `values` (..., N) of mean zero and of the covariance `train`.

    `test` and `cross` are the prior's other two blocks. There is no answer unless all are state-space covariances.
    """
    lazy_cross, cross = cross, unwrap(cross)
    if isinstance(train, IndependentOperator) and isinstance(cross, IndependentOperator):
        each = values.unflatten(-1, (-1, train.num_blocks)).mT
        found = condition(train.base_linear_op, each, test.base_linear_op, cross.base_linear_op)
        return found and (found[0].mT.flatten(-2), IndependentOperator(found[1]))
    if isinstance(cross, IndependentOperator):
        test, cross = unwrap(test).as_one_chain(), cross.as_one_chain()
    if not (isinstance(train, PriorOperator) and isinstance(cross, PriorOperator)):
        return None
    posterior = PosteriorOperator.given(train, values, cross, **options)
    mean, noise = posterior.mean(), getattr(test, "noise", None)
    if not cross.fields.get("is_projected"):
        return mean, posterior if noise is None else posterior.add_diagonal(noise)
    if not (isinstance(test, LazyKernelOperator) and isinstance(lazy_cross, LazyKernelOperator)):
        raise ValueError("To predict at new sites, make the model's covariance one call of one kernel.")
    return mean, NewSitesOperator(posterior, test, lazy_cross.x2)


class PredictionStrategy(DefaultPredictionStrategy):
    """Smooths afresh for each prediction, in O(N + M). It keeps no result that could go stale."""

    #: The stock strategy whose place this one took, and which takes over if the covariance is not linear.
    replaced: DefaultPredictionStrategy | None = None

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
        model = self._refresh()
        prior, shape = evaluate(self.train_prior_dist), self.train_prior_dist.event_shape
        if is_linear(prior.lazy_covariance_matrix):
            if self.train_labels.shape[-len(shape) :] != shape:
                raise ValueError(
                    f"Expected targets of shape (..., {', '.join(map(str, shape))}), "
                    f"got {tuple(self.train_labels.shape)}."
                )
            observed = self.likelihood(prior, self.train_inputs)
            train, values = observed.lazy_covariance_matrix, self.train_labels.flatten(-len(shape))
            if found := condition(train, values - observed.loc, test_test_covar, test_train_covar):
                return test_mean + found[0], found[1]
            if self.replaced is None:
                raise TypeError(
                    "A state-space kernel needs noise that is independent from one input to the next, as "
                    f"GPyTorch's Gaussian likelihoods give, but the targets' covariance is a {type(train).__name__}."
                )
        stock = self.replaced or DefaultPredictionStrategy(
            self.train_inputs, self.train_prior_dist, self.train_labels, self.likelihood
        )
        model.prediction_strategy, stock.is_needed = stock, True
        return stock.exact_prediction(test_mean, test_test_covar, test_train_covar)

    def _refresh(self) -> ExactGP:
        """Reads the training prior, targets and likelihood again from the model that is predicting.

        GPyTorch hands them over once, and says nothing when a mean, an input warp or a dtype changes in eval mode.
        """
        model, keywords = _calling_model()
        if model is None or model.prediction_strategy is not self:
            raise RuntimeError(
                "gplie cannot find the model that this prediction is for, and so cannot tell whether its data or "
                "hyperparameters have changed. Predict through ExactGP.__call__, as model(x) does."
            )
        self.train_inputs, self.train_labels = list(model.train_inputs), model.train_targets
        self.likelihood = model.likelihood
        self.train_prior_dist = model._get_train_prior_distribution(self.train_inputs, **keywords)
        return model


def install_strategy() -> None:
    """Gives gplie's strategy to the `ExactGP` that is predicting, if there is one and it has the stock strategy.

    GPyTorch asks a kernel for a strategy only if the covariance is that kernel's own, untouched. But it evaluates
    every kernel before it uses the strategy.
    """
    model = _calling_model()[0]
    stock: Any = getattr(model, "prediction_strategy", None)
    if model is not None and type(stock) is DefaultPredictionStrategy and not hasattr(stock, "is_needed"):
        ours = PredictionStrategy(
            stock.train_inputs, stock.train_prior_dist, stock.train_labels, stock.likelihood
        )
        model.prediction_strategy, ours.replaced = ours, stock


def _calling_model() -> tuple[ExactGP | None, dict[str, Any]]:
    """The model whose call led here, and the call's keywords. GPyTorch passes neither on."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not ExactGP.__call__.__code__:
        frame = frame.f_back
    if frame is None:
        return None, {}
    call = inspect.getargvalues(frame)
    return call.locals[call.args[0]], call.locals.get(call.keywords or "", {})
