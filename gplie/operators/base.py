"""The covariance of a Markov process at given times, with all of its algebra in linear time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

import torch
from linear_operator.operators import (
    LinearOperator,
)
from linear_operator.utils.errors import NotPSDError
from linear_operator.utils.warnings import NumericalWarning, PerformanceWarning
from torch import Tensor

from ..chain import Chain, Steps, recur
from ..compiled.algebra import broadcast_shapes, symmetric
from ..compiled.roots import noise_root
from .inputs import flat_positions, invert, join_times, take_rows
from .observations import require_definite, scalar_sites
from .ranges import Step, compose_ranges
from .structured import StructuredOperator

#: A dense matrix with more entries than this is announced.
LARGEST_SILENT_MATRIX = 1000**2
_DOUBLES_AT_ONCE = 2**22
# Only iterative solvers multiply by one operator this often without going through `matmul`.
_PRODUCTS_OF_AN_ITERATION = 5


class MarkovOperator(StructuredOperator):
    """Cov(x(rows), x(columns)) + diag(noise). A subclass says which chain the process x follows."""

    _products = 0

    def _chain_through(self, times: Tensor) -> tuple[Steps, Tensor | None]:
        """The chain that visits the times (..., M), and the order in which it does, or None for as given."""
        raise NotImplementedError

    def _variances(self) -> Tensor:
        """The variances of x(rows), in a shape that broadcasts to (..., M)."""
        raise NotImplementedError

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor, Tensor]:
        """A NaN in the right-hand side is a missing value.

        GPyTorch's `log_prob` charges log 2π for every row, so the log-determinant refunds the missing ones.
        """
        if not self.is_symmetric:
            return super().inv_quad_logdet(inv_quad_rhs, logdet, reduce_inv_quad)
        right = self._as_columns(
            self.rows.new_zeros(self.shape[-1]) if inv_quad_rhs is None else inv_quad_rhs
        )
        dtype, single = torch.promote_types(self.dtype, right.dtype), right.shape[-1] == 1
        if not self.shape[-1]:
            nothing = self.matmul(right).sum(-2)
            return nothing.sum(-1) if reduce_inv_quad else nothing, nothing.sum(-1)
        quadratic, determinant, count = self._observe(right)[0].terms()
        require_definite(determinant)
        determinant = determinant + (count.detach() - self.shape[-1]) * math.log(math.tau)
        if not single:
            quadratic, determinant = (
                quadratic.sum(0) if reduce_inv_quad else quadratic.movedim(0, -1),
                determinant[0],
            )
        elif not reduce_inv_quad:
            quadratic = quadratic[..., None]
        return quadratic.to(dtype), determinant.to(dtype)

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        if not self.is_symmetric:
            return super().inv_quad(inv_quad_rhs, reduce_inv_quad)
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        if not self.is_symmetric:
            return super().solve(right_tensor, left_tensor)
        if right_tensor.isnan().any():
            raise ValueError(
                "Cannot solve for a right-hand side with NaN. To predict with missing targets, make the "
                "model's outermost kernel one of gplie's, for example with gplie.kernels.convert(kernel)."
            )
        solution = self.solve_with_diagonal(self._as_columns(right_tensor))[0]
        solution = solution.squeeze(-1) if right_tensor.ndim == 1 else solution
        return solution if left_tensor is None else left_tensor @ solution

    def solve_with_diagonal(self, right: Tensor) -> tuple[Tensor, Tensor]:
        """K⁻¹ right and the diagonal of K⁻¹, both (..., N, k). Rows with NaN are left out, and get zeros."""
        chain, order = self._observe(right)
        results = chain.residuals()
        require_definite(chain.terms()[1])
        back, dtype = invert(order), torch.promote_types(self.dtype, right.dtype)
        solution, diagonal = (
            take_rows(r[..., 0] if right.shape[-1] == 1 else r[..., 0, 0].movedim(0, -1), back).to(dtype)
            for r in results
        )
        return solution, diagonal

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        if not isinstance(other, Tensor):
            return super().matmul(other)
        product = self._multiplier()(self._as_columns(other))
        return product.squeeze(-1) if other.ndim == 1 else product

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        if not self.is_symmetric:
            return super().zero_mean_mvn_samples(num_samples)
        if not self.shape[-1]:
            return self.rows.new_zeros(num_samples, *self.shape[:-1])
        (transition, noise), order = self._dense_steps(self.times)
        white = noise.new_empty(*self.shape[:-1], noise.shape[-1], num_samples).normal_()
        draws = take_rows(self._read(recur(transition, noise_root(noise) @ white)), invert(order))
        if self.noise is not None:
            draws = draws + self.noise[..., None].sqrt() * torch.randn_like(draws)
        return draws.movedim(-1, 0).to(self.dtype).contiguous()

    def to_dense(self) -> Tensor:
        rows, columns = self.matrix_shape
        if rows * columns > LARGEST_SILENT_MATRIX:
            warnings.warn(
                f"A state-space covariance is being written out as a dense {rows} x {columns} matrix. "
                "If a loss asked for it, use gplie.mlls.ExactMarginalLogLikelihood or "
                "gplie.mlls.LeaveOneOutPseudoLikelihood (importing BoTorch makes GPyTorch's own loss dense). "
                "If a prediction did, pass the whole kernel through gplie.kernels.convert. Otherwise use "
                ".variance, or rsample() without base_samples or an outcome transform, or ask for fewer "
                "points.",
                PerformanceWarning,
                stacklevel=2,
            )
        if rows < columns:
            return self.mT._write_out().mT.contiguous()
        return self._write_out()

    def _write_out(self) -> Tensor:
        multiply = self._multiplier()
        identity = torch.eye(self.shape[-1], dtype=self.dtype, device=self.device)
        column = self.batch_shape.numel() * sum(self.matrix_shape) * self.space.size
        parts = identity.split(max(_DOUBLES_AT_ONCE // max(column, 1), 1), -1)
        return torch.cat([multiply(part) for part in parts], -1)

    def _matmul(self, rhs: Tensor) -> Tensor:
        self._products += 1
        if self._products == _PRODUCTS_OF_AN_ITERATION:
            warnings.warn(
                "GPyTorch is running an approximate iterative solver on a state-space covariance, because "
                "something that gplie does not control wraps it. To stay exact, pass the whole kernel "
                "through gplie.kernels.convert, and leave observation_nan_policy at its default: NaN targets "
                "already count as missing.",
                NumericalWarning,
                stacklevel=2,
            )
        return self.matmul(rhs)

    def _multiplier(self) -> Callable[[Tensor], Tensor]:
        """Multiplies by H L Q Lᵀ Hᵀ, where L carries each step's noise to the later states."""
        rows, columns = self.matrix_shape
        if not rows * columns:
            return lambda right: self.rows.new_zeros(self.shape) @ right
        (transition, noise), order = self._dense_steps(self._all_times())
        carry, back = torch.nn.functional.pad(transition[..., 1:, :, :].mT, (0, 0, 0, 0, 0, 1)), invert(order)
        readout = self.space.readout[..., None, :, None]

        def multiply(right: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(right.double(), (0, 0, noise.shape[-3] - columns, 0))
            pulled = recur(carry, readout * take_rows(padded, order).unsqueeze(-2), reverse=True)
            product = take_rows(self._read(recur(transition, noise @ pulled)), back)[..., :rows, :]
            if self.noise is not None:
                product = product + self.noise[..., None] * right
            product = product.expand(*broadcast_shapes(product.shape[:-2], self.batch_shape), -1, -1)
            return product.to(torch.promote_types(self.dtype, right.dtype)).contiguous()

        return multiply

    def _diagonal(self) -> Tensor:
        if not self.is_symmetric:
            index = torch.arange(self.shape[-1], device=self.device)
            return self[..., index, index]
        if not self.shape[-1]:
            return self.rows.new_zeros(self.shape[:-1])
        variances = self._variances() if self.noise is None else self._variances() + self.noise
        return variances.to(self.dtype).expand(self.shape[:-1]).contiguous()

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        times = self._all_times()
        length, shape = times.shape[-1], (*self.batch_shape, times.shape[-1])
        (transition, noise), order = self._dense_steps(times)
        steps = transition.expand(*shape, -1, -1), noise.expand(*shape, -1, -1)
        ranks = torch.arange(length, device=self.device) if order is None else invert(order)
        assert ranks is not None
        positions = flat_positions(ranks.expand(shape), length)
        row = positions[..., : self.shape[-2]][*batch_indices, row_index]
        column = positions[..., length - self.shape[-1] :][*batch_indices, col_index]
        earlier, later = torch.minimum(row, column) + 1, torch.maximum(row, column) + 1
        covariance = compose_ranges(steps, torch.zeros_like(earlier), earlier)[1]
        readout = self.space.readout.expand(*self.batch_shape, -1)[batch_indices][..., None, :]
        entries = (readout @ compose_ranges(steps, earlier, later)[0] @ covariance @ readout.mT)[..., 0, 0]
        if self.noise is not None:
            diagonal = self.noise.expand(self.shape[:-1])[*batch_indices, row_index]
            entries = entries + diagonal * ((row_index - col_index) % self.shape[-1] == 0)
        return entries.to(self.dtype)

    def _choose_root_method(self) -> str:
        return "cholesky"

    def _all_times(self) -> Tensor:
        return self.rows if self.rows is self.columns else join_times(self.rows, self.columns)

    def _dense_steps(self, times: Tensor) -> tuple[Step, Tensor | None]:
        steps, order = self._chain_through(times)
        transition, _, noise = steps.dense()
        return (transition, symmetric(noise)), order

    def _read(self, states: Tensor) -> Tensor:
        """x from states (..., M, m, k)."""
        return (self.space.readout[..., None, :, None] * states).sum(-2)

    def _variance_of(self, covariances: Tensor) -> Tensor:
        """The variance of x from the states' covariances (..., M, m, m)."""
        return self._read(self._read(covariances)[..., None]).squeeze(-1)

    def _as_columns(self, right: Tensor) -> Tensor:
        matrix = right[:, None] if right.ndim == 1 else right
        if matrix.shape[-2] != self.shape[-1]:
            raise RuntimeError(
                f"A covariance of shape {tuple(self.shape)} cannot act on the shape {tuple(right.shape)}."
            )
        return matrix

    def _observe(self, right: Tensor) -> tuple[Chain, Tensor | None]:
        """The chain that observes `right` (..., N, k). Several columns become its first batch axis."""
        if self.noise is None and (self.rows.sort().values.diff() == 0).any():
            raise NotPSDError("The covariance is singular: it has a repeated time and no noise.")
        steps, order = self._chain_through(self.times)
        if right.shape[:-2] != self.batch_shape:
            right = right.expand(*broadcast_shapes(right.shape[:-2], self.batch_shape), -1, -1)
        values = take_rows(right, order)
        if right.shape[-1] > 1:
            values = values.movedim(-1, 0)[..., None].contiguous()
        return Chain(steps, scalar_sites(self.space.readout, values, self.noise, order)), order
