"""The operations that tensors and traced values spell differently, under one name each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .matrix import Matrix
from .trace import Scalar, loop

# A pivot this far below its diagonal entry is rounding error: that variable is fixed by the earlier ones.
RANK_TOLERANCE = 1e-14
_LARGEST_UNROLLED_SOLVE = 6


def broadcast_shapes(*shapes: Sequence[int]) -> torch.Size:
    """As torch's function, which takes as long as a small filter does."""
    distinct = set(map(tuple, shapes)) - {()}
    return torch.Size(distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct))


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, Scalar):
        return condition.select(if_true, if_false)
    return torch.where(condition, if_true, if_false)


def smaller(a: Any, b: Any) -> Any:
    return where(a < b, a, b)


def zeros(like: Any, rows: int, columns: int) -> Any:
    return Matrix.zeros(rows, columns) if isinstance(like, Matrix) else like.new_zeros(rows, columns)


def eye(like: Any, size: int) -> Any:
    if isinstance(like, Matrix):
        return Matrix.eye(size)
    return torch.eye(size, dtype=like.dtype, device=like.device)


def diagonal_matrix(column: Any) -> Any:
    if not isinstance(column, Matrix):
        return torch.diag_embed(column.squeeze(-1))
    result = Matrix.zeros(column.shape[0], column.shape[0])
    result.diagonal()[...] = column
    return result


def scale_diagonal(matrix: Any, factor: float, first: int = 0) -> Any:
    """A copy with the diagonal entries from `first` on multiplied by `factor`."""
    result = matrix.clone()
    corner = result[..., first:, first:]
    if not isinstance(matrix, Matrix):
        corner.diagonal(dim1=-2, dim2=-1).mul_(factor)
    elif first < matrix.shape[0]:
        corner.diagonal()[...] = corner.diagonal() * factor
    return result


def block(grid: Sequence[Sequence[Any]]) -> Any:
    """Joins a grid of matrices. Batch axes of tensors broadcast."""
    if not isinstance(grid[0][0], Matrix):
        batch = broadcast_shapes(*(part.shape[:-2] for row in grid for part in row))
        return torch.cat([torch.cat([p.expand(*batch, *p.shape[-2:]) for p in row], -1) for row in grid], -2)
    result = Matrix.empty(sum(row[0].shape[0] for row in grid), sum(part.shape[1] for part in grid[0]))
    top = 0
    for row in grid:
        left = 0
        for part in row:
            result[..., top : top + part.shape[0], left : left + part.shape[1]] = part
            left += part.shape[1]
        top += row[0].shape[0]
    return result


def pad_rows(matrix: Any, rows: int) -> Any:
    """The matrix with rows of zeros added below it, up to `rows`."""
    missing = rows - matrix.shape[-2]
    return block([[matrix], [zeros(matrix, missing, matrix.shape[-1])]]) if missing else matrix


def symmetric(matrix: Any) -> Any:
    return matrix if matrix.shape[-1] == 1 else (matrix + matrix.mT) * 0.5


def solve(covariance: Any, right: Any) -> tuple[Any, Any]:
    """covariance⁻¹ right, and the column of pivots, whose product is the determinant.

    A singular covariance is fine: variables that earlier ones determine get zero, as do their pivots.
    """
    if isinstance(covariance, Matrix):
        return _traced_solve(covariance, right)
    root = square_root(covariance)
    pivots = root.diagonal(dim1=-2, dim2=-1).unsqueeze(-1).square()
    regular = root + diagonal_matrix((pivots == 0).to(root.dtype))
    half = torch.linalg.solve_triangular(regular, right, upper=False) * (pivots > 0)
    return torch.linalg.solve_triangular(regular.mT, half, upper=True), pivots


def square_root(covariance: Any) -> Any:
    """The lower Cholesky factor, with a column of zeros for each variable that earlier ones determine."""
    if isinstance(covariance, Matrix):
        return _traced_root(covariance)
    size = covariance.shape[-1]
    floors = RANK_TOLERANCE * covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0)
    columns, rest = [], covariance
    for j in range(size):
        pivot = rest[..., :1, 0]
        kept = pivot > floors[..., j : j + 1]
        column = rest[..., 0] * (torch.where(kept, pivot, 1.0).rsqrt() * kept)
        rest = rest[..., 1:, 1:] - column[..., 1:, None] * column[..., None, 1:]
        columns.append(torch.nn.functional.pad(column, (j, 0)))
    return torch.stack(columns, -1)


def _eliminate(covariance: Matrix, *others: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """Gaussian elimination, which needs no pivoting on a positive semidefinite matrix.

    Gives a matrix whose upper triangle is the result, the pivots, and their reciprocals. The same row operations
    are done to `others`, in place.
    """
    size = covariance.shape[0]
    unroll = size <= _LARGEST_UNROLLED_SOLVE
    upper, pivots, reciprocals = covariance.clone(), Matrix.empty(size, 1), Matrix.empty(size, 1)
    for j in loop(0, size, unroll=unroll):
        pivot = upper.item(j, j)
        kept = pivot > (RANK_TOLERANCE * covariance.item(j, j).abs() if size > 1 else 0.0)
        reciprocal = where(kept, 1.0 / pivot, 0.0)
        pivots.put(j, 0, where(kept, pivot, 0.0))
        reciprocals.put(j, 0, reciprocal)
        for i in loop(j + 1, size, unroll=unroll):
            factor = upper.item(j, i) * reciprocal
            for matrix in (upper, *others):
                row = matrix.row(i)
                row -= matrix.row(j) * factor
    return upper, pivots, reciprocals


def _traced_solve(covariance: Matrix, right: Matrix) -> tuple[Matrix, Matrix]:
    size, solution = covariance.shape[0], right.clone()
    unroll = size <= _LARGEST_UNROLLED_SOLVE
    upper, pivots, reciprocals = _eliminate(covariance, solution)
    for j in loop(0, size, reverse=True, unroll=unroll):
        row = solution.row(j).clone()
        for i in loop(j + 1, size, unroll=unroll):
            row -= solution.row(i) * upper.item(j, i)
        solution.row(j)[...] = row * reciprocals.item(j)
    return solution, pivots


def _traced_root(covariance: Matrix) -> Matrix:
    size, (upper, _, reciprocals) = covariance.shape[0], _eliminate(covariance)
    root = Matrix.zeros(size, size)
    for j in loop(0, size):
        scale = reciprocals.item(j).sqrt()
        for i in loop(j, size):
            root.put(i, j, upper.item(j, i) * scale)
    return root
