"""Solves with a symmetric matrix that may be indefinite, on tensors or traced matrices."""

from __future__ import annotations

from typing import Any

from ..compiled.algebra import RANK_TOLERANCE, block, solve, where
from ..compiled.matrix import Matrix
from .model import SignedSites, Sites


def solver(sites: Sites) -> Any:
    """The `solve` that a chain of these sites needs."""
    return solve_signed if isinstance(sites, SignedSites) else solve


def solve_signed(matrix: Any, right: Any) -> tuple[Any, Any]:
    """As `solve`, but it keeps negative pivots, and gives their absolute values."""
    rest, eliminated, pivots = matrix, [], []
    for j in range(matrix.shape[-1]):
        pivot = _entry(rest, 0)
        kept = pivot.abs() > _entry(matrix, j).abs() * RANK_TOLERANCE
        reciprocal = where(kept, 1.0 / where(kept, pivot, 1.0), 0.0)
        pivots.append([rest[..., :1, :1] * (reciprocal * pivot.abs())])
        solution = right[..., :1, :] * reciprocal
        if rest.shape[-1] > 1:
            column = rest[..., :1, 1:].mT
            row = column.mT * reciprocal
            eliminated.append((solution, row))
            rest, right = rest[..., 1:, 1:] - column @ row, right[..., 1:, :] - column @ solution
    for first, row in reversed(eliminated):
        solution = block([[first - row @ solution], [solution]])
    return solution, block(pivots)


def _entry(matrix: Any, j: int) -> Any:
    return matrix.item(j, j) if isinstance(matrix, Matrix) else matrix[..., j : j + 1, j : j + 1]
