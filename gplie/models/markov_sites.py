"""The best Gaussian posterior of a Markov process under any likelihood of one value at a time.

It is the prior times one Gaussian site for each target, exp(shift · f − precision · f² / 2). Natural-gradient steps
find those (Chang, Wilkinson, Khan and Solin, "Fast variational learning in state-space Gaussian process models", 2020).
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from ..operators import PriorOperator
from ..operators.marginals import Marginals

#: From means and variances (..., N), each target's expected log-likelihood.
Expectation = Callable[[Tensor, Tensor], Tensor]

# In nats for each target: what a step may still promise when the sites have converged, and what a bound needs.
_CONVERGED, _CLOSE = 1e-15, 1e-9
# While an optimiser runs, the sites may lag by this share of what it last changed the bound by.
_LAG = 0.01
# Quadrature makes the bound a little rough, so only a loss of this much for each target undoes a step.
_SETBACK = 1e-3
# A chain takes variances, so a site's precision is at least this share of the prior's, either way.
_FLATTEST = 1e-10
# Sites on kinks never converge. They have settled when this many steps move the bound by this little for each target.
_PATIENCE, _SETTLED = 10, 1e-7
_GROWTH, _MOST_STEPS = 1.2, 1000


class GaussianSites(NamedTuple):
    """`precision` and `shift` are (..., N). `bound` (...) is what they last gave, if they have been used."""

    precision: Tensor
    shift: Tensor
    bound: Tensor | None = None
    has_converged: bool = False

    def as_observations(self, is_seen: Tensor) -> tuple[Tensor, Tensor]:
        """The values and the variances that would say the same."""
        return (self.shift / self.precision).where(is_seen, math.nan), 1.0 / self.precision


class Problem:
    """A prior of the `mean` (..., N), and targets of which `is_seen` marks those that are not missing.

    `has_parameters` says whether `expect` reads anything else that needs a gradient.
    """

    def __init__(
        self, prior: PriorOperator, mean: Tensor, expect: Expectation, is_seen: Tensor, has_parameters: bool
    ) -> None:
        self.has_parameters = has_parameters
        self.mean, self.expect, self.is_seen = mean.double(), expect, is_seen
        self.marginals, self.count = Marginals(prior), max(is_seen.shape[-1], 1)
        variance = prior.diagonal().detach().double()
        self.flattest = _FLATTEST / variance.where(variance > 0, 1.0)

    def solve(self, start: GaussianSites | None, to_the_end: bool) -> Trial:
        """Starts from earlier sites if they still give a posterior. Short of the end, a bound's needs decide."""
        trial = Trial(self, start) if start and start.shift.shape == self.is_seen.shape else None
        last = start.bound if start and trial and trial.bound.isfinite().all() else None
        if trial is None or last is None:
            nothing = self.mean.new_zeros(self.is_seen.shape)
            trial = Trial(self, GaussianSites(nothing, nothing))
            if not trial.bound.isfinite().all():
                raise ValueError(
                    "The expected log-likelihood is not finite under the prior. Either a hyperparameter is NaN, "
                    "a target is one that the likelihood cannot give, or the prior's variance is far too large."
                )
        elif start and start.has_converged and torch.equal(last, trial.bound):
            return trial.marked(has_converged=True)
        tolerance = torch.full_like(
            trial.bound, self.count * (_CONVERGED if to_the_end or last is not None else _CLOSE)
        )
        if last is not None and not to_the_end:
            tolerance = tolerance.maximum(_LAG * (trial.bound - last).abs())
        return self._climb(trial, tolerance).marked(has_converged=to_the_end)

    def _climb(self, trial: Trial, tolerance: Tensor) -> Trial:
        # Each site has a pace of its own, because one that sits on a kink, as of a Laplace, never stops overshooting.
        pace, bounds = torch.ones_like(trial.mean), [trial.bound]
        growth = torch.full_like(trial.bound, _GROWTH)
        for _ in range(_MOST_STEPS):
            is_done = (pace.square() * trial.overlap(trial)).sum(-1) <= tolerance
            if len(bounds) > _PATIENCE:
                least, most = torch.stack(bounds[-_PATIENCE:]).aminmax(dim=0)
                is_done |= most - least <= tolerance.clamp(min=self.count * _SETTLED)
                # Once the bound only wavers, no pace grows again.
                growth = growth.where(trial.bound > bounds[-1 - _PATIENCE], 1.0)
            if is_done.all():
                return trial
            moved = Trial(self, trial.stepped(pace))
            is_sound = moved.bound >= trial.bound - self.count * _SETBACK
            if not (is_sound & moved.bound.isfinite()).all():
                pace = pace.where(is_sound[..., None], pace / 4)
                continue
            # By the secant rule, from the share of its step that each site still has to go.
            left = (moved.overlap(trial) / trial.overlap(trial)).nan_to_num(0.0)
            pace, trial = (
                (pace / (1.0 - left).clamp(max=10.0).maximum(1.0 / growth[..., None])).clamp(max=1.0),
                moved,
            )
            bounds.append(trial.bound)
        warnings.warn(
            f"The posterior did not converge in {_MOST_STEPS} steps. The hyperparameters may be far from what the data "
            "show, or the likelihood's expected_log_prob may be random.",
            NumericalWarning,
            stacklevel=2,
        )
        return trial


class Trial:
    """The posterior that some sites give, its `bound` (...) on the evidence, and the way to better sites.

    Where they give none the bound is NaN, and for the rest of such a batch it is infinite.
    """

    def __init__(self, problem: Problem, sites: GaussianSites) -> None:
        precision = sites.precision.where(sites.precision.abs() > problem.flattest, problem.flattest)
        self.sites, is_seen = GaussianSites(precision, sites.shift), problem.is_seen
        values, noise = self.sites.as_observations(is_seen)
        self._chain = problem.marginals.chain(values - problem.mean, noise)
        with torch.no_grad():
            deviation, variance = problem.marginals.moments(self._chain)
            self.mean, self.variance = (
                deviation + problem.mean,
                variance.clamp(min=torch.finfo(torch.float32).tiny),
            )
            # Twice the divergence from the prior, written so that a nearly flat site cancels nothing.
            slope = sites.shift - precision * self.mean
            each = precision.abs().log() + deviation * slope - precision * variance
            divergence = 0.5 * (self._chain.terms()[1] + each.where(is_seen, 0.0).sum(-1))
            is_proper = self._chain.is_proper() & divergence.isfinite()
        self.bound = torch.full_like(divergence, math.nan)
        if not is_proper.all():
            self.bound = self.bound.masked_fill(is_proper, math.inf)
            return
        self._expected, to_mean, to_variance = _with_slopes(problem, self.mean, self.variance)
        self._more_precision = (-2.0 * to_variance - precision).where(is_seen, 0.0)
        self._more_slope = (to_mean - slope).where(is_seen, 0.0)
        is_finite = (self._more_precision + self._more_slope).sum(-1).isfinite()
        self.bound = (self._expected.detach() - divergence).where(is_finite, math.nan)

    def marked(self, has_converged: bool) -> Trial:
        self.sites = self.sites._replace(bound=self.bound, has_converged=has_converged)
        return self

    def differentiable_bound(self) -> Tensor:
        """Holds the posterior fixed, which at its best loses nothing. The prior then enters as the chain's evidence."""
        graph = self._expected + self._chain.log_likelihood()
        return self.bound + (graph - graph.detach())

    def overlap(self, other: Trial) -> Tensor:
        """The product of each site's step with the other's. With itself, about the nats that the step gains."""
        spread = self._more_precision * other._more_precision * other.variance
        return other.variance * (0.5 * self._more_slope * other._more_slope + 0.25 * spread)

    def stepped(self, pace: Tensor) -> GaussianSites:
        # No site may more than double its own variance in one step.
        pace = pace / (-2.0 * pace * self._more_precision * self.variance).clamp(min=1.0)
        more = pace * self._more_precision
        return GaussianSites(
            self.sites.precision + more, self.sites.shift + pace * self._more_slope + more * self.mean
        )


def _with_slopes(problem: Problem, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    """The expected log-likelihood (...), and its gradients to the means and the variances."""
    keeps_graph = torch.is_grad_enabled() and problem.has_parameters
    with torch.inference_mode(False), torch.enable_grad():
        moments = mean.clone().requires_grad_(), variance.clone().requires_grad_()
        total = problem.expect(*moments).where(problem.is_seen.clone(), 0.0).sum(-1)
        slopes = torch.autograd.grad(total.sum(), moments, retain_graph=keeps_graph, materialize_grads=True)
    return total if keeps_graph else total.detach(), *slopes
