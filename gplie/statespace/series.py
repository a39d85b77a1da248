"""The exact step of ds = F s dt + dW, by a Taylor series and step doubling.

Over a step h the state is multiplied by A = exp(F h) and gains noise of covariance Q. The textbook
Q = P − A P Aᵀ loses every digit on short steps. The series of A − I and of Q lose none, and

    A(2h) − I = 2 (A − I) + (A − I)²        Q(2h) = Q + A Q Aᵀ

reach long steps with no cancellation. Nothing here depends on the kind of kernel.
"""

from __future__ import annotations

from typing import Any

from ..compiled.algebra import smaller, symmetric, where
from ..compiled.matrix import Matrix
from ..compiled.trace import Scalar, Variable, loop, loop_while, when

#: The longest step that the series takes, in units of the fastest timescale.
REACH = 0.5
#: Terms past an entry's leading one. With 2·REACH = 1, the first one left out is 1/20! of it.
EXTRA_TERMS = 19
#: Enough for 10²⁸ timescales.
MOST_DOUBLINGS = 96
_TOLERANCE = 2e-16
# More pieces than these bounds allow would cost more to tabulate, or to fetch, than they save.
_SHORTEST_PIECE = 0.02
_STEPS_FOR_A_PIECE = 100
_TABLE_DOUBLES = 2**16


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
    """Discretises one step after another inside a compiled program, and carries gradients back.

    It tabulates A − I and Q as a piecewise polynomial in h, each piece continuing the one before. Most
    steps then cost one short polynomial, and only those beyond the table are doubled.
    """

    def __init__(
        self, drift: Matrix, diffusion: Matrix, rate: Scalar, depth: int, length: Scalar, step_at: Any
    ) -> None:
        self.size = size = drift.shape[0]
        self.drift, self.diffusion = drift.clone(), diffusion.clone()
        # A term holds A − I above Q, padded to whole SIMD vectors.
        self.vectors = -(-2 * size * size // 4)
        most_terms = leading_terms(depth) + EXTRA_TERMS + 2
        most_pieces = max(_TABLE_DOUBLES // (4 * self.vectors * most_terms), 1)
        self.table, self.to_table = (
            Matrix.empty(most_pieces * most_terms * self.vectors, 4) for _ in range(2)
        )
        self.doublings = Matrix.empty(MOST_DOUBLINGS * self.vectors, 4)
        self.position, self.halvings = Variable(0.0), Variable(0.0)

        longest = _largest(length, step_at)
        wanted = smaller(rate * longest / _SHORTEST_PIECE, length / _STEPS_FOR_A_PIECE)
        self.pieces = smaller(wanted, most_pieces - 1.0).long() + 1
        # The slack keeps the longest step inside the last piece.
        width = longest * 1.000001 / self.pieces
        # Time runs in units of a piece, so that no coefficient overflows.
        self.unit = where(
            rate * width > REACH, REACH / rate, where(longest > 0.0, width, REACH / (1.0 + rate))
        )
        self.per_unit = 1.0 / self.unit
        self.pairs = _count_pairs(2.0 * rate * self.unit, depth)
        self._tabulate()

    def at(self, step: Scalar) -> tuple[Matrix, Matrix]:
        """A and Q."""
        self.position.set(step * self.per_unit)
        self.halvings.set(0.0)
        for _ in loop_while(lambda: ~self._is_in_table() & (self.halvings.get() < MOST_DOUBLINGS)):
            self.position.set(0.5 * self.position.get())
            self.halvings.set(self.halvings.get() + 1.0)
        first, fraction = self._locate()
        # Horner's rule on even and odd powers side by side halves the wait for each multiplication.
        both = Matrix.zeros(2 * self.vectors, 4)
        for i in loop(0, self.pairs, reverse=True):
            both[...] = both * (fraction * fraction) + self._term(self.table, first + 2 * i, count=2)
        total = both[..., : self.vectors, :] + both[..., self.vectors :, :] * fraction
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
        first, fraction = self._locate()
        both = Matrix.empty(2 * self.vectors, 4)
        both[..., : self.vectors, :], both[..., self.vectors :, :] = to_term, to_term * fraction
        power = Variable(1.0)
        for i in loop(0, self.pairs):
            target = self._term(self.to_table, first + 2 * i, count=2)
            target += both * power.get()
            power.set(power.get() * (fraction * fraction))

    def step_gradient(self, transition: Matrix, to_transition: Matrix, to_noise: Matrix) -> Scalar:
        """The gradient to h, from dA/dh = F A and dQ/dh = A Σ Aᵀ."""
        growth = transition @ self.diffusion @ transition.mT
        return (to_transition * (self.drift @ transition) + to_noise * growth).sum()

    def finish(self) -> tuple[Matrix, Matrix]:
        """The gradients to the drift and the diffusion, from all that `pull` took."""
        to_drift = Matrix.zeros(self.size, self.size)
        to_value, to_slope = Matrix.zeros(self.vectors, 4), Matrix.zeros(self.vectors, 4)
        for piece in loop(0, self.pieces, reverse=True):
            first = piece * 2 * self.pairs
            for i in loop(0, 2 * self.pairs):
                target = self._term(self.to_table, first + i)
                target += to_value + to_slope * i
            for i in loop(2, 2 * self.pairs, reverse=True):
                change, noise = self._read(self._term(self.table, first + i - 1))
                to_change, to_noise = self._read(self._term(self.to_table, first + i))
                to_change, to_noise = to_change * (self.unit / i), to_noise * (2.0 * self.unit / i)
                to_drift += to_change @ change.mT + to_noise @ noise
                to_earlier_change, to_earlier_noise = self._read(self._term(self.to_table, first + i - 1))
                to_earlier_change += self.drift.mT @ to_change
                to_earlier_noise += symmetric(self.drift.mT @ to_noise)
            to_value[...], to_slope[...] = (self._term(self.to_table, first + i) for i in range(2))
        to_change, to_noise = self._read(to_slope)
        return to_drift + to_change * self.unit, to_noise * self.unit

    def _tabulate(self) -> None:
        drift = self.drift * self.unit
        value, slope = Matrix.zeros(self.vectors, 4), Matrix.zeros(self.vectors, 4)
        self._write(slope, drift, self.diffusion * self.unit)
        for piece in loop(0, self.pieces):
            first = piece * 2 * self.pairs
            for i in loop(0, 2 * self.pairs):
                self._term(self.table, first + i)[...] = 0.0
                self._term(self.to_table, first + i)[...] = 0.0
            self._term(self.table, first)[...], self._term(self.table, first + 1)[...] = value, slope
            value += slope
            for i in loop(2, 2 * self.pairs):
                term = self._term(self.table, first + i)
                self._write(term, *next_term(drift, *self._read(self._term(self.table, first + i - 1)), i))
                value += term
                slope += term * i

    def _is_in_table(self) -> Scalar:
        return (self.position.get() >= 0.0) & (self.position.get() < self.pieces)

    def _locate(self) -> tuple[Scalar, Scalar]:
        """The first term of the current step's piece, and how far along that piece the step ends."""
        piece = where(self._is_in_table(), self.position.get(), 0.0).long()
        return piece * 2 * self.pairs, self.position.get() - piece

    def _term(self, terms: Matrix, index: Any, count: int = 1) -> Matrix:
        return terms.view(count * self.vectors, 4, index * (4 * self.vectors))

    def _read(self, term: Matrix) -> tuple[Matrix, Matrix]:
        return term.view(self.size, self.size), term.view(self.size, self.size, self.size**2)

    def _write(self, term: Matrix, change: Matrix, noise: Matrix) -> None:
        for target, source in zip(self._read(term), (change, noise), strict=True):
            target[...] = source


def _count_pairs(reach: Scalar, depth: int) -> Scalar:
    """Half the number of terms that a piece needs, its constant included."""
    extra, left_out = Variable(1.0), Variable(reach)
    for _ in loop_while(lambda: (left_out.get() > _TOLERANCE) & (extra.get() < EXTRA_TERMS)):
        extra.set(extra.get() + 1.0)
        left_out.set(left_out.get() * reach / extra.get())
    return (0.5 * (extra.get() + (leading_terms(depth) + 2))).long()


def _largest(length: Scalar, step_at: Any) -> Scalar:
    """The longest of the steps `step_at(k)`."""
    result = Variable(0.0)
    for k in loop(0, length):
        step = step_at(k)
        with when(step > result.get()):
            result.set(step)
    return result.get()
