"""Steps of independent axes whose first coordinates feed one shared, mixed block."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch.nn.functional import pad

from ..compiled.algebra import block, diagonal_matrix, pad_rows, where, zeros
from ..compiled.matrix import Matrix
from ..compiled.trace import loop, when
from .model import Reader, accumulate


class CoupledSteps(NamedTuple):
    """d axes, each of which maps its own m − 1 states to an increment and its next states:

        (increment, states') = transition · (0, states) + N(0, noise)
        lead' = carry · lead + mix · (increments + offset) + N(0, diag(restart))

    The chain's state is the d lead coordinates, then every axis's first state, then every second one, and
    so on. `transition` and `noise` have a row for each axis, holding its m × m matrix. `initial` is like `noise`,
    and adds to that of step 0. `carry`, `mix` and `restart` are constants: they get no gradient. They come from
    linearising about a path, so a chain of these steps has first derivatives in reverse mode, and no others.
    """

    carry: Any
    mix: Any
    offset: Any
    restart: Any
    initial: Any
    transition: Any
    noise: Any

    @property
    def is_linearised(self) -> bool:
        return True

    @property
    def size(self) -> int:
        axes, entries = self.transition.shape[-2:]
        return axes * math.isqrt(entries)

    def dense(self) -> tuple[Any, Any, Any]:
        noise = self.noise + pad(self.initial, (0, 0, 0, 0, 0, self.noise.shape[-3] - 1))
        carry, mix, restart = self.carry.detach(), self.mix.detach(), self.restart.detach()
        transition, noise = coupled_step(carry, mix, restart, self.transition, noise)
        return transition, pad_rows(mix @ self.offset, self.size), noise

    def reader(self, length: Any, gradients: Any) -> Reader:
        return _CoupledReader(self, gradients)


def coupled_step(carry: Any, mix: Any, restart: Any, transition: Any, noise: Any) -> tuple[Any, Any]:
    """F and Q written out, from the fields of `CoupledSteps` as tensors or traced matrices."""
    order, nothing = _order(transition), zeros(mix, *mix.shape[-2:])
    rest = [[nothing, *(_diagonal(transition, i, j) for j in range(1, order))] for i in range(1, order)]
    dense = block([[_lead_rows(carry, mix, transition)], *([block([row])] for row in rest)])
    return dense, _noise(mix, noise, restart)


def _order(matrices: Any) -> int:
    return math.isqrt(matrices.shape[-1])


def _entries(matrices: Any, i: int, j: int) -> Any:
    """Entry (i, j) of every axis's matrix, as a column."""
    place = i * _order(matrices) + j
    return matrices[..., :, place : place + 1]


def _diagonal(matrices: Any, i: int, j: int) -> Any:
    return diagonal_matrix(_entries(matrices, i, j))


def _lead_rows(first: Any, mix: Any, matrices: Any) -> Any:
    return block([[first, *(mix * _entries(matrices, 0, j).mT for j in range(1, _order(matrices)))]])


def _noise(mix: Any, noise: Any, restart: Any) -> Any:
    axes, rest = mix.shape[-1], range(1, _order(noise))
    top = _lead_rows((mix * _entries(noise, 0, 0).mT) @ mix.mT + diagonal_matrix(restart), mix, noise)
    rows = [
        [top[..., :, i * axes : (i + 1) * axes].mT, *(_diagonal(noise, i, j) for j in rest)] for i in rest
    ]
    return block([[top], *([block([row])] for row in rows)])


class _SparseTransition(NamedTuple):
    """F, or its transpose, in a sweep. Below the lead rows, only the diagonals of its blocks are not zero."""

    lead_rows: Matrix
    matrices: Matrix
    is_transposed: bool = False

    @property
    def mT(self) -> _SparseTransition:
        return self._replace(is_transposed=not self.is_transposed)

    def __matmul__(self, other: Matrix) -> Matrix:
        (axes, size), order = self.lead_rows.shape, _order(self.matrices)
        other = other if other.has_contiguous_rows() else other.clone()
        if self.is_transposed:
            result = self.lead_rows.mT @ other[..., :axes, :]
        else:
            result = Matrix.empty(size, other.shape[1])
            result[..., :axes, :] = self.lead_rows @ other
        for axis in loop(0, axes, unroll=other.shape[1] == 1):
            for i in range(1, order):
                places = (j * order + i if self.is_transposed else i * order + j for j in range(1, order))
                terms = [
                    other.row(j * axes + axis) * self.matrices.item(axis, at)
                    for j, at in enumerate(places, 1)
                ]
                target = result.row(i * axes + axis)
                target[...] = sum(terms, target) if self.is_transposed else sum(terms[1:], terms[0])
        return result


class _CoupledReader(NamedTuple):
    steps: CoupledSteps
    gradients: CoupledSteps

    def at(self, k: Any) -> tuple[Any, Any, Any]:
        carry, mix, offset, restart, initial, transition, noise = (buffer[k] for buffer in self.steps)
        noise = noise + initial * where(k > 0, 0.0, 1.0)
        sparse = _SparseTransition(_lead_rows(carry, mix, transition), transition)
        return sparse, pad_rows(mix @ offset, self.steps.size), _noise(mix, noise, restart)

    def pull(self, k: Any, transition: Any, shift: Any, noise: Any) -> None:
        mix = self.steps.mix[k]
        axes, size = mix.shape[0], self.steps.size

        def unmix(gradient: Matrix) -> Matrix:
            result = gradient.clone()
            result[..., :axes, :] = mix.mT @ gradient[..., :axes, :]
            return result

        def per_axis(gradient: Matrix) -> Matrix:
            starts = range(0, size, axes)
            return block(
                [[gradient[..., i : i + axes, j : j + axes].diagonal() for i in starts for j in starts]]
            )

        to_transition = unmix(transition)
        to_transition[..., :, :axes] = 0.0
        accumulate(self.gradients.offset, k, mix.mT @ shift[..., :axes, :])
        accumulate(self.gradients.transition, k, per_axis(to_transition))
        to_noise = per_axis(unmix(unmix(noise).mT))
        accumulate(self.gradients.noise, k, to_noise)
        with when(k < 1):
            accumulate(self.gradients.initial, 0, to_noise)

    def finish(self) -> None:
        pass
