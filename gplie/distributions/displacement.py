"""The law of base · Exp(Ω) · Exp(ε), for independent Gaussian Ω and ε."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import checks
from ..compiled.algebra import square_root
from ..groups import Group
from .element import GroupDistribution
from .wrapped import wrapped_log_density

# An angle with less variance than this is ten standard deviations from winding.
_NARROW = 0.1
_PASSES = 4


class _Rows(NamedTuple):
    """Displacements base⁻¹ y, and the mean and covariance of Ω and the covariance of ε for each."""

    displacement: Tensor
    mean: Tensor
    covariance: Tensor
    noise: Tensor


class NoisyDisplacement(GroupDistribution):
    """y = base · Exp(Ω) · Exp(ε), with Ω ~ N(increment, increment_covariance) and ε ~ N(0, noise).

    Samples are exact. The density has no closed form, and `log_prob` is the logarithm of an unbiased
    estimate from `draws` importance samples. On a Euclidean group it is exact. A missing (NaN) value
    or base scores zero.
    """

    def __init__(
        self,
        group: Group,
        base: Tensor,
        increment: Tensor,
        increment_covariance: Tensor,
        noise: Tensor,
        draws: int,
        dtype: torch.dtype,
    ) -> None:
        self._base, self._increment = base.double(), increment.double()
        self._spread, self._noise, self._draws = increment_covariance.double(), noise.double(), draws
        batch = checks.broadcast(base=base.shape[:-1], function=increment.shape[:-1], noise=noise.shape[:-2])
        super().__init__(group, batch, (group.width,), {"dtype": dtype, "device": increment.device})

    @property
    def mean(self) -> Tensor:
        """base · Exp(increment)."""
        return self.group.retract(self._base, self._increment).expand(*self.batch_shape, -1).to(self._dtype)

    @property
    def covariance(self) -> Tensor:
        """The covariance (..., dim, dim) of Log(mean⁻¹ y), to first order."""
        jacobian = self.group.right_jacobian(self._increment)
        covariance = jacobian @ self._spread @ jacobian.mT + self._noise
        return covariance.expand(*self.batch_shape, -1, -1).to(self._dtype)

    def expected_log_prob(self, value: Tensor, draws: int) -> Tensor:
        """An unbiased estimate of E log p(value | Ω) for float64 elements, from about `draws` points.

        The points follow Genz and Monahan's rule: ± a random orthogonal frame at a random radius, and the
        centre. It is exact up to cubics, so its variance comes only from curvature and winding.
        """

        def estimate(rows: _Rows) -> Tensor:
            dim = self.group.dim
            shape = (math.ceil(draws / (2 * dim)), len(rows.mean))
            frame = torch.linalg.qr(self._white(*shape, dim, dim)).Q
            squared = self._white(*shape, dim + 2).square().sum(-1)
            offsets = (square_root(rows.covariance) @ frame).movedim(-1, 0) * squared.sqrt()[..., None]
            centre = _given_increment(self.group, rows, rows.mean)
            around = _given_increment(self.group, rows, rows.mean + torch.cat([offsets, -offsets])).mean(0)
            return centre + (dim / squared * (around - centre)).mean(0)

        return self._by_rows(value, estimate).to(self._dtype)

    def _draw(self, shape: torch.Size) -> Tensor:
        increment, error = (
            _apply(square_root(covariance), self._white(*shape, self.group.dim))
            for covariance in (self._spread, self._noise)
        )
        return self.group.retract(self.group.retract(self._base, self._increment + increment), error)

    def _log_density(self, value: Tensor) -> Tensor:
        def estimate(rows: _Rows) -> Tensor:
            # Only the narrower of Ω and ε is sampled. The other's windings are summed in full.
            angular = rows.mean.new_tensor(self.group.angular)
            spread, noise = ((m.diagonal(dim1=-2, dim2=-1) * angular).amax(-1) for m in rows[2:])
            is_wide = spread > noise.clamp(min=_NARROW)
            result = torch.zeros_like(spread)
            for chosen, integral in ((~is_wide, self._over_increments), (is_wide, self._over_noise)):
                if chosen.any():
                    result = result.masked_scatter(chosen, integral(_Rows(*(part[chosen] for part in rows))))
            return result

        return self._by_rows(value, estimate)

    def _by_rows(self, value: Tensor, estimate: Callable[[_Rows], Tensor]) -> Tensor:
        """The estimate wherever the value and the base are present, and zero elsewhere."""
        shape = torch.broadcast_shapes(value.shape[:-1], self.batch_shape)
        is_present = ~(value.isnan().any(-1) | self._base.isnan().any(-1)).expand(shape)
        base, value, mean = (
            part.expand(*shape, -1)[is_present] for part in (self._base, value, self._increment)
        )
        matrices = (part.expand(*shape, -1, -1)[is_present] for part in (self._spread, self._noise))
        rows = _Rows(self.group.between(base, value), mean, *matrices)
        return mean.new_zeros(shape).masked_scatter(is_present, estimate(rows))

    def _over_increments(self, rows: _Rows) -> Tensor:
        group, root = self.group, square_root(rows.covariance)

        def linearise(white: Tensor) -> tuple[Tensor, Tensor]:
            increment = rows.mean + _apply(root, white)
            error = group.difference(group.exp(increment), rows.displacement)
            return error, group.inverse_right_jacobian(-error) @ group.right_jacobian(increment) @ root

        white, log_weight = self._propose(linearise, rows.noise)
        return (log_weight + _given_increment(group, rows, rows.mean + _apply(root, white))).logsumexp(0)

    def _over_noise(self, rows: _Rows) -> Tensor:
        group, root = self.group, square_root(rows.noise)

        def increment(white: Tensor) -> Tensor:
            return group.log(group.retract(rows.displacement, -_apply(root, white)))

        def linearise(white: Tensor) -> tuple[Tensor, Tensor]:
            v = increment(white)
            return v - rows.mean, group.inverse_right_jacobian(v) @ group.right_jacobian(
                -_apply(root, white)
            ) @ root

        white, log_weight = self._propose(linearise, rows.covariance)
        density = wrapped_log_density(group, increment(white), rows.covariance, mean=rows.mean)
        return (log_weight + density).logsumexp(0)

    def _propose(self, linearise: Callable[[Tensor], Any], covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Draws (draws, n, dim) and their log-weights, for the mean of N(r(u); 0, covariance) over a white u.

        `linearise` gives r and −∂r/∂u. The draws come from Gauss-Newton's Gaussian, which ignores any angle
        that is wide enough to wind.
        """
        variances = covariance.diagonal(dim1=-2, dim2=-1)
        winds = (variances * variances.new_tensor(self.group.angular)) > _NARROW
        root = square_root(covariance + torch.diag_embed(1e6 * variances * winds))
        identity, mode = torch.diag_embed(torch.ones_like(variances)), torch.zeros_like(variances)
        for _ in range(_PASSES):
            residual, slope = linearise(mode)
            target = (residual + _apply(slope, mode))[..., None]
            slope, target = (
                torch.linalg.solve_triangular(root, part, upper=False) for part in (slope, target)
            )
            precision_root = torch.linalg.cholesky(identity + slope.mT @ slope)
            mode = torch.cholesky_solve(slope.mT @ target, precision_root)[..., 0]
        half = self._white(math.ceil(self._draws / 2), *mode.shape)
        white = torch.cat([half, -half])
        draws = mode + _apply(torch.linalg.solve_triangular(precision_root.mT, identity, upper=True), white)
        normaliser = precision_root.diagonal(dim1=-2, dim2=-1).log().sum(-1) + math.log(len(white))
        return draws, 0.5 * (white.square() - draws.square()).sum(-1) - normaliser


def _given_increment(group: Group, rows: _Rows, increment: Tensor) -> Tensor:
    return wrapped_log_density(group, group.difference(group.exp(increment), rows.displacement), rows.noise)


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.einsum("...ij,...j->...i", matrix, vector)
