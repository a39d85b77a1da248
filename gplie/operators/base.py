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

from ..chain import Chain, Sites, Steps, recur
from ..compiled.algebra import broadcast_shapes, symmetric
from ..compiled.roots import cholesky, noise_root
from .inputs import flat_positions, invert, join_times, require_finite, take_rows
from .observations import in_order, require_definite, shared_design, step_noise, tile, without_blanks
from .packing import Packing, pack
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
        quadratic, determinant, count = self._terms(right)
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
                "Cannot solve for a right-hand side with NaN. To predict with missing targets, build the whole "
                "covariance from gplie's kernels."
            )
        solution = self.solve_with_diagonal(self._as_columns(right_tensor))[0]
        solution = solution.squeeze(-1) if right_tensor.ndim == 1 else solution
        return solution if left_tensor is None else left_tensor @ solution

    def solve_with_diagonal(self, right: Tensor) -> tuple[Tensor, Tensor]:
        """K⁻¹ right and the diagonal of K⁻¹, both (..., N, k). Rows with NaN are left out, and get zeros."""
        chain, packing, order = self._observe(right)
        residual, precision = chain.residuals()
        require_definite(chain.terms()[1])
        back, dtype = invert(order), torch.promote_types(self.dtype, right.dtype)

        def restore(steps: Tensor) -> Tensor:
            rows = packing.take(take_rows(steps, back)[..., None])
            rows = rows if right.shape[-1] == 1 else rows[..., 0].movedim(0, -1)
            return rows.where(~right.isnan(), 0.0).to(dtype)

        return restore(residual[..., 0]), restore(precision.diagonal(dim1=-2, dim2=-1))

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
        states = recur(transition, self._root(noise) @ white)
        draws = take_rows(read(_in_order(self.readouts("row"), order), states), invert(order))
        if self.noise is not None:
            draws = draws + tile(self.noise, self.shape[-1])[..., None].sqrt() * torch.randn_like(draws)
        if self.task_noise is not None:
            white = torch.randn_like(draws).unflatten(-2, (-1, self.tasks))
            draws = draws + (cholesky(self.task_noise.double()).unsqueeze(-3) @ white).flatten(-3, -2)
        return draws.movedim(-1, 0).to(self.dtype).contiguous()

    def to_dense(self) -> Tensor:
        rows, columns = self.matrix_shape
        if rows * columns > LARGEST_SILENT_MATRIX:
            warnings.warn(
                f"A state-space covariance is being written out as a dense {rows} x {columns} matrix. "
                "If a loss asked for it, use gplie.mlls.ExactMarginalLogLikelihood or "
                "gplie.mlls.LeaveOneOutPseudoLikelihood. If a prediction did, build the whole covariance from "
                "gplie's kernels. Otherwise use .variance, or rsample() without base_samples or an outcome "
                "transform, or ask for fewer points.",
                PerformanceWarning,
                stacklevel=2,
            )
        if self.formula is not None:
            require_finite(self._all_times().detach())
            matrix = self.formula(self.rows, self.columns)
            return sum((part.to_dense() for part in self.noises), matrix).to(self.dtype).expand(self.shape)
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
        readouts = _in_order(self._all_readouts(), order)

        def multiply(right: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(right.double(), (0, 0, noise.shape[-3] - columns, 0))
            pulled = recur(carry, readouts[..., None] * take_rows(padded, order).unsqueeze(-2), reverse=True)
            product = take_rows(read(readouts, recur(transition, noise @ pulled)), back)[..., :rows, :]
            if self.noise is not None:
                product = product + tile(self.noise, rows)[..., None] * right
            if self.task_noise is not None:
                runs = right.double().unflatten(-2, (-1, self.tasks))
                product = product + (self.task_noise.double().unsqueeze(-3) @ runs).flatten(-3, -2)
            product = product.expand(*broadcast_shapes(product.shape[:-2], self.batch_shape), -1, -1)
            return product.to(torch.promote_types(self.dtype, right.dtype)).contiguous()

        return multiply

    def _diagonal(self) -> Tensor:
        if not self.is_symmetric:
            index = torch.arange(self.shape[-1], device=self.device)
            return self[..., index, index]
        if not self.shape[-1]:
            return self.rows.new_zeros(self.shape[:-1])
        variances = sum((part.diagonal() for part in self.noises), self._variances())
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
        readouts = _in_order(self._all_readouts(), order).expand(*shape, -1).flatten(0, -2)
        first, second = readouts[earlier - 1], readouts[later - 1]
        moved = compose_ranges(steps, earlier, later)[0] @ covariance
        entries = (second[..., None, :] @ moved @ first[..., None])[..., 0, 0]
        for part in self.noises:
            entries = entries + part._get_indices(
                row_index % self.shape[-2], col_index % self.shape[-1], *batch_indices
            )
        return entries.to(self.dtype)

    def _root(self, noise: Tensor) -> Tensor:
        return noise_root(noise)

    def _choose_root_method(self) -> str:
        return "cholesky"

    def _all_times(self) -> Tensor:
        return self.rows if self.rows is self.columns else join_times(self.rows, self.columns)

    def _all_readouts(self) -> Tensor:
        if self.rows is self.columns or not self.is_mixed:
            return self.readouts("row")
        return join_times(self.readouts("row").mT, self.readouts("column").mT).mT

    def _dense_steps(self, times: Tensor) -> tuple[Step, Tensor | None]:
        steps, order = self._chain_through(times)
        transition, _, noise = steps.dense()
        return (transition, symmetric(noise)), order

    def _as_columns(self, right: Tensor) -> Tensor:
        matrix = right[:, None] if right.ndim == 1 else right
        if matrix.shape[-2] != self.shape[-1]:
            raise RuntimeError(
                f"A covariance of shape {tuple(self.shape)} cannot act on the shape {tuple(right.shape)}."
            )
        return matrix

    def _terms(self, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The quadratic form of each column of `right`, the log-determinant, and the number of rows with no NaN."""
        quadratic, determinant, count = self._observe(right)[0].terms()
        if self.is_mixed:
            count = (~_columns_first(right, self.batch_shape).isnan()).sum((-2, -1)).to(count)
        return quadratic, determinant, count

    def _observe(self, right: Tensor) -> tuple[Chain, Packing, Tensor | None]:
        """The chain that observes `right` (..., N, k), the steps that the rows make, and its order of them."""
        if self.noise is None and not self.is_mixed and (self.rows.sort().values.diff() == 0).any():
            raise NotPSDError("The covariance is singular: it has a repeated time and no noise.")
        packing = self._pack(self.times, self.tasks)
        steps, order = self._chain_through(packing.times)
        noise = step_noise(packing, self.tasks, self.noise, self.task_noise)
        sites = self._sites("row", packing, _columns_first(right, self.batch_shape), noise)
        return Chain(steps, in_order(sites, order)), packing, order

    def _pack(self, times: Tensor, tasks: int) -> Packing:
        """A step has at most as many rows as there are outputs, or states."""
        return pack(times, tasks, min(self.fields["mixing"].shape[-2:]) if self.is_mixed else 1)

    def _sites(self, side: str, packing: Packing, values: Tensor, noise: Tensor) -> Sites:
        design = (
            packing.place(self.readouts(side), 0.0) if self.is_mixed else shared_design(self.space.readout)
        )
        return without_blanks(Sites(design, packing.place(values.double(), math.nan), noise))


def read(readouts: Tensor, states: Tensor) -> Tensor:
    """The process (..., M, k), from readouts (..., M or 1, m) and states (..., M, m, k)."""
    return (readouts[..., None] * states).sum(-2)


def variance_of(readouts: Tensor, covariances: Tensor) -> Tensor:
    """The variances of the process, from the states' covariances (..., M, m, m)."""
    return (read(readouts, covariances) * readouts).sum(-1)


def _in_order(readouts: Tensor, order: Tensor | None) -> Tensor:
    return readouts if readouts.shape[-2] == 1 else take_rows(readouts, order)


def _columns_first(right: Tensor, batch: torch.Size) -> Tensor:
    """(..., N, k) as (..., N, 1) with the whole batch. Several columns become its first axis."""
    if right.shape[:-2] != batch:
        right = right.expand(*broadcast_shapes(right.shape[:-2], batch), -1, -1)
    return right if right.shape[-1] == 1 else right.movedim(-1, 0)[..., None].contiguous()
