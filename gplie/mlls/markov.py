"""The training objective of `MarkovGP`."""

from __future__ import annotations

from typing import Any

import gpytorch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ..models.markov_gp import MarkovGP


class MarkovELBO(gpytorch.mlls.MarginalLogLikelihood):
    """The evidence lower bound plus the hyperparameters' log-priors, per target: `mll(model(train_x), train_y)`.

    Each call first moves the posterior to the best one for the current hyperparameters. Keywords go to the likelihood.
    """

    def __init__(self, likelihood: gpytorch.likelihoods.Likelihood, model: MarkovGP) -> None:
        if not isinstance(model, MarkovGP) or likelihood is not model.likelihood:
            raise TypeError("MarkovELBO takes a MarkovGP's own likelihood, and then the MarkovGP.")
        super().__init__(likelihood, model)

    def forward(self, output: MultivariateNormal, target: Tensor, **kwargs: Any) -> Tensor:
        if not self.model.training:
            raise RuntimeError("Expected model(train_x) in training mode. Call model.train() first.")
        bound = self.model.evidence_bound(output, target, **kwargs)
        return (
            gpytorch.mlls.ExactMarginalLogLikelihood._add_other_terms(self, bound.clone(), ())
            / target.shape[-1]
        )
