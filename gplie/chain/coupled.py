"""Steps of independent axes whose first coordinates feed one shared, mixed block."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..compiled.algebra import block, diagonal_matrix, pad_rows, zeros
from ..compiled.matrix import Matrix
from .model import Reader, accumulate


class CoupledSteps(NamedTuple):
    """d axes, each of which maps its own m − 1 states to an increment and its next states:

        (increment, states') = transition · (0, states) + N(0, noise)
        lead' = carry · lead + mix · (increments + offset)

    The chain's state is the d lead coordinates, then every axis's first state, then every second one, and
    so on. `transition` and `noise` have a row for each axis, holding its m × m matrix. `carry` and `mix`
    are constants: they get no gradient.
    """

    carry: Any
    mix: Any
    offset: Any
    transition: Any
    noise: Any

    @property
    def size(self) -> int:
        axes, entries = self.transition.shape[-2:]
        return axes * math.isqrt(entries)

    def dense(self) -> tuple[Any, Any, Any]:
        return _assemble(self.carry.detach(), self.mix.detach(), *self[2:])

    def reader(self, length: Any, gradients: Any) -> Reader:
        return _CoupledReader(self, gradients)


def _assemble(carry: Any, mix: Any, offset: Any, transition: Any, noise: Any) -> tuple[Any, Any, Any]:
    axes, order = mix.shape[-1], math.isqrt(transition.shape[-1])

    def entry(matrices: Any, i: int, j: int) -> Any:
        """Block (i, j) of the axes' matrices, mixed from the left where it is an increment's row."""
        column = matrices[..., :, i * order + j : i * order + j + 1]
        return mix * column.mT if i == 0 else diagonal_matrix(column)

    rest = range(1, order)
    first_column = [carry, *(zeros(mix, axes, axes) for _ in rest)]
    moves = [[first_column[i], *(entry(transition, i, j) for j in rest)] for i in range(order)]
    top = [entry(noise, 0, 0) @ mix.mT, *(entry(noise, 0, j) for j in rest)]
    spreads = [top, *([top[i].mT, *(entry(noise, i, j) for j in rest)] for i in rest)]
    return block(moves), pad_rows(mix @ offset, axes * order), block(spreads)


class _CoupledReader(NamedTuple):
    steps: CoupledSteps
    gradients: CoupledSteps

    def at(self, k: Any) -> tuple[Any, Any, Any]:
        return _assemble(*(buffer[k] for buffer in self.steps))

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
        accumulate(self.gradients.noise, k, per_axis(unmix(unmix(noise).mT)))

    def finish(self) -> None:
        pass
