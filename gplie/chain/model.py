"""What goes into a chain, and what comes out.

Every tensor is float64 with shape (..., N or 1, rows, columns). Inside a compiled program the same tuples
hold buffers in place of tensors.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from ..compiled.roots import above_rounding


class Sites(NamedTuple):
    """Observations z = H s + N(0, R). A step with a NaN in z is unobserved.

    H may have fewer columns than there are states: it then reads the leading ones. None is the identity.
    """

    design: Any
    value: Any
    noise: Any


class SignedSites(Sites):
    """Sites whose R may be negative: they widen the posterior, as the tails of a Student-t do.

    The log-determinant is then that of the absolute value. Only the posterior given all sites need be proper.
    """

    __slots__ = ()


class Start(NamedTuple):
    """The state before step 0, for a chain that carries on from another."""

    mean: Any
    covariance: Any


class Reader(Protocol):
    """Supplies the steps to a compiled sweep."""

    def at(self, k: Any) -> tuple[Any, Any, Any]:
        """Fₖ, bₖ and Qₖ."""

    def pull(self, k: Any, transition: Any, shift: Any, noise: Any) -> None:
        """Takes the gradients to what the last call of `at` gave, and adds them to their sources."""

    def finish(self) -> None:
        """Called after the last `pull`."""


class Steps(Protocol):
    """A named tuple from which F, b and Q follow. A sweep forms them as it goes, so they take no memory."""

    @property
    def size(self) -> int:
        """The number of states."""

    def dense(self) -> tuple[Any, Any, Any]:
        """F, b and Q of all steps, as differentiable tensors."""

    def reader(self, length: Any, gradients: Any) -> Reader:
        """`gradients` is None, or a tuple like this one with a buffer for each field that needs one."""

    def __iter__(self) -> Iterator[Any]: ...


def accumulate(buffer: Any, k: Any, gradient: Any) -> None:
    """Adds to a gradient, if it was asked for. The compiler drops the work behind one that was not."""
    if buffer is not None:
        buffer.add(k, gradient)


class DenseSteps(NamedTuple):
    """F, b and Q, written out."""

    transition: Any
    shift: Any
    noise: Any

    @property
    def size(self) -> int:
        return self.transition.shape[-1]

    def dense(self) -> tuple[Any, Any, Any]:
        return self

    def reader(self, length: Any, gradients: Any) -> Reader:
        return _DenseReader(self, gradients)


class _DenseReader(NamedTuple):
    steps: DenseSteps
    gradients: DenseSteps

    def at(self, k: Any) -> tuple[Any, Any, Any]:
        return self.steps.transition[k], self.steps.shift[k], self.steps.noise[k]

    def pull(self, k: Any, transition: Any, shift: Any, noise: Any) -> None:
        for buffer, gradient in zip(self.gradients, (transition, shift, noise), strict=True):
            accumulate(buffer, k, gradient)

    def finish(self) -> None:
        pass


class Filtered(NamedTuple):
    """What the filter leaves for the backward passes: m, C, Kᵀ, S⁻¹ and S⁻¹v."""

    mean: Any
    covariance: Any
    gain: Any
    precision: Any
    weighted: Any


class Smoothed(NamedTuple):
    """The posterior as a chain that runs backwards: sₖ − m̂ₖ = gain (sₖ₊₁ − m̂ₖ₊₁) + N(0, residual).

    `covariance` is that of sₖ alone. The last step's gain is zero.
    """

    covariance: Any
    gain: Any
    residual: Any

    @property
    def definite_residual(self) -> Any:
        """The residual for drawing samples, kept clear of the rounding that can turn a zero negative."""
        return above_rounding(self.residual, self.covariance)
