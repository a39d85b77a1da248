"""The chain as parallel scans in torch, for any device. Tensors have exactly one batch axis.

The filter's elements are those of Särkkä and García-Fernández, "Temporal parallelization of Bayesian
smoothers" (2021). Autograd can pass through everything here.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..compiled.algebra import eye, symmetric
from ..compiled.prefix import prefix_scan
from . import formulas
from .model import Filtered, Sites, Smoothed, Steps
from .recurrence import recur, spread


def run_filter(steps: Steps, sites: Sites, keep: bool) -> tuple[Tensor, Filtered | None]:
    transition, shift, noise = _dense(steps, sites)
    observed, sites = _silence(sites)
    # Each element is a step's filter given the previous state, and what its observation says of that state.
    alone, _, _ = formulas.update(shift, noise, sites)
    seen = formulas.observe(sites, transition)
    elements = (
        transition - alone.gain.mT @ seen,
        alone.mean,
        alone.covariance,
        seen.mT @ alone.weighted,
        seen.mT @ alone.precision @ seen,
    )
    _, mean, covariance, _, _ = prefix_scan(_join_filters, elements, -3)
    predicted = formulas.predict(_earlier(mean), _earlier(covariance), transition, shift, noise)
    history, distance, pivots = formulas.update(*predicted, sites)
    terms = (distance, pivots.log(), observed.expand_as(pivots).to(pivots.dtype))
    return torch.stack([term.sum((1, 2, 3)) for term in terms], -1), history


def means(steps: Steps, sites: Sites, history: Filtered) -> Tensor:
    closed, seen = _closed_loop(_dense(steps, sites)[0], _silence(sites)[1], history)
    later = recur(_later(closed.mT), _later(seen.mT @ history.weighted), reverse=True)
    return history.mean + history.covariance @ later


def covariances(steps: Steps, sites: Sites, history: Filtered) -> Smoothed:
    transition, _, noise = _dense(steps, sites)
    gain, residual = formulas.reverse(history.covariance, _later(transition), _later(noise))
    return Smoothed(spread(gain, residual, reverse=True), gain, residual)


def residuals(steps: Steps, sites: Sites, history: Filtered) -> tuple[Tensor, Tensor]:
    observed, sites = _silence(sites)
    gradient, hessian = _adjoints(_dense(steps, sites)[0], sites, history)
    residual = formulas.absorb_gradient(gradient, sites, history)[0]
    return residual, formulas.absorb_hessian(hessian, sites, history)[0] * observed


def gradients(
    steps: Steps, sites: Sites, history: Filtered, weights: Tensor, wanted: list[bool]
) -> list[Tensor | None]:
    fields = [
        f.detach().requires_grad_() if want else f for f, want in zip((*steps, *sites), wanted, strict=True)
    ]
    with torch.enable_grad():
        dense = _dense(type(steps)(*fields[:-3]), sites)
        observed, silenced = _silence(Sites(*fields[-3:]))
    pair = weights[:, 0, None, None, None], weights[:, 1, None, None, None]
    later = _adjoints(dense[0], silenced, history)
    residual, gradient = formulas.absorb_gradient(later[0], silenced, history)
    precision, hessian = formulas.absorb_hessian(later[1], silenced, history)
    before = _earlier(history.mean), _earlier(history.covariance)
    pulled = (
        *formulas.step_gradients(pair, gradient, hessian, dense[0], *before),
        *formulas.site_gradients(pair, residual, precision, later, history, silenced),
    )
    return pull_back((*dense, *silenced), pulled, fields, wanted)


def pull_back(
    outputs: Sequence[Tensor], to_outputs: Sequence[Tensor], fields: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Carries gradients from the outputs to the wanted fields, by autograd."""
    pairs = [(output, to) for output, to in zip(outputs, to_outputs, strict=True) if output.requires_grad]
    inputs = [field for field, want in zip(fields, wanted, strict=True) if want]
    if not pairs:
        return [None] * len(wanted)
    found = iter(torch.autograd.grad([p[0] for p in pairs], inputs, [p[1] for p in pairs], allow_unused=True))
    return [next(found) if want else None for want in wanted]


def _dense(steps: Steps, sites: Sites) -> list[Tensor]:
    return [part.expand(*sites.value.shape[:2], -1, -1) for part in steps.dense()]


def _silence(sites: Sites) -> tuple[Tensor, Sites]:
    """Which steps are observed, and sites in which the others observe nothing, with unit noise."""
    observed = ~sites.value.isnan().any(-2, keepdim=True)
    identity = eye(sites.noise, sites.noise.shape[-1])
    sites, blanks = sites._replace(design=identity) if sites.design is None else sites, (0.0, 0.0, identity)
    return observed, Sites(*(torch.where(observed, *pair) for pair in zip(sites, blanks, strict=True)))


def _earlier(series: Tensor) -> Tensor:
    return torch.nn.functional.pad(series[:, :-1], (0, 0, 0, 0, 1, 0))


def _later(series: Tensor) -> Tensor:
    return torch.nn.functional.pad(series[:, 1:], (0, 0, 0, 0, 0, 1))


def _join_filters(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
    transition, mean, covariance, information, precision = earlier
    next_transition, next_mean, next_covariance, next_information, next_precision = later
    # The "_ex" form does not wait for the device to report on success.
    discount = torch.linalg.inv_ex(eye(mean, mean.shape[-2]) + covariance @ next_precision)[0]
    forward, backward = next_transition @ discount, (discount @ transition).mT
    return (
        forward @ transition,
        forward @ (mean + covariance @ next_information) + next_mean,
        symmetric(forward @ covariance @ next_transition.mT) + next_covariance,
        backward @ (next_information - next_precision @ mean) + information,
        symmetric(backward @ next_precision @ transition) + precision,
    )


def _closed_loop(transition: Tensor, sites: Sites, history: Filtered) -> tuple[Tensor, Tensor]:
    """(I − KH) F and H F."""
    seen = formulas.observe(sites, transition)
    return transition - history.gain.mT @ seen, seen


def _adjoints(transition: Tensor, sites: Sites, history: Filtered) -> tuple[Tensor, Tensor]:
    """λ̃ and Λ̃ of every step."""
    closed, seen = _closed_loop(transition, sites, history)
    carry = _later(closed.mT)
    gradient = recur(carry, _later(seen.mT @ history.weighted), reverse=True)
    return gradient, spread(carry, _later(seen.mT @ history.precision @ seen), reverse=True)
