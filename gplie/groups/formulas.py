"""Vectors and matrices as lists of scalars, where a scalar is a tensor, a traced value or a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from ..compiled.algebra import where

Vector = list[Any]
Rows = list[Vector]

# Up to a quarter turn, the first term that the series leave out is below 2e-17.
_QUARTER_TURN_SQUARED, _TERMS = (math.pi / 2) ** 2, 20
# Likewise for the arctangent, up to a sixteenth of a half turn.
_HALVINGS, _ARCTANGENT_TERMS = 4, 11


def _is_zero(entry: Any) -> bool:
    return isinstance(entry, float) and entry == 0.0


def dot(a: Sequence[Any], b: Sequence[Any]) -> Any:
    terms = [x * y for x, y in zip(a, b, strict=True) if not (_is_zero(x) or _is_zero(y))]
    return reduce(lambda total, term: total + term, terms) if terms else 0.0


def add(a: Vector, b: Vector) -> Vector:
    return [x + y for x, y in zip(a, b, strict=True)]


def scale(factor: Any, a: Vector) -> Vector:
    return [factor * x for x in a]


def negate(a: Vector) -> Vector:
    return [-x for x in a]


def cross(a: Vector, b: Vector) -> Vector:
    return [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]


def skew(a: Vector) -> Rows:
    return [[0.0, -a[2], a[1]], [a[2], 0.0, -a[0]], [-a[1], a[0], 0.0]]


def identity(size: int) -> Rows:
    return [[float(i == j) for j in range(size)] for i in range(size)]


def apply(matrix: Rows, a: Vector) -> Vector:
    return [dot(row, a) for row in matrix]


def transpose(matrix: Rows) -> Rows:
    return [list(column) for column in zip(*matrix, strict=True)]


def multiply(left: Rows, right: Rows) -> Rows:
    return [apply(transpose(right), row) for row in left]


def flatten(matrix: Rows) -> Vector:
    return [entry for row in matrix for entry in row]


def block_diagonal(blocks: Sequence[Rows]) -> Rows:
    size = sum(map(len, blocks))
    rows: Rows = []
    for part in blocks:
        before = len(rows)
        rows += [[0.0] * before + row + [0.0] * (size - before - len(row)) for row in part]
    return rows


def homogeneous(linear: Rows, translation: Vector) -> Rows:
    rows = [[*row, entry] for row, entry in zip(linear, translation, strict=True)]
    return [*rows, [0.0] * len(rows) + [1.0]]


def planar_rotation(angle: Any) -> Rows:
    cosine, sine = angle.cos(), angle.sin()
    return [[cosine, -sine], [sine, cosine]]


def wrap(angle: Any) -> Any:
    """The same angle in [−π, π]. Angles already there keep every digit."""
    return angle - math.tau * (angle / math.tau).round()


def trigonometric_ratios(squared: Any) -> Vector:
    """c₀ … c₅ at θ² = `squared`, where cₖ = Σⱼ (−θ²)ʲ / (2j + k)!.

    So c₀ = cos θ, c₁ = sin θ / θ, and cₖ = 1/k! − θ² cₖ₊₂. That recursion is stable downwards for small
    angles and upwards for large ones, whose sine and cosine come from the same series, less whole half turns.
    The unused branch gets a harmless input, or its NaN would reach the gradient.
    """
    is_small = squared < _QUARTER_TURN_SQUARED
    angle = where(is_small, 1.0, squared).sqrt()
    half_turns, reciprocal = (angle * (1 / math.pi)).round(), 1.0 / angle
    rest = angle - math.pi * half_turns
    small = where(is_small, squared, rest * rest)
    series: Vector = [0.0] * _TERMS + [1 / math.factorial(_TERMS), 1 / math.factorial(_TERMS + 1)]
    for k in reversed(range(_TERMS)):
        series[k] = 1 / math.factorial(k) - small * series[k + 2]
    sign = 1.0 - 2.0 * (half_turns - 2.0 * (0.5 * half_turns).round()).abs()
    closed = [sign * series[0], sign * rest * reciprocal * series[1]]
    for k in range(4):
        closed.append((1 / math.factorial(k) - closed[k]) * (reciprocal * reciprocal))
    return [where(is_small, near, far) for near, far in zip(series, closed, strict=False)]


def angle_over_height(squared: Any, base: Any) -> Any:
    """atan2(h, base) / h at h² = `squared`. It is smooth through h = 0 if the base is positive.

    Adding the hypotenuse to the base halves the angle, until a short series is enough.
    """
    is_obtuse = base < 0.0
    longer = (squared + base * base).sqrt() + where(is_obtuse, -base, base)
    # With a negative base the sum would cancel, and this quotient equals it.
    base = where(is_obtuse, squared / longer, longer)
    for _ in range(_HALVINGS - 1):
        base = (squared + base * base).sqrt() + base
    reciprocal = 1.0 / base
    slope_squared, series = squared * reciprocal * reciprocal, 0.0
    for k in reversed(range(_ARCTANGENT_TERMS)):
        series = 1 / (2 * k + 1) - slope_squared * series
    return float(2**_HALVINGS) * reciprocal * series
