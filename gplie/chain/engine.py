"""The chain's interface: batch axes, the choice of schedule, and autograd."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import settings
from ..compiled.algebra import broadcast_shapes
from ..compiled.roots import noise_root
from . import scan, sweep
from .model import Filtered, Sites, Smoothed, Start, Steps
from .recurrence import recur


class Chain:
    """Inference in O(N). The filter runs once, when first needed, and every result is differentiable.

    `has_wide_states` says that a nearly flat prior may last for some steps. The means then cost more.
    """

    def __init__(
        self, steps: Steps, sites: Sites, start: Start | None = None, has_wide_states: bool = False
    ) -> None:
        self._has_wide_states = has_wide_states
        fields = (*steps, *sites)
        shapes = {field.shape[:-3] for field in fields if isinstance(field, Tensor)}
        self.batch_shape = broadcast_shapes(*shapes)
        self._fields = [self._flatten(field) if isinstance(field, Tensor) else field for field in fields]
        self._steps, self._sites = type(steps)(*self._fields[:-3]), Sites(*self._fields[-3:])
        self._schedule: Any = sweep if settings.sweeps(sites.value.device) else scan
        if start is not None and self._needs_gradient():
            raise ValueError("A chain that carries on from another has no gradients.")
        self._start = start and Start(*map(self._flatten, start))
        self._totals: Tensor | None = None
        self._history: Filtered | None = None

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """Σ vᵀS⁻¹v, Σ log det S and the number of observed values, each of the batch's shape."""
        totals = _Terms.apply(self, *self._fields) if self._needs_gradient() else self._filter(keep=False)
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

    def marginals_at(self, members: Tensor, knots: Tensor) -> Tensor:
        """Those (Q, n, n) at flat indices of the batch and of the steps, with no graph."""
        return self._marginals[members, knots]

    def links_at(self, members: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
        """`Smoothed.gain` and `residual` there, worked out for those steps alone. It needs the sweep."""
        return sweep.links(self._steps, self._kept_history(), members, knots)

    @cached_property
    def _marginals(self) -> Tensor:
        return self._run("marginals")[0]

    def residuals(self) -> tuple[Tensor, Tensor]:
        """u = K⁻¹(z − E z) and the diagonal blocks D of K⁻¹, where K is the covariance of all observations.

        Left out, zₖ has the residual D⁻¹u and the covariance D⁻¹. Unobserved steps get zeros.
        """
        residual, precision = self._backward_pass("residuals")
        return residual, precision

    def filtered_at(self, members: Tensor, knots: Tensor) -> Start:
        """The states (Q, n, 1 or n) at flat indices, given the observations up to them, with no graph."""
        history = self._kept_history()
        return Start(history.mean[members, knots], history.covariance[members, knots])

    def lead_variances(self, count: int) -> Tensor:
        """The diagonal (..., N, count) of the filter's covariances, for the leading states."""
        return self._unflatten(self._kept_history().covariance).diagonal(dim1=-2, dim2=-1)[..., :count]

    def _kept_history(self) -> Filtered:
        self._filter(keep=True)
        assert self._history is not None
        return self._history

    def _backward_pass(self, name: str) -> list[Tensor]:
        if self._needs_gradient():
            return [self._unflatten(result) for result in _Smoother.apply(self, name, *self._fields)]
        return [self._unflatten(result) for result in self._run(name)]

    def _run(self, name: str) -> tuple[Tensor, ...]:
        if name == "means" and self._has_wide_states and self._schedule is sweep:
            name = "means_by_gains"
        return _as_tuple(getattr(self._schedule, name)(self._steps, self._sites, self._kept_history()))

    @torch.no_grad()
    def _filter(self, keep: bool) -> Tensor:
        if self._totals is None or (keep and self._history is None):
            self._totals, self._history = self._schedule.run_filter(
                self._steps, self._sites, self._start, keep
            )
        assert self._totals is not None
        return self._totals

    def _needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(getattr(f, "requires_grad", False) for f in self._fields)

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


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


class _Terms(torch.autograd.Function):
    """The log-likelihood's terms. One backward pass gives every gradient, with no tape."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, *fields: Any) -> Tensor:
        ctx.chain = chain
        # Saved so that autograd objects if one is changed in place before the backward pass.
        ctx.save_for_backward(*(field for field in fields if isinstance(field, Tensor)))
        return chain._filter(keep=True).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_totals: Tensor) -> tuple[Tensor | None, ...]:
        chain, _ = ctx.chain, ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[1:])
        return None, *chain._schedule.gradients(chain._steps, chain._sites, chain._history, to_totals, wanted)


class _Smoother(torch.autograd.Function):
    """A backward pass on the chain's own schedule. Gradients that are rarely needed come from the scan."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, name: str, *fields: Any) -> tuple[Tensor, ...]:
        ctx.chain, ctx.name = chain, name
        ctx.save_for_backward(*(field for field in fields if isinstance(field, Tensor)))
        return chain._run(name)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *to_results: Tensor) -> tuple[Tensor | None, ...]:
        chain, _ = ctx.chain, ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[2:])
        if ctx.name == "means" and chain._schedule is sweep:
            return (
                None,
                None,
                *sweep.mean_gradients(chain._steps, chain._sites, chain._history, to_results[0], wanted),
            )
        fields = [
            f.detach().requires_grad_() if want else f for f, want in zip(chain._fields, wanted, strict=True)
        ]
        steps, sites = type(chain._steps)(*fields[:-3]), Sites(*fields[-3:])
        with torch.enable_grad():
            results = getattr(scan, ctx.name)(steps, sites, scan.run_filter(steps, sites, None, True)[1])
        return None, None, *scan.pull_back(_as_tuple(results), to_results, fields, wanted)
