"""Rigid motions of the plane."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from . import formulas as f
from .base import Group
from .flat import Circle, Euclidean
from .formulas import Rows, Vector
from .product import Product


@dataclass(frozen=True)
class SE2(Group):
    """Poses (x, y, θ), with tangents ordered as translation, then rotation."""

    dim = 3
    width = 3
    point_dim = 2
    matrix_size = 3
    angular = (False, False, True)
    winding_power = 2

    @property
    def decoupled(self) -> Group:
        return Product(Euclidean(2), Circle())

    def exp_formula(self, v: Vector) -> Vector:
        linear = [row[:2] for row in self.jacobian_formula(v)[:2]]
        return [*f.apply(f.transpose(linear), v[:2]), f.wrap(v[2])]

    def log_formula(self, g: Vector) -> Vector:
        angle = f.wrap(g[2])
        return [*f.apply(f.transpose(self._inverse_linear(angle)), g[:2]), angle]

    def compose_formula(self, g: Vector, h: Vector) -> Vector:
        return [*self.act_formula(g, h[:2]), f.wrap(g[2] + h[2])]

    def inverse_formula(self, g: Vector) -> Vector:
        return [*f.apply(f.planar_rotation(-g[2]), f.negate(g[:2])), -g[2]]

    def between_formula(self, g: Vector, h: Vector) -> Vector:
        # Subtracting before rotating keeps the digits of large coordinates.
        return [*f.apply(f.planar_rotation(-g[2]), [h[0] - g[0], h[1] - g[1]]), f.wrap(h[2] - g[2])]

    def act_formula(self, g: Vector, point: Vector) -> Vector:
        return f.add(f.apply(f.planar_rotation(g[2]), point), g[:2])

    def adjoint_formula(self, g: Vector) -> Rows:
        return f.homogeneous(f.planar_rotation(g[2]), [g[1], -g[0]])

    def jacobian_formula(self, v: Vector) -> Rows:
        x, y, angle = v
        c = f.trigonometric_ratios(angle * angle)
        linear = [[c[1], angle * c[2]], [-angle * c[2], c[1]]]
        return f.homogeneous(linear, [x * angle * c[3] - y * c[2], x * c[2] + y * angle * c[3]])

    def inverse_jacobian_formula(self, v: Vector) -> Rows:
        inverse = self._inverse_linear(v[2])
        coupling = [row[2] for row in self.jacobian_formula(v)[:2]]
        return f.homogeneous(inverse, f.negate(f.apply(inverse, coupling)))

    def jacobian_determinant_formula(self, v: Vector) -> Vector:
        sinc = f.trigonometric_ratios(0.25 * v[2] * v[2])[1]
        return [sinc * sinc]

    def from_decoupled_formula(self, g: Vector) -> Rows:
        return f.homogeneous(f.planar_rotation(-g[2]), [0.0, 0.0])

    def to_matrix_formula(self, g: Vector) -> Rows:
        return f.homogeneous(f.planar_rotation(g[2]), g[:2])

    def from_matrix_formula(self, matrix: Rows) -> Vector:
        return [matrix[0][2], matrix[1][2], matrix[1][0].atan2(matrix[0][0])]

    @staticmethod
    def _inverse_linear(angle: Any) -> Rows:
        half = 0.5 * angle
        cosine, sinc, *_ = f.trigonometric_ratios(half * half)
        return [[cosine / sinc, -half], [half, cosine / sinc]]
