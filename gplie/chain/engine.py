"""The chain's interface: batch axes, the choice of schedule, and autograd."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import settings
from ..compiled.algebra import broadcast_shapes
from ..compiled.derivatives import (
    Differentiable,
    first_order_only,
    needs_gradient,
    require_reverse_mode,
    require_values,
)
from ..compiled.roots import noise_root
from . import scan, sweep
from .model import Filtered, Sites, Smoothed, Start, Steps
from .recurrence import recur

_LINEARISED = "a path on a group that is smoothed or has noise"


class Chain:
    """Inference in O(N). The filter runs once, when first needed, and every result is differentiable.

    Derivatives of every kind are exact, unless the steps say that they are `is_linearised`.
    `has_wide_states` says that a nearly flat prior may last for some steps. The means then cost more.
    """

    def __init__(
        self, steps: Steps, sites: Sites, start: Start | None = None, has_wide_states: bool = False
    ) -> None:
        self._has_wide_states = has_wide_states
        fields = (*steps, *sites)
        self._is_linearised = getattr(steps, "is_linearised", False)
        if self._is_linearised:
            require_reverse_mode(_LINEARISED, *fields)
        require_values(*fields)
        shapes = {field.shape[:-3] for field in fields if isinstance(field, Tensor)}
        self.batch_shape = broadcast_shapes(*shapes)
        self._fields = [self._flatten(field) if isinstance(field, Tensor) else field for field in fields]
        self._steps, self._sites = _refill(steps, sites, self._fields)
        self._schedule: Any = sweep if settings.sweeps(sites.value.device) else scan
        if start is not None and needs_gradient(*fields):
            raise ValueError("A chain that carries on from another has no gradients.")
        self._start = start and Start(*map(self._flatten, start))
        self._totals: Tensor | None = None
        self._history: Filtered | None = None

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """Σ vᵀS⁻¹v, Σ log det S and the number of observed values, each of the batch's shape."""
        keep = needs_gradient(*self._fields)
        (totals,) = self._differentiate("terms", lambda *_: (self._filter(keep).clone(),), self._pull_terms)
        quadratic, log_determinant, count = totals.view(*self.batch_shape, 3).unbind(-1)
        return quadratic, log_determinant, count

    def log_likelihood(self) -> Tensor:
        quadratic, log_determinant, count = self.terms()
        return -0.5 * (quadratic + log_determinant + math.log(math.tau) * count)

    def means(self) -> Tensor:
        """Smoothed means (..., N, n, 1)."""
        return self._backward_pass("means")[0]

    def covariances(self) -> Smoothed:
        return Smoothed(*self._backward_pass("covariances"))

    def marginals(self) -> Tensor:
        """The smoothed covariances (..., N, n, n) alone, in a third of the memory."""
        return self._backward_pass("marginals")[0]

    def filtered(self) -> Start:
        """The states (..., N, n, 1 or n), given the observations up to each."""
        return Start(*self._backward_pass("filtered"))

    def residuals(self) -> tuple[Tensor, Tensor]:
        """u = K⁻¹(z − E z) and the diagonal blocks D of K⁻¹, where K is the covariance of all observations.

        Left out, zₖ has the residual D⁻¹u and the covariance D⁻¹. Unobserved steps get zeros.
        """
        residual, precision = self._backward_pass("residuals")
        return residual, precision

    def is_proper(self) -> Tensor:
        """Whether scalar `SignedSites` leave a posterior: by Sylvester's law, as many S as R are then negative."""
        seen = ~self._sites.value.isnan()
        counts = [
            ((part < 0) & seen).sum((1, 2, 3)) for part in (self._kept_history().precision, self._sites.noise)
        ]
        return (counts[0] == counts[1]).view(self.batch_shape)

    def _kept_history(self) -> Filtered:
        self._filter(keep=True)
        assert self._history is not None
        return self._history

    def _backward_pass(self, name: str) -> list[Tensor]:
        pull = self._pull_means if name == "means" and self._schedule is sweep else None
        return [
            self._unflatten(result) for result in self._differentiate(name, lambda *_: self._run(name), pull)
        ]

    def _differentiate(self, name: str, run: Any, pull: Any) -> tuple[Tensor, ...]:
        results = Differentiable(run, partial(self._scan, name), pull)(*self._fields)
        return first_order_only(_LINEARISED, *results) if self._is_linearised else results

    def _scan(self, name: str, *fields: Any) -> tuple[Tensor, ...]:
        """The same results by operations that autograd follows."""
        steps, sites = _refill(self._steps, self._sites, fields)
        totals, history = scan.run_filter(steps, sites, self._start, name != "terms")
        return _as_tuple(totals if name == "terms" else _pass(scan, name)(steps, sites, history))

    def _pull_terms(self, _: Any, to_totals: Any, wanted: list[bool]) -> list[Tensor | None]:
        """One backward pass gives every gradient, with no tape."""
        return self._schedule.gradients(self._steps, self._sites, self._kept_history(), to_totals[0], wanted)

    def _pull_means(self, _: Any, to_means: Any, wanted: list[bool]) -> list[Tensor | None]:
        return sweep.mean_gradients(self._steps, self._sites, self._kept_history(), to_means[0], wanted)

    def _run(self, name: str) -> tuple[Tensor, ...]:
        if name == "means" and self._has_wide_states and self._schedule is sweep:
            name = "means_by_gains"
        return _as_tuple(_pass(self._schedule, name)(self._steps, self._sites, self._kept_history()))

    @torch.no_grad()
    def _filter(self, keep: bool) -> Tensor:
        if self._totals is None or (keep and self._history is None):
            self._totals, self._history = self._schedule.run_filter(
                self._steps, self._sites, self._start, keep
            )
        assert self._totals is not None
        return self._totals

    def _flatten(self, field: Tensor) -> Tensor:
        if field.ndim == 4 and field.shape[:1] == self.batch_shape:
            return field
        if field.shape[:-3] != self.batch_shape:
            field = field.expand(*self.batch_shape, -1, -1, -1)
        return field.reshape(-1, *field.shape[-3:])

    def _unflatten(self, result: Tensor) -> Tensor:
        return result.view(*self.batch_shape, *result.shape[1:])


def sample_deviations(smoothed: Smoothed, count: int, following: Tensor | None = None) -> Tensor:
    """Joint draws (..., N, n, count) of the states less their smoothed means, given any of the step after the last."""
    root = noise_root(smoothed.definite_residual)
    white = torch.randn(*root.shape[:-1], count, dtype=root.dtype, device=root.device)
    shocks = root @ white
    if following is not None:
        shocks[..., -1, :, :] += smoothed.gain[..., -1, :, :] @ following
    return recur(smoothed.gain, shocks, reverse=True)


def _pass(schedule: Any, name: str) -> Any:
    return (lambda steps, sites, history: history[:2]) if name == "filtered" else getattr(schedule, name)


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _refill(steps: Steps, sites: Sites, fields: Any) -> tuple[Steps, Sites]:
    return type(steps)(*fields[:-3]), type(sites)(*fields[-3:])
