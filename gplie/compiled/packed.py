"""Symmetric matrices kept in little more than half the memory."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .algebra import symmetric
from .matrix import Matrix


class Packed(NamedTuple):
    """Reads and writes as a buffer of size × size matrices does. Each is folded into (size + 1) // 2 rows.

    Row i of the fold has the matrix's row i from the diagonal on, and the matrix's row size − 1 − i before that.
    """

    folds: Any

    @staticmethod
    def shape_for(size: int) -> tuple[int, int]:
        return (size + 1) // 2, size + 1

    @property
    def size(self) -> int:
        return self.folds.shape[-1] - 1

    def at(self, members: Tensor, knots: Tensor) -> Tensor:
        """Outside a program: the whole matrices (Q, size, size) at flat indices."""
        return self.folds[members, knots].flatten(-2)[:, _places(self.size)]

    def put(self, knot: int, matrices: Tensor) -> None:
        """Outside a program: writes one knot's matrices (B, size, size)."""
        self.folds[:, knot].flatten(-2)[:, _places(self.size)] = symmetric(matrices)

    def diagonal(self, count: int) -> Tensor:
        """Outside a program: the first diagonal entries (B, K, count) of all."""
        return self.folds.flatten(-2)[..., _places(self.size).diagonal()[:count]]


class PackedBuffer:
    """A `Packed` inside a program."""

    def __init__(self, packed: Packed) -> None:
        self._folds, self._size = packed.folds, packed.size

    def entry(self, k: Any, row: int, column: int) -> Any:
        return self._folds[k].item(*_place(self._size, row, column))

    def __getitem__(self, k: Any) -> Matrix:
        result = Matrix.empty(self._size, self._size)
        for row, fold in enumerate(self._rows(k)):
            result[..., row : row + 1, row:] = fold
            result.mT[..., row : row + 1, row:] = fold
        return result

    def __setitem__(self, k: Any, matrix: Matrix) -> None:
        matrix = symmetric(matrix)
        for row, fold in enumerate(self._rows(k)):
            fold[...] = matrix[..., row : row + 1, row:]

    def _rows(self, k: Any) -> list[Matrix]:
        folds, starts = self._folds[k], (_place(self._size, row, row) for row in range(self._size))
        return [folds[..., i : i + 1, j : j + self._size - row] for row, (i, j) in enumerate(starts)]


def _place(size: int, row: int, column: int) -> tuple[int, int]:
    """Where the entry in the upper triangle is in the fold."""
    return (row, column + 1) if 2 * row < size else (size - 1 - row, column - row)


@cache
@torch.inference_mode(False)
def _places(size: int) -> Tensor:
    pairs = [[_place(size, min(i, j), max(i, j)) for j in range(size)] for i in range(size)]
    return torch.tensor([[row * (size + 1) + column for row, column in own] for own in pairs], device="cpu")
