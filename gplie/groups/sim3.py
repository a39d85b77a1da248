"""Similarities of space: a rigid motion and a change of scale."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compiled.algebra import where
from . import formulas as f
from .base import Group
from .formulas import Rows, Vector
from .rotation import SO3, combination, rotation_matrix

_ROTATION = SO3()
_TERMS = 20


def _moments(growth: Any) -> Vector:
    """m₀ … m₂ at σ = `growth`, where mₖ = ∫₀¹ exp(σu) uᵏ / k! du, and so mₖ₋₁ + σ mₖ = exp(σ) / k!."""
    is_small = growth * growth < 1.0
    large = where(is_small, 1.0, growth)
    end, closed = large.exp(), [1.0]
    for k in range(3):
        closed.append((end / math.factorial(k) - closed[-1]) / large)
    series = _small_moments(where(is_small, growth, 0.0))
    return [where(is_small, near, far) for near, far in zip(series, closed[1:], strict=False)]


def _small_moments(growth: Any) -> Vector:
    """All the moments, by the recursion downwards, which is stable for |σ| < 1."""
    end, moments = growth.exp(), [0.0]
    for k in range(_TERMS, 0, -1):
        moments.insert(0, end / math.factorial(k) - growth * moments[0])
    return moments


def _integrals(v: Vector) -> tuple[Vector, Vector]:
    """a₀ … a₄ and their derivatives in σ, where aₖ = ∫₀¹ exp(σu) uᵏ cₖ(uθ) du for the trigonometric ratios c.

    Near θ = σ = 0 they come from aₖ = mₖ − θ² aₖ₊₂. Elsewhere, integrating by parts gives a closed form
    over σ² + θ². Each branch gets a harmless input where it is unused.
    """
    squared, growth = f.dot(v[3:6], v[3:6]), v[6]
    radius = squared + growth * growth
    is_small = radius < 1.0

    m, small = _small_moments(where(is_small, growth, 0.0)), where(is_small, squared, 0.0)
    near, near_slopes = [0.0] * (_TERMS + 1), [0.0] * (_TERMS + 1)
    for k in reversed(range(_TERMS - 1)):
        near[k] = m[k] - small * near[k + 2]
        near_slopes[k] = (k + 1.0) * m[k + 1] - small * near_slopes[k + 2]

    m, c, end = [1.0, *_moments(growth)], f.trigonometric_ratios(squared), growth.exp()
    reciprocal, far, far_slopes = 1.0 / where(is_small, 1.0, radius), [], []
    for k in range(1, 5):
        edge = end * (c[k - 1] - growth * c[k])
        far.append((m[k - 1] - edge) * reciprocal)
        if k < 4:
            far_slopes.append(((k - 1.0) * m[k] - edge + end * c[k] - 2.0 * growth * far[-1]) * reciprocal)
    far_slopes.insert(0, end * c[1] - far[0] - growth * far_slopes[0])
    far.insert(0, end * c[1] - growth * far[0])
    return (
        [where(is_small, a, b) for a, b in zip(near, far, strict=False)],
        [where(is_small, a, b) for a, b in zip(near_slopes, far_slopes, strict=False)],
    )


def _axial(weights: Vector, angular: Vector) -> Rows:
    """w₀ I + w₁ [ω]× + w₂ ω ωᵀ. With the integrals as weights, this takes Exp's ρ to its translation."""
    return combination(weights[0], f.scale(weights[1], angular), f.scale(weights[2], angular), angular)


def _eigenvalues(a: Vector, angular: Vector) -> tuple[Any, Any]:
    """Of `_axial`: the one along ω, and the product of the two across it."""
    squared = f.dot(angular, angular)
    return a[0] + squared * a[2], a[0] * a[0] + squared * a[1] * a[1]


def _inverse_axial(a: Vector, angular: Vector) -> Rows:
    along, across = _eigenvalues(a, angular)
    return _axial(f.scale(1.0 / across, [a[0], -a[1], (a[1] * a[1] - a[0] * a[2]) / along]), angular)


def _coupling(v: Vector) -> Rows:
    """The derivative (3, 4) of Exp's translation in ω and σ."""
    linear, angular = v[:3], v[3:6]
    a, slopes = _integrals(v)
    # daₖ/dθ = θ (k aₖ₊₂ − daₖ₊₁/dσ)
    turned = f.apply(_axial([float(k) * a[k + 2] - slopes[k + 1] for k in range(3)], angular), linear)
    scaled = f.scale(a[2], linear)
    rows = combination(f.dot(scaled, angular), f.scale(-a[1], linear), turned, angular)
    grown = f.apply(_axial(slopes, angular), linear)
    return [[*f.add(rows[i], f.scale(angular[i], scaled)), grown[i]] for i in range(3)]


def _linear(g: Vector) -> Rows:
    return [f.scale(g[7], row) for row in rotation_matrix(g[3:7])]


def _turn_and_grow(rotation: Rows) -> Rows:
    return f.block_diagonal([rotation, [[1.0]]])


def _triangular(top: Rows, corner: Rows, bottom: Rows) -> Rows:
    return [a + b for a, b in zip(top, corner, strict=True)] + [[0.0] * 3 + row for row in bottom]


@dataclass(frozen=True)
class Sim3(Group):
    """Similarities (tx, ty, tz, qx, qy, qz, qw, scale), which take a point p to scale · R p + t.

    Tangents are ordered as translation ρ, rotation ω and log-scale σ. The left and right Haar measures of
    this group differ. Densities are against the left one, which a change of world frame leaves alone.
    """

    dim = 7
    width = 8
    point_dim = 3
    matrix_size = 4
    angular = (False, False, False, True, True, True, False)
    quaternions = (3,)
    scales = (7,)
    winding_power = 4

    def exp_formula(self, v: Vector) -> Vector:
        translation = f.apply(_axial(_integrals(v)[0], v[3:6]), v[:3])
        return [*translation, *_ROTATION.exp_formula(v[3:6]), v[6].exp()]

    def log_formula(self, g: Vector) -> Vector:
        v = [*g[:3], *_ROTATION.log_formula(g[3:7]), g[7].log()]
        return f.apply(_inverse_axial(_integrals(v)[0], v[3:6]), g[:3]) + v[3:]

    def compose_formula(self, g: Vector, h: Vector) -> Vector:
        return [*self.act_formula(g, h[:3]), *_ROTATION.compose_formula(g[3:7], h[3:7]), g[7] * h[7]]

    def inverse_formula(self, g: Vector) -> Vector:
        back = _ROTATION.inverse_formula(g[3:7])
        return [*_ROTATION.act_formula(back, f.scale(-1.0 / g[7], g[:3])), *back, 1.0 / g[7]]

    def between_formula(self, g: Vector, h: Vector) -> Vector:
        # Subtracting before rotating keeps the digits of large coordinates.
        back, shift = _ROTATION.inverse_formula(g[3:7]), f.add(h[:3], f.negate(g[:3]))
        translation = _ROTATION.act_formula(back, f.scale(1.0 / g[7], shift))
        return [*translation, *_ROTATION.compose_formula(back, h[3:7]), h[7] / g[7]]

    def act_formula(self, g: Vector, point: Vector) -> Vector:
        return f.add(f.scale(g[7], _ROTATION.act_formula(g[3:7], point)), g[:3])

    def adjoint_formula(self, g: Vector) -> Rows:
        rotation = rotation_matrix(g[3:7])
        corner = [[*row, -g[i]] for i, row in enumerate(f.multiply(f.skew(g[:3]), rotation))]
        return _triangular(_linear(g), corner, _turn_and_grow(rotation))

    def jacobian_formula(self, v: Vector) -> Rows:
        back = f.negate(v)
        corner = f.multiply(_linear(self.exp_formula(back)), _coupling(v))
        top = _axial(_integrals(back)[0], back[3:6])
        return _triangular(top, corner, _turn_and_grow(_ROTATION.jacobian_formula(v[3:6])))

    def inverse_jacobian_formula(self, v: Vector) -> Rows:
        back, bottom = f.negate(v), _turn_and_grow(_ROTATION.inverse_jacobian_formula(v[3:6]))
        corner = f.multiply(f.multiply(_inverse_axial(_integrals(v)[0], v[3:6]), _coupling(v)), bottom)
        top = _inverse_axial(_integrals(back)[0], back[3:6])
        return _triangular(top, [f.negate(row) for row in corner], bottom)

    def jacobian_determinant_formula(self, v: Vector) -> Vector:
        along, across = _eigenvalues(_integrals(f.negate(v))[0], v[3:6])
        return f.scale(along * across, _ROTATION.jacobian_determinant_formula(v[3:6]))

    def turning_formula(self, v: Vector) -> Vector:
        # Across the axis, ρ is a complex number in proportion to σ + iθ.
        linear, angular, growth = v[:3], v[3:6], v[6]
        squared = f.dot(angular, angular)
        weights = f.scale(1.0 / (squared + growth * growth), [squared, growth, -1.0])
        return [*f.apply(_axial(weights, angular), linear), *angular, 0.0]

    def winding_shares(self, v: Tensor) -> dict[int, Any]:
        # 1 / det J grows as θ² (σ² + θ²).
        share = v[..., 6].square() / v[..., 3:].square().sum(-1).clamp(min=1e-30)
        return {2: share, 4: 1 - share}

    def to_matrix_formula(self, g: Vector) -> Rows:
        return f.homogeneous(_linear(g), g[:3])

    def from_matrix_formula(self, matrix: Rows) -> Vector:
        linear = [row[:3] for row in matrix[:3]]
        scale = (f.dot(f.flatten(linear), f.flatten(linear)) / 3.0).sqrt()
        rotation = _ROTATION.from_matrix_formula([f.scale(1.0 / scale, row) for row in linear])
        return [*(row[3] for row in matrix[:3]), *rotation, scale]

    def align_signs(self, path: Tensor) -> Tensor:
        return torch.cat([path[..., :3], _ROTATION.align_signs(path[..., 3:7]), path[..., 7:]], -1)
