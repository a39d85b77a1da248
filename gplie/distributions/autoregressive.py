"""The autoregressive prior over paths in discrete time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import checks
from ..compiled.algebra import square_root, symmetric
from ..groups import Group
from .autoregression import innovations, lagged, propagate
from .autoregression_fit import least_squares, maximum_likelihood
from .autoregression_kernel import free_steps, predictors
from .path import Increments, PathDistribution, kernel_batch
from .wrapped import wrapped_log_density


class LieAutoregressive(PathDistribution):
    """Jensen's AR(p) prior on the displacements dₜ = gₜ₋₁⁻¹ gₜ of a path of `length` poses:

        dₜ = Exp(a₁ Log dₜ₋₁) ⋯ Exp(aₚ Log dₜ₋ₚ) eₜ        eₜ ~ WrappedNormal(identity, covariance)

    Args:
        coefficients: (p,) for all axes alike, or (..., p, dim or 1). With p = 0 the path is a random walk.
        covariance: (..., dim, dim).
        start: The first pose (..., width) of samples. By default it is the identity.
        startup: Coefficients (..., p, p, dim or 1) and covariances (..., p, dim, dim) for each of the
            first p steps. By default the path starts at rest: earlier displacements are the identity.
        given: How many poses at the start of a path `log_prob` is conditioned on.
        principal: Scores only the shortest Log of each eₜ, which suits an optimiser of paths.
    """

    def __init__(
        self,
        group: Group,
        coefficients: Any,
        covariance: Any,
        length: int,
        start: Any = None,
        *,
        startup: tuple[Any, Any] | None = None,
        given: int = 1,
        principal: bool = False,
    ) -> None:
        dim, placed = checks.require_group(group).dim, checks.placement(coefficients, covariance, start)
        self.coefficients = checks.shaped("coefficients", coefficients, "p", **placed)
        weights = self.coefficients[:, None] if self.coefficients.ndim == 1 else self.coefficients
        self._weights = _per_axis("coefficients", weights, dim)
        self.covariance = checks.shaped("covariance", covariance, dim, dim, **placed)
        checks.require_covariance("covariance", self.covariance, definite=True)
        self.order, self.length = weights.shape[-2], checks.whole_number("length", length, 1)
        self.startup, self.given, self.principal = None, checks.whole_number("given", given, 1), principal
        batches = {"coefficients": weights.shape[:-2], "covariance": self.covariance.shape[:-2]}
        if startup is not None and self.order:
            early = checks.shaped("startup[0]", startup[0], self.order, self.order, "dim or 1", **placed)
            spreads = checks.shaped("startup[1]", startup[1], self.order, dim, dim, **placed)
            checks.require_covariance("startup[1]", spreads, definite=False)
            self.startup = _per_axis("startup[0]", early, dim), spreads.double()
            batches |= {"startup[0]": early.shape[:-3], "startup[1]": spreads.shape[:-3]}
        super().__init__(group, self.length, start, placed, **batches)

    @classmethod
    def from_kernel(
        cls,
        group: Group,
        kernel: Any,
        dt: Any,
        order: int,
        length: int,
        start: Any = None,
        *,
        principal: bool = False,
    ) -> LieAutoregressive:
        """The best autoregression of this order for the kernel's increments over `dt` (...) seconds.

        It starts stationary: each early step gets the best forecast from the steps that there are. A kernel
        that leaves the first velocity open has no such law, so samples start at rest and `log_prob` is
        also given the second pose; likewise the third for the acceleration. Gradients reach the kernel.
        """
        batch = kernel_batch(checks.require_group(group), kernel)
        order, length = checks.whole_number("order", order, 0), checks.whole_number("length", length, 1)
        space, placed = Increments.of(kernel.state_space()), checks.placement(*kernel.parameters(), start)
        step = checks.positive("dt", torch.as_tensor(dt, dtype=torch.float64, device=space.drift.device))
        shape = (*checks.broadcast(kernel=batch, dt=step.shape), group.dim)
        table, variances = predictors(space, step[..., None].expand(shape), order, length)
        covariances = torch.diag_embed(variances)
        law = cls(
            group,
            table[..., -1, :, :],
            covariances[..., -1, :, :],
            length,
            start,
            startup=(table[..., :-1, :, :], covariances[..., :-1, :, :]),
            given=1 + free_steps(space),
            principal=principal,
        )
        # The coefficients stay in float64: near a unit root, float32 would change the process.
        law._dtype = placed["dtype"]
        return law

    @classmethod
    def fit(cls, group: Group, paths: Any, order: int, per_axis: bool = True) -> LieAutoregressive:
        """The one prior of greatest likelihood for all `paths` (..., N, width), at their length.

        Each displacement that follows `order` others is scored, and those beside a missing (NaN) pose are
        skipped, so clips of unequal length can be padded. The first steps get the fits of lower order, so
        that a clip may begin in motion. With `per_axis=False` the coefficients are (p,), not (p, dim).
        """
        order, placed = checks.whole_number("order", order, 0), checks.placement(paths)
        g = checks.elements(
            "paths", checks.require_group(group), paths, "N", device=placed["device"]
        ).detach()
        displacements = group.between(g[..., :-1, :], g[..., 1:, :])
        logs = group.log(displacements)
        windows = torch.stack([logs, *lagged(logs, order)])[..., order:, :]
        is_whole = ~windows.isnan().any(-1).any(0)
        displacements, lags = displacements[..., order:, :][is_whole], windows[1:, is_whole]
        if len(displacements) < order + group.dim:
            raise ValueError(
                f"order={order} needs at least {order + group.dim} runs of {order + 2} poses, and paths "
                f"hold {len(displacements)}."
            )
        weights, covariance = maximum_likelihood(group, displacements, lags, per_axis)
        lower = [least_squares(group, displacements, lags[:p], per_axis) for p in range(order)]
        startup = None
        if lower:
            early = torch.stack([pad(fitted, (0, 0, 0, order - len(fitted))) for fitted, _ in lower])
            startup = early, torch.stack([spread for _, spread in lower])
        coefficients = weights if per_axis else weights[:, 0]
        return cls(group, coefficients.to(**placed), covariance.to(**placed), g.shape[-2], startup=startup)

    def _draw(self, shape: torch.Size) -> Tensor:
        white = self._white(*shape, self.length - 1, self.group.dim)
        noise = white @ torch.linalg.cholesky(self.covariance.double()).mT
        table = self._weights.unsqueeze(-3).expand(*self.batch_shape, self.order + 1, -1, -1)
        if self.startup is not None:
            table = torch.cat([self.startup[0].expand_as(table[..., 1:, :, :]), table[..., -1:, :, :]], -3)
            roots = square_root(self.startup[1][..., : self.length - 1, :, :])
            early = (roots @ white[..., : self.order, :, None])[..., 0]
            noise = torch.cat([early, noise[..., self.order :, :]], -2)
        return self.group.develop(propagate(self.group, table, noise), self.start)

    def _log_density(self, value: Tensor) -> Tensor:
        if value.isnan().any():
            raise ValueError("value has missing (NaN) poses, which only LieProcess can integrate out.")
        displacements = self.group.between(value[..., :-1, :], value[..., 1:, :])
        lags = lagged(self.group.log(displacements), self.order) if self.order else []

        def score(steps: slice, weights: Tensor, covariance: Tensor) -> Tensor:
            some = [lag[..., steps, :] for lag in lags]
            v = innovations(self.group, displacements[..., steps, :], some, weights)
            return wrapped_log_density(self.group, v, symmetric(covariance), self.principal)

        steady = self._weights.unsqueeze(-3), self.covariance.double().unsqueeze(-3)
        if self.startup is None:
            return score(slice(None), *steady)[..., self.given - 1 :].sum(-1)
        early = (part[..., : self.length - 1, :, :] for part in self.startup)
        head, tail = score(slice(self.order), *early), score(slice(self.order, None), *steady)
        return head[..., self.given - 1 :].sum(-1) + tail[..., max(self.given - 1 - self.order, 0) :].sum(-1)


def _per_axis(name: str, weights: Tensor, dim: int) -> Tensor:
    if weights.shape[-1] not in (1, dim):
        raise ValueError(f"{name} must have a last axis of 1 or {dim}, got shape {tuple(weights.shape)}.")
    return checks.finite(name, weights).double().expand(*weights.shape[:-1], dim)
