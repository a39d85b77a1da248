"""Steps of a large state that is made of small processes, in the time that the small ones take."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..chain.model import Reader, accumulate
from ..compiled.algebra import block, eye, zeros
from ..compiled.matrix import Matrix
from ..compiled.trace import Scalar, loop
from .discretise import discretise

_LONGEST_UNROLLED = 4


class Block(NamedTuple):
    """A run of states that move apart from all others: correlated `copies` of one process of `size` states.

    If it `is_turning`, that process is a product whose second factor is an oscillator with no friction.
    """

    copies: int
    size: int
    is_turning: bool = False


def kronecker(first: Tensor, second: Tensor) -> Tensor:
    return (first[..., :, None, :, None] * second[..., None, :, None, :]).flatten(-4, -3).flatten(-2)


def block_diagonal(first: Tensor, second: Tensor) -> Tensor:
    corner = zeros(first, first.shape[-1], second.shape[-1])
    return block([[first, corner], [corner.mT, second]])


def split_copies(copies: int, drift: Tensor, diffusion: Tensor, initial: Tensor) -> tuple[Tensor, ...]:
    """The covariance of the copies, and the three matrices of the process that each follows."""
    size = drift.shape[-1] // copies
    diffusion, initial = (
        m.unflatten(-1, (copies, size)).unflatten(-3, (copies, size)) for m in (diffusion, initial)
    )
    covariance = (diffusion + initial).diagonal(dim1=-3, dim2=-1).sum(-1)
    total = covariance.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    each = (m.diagonal(dim1=-4, dim2=-2).sum(-1) / total.where(total > 0, 1.0) for m in (diffusion, initial))
    return covariance, drift[..., :size, :size], *each


class BlockSteps(NamedTuple):
    """For each of the `blocks`, F is I ⊗ `transition` and Q is `covariance` ⊗ `noise`.

    Each field holds the matrices of all blocks, flattened and side by side: (..., N or 1, 1, entries).
    """

    transition: Any
    noise: Any
    covariance: Any
    blocks: tuple[Block, ...]

    @classmethod
    def through(cls, space: Any, times: Tensor) -> BlockSteps:
        """The chain of a `StateSpace` with blocks through sorted times (..., N), as its `steps` gives."""
        each, first, steps = [], 0, times.diff()
        for copies, size, is_turning in space.blocks:
            own, first = slice(first, first + copies * size), first + copies * size
            matrices = (matrix[..., own, own] for matrix in (space.drift, space.diffusion, space.initial))
            covariance, drift, diffusion, initial = split_copies(copies, *matrices)
            if is_turning:
                transition, noise = _turning(drift, diffusion, space.depth, steps)
            else:
                transition, noise = discretise(drift, diffusion, space.rate, space.depth, steps)
            opening = initial.flatten(-2).unsqueeze(-2)
            transition = torch.nn.functional.pad(transition.flatten(-2), (0, 0, 1, 0))
            each.append(
                (transition, block([[opening], [noise.flatten(-2)]]), covariance.flatten(-2).unsqueeze(-2))
            )
        transition, noise, covariance = (block([parts]).unsqueeze(-2) for parts in zip(*each, strict=True))
        return cls(transition, noise, covariance, space.blocks)

    @property
    def size(self) -> int:
        return sum(copies * size for copies, size, _ in self.blocks)

    def dense(self) -> tuple[Any, Any, Any]:
        transitions, noises = [], []
        for copies, size, _, at, among in _places(self.blocks):
            transition, noise = (m[..., 0, at : at + size**2].unflatten(-1, (size, size)) for m in self[:2])
            covariance = self.covariance[..., 0, among : among + copies**2].unflatten(-1, (copies, copies))
            transitions.append(kronecker(eye(noise, copies), transition))
            noises.append(kronecker(covariance, noise))
        transition, noise = (reduce(block_diagonal, parts) for parts in (transitions, noises))
        return transition, noise.new_zeros(1, self.size, 1), noise

    def reader(self, length: Any, gradients: Any) -> Reader:
        return _BlockReader(self, gradients)


def _turning(drift: Tensor, diffusion: Tensor, depth: int, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The turn has a closed form, so however fast it is, it costs the other factor no doublings."""
    angle, drift = drift[..., 0, 1, None] * steps, drift[..., ::2, ::2]
    transition, noise = discretise(
        drift, diffusion[..., ::2, ::2], drift.detach().abs().sum(-1).amax(-1), depth, steps
    )
    turn = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))
    return kronecker(transition, turn), kronecker(noise, eye(noise, 2))


def _places(blocks: tuple[Block, ...]) -> Iterator[tuple[int, int, int, int, int]]:
    """Each block's copies and size, its first state, and where its own matrices and its covariance begin."""
    first = at = among = 0
    for copies, size, _ in blocks:
        yield copies, size, first, at, among
        first, at, among = first + copies * size, at + size**2, among + copies**2


class _BlockTransition(NamedTuple):
    """F, or its transpose, in a sweep."""

    matrices: Matrix
    blocks: tuple[Block, ...]
    is_transposed: bool = False

    @property
    def mT(self) -> _BlockTransition:
        return self._replace(is_transposed=not self.is_transposed)

    def __matmul__(self, other: Matrix) -> Matrix:
        source, result, columns = other.clone(), Matrix.empty(*other.shape), other.shape[1]
        for copies, size, first, at, _ in _places(self.blocks):
            own = self.matrices.view(size, size, at)
            for copy in loop(0, copies):
                rows = size, columns, (copy * size + first) * columns
                result.view(*rows)[...] = (own.mT if self.is_transposed else own) @ source.view(*rows)
        return result


def _each_entry(blocks: tuple[Block, ...]) -> Iterator[tuple[Any, ...]]:
    """Each entry of Q in a block: its row and column, and its places in `noise` and `covariance`."""
    for copies, size, first, at, among in _places(blocks):
        for i in loop(0, copies):
            for a in loop(0, size):
                for j in loop(0, copies):
                    for b in loop(0, size, unroll=size <= _LONGEST_UNROLLED):
                        yield (
                            i * size + a + first,
                            j * size + b + first,
                            a * size + b + at,
                            i * copies + j + among,
                        )


class _BlockReader(NamedTuple):
    steps: BlockSteps
    gradients: BlockSteps

    def at(self, k: Scalar) -> tuple[Any, Any, Any]:
        steps, size = self.steps, self.steps.size
        small, covariance, noise = steps.noise[k], steps.covariance[0], Matrix.zeros(size, size)
        for row, column, at, among in _each_entry(steps.blocks):
            noise.put(row, column, small.item(0, at) * covariance.item(0, among))
        return _BlockTransition(steps.transition[k], steps.blocks), Matrix.zeros(size, 1), noise

    def pull(self, k: Scalar, transition: Any, shift: Any, noise: Any) -> None:
        small, covariance = self.steps.noise[k], self.steps.covariance[0]
        to_transition, to_small, to_covariance = (Matrix.zeros(*m.shape) for m in (small, small, covariance))
        for row, column, at, among in _each_entry(self.steps.blocks):
            _add(to_small, at, noise.item(row, column) * covariance.item(0, among))
            _add(to_covariance, among, noise.item(row, column) * small.item(0, at))
        for copies, size, first, at, _ in _places(self.steps.blocks):
            for copy in loop(0, copies):
                for a in loop(0, size):
                    for b in loop(0, size):
                        corner = copy * size + first
                        _add(to_transition, a * size + b + at, transition.item(corner + a, corner + b))
        accumulate(self.gradients.transition, k, to_transition)
        accumulate(self.gradients.noise, k, to_small)
        accumulate(self.gradients.covariance, 0, to_covariance)

    def finish(self) -> None:
        pass


def _add(row: Matrix, at: Any, number: Scalar) -> None:
    row.put(0, at, row.item(0, at) + number)
