"""The training objective of `LieGP`."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..likelihoods import LieLikelihood
from ..models import LieGP
from ..models.hyperparameters import series_shape
from ..models.lie_gp import PriorAt


class LieMarginalLogLikelihood(gpytorch.mlls.MarginalLogLikelihood):
    """The Laplace evidence plus the hyperparameters' log-priors, per observation: `mll(model(times), poses)`."""

    def __init__(self, likelihood: LieLikelihood, model: LieGP) -> None:
        if not isinstance(model, LieGP) or likelihood is not model.likelihood:
            raise TypeError("LieMarginalLogLikelihood takes a LieGP's own likelihood, and then the LieGP.")
        super().__init__(likelihood, model)

    def forward(self, output: Any, target: Any, **kwargs: Any) -> Tensor:
        if not isinstance(output, PriorAt) or output.model is not self.model:
            raise TypeError("Expected model(times) in training mode. Call model.train() first.")
        evidence, count = self.model.log_evidence(output.times, target)
        return (evidence + log_prior(self.model, evidence)) / count


def log_prior(model: gpytorch.Module, like: Tensor) -> Tensor:
    """The log-density of the hyperparameters, for each series that uses them."""
    total = torch.zeros_like(like)
    for _, module, prior, closure, _ in model.named_priors():
        density = prior.log_prob(closure(module))
        total = total + density.reshape(*density.shape[: len(series_shape(module))], -1).sum(-1)
    return total
