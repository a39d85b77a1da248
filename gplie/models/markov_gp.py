"""A Gaussian process over time with any likelihood, in linear time and with no inducing points."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood, _MultitaskGaussianLikelihoodBase
from gpytorch.utils.quadrature import GaussHermiteQuadrature1D
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .. import kernels
from ..compiled.derivatives import first_order_only, require_reverse_mode, require_values
from ..operators import PriorOperator
from ..operators.gaussian import unwrap
from ..operators.inputs import join_times
from ..operators.strategy import condition
from .markov_sites import GaussianSites, Problem, Trial

_WHAT = "a MarkovGP's bound"


class MarkovGP(gpytorch.models.GP):
    """A variational GP whose posterior is the best Gaussian over all the training inputs, in O(N).

    Args:
        train_x: Inputs (..., N) or (..., N, D), as an `ExactGP` takes them.
        train_y: Targets (..., N). A NaN is a missing one.
        likelihood: Any GPyTorch likelihood of one function value at a time.
        covar_module: A kernel from `gplie.kernels`, or one that `convert` takes.
        mean_module: By default zero.

    Train it with `gplie.mlls.MarkovELBO`. The posterior has no parameters for an optimiser: the model finds it.
    """

    def __init__(
        self,
        train_x: Tensor,
        train_y: Tensor,
        likelihood: Likelihood,
        covar_module: gpytorch.kernels.Kernel,
        mean_module: gpytorch.means.Mean | None = None,
    ) -> None:
        if not isinstance(likelihood, Likelihood) or isinstance(
            likelihood, SoftmaxLikelihood | _MultitaskGaussianLikelihoodBase
        ):
            raise TypeError(
                f"Expected a GPyTorch likelihood of one function value at a time, got {type(likelihood).__name__}."
            )
        super().__init__()
        is_ours = isinstance(covar_module, kernels.StateSpaceKernel)
        self.likelihood, self.covar_module = (
            likelihood,
            covar_module if is_ours else kernels.convert(covar_module),
        )
        self.mean_module = gpytorch.means.ZeroMean() if mean_module is None else mean_module
        self._quadrature = GaussHermiteQuadrature1D()
        self._options: dict[str, Any] = {}
        self.set_train_data(train_x, train_y)

    def set_train_data(self, inputs: Tensor, targets: Tensor) -> None:
        inputs, targets = _as_inputs(inputs), torch.as_tensor(targets)
        if targets.shape[-1:] != inputs.shape[-2:-1] or not targets.numel():
            raise ValueError(
                f"Expected one target or more, of shape (..., {inputs.shape[-2]}), got {tuple(targets.shape)}."
            )
        self.train_inputs, self.train_targets = (inputs,), targets
        self._sites: GaussianSites | None = None

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def __call__(self, x: Tensor) -> MultivariateNormal:
        """In training mode, the prior for `MarkovELBO`. Otherwise the converged posterior of the function."""
        x, (known,) = _as_inputs(x), self.train_inputs
        if self.training and not (x.shape == known.shape and torch.equal(x, known)):
            raise RuntimeError(
                "A MarkovGP trains on all its training inputs at once. To predict, call model.eval() first."
            )
        if self.training or gpytorch.settings.prior_mode.on():
            return self.forward(x)
        require_values()
        prior, count = self.forward(known), known.shape[-2]
        with torch.no_grad():
            trial, is_seen = self._solve(prior, self.train_targets, to_the_end=True)
        values, noise = trial.sites.as_observations(is_seen)
        joint = self.forward(join_times(known.mT, x.mT).mT)
        blocks = (
            joint.lazy_covariance_matrix[..., count:, part] for part in (slice(count, None), slice(count))
        )
        train = _covariance(prior).add_diagonal(noise)
        found = condition(
            train,
            values - prior.mean,
            *(b.evaluate_kernel() for b in blocks),
            is_signed=bool((noise < 0).any()),
        )
        assert found is not None
        return MultivariateNormal(joint.mean[..., count:] + found[0], found[1])

    def evidence_bound(self, prior: MultivariateNormal, targets: Tensor, **options: Any) -> Tensor:
        """The ELBO (...), in nats, after bringing the posterior up to date. `options` go to the likelihood."""
        require_reverse_mode(_WHAT, *self.parameters(), prior.mean, targets)
        self._options = options
        trial, _ = self._solve(prior, targets, to_the_end=False)
        return first_order_only(_WHAT, trial.differentiable_bound())[0].to(prior.mean.dtype)

    def _solve(self, prior: MultivariateNormal, targets: Tensor, to_the_end: bool) -> tuple[Trial, Tensor]:
        covariance, likelihood = _covariance(prior), self.likelihood
        if targets.shape[-1:] != covariance.shape[-1:]:
            raise ValueError(
                f"Expected targets of shape (..., {covariance.shape[-1]}), got {tuple(targets.shape)}."
            )
        with torch.inference_mode(False):
            targets = targets.to(torch.float64, copy=True)
            is_seen = ~targets.isnan()
            if not is_seen.any():
                raise ValueError("Every target is missing (NaN).")
            # Any real target stands in for a missing one, which the likelihood might refuse.
            targets = targets.where(is_seen, targets[is_seen][0].detach())

        def expect(mean: Tensor, variance: Tensor) -> Tensor:
            marginals = _Marginals(mean, DiagLinearOperator(variance))
            if not _is_sampled(likelihood):
                return likelihood.expected_log_prob(targets, marginals, **self._options)
            return self._quadrature(
                lambda f: likelihood.forward(f, **self._options).log_prob(targets), marginals
            )

        is_seen = is_seen.expand(
            torch.broadcast_shapes(is_seen.shape, covariance.shape[:-1], prior.mean.shape)
        )
        has_parameters = targets.requires_grad or any(p.requires_grad for p in likelihood.parameters())
        problem = Problem(covariance, prior.mean, expect, is_seen, has_parameters)
        trial = problem.solve(self._sites, to_the_end)
        self._sites = trial.sites
        return trial, is_seen

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        self.set_train_data(fn(self.train_inputs[0]), fn(self.train_targets))
        return super()._apply(fn, *args, **kwargs)


class _Marginals(MultivariateNormal):
    @property
    def variance(self) -> Tensor:
        """With no floor, which would hide the gradient of a variance below it."""
        return self.lazy_covariance_matrix.diagonal()


def _is_sampled(likelihood: Likelihood) -> bool:
    """Whether it leaves its expectation to GPyTorch's default, which draws random samples."""
    return type(likelihood).expected_log_prob is Likelihood.expected_log_prob


def _covariance(prior: MultivariateNormal) -> PriorOperator:
    covariance = unwrap(prior.lazy_covariance_matrix)
    if not isinstance(covariance, PriorOperator) or covariance.tasks > 1 or covariance.noises:
        raise TypeError(
            "A MarkovGP needs a covariance that comes from gplie's kernels alone, with one output for each input. "
            "Pass a mixed kernel through gplie.kernels.convert. For several tasks, multiply by an IndexKernel."
        )
    return covariance


def _as_inputs(x: Any) -> Tensor:
    x = torch.atleast_1d(torch.as_tensor(x))
    x = x if x.is_floating_point() else x.double()
    return x.unsqueeze(-1) if x.ndim == 1 else x
