"""The chain as parallel scans in torch, for any device. Tensors have exactly one batch axis.

The filter's elements are those of Särkkä and García-Fernández, "Temporal parallelization of Bayesian
smoothers" (2021). Autograd can pass through everything here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiled.algebra import eye, symmetric
from ..compiled.derivatives import pull_through
from ..compiled.prefix import prefix_scan
from . import formulas
from .model import Filtered, Sites, Smoothed, Start, Steps
from .recurrence import recur, spread
from .signed import solver

#: Time is cut into windows whose stack of n × n matrices has at most this many numbers. A scan holds some
#: twenty such stacks, so this bounds its working memory. Only a state passes from one window to the next.
WINDOW_NUMBERS = {"cpu": 2**21, "accelerator": 2**25}
_SHORTEST_WINDOW = 8


def run_filter(steps: Steps, sites: Sites, start: Start | None, keep: bool) -> tuple[Tensor, Filtered | None]:
    totals, pieces = sites.value.new_zeros(len(sites.value), 3), []
    for window in _windows(steps, sites):
        (transition, shift, noise), observed, own = _cut(steps, sites, window)
        if start is not None:
            first = formulas.predict(*start, transition[:, :1], shift[:, :1], noise[:, :1])
            shift, noise = torch.cat([first[0], shift[:, 1:]], 1), torch.cat([first[1], noise[:, 1:]], 1)
        # An element is a step's filter given the previous state, and what its observation says of that state.
        alone, seen = formulas.update(shift, noise, own)[0], formulas.observe(own, transition)
        elements = (
            transition - alone.gain.mT @ seen,
            alone.mean,
            alone.covariance,
            seen.mT @ alone.weighted,
            seen.mT @ alone.precision @ seen,
        )
        _, mean, covariance, _, _ = prefix_scan(_join_filters, elements, -3)
        predicted = formulas.predict(_earlier(mean), _earlier(covariance), transition, shift, noise)
        history, distance, pivots = formulas.update(*predicted, own)
        terms = (distance, pivots.log(), observed.expand_as(pivots).to(pivots.dtype))
        totals = totals + torch.stack([term.sum((1, 2, 3)) for term in terms], -1)
        start = Start(history.mean[:, -1:], history.covariance[:, -1:])
        pieces += [history] * keep
    return totals, Filtered(*_join(pieces)) if keep else None


def means(steps: Steps, sites: Sites, history: Filtered) -> Tensor:
    """By the gains. The sweep's m + C λ̃ needs each step's rounding to agree with the next's where C is wide."""
    pieces: list[list[Tensor]] = []
    for window, (transition, shift, noise) in _next_steps(steps, sites):
        mean = history.mean[:, window]
        gain = formulas.reverse_gain(history.covariance[:, window], transition, noise, solver(sites))
        following = _later(mean, pieces[-1][0][:, :1] if pieces else None)
        source = gain @ (following - (transition @ mean + shift))
        pieces.append([mean + recur(gain, source, reverse=True)])
    return _join(pieces[::-1])[0]


def covariances(steps: Steps, sites: Sites, history: Filtered) -> Smoothed:
    pieces: list[Smoothed] = []
    for window, (transition, _, noise) in _next_steps(steps, sites):
        gain, residual = formulas.reverse(history.covariance[:, window], transition, noise, solver(sites))
        source = residual
        if pieces:
            onward = gain[:, -1:] @ pieces[-1].covariance[:, :1] @ gain[:, -1:].mT
            source = torch.cat([residual[:, :-1], residual[:, -1:] + onward], 1)
        pieces.append(Smoothed(spread(gain, source, reverse=True), gain, residual))
    return Smoothed(*_join(pieces[::-1]))


def marginals(steps: Steps, sites: Sites, history: Filtered) -> Tensor:
    return covariances(steps, sites, history).covariance


def residuals(steps: Steps, sites: Sites, history: Filtered) -> tuple[Tensor, Tensor]:
    pieces = [
        (
            formulas.absorb_gradient(later[0], own, step)[0],
            formulas.absorb_hessian(later[1], own, step)[0] * seen,
        )
        for _, (_, seen, own), step, later in _backward(steps, sites, history)
    ]
    residual, precision = _join(pieces[::-1])
    return residual, precision


def gradients(
    steps: Steps, sites: Sites, history: Filtered, weights: Tensor, wanted: list[bool]
) -> list[Tensor | None]:
    fields = [
        f.detach().requires_grad_() if want else f for f, want in zip((*steps, *sites), wanted, strict=True)
    ]
    pair = weights[:, 0, None, None, None], weights[:, 1, None, None, None]
    totals: list[Any] = [None] * len(wanted)
    passes = _backward(type(steps)(*fields[:-3]), type(sites)(*fields[-3:]), history, record=True)
    for window, (dense, _, own), step, later in passes:
        residual, gradient = formulas.absorb_gradient(later[0], own, step)
        precision, hessian = formulas.absorb_hessian(later[1], own, step)
        reach = slice(max(window.start - 1, 0), window.stop)
        mean, covariance = (_earlier(part[:, reach])[:, window.start - reach.start :] for part in history[:2])
        pulled = (
            *formulas.step_gradients(pair, gradient, hessian, dense[0], mean, covariance),
            *formulas.site_gradients(pair, residual, precision, later, step, own),
        )
        shares = pull_through((*dense, *own), pulled, fields, wanted)
        totals = [
            share if total is None else total + share for total, share in zip(totals, shares, strict=True)
        ]
    return totals


def _windows(steps: Steps, sites: Sites) -> list[slice]:
    batch, length = sites.value.shape[:2]
    numbers = WINDOW_NUMBERS["cpu" if sites.value.is_cpu else "accelerator"]
    width = max(numbers // (batch * steps.size**2), _SHORTEST_WINDOW)
    return [slice(start, min(start + width, length)) for start in range(0, length, width)]


def _cut(steps: Steps, sites: Sites, window: slice) -> tuple[list[Tensor], Tensor, Sites]:
    """A window's F, b and Q, which of its steps are observed, and sites in which the others observe nothing."""

    def part(fields: Any, first: int) -> Any:
        cut = (f[:, first : window.stop] if isinstance(f, Tensor) and f.shape[1] > 1 else f for f in fields)
        return type(fields)(*cut)

    # A step may depend on the one before it, as a length depends on two times.
    first, sites = max(window.start - 1, 0), part(sites, window.start)
    shape = len(sites.value), window.stop - first, -1, -1
    dense = [matrix.expand(shape)[:, window.start - first :] for matrix in part(steps, first).dense()]
    observed = ~sites.value.isnan().any(-2, keepdim=True)
    identity = eye(sites.noise, sites.noise.shape[-1])
    sites, blanks = sites._replace(design=identity) if sites.design is None else sites, (0.0, 0.0, identity)
    return (
        dense,
        observed,
        type(sites)(*(torch.where(observed, *pair) for pair in zip(sites, blanks, strict=True))),
    )


def _next_steps(steps: Steps, sites: Sites) -> Iterator[tuple[slice, list[Tensor]]]:
    """From the last window to the first: it, and the F, b and Q of the step after each of its own."""
    following: list[Any] = [None] * 3
    for window in reversed(_windows(steps, sites)):
        own = _cut(steps, sites, window)[0]
        yield window, [_later(*pair) for pair in zip(own, following, strict=True)]
        following = [part[:, :1] for part in own]


def _backward(
    steps: Steps, sites: Sites, history: Filtered, record: bool = False
) -> Iterator[tuple[slice, tuple[list[Tensor], Tensor, Sites], Filtered, Any]]:
    """From the last window to the first: it, its cut, its history, and its λ̃ and Λ̃."""
    gradient = hessian = None
    for window in reversed(_windows(steps, sites)):
        with torch.set_grad_enabled(record or torch.is_grad_enabled()):
            cut = _cut(steps, sites, window)
        step, transition = Filtered(*(part[:, window] for part in history)), cut[0][0]
        seen = formulas.observe(cut[2], transition)
        closed = (transition - step.gain.mT @ seen).mT
        source = seen.mT @ step.weighted
        later = [recur(_later(closed), _later(source, gradient), reverse=True)]
        gradient = closed[:, :1] @ later[0][:, :1] + source[:, :1]
        source = seen.mT @ step.precision @ seen
        later.append(spread(_later(closed), _later(source, hessian), reverse=True))
        hessian = closed[:, :1] @ later[1][:, :1] @ closed[:, :1].mT + source[:, :1]
        yield window, cut, step, later


def _join(pieces: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in zip(*pieces, strict=True)]


def _earlier(series: Tensor) -> Tensor:
    return torch.nn.functional.pad(series[:, :-1], (0, 0, 0, 0, 1, 0))


def _later(series: Tensor, last: Tensor | None = None) -> Tensor:
    return torch.cat([series[:, 1:], torch.zeros_like(series[:, :1]) if last is None else last], 1)


def _join_filters(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
    transition, mean, covariance, information, precision = earlier
    next_transition, next_mean, next_covariance, next_information, next_precision = later
    # A solve, since the product with an inverse loses the mean where precise readings follow a wide state. The
    # "_ex" forms do not wait for the device to report on success.
    factors = torch.linalg.lu_factor_ex(eye(mean, mean.shape[-2]) + covariance @ next_precision)[:2]
    miss = next_information - next_precision @ mean
    kept, narrowed = (torch.linalg.lu_solve(*factors, part) for part in (transition, covariance))
    shift = torch.linalg.lu_solve(*factors, covariance @ miss)
    return (
        next_transition @ kept,
        next_transition @ (mean + shift) + next_mean,
        symmetric(next_transition @ narrowed @ next_transition.mT) + next_covariance,
        kept.mT @ miss + information,
        symmetric(kept.mT @ next_precision @ transition) + precision,
    )
