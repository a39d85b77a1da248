"""The exact step of ds = F s dt + dW, by a Taylor series and step doubling.

Over a step h the state is multiplied by A = exp(F h) and gains noise of covariance Q. The textbook
Q = P − A P Aᵀ loses every digit on short steps. The series of A − I and of Q lose none, and

    A(2h) − I = 2 (A − I) + (A − I)²        Q(2h) = Q + A Q Aᵀ

reach long steps with no cancellation. Nothing here depends on the kind of kernel.
"""

from __future__ import annotations

from typing import Any

from ..compiled.algebra import symmetric, where
from ..compiled.matrix import Matrix
from ..compiled.trace import Scalar, Variable, loop, loop_while, when

#: The longest step that the series takes, in units of the fastest timescale.
REACH = 0.5
#: Terms past an entry's leading one. With 2·REACH = 1, the first one left out is 1/20! of it.
EXTRA_TERMS = 19
#: Enough for 10²⁸ timescales.
MOST_DOUBLINGS = 96
_TOLERANCE = 2e-16


def leading_terms(depth: int) -> int:
    """The highest power of h with which an entry of Q starts, when noise passes through `depth` states."""
    return 2 * depth - 1


def next_term(drift: Any, change: Any, noise: Any, power: Any) -> tuple[Any, Any]:
    """The coefficients of h^power in A − I and Q, from those of the power before."""
    return drift @ change * (1.0 / power), symmetric(drift @ noise) * (2.0 / power)


def double(change: Any, noise: Any) -> tuple[Any, Any]:
    """A − I and Q of a step twice as long."""
    moved = noise + change @ noise
    return change * 2.0 + change @ change, noise + moved + moved @ change.mT


class TracedSeries:
    """Discretises one step after another inside a compiled program, and carries gradients back."""

    def __init__(self, drift: Matrix, diffusion: Matrix, rate: Scalar, depth: int, longest: Scalar) -> None:
        self.size = size = drift.shape[0]
        self.drift, self.diffusion = drift.clone(), diffusion.clone()
        # Time runs in units of the longest step that the series takes, so that no coefficient overflows.
        self.unit = where(rate * longest > REACH, REACH / rate, where(longest > 0.0, longest, 1.0))
        self.per_unit = 1.0 / self.unit
        self.pairs = self._count_pairs(where(longest > 0.0, 2.0 * rate * self.unit, 0.0), depth)
        # A term holds A − I above Q, padded to whole SIMD vectors.
        self.vectors = -(-2 * size * size // 4)
        self.table, self.to_table = (self._terms(leading_terms(depth) + EXTRA_TERMS + 2) for _ in range(2))
        self.doublings = self._terms(MOST_DOUBLINGS, clear=False)
        self.fraction, self.halvings = Variable(0.0), Variable(0.0)
        self._write(self._term(self.table, 0), self.drift * self.unit, self.diffusion * self.unit)
        for i in loop(1, 2 * self.pairs):
            term = next_term(self.drift * self.unit, *self._read(self._term(self.table, i - 1)), i + 1)
            self._write(self._term(self.table, i), *term)

    def at(self, step: Scalar) -> tuple[Matrix, Matrix]:
        """A and Q."""
        self.fraction.set(step * self.per_unit)
        self.halvings.set(0.0)
        # The slack keeps the longest step itself from being halved by rounding.
        for _ in loop_while(lambda: (self.fraction.get() > 1.000001) & (self.halvings.get() < MOST_DOUBLINGS)):
            self.fraction.set(0.5 * self.fraction.get())
            self.halvings.set(self.halvings.get() + 1.0)
        fraction = self.fraction.get()
        square = fraction * fraction
        # Horner's rule on odd and even powers side by side halves the wait for each multiplication.
        both = Matrix.zeros(2 * self.vectors, 4)
        for i in loop(0, self.pairs, reverse=True):
            both[...] = both * square + self._term(self.table, 2 * i, count=2)
        total = both[..., : self.vectors, :] * fraction + both[..., self.vectors :, :] * square
        change, noise = (part.clone() for part in self._read(total))
        for level in loop(0, self.halvings.get().long()):
            self._write(self._term(self.doublings, level), change, noise)
            change[...], noise[...] = double(change, noise)
        return change + Matrix.eye(self.size), noise

    def pull(self, to_transition: Matrix, to_noise: Matrix) -> None:
        """Takes the gradients to the last A and Q. The one to Q must be symmetric."""
        to_change, to_noise = to_transition.clone(), to_noise.clone()
        for level in loop(0, self.halvings.get().long(), reverse=True):
            change, noise = self._read(self._term(self.doublings, level))
            transition = change + Matrix.eye(self.size)
            pushed = to_noise @ transition
            to_change[...] = to_change @ transition.mT + transition.mT @ to_change + pushed @ noise * 2.0
            to_noise += transition.mT @ pushed
        to_term = Matrix.zeros(self.vectors, 4)
        self._write(to_term, to_change, to_noise)
        fraction = self.fraction.get()
        square = fraction * fraction
        both = Matrix.empty(2 * self.vectors, 4)
        both[..., : self.vectors, :], both[..., self.vectors :, :] = to_term * fraction, to_term * square
        power = Variable(1.0)
        for i in loop(0, self.pairs):
            target = self._term(self.to_table, 2 * i, count=2)
            target += both * power.get()
            power.set(power.get() * square)

    def step_gradient(self, transition: Matrix, to_transition: Matrix, to_noise: Matrix) -> Scalar:
        """The gradient to h, from dA/dh = F A and dQ/dh = A Σ Aᵀ."""
        growth = transition @ self.diffusion @ transition.mT
        return (to_transition * (self.drift @ transition) + to_noise * growth).sum()

    def finish(self) -> tuple[Matrix, Matrix]:
        """The gradients to the drift and the diffusion, from all that `pull` took."""
        to_drift = Matrix.zeros(self.size, self.size)
        for i in loop(1, 2 * self.pairs, reverse=True):
            change, noise = self._read(self._term(self.table, i - 1))
            to_change, to_noise = self._read(self._term(self.to_table, i))
            to_change, to_noise = to_change * (self.unit / (i + 1)), to_noise * (2.0 * self.unit / (i + 1))
            to_drift += to_change @ change.mT + to_noise @ noise
            to_earlier_change, to_earlier_noise = self._read(self._term(self.to_table, i - 1))
            to_earlier_change += self.drift.mT @ to_change
            to_earlier_noise += symmetric(self.drift.mT @ to_noise)
        to_change, to_noise = self._read(self._term(self.to_table, 0))
        return to_drift + to_change * self.unit, to_noise * self.unit

    @staticmethod
    def _count_pairs(reach: Scalar, depth: int) -> Scalar:
        """Half the number of terms needed. One is spare, since a gradient loses a power."""
        extra, left_out = Variable(1.0), Variable(reach)
        for _ in loop_while(lambda: (left_out.get() > _TOLERANCE) & (extra.get() < EXTRA_TERMS)):
            extra.set(extra.get() + 1.0)
            left_out.set(left_out.get() * reach / extra.get())
        return (0.5 * (extra.get() + (leading_terms(depth) + 1))).long()

    def _terms(self, count: int, clear: bool = True) -> Matrix:
        return (Matrix.zeros if clear else Matrix.empty)(count * self.vectors, 4)

    def _term(self, terms: Matrix, index: Any, count: int = 1) -> Matrix:
        return terms.view(count * self.vectors, 4, index * (4 * self.vectors))

    def _read(self, term: Matrix) -> tuple[Matrix, Matrix]:
        return term.view(self.size, self.size), term.view(self.size, self.size, self.size**2)

    def _write(self, term: Matrix, change: Matrix, noise: Matrix) -> None:
        for target, source in zip(self._read(term), (change, noise), strict=True):
            target[...] = source


def largest(length: Scalar, step_at: Any) -> Scalar:
    """The longest of the steps `step_at(k)`."""
    result = Variable(0.0)
    for k in loop(0, length):
        step = step_at(k)
        with when(step > result.get()):
            result.set(step)
    return result.get()
