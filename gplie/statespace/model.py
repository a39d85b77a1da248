"""A Gaussian process over time as a linear SDE, and the ways to build one from others."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..chain import Steps
from ..compiled.algebra import block, broadcast_shapes, eye, symmetric, zeros
from .blocks import Block, BlockSteps, block_diagonal, kronecker
from .discretise import discretise
from .steps import SdeSteps

#: A step costs the cube of the number of states, and keeps its square in memory.
MOST_STATES = 128
_FEWEST_IN_BLOCKS = 10
_SIMPLIFY = "Use fewer terms, a MaternKernel in place of an RBFKernel, or a larger tolerance= for a series."


class TooManyStates(ValueError):
    """A model is past `MOST_STATES`."""


def check_size(size: int, what: str, remedy: str) -> None:
    if size > MOST_STATES:
        raise TooManyStates(f"{what} needs {size} states, and the limit is {MOST_STATES}. {remedy}")


class Role(NamedTuple):
    """What one state is, beyond its numbers."""

    #: −1 if the state changes sign when time runs backwards, as a velocity does.
    parity: int = 1
    #: For a state that never returns to zero, which derivative of the process it adds to. Otherwise None.
    derivative: int | None = None
    #: Whether its first value was left open. On a group such a state starts wide.
    is_free: bool = False


@dataclass(frozen=True)
class StateSpace:
    """x(t) = readout · s(t), where ds = drift s dt + dW, Cov(dW) = diffusion dt, and s(0) ~ N(0, initial).

    The matrices are (..., m, m), `readout` is (..., m) and `rate` is (...). All are float64, and their
    batch axes broadcast.
    """

    drift: Tensor
    diffusion: Tensor
    initial: Tensor
    readout: Tensor
    #: A bound on the size of the drift's eigenvalues: one over the fastest timescale. It has no gradient.
    rate: Tensor
    #: The longest run of states through which the noise passes.
    depth: int
    roles: tuple[Role, ...]
    #: How the state falls into smaller processes, if it is known to.
    blocks: tuple[Block, ...] = ()

    @property
    def size(self) -> int:
        return len(self.roles)

    @property
    def batch_shape(self) -> torch.Size:
        matrices = (self.drift, self.diffusion, self.initial)
        return broadcast_shapes(*(m.shape[:-2] for m in matrices), self.readout.shape[:-1], self.rate.shape)

    def discretise(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """A and Q (..., N, m, m) with s(t + h) = A s(t) + N(0, Q), for steps h ≥ 0 of shape (..., N)."""
        return discretise(self.drift, self.diffusion, self.rate, self.depth, steps)

    def steps(self, times: Tensor) -> SdeSteps:
        """The chain through sorted times (..., N), at the first of which the state is N(0, initial)."""
        matrices = (m.unsqueeze(-3) for m in (self.drift, self.diffusion, self.initial))
        drift, diffusion, initial = matrices
        return SdeSteps(
            drift, diffusion, initial, self.rate[..., None, None, None], self.depth, times[..., None, None]
        )

    def steps_since(self, start: float | None, times: Tensor) -> Steps:
        """As `steps`, for a state that is N(0, initial) at the time `start`, or with None at all times."""
        space = self if start is None else self.advanced(times[..., 0] - start)
        # The blocks' steps are stored. That pays where they, and their gradients, take no more than the filter does.
        is_sparse = (
            self.size >= _FEWEST_IN_BLOCKS
            and 0 < 4 * sum(part.size**2 for part in self.blocks) <= self.size**2
        )
        if is_sparse or any(part.is_turning for part in self.blocks):
            return BlockSteps.through(space, times)
        return space.steps(times)

    def covariance_after(self, elapsed: Tensor) -> Tensor:
        """The state's covariance (..., N, m, m) at times (..., N) since the start."""
        transition, noise = self.discretise(elapsed)
        return transition @ self.initial.unsqueeze(-3) @ transition.mT + noise

    def advanced(self, elapsed: Tensor) -> StateSpace:
        """The same process, started `elapsed` (...) later."""
        return replace(self, initial=symmetric(self.covariance_after(elapsed[..., None]).squeeze(-3)))

    def scaled(self, variance: Tensor) -> StateSpace:
        factor = variance[..., None, None]
        return replace(self, diffusion=self.diffusion * factor, initial=self.initial * factor)

    def __add__(self, other: StateSpace) -> StateSpace:
        """The sum of two independent processes."""
        check_size(self.size + other.size, f"A sum of {self.size} and {other.size} states", _SIMPLIFY)
        return self.beside(other)

    def beside(self, other: StateSpace) -> StateSpace:
        """The sum, for a caller that keeps a limit of its own on the number of states."""
        return StateSpace(
            block_diagonal(self.drift, other.drift),
            block_diagonal(self.diffusion, other.diffusion),
            block_diagonal(self.initial, other.initial),
            block([[self.readout[..., None, :], other.readout[..., None, :]]]).squeeze(-2),
            torch.maximum(self.rate, other.rate),
            max(self.depth, other.depth),
            self.roles + other.roles,
            tuple(part for term in (self, other) for part in term.blocks or (Block(1, term.size),)),
        )

    def __mul__(self, other: StateSpace) -> StateSpace:
        """The process whose kernel is the product of the two.

        Both must be stationary, or one must be stationary and have no diffusion. Otherwise the product's
        diffusion would change with time.
        """
        check_size(self.size * other.size, f"A product of {self.size} and {other.size} states", _SIMPLIFY)
        return StateSpace(
            kronecker(self.drift, eye(other.drift, other.size))
            + kronecker(eye(self.drift, self.size), other.drift),
            kronecker(self.diffusion, other.initial) + kronecker(self.initial, other.diffusion),
            kronecker(self.initial, other.initial),
            kronecker(self.readout[..., None], other.readout[..., None]).squeeze(-1),
            self.rate + other.rate,
            self.depth + other.depth - 1,
            tuple(_product_role(first, second) for first in self.roles for second in other.roles),
        )

    def integrated(self, initial_variance: float | None) -> StateSpace:
        """The process whose derivative is this one. Its first state is the integral."""
        nothing = zeros(self.drift, 1, 1)
        roles = tuple(
            Role(-role.parity, None if role.derivative is None else role.derivative + 1, role.is_free)
            for role in self.roles
        )
        return StateSpace(
            block([[nothing, self.readout[..., None, :]], [zeros(nothing, self.size, 1), self.drift]]),
            block_diagonal(nothing, self.diffusion),
            block_diagonal(nothing + (initial_variance or 0.0), self.initial),
            torch.cat([nothing[0] + 1.0, nothing.new_zeros(self.size)]),
            self.rate,
            self.depth + 1,
            (Role(1, 0, initial_variance is None), *roles),
        )

    def increments(self) -> StateSpace:
        """The same process up to a constant, with x itself as the first state, started at zero.

        States that only add to x are merged into it. So the first row of a step's A, after its leading 1,
        and the first row of its Q give the law of the increment x(t + h) − x(t).
        """
        kept = [i for i, role in enumerate(self.roles) if role.derivative != 0]
        select = torch.eye(self.size, dtype=self.drift.dtype, device=self.drift.device)[kept]
        forward = block([[self.readout[..., None, :]], [select]])
        back = torch.nn.functional.pad(select.mT, (1, 0))
        return StateSpace(
            forward @ self.drift @ back,
            forward @ self.diffusion @ forward.mT,
            back.mT @ self.initial @ back,
            torch.nn.functional.pad(select.new_ones(1), (0, len(kept))),
            self.rate,
            self.depth,
            (Role(1, 0, True), *(self.roles[i] for i in kept)),
        )


def brownian(initial_variance: float | None, device: torch.device) -> StateSpace:
    """Brownian motion that gains unit variance a second."""
    one = torch.ones(1, 1, dtype=torch.float64, device=device)
    role = Role(1, 0, initial_variance is None)
    return StateSpace(0 * one, one, one * (initial_variance or 0.0), one[0], 0 * one[0, 0], 1, (role,))


def constant(variance: Tensor) -> StateSpace:
    """A number that is drawn once, with the variance (...)."""
    return constants(variance[..., None, None])


def constants(covariance: Tensor) -> StateSpace:
    """The sum of several numbers that are drawn once, with the covariance (..., m, m)."""
    zero = covariance.new_zeros(covariance.shape[-2:])
    return StateSpace(zero, zero, covariance, zero[0] + 1.0, zero[0, 0], 1, (Role(1, 0),) * len(zero))


def _product_role(first: Role, second: Role) -> Role:
    parity = first.parity * second.parity
    if first.derivative is None or second.derivative is None:
        return Role(parity)
    return Role(parity, first.derivative + second.derivative, first.is_free or second.is_free)
