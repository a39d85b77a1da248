"""Rigid motions of space."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from . import formulas as f
from .base import Group
from .flat import Euclidean
from .formulas import Rows, Vector
from .product import Product
from .rotation import SO3, combination, rotation_matrix

_ROTATION = SO3()


def _triangular(diagonal: Rows, corner: Rows) -> Rows:
    return [a + b for a, b in zip(diagonal, corner, strict=True)] + [[0.0] * 3 + row for row in diagonal]


def _coupling(v: Vector) -> Rows:
    """The Jacobian's upper right block: the derivative of SO(3)'s Jacobian along the translation."""
    linear, angular = v[:3], v[3:]
    c = f.trigonometric_ratios(f.dot(angular, angular))
    along = f.dot(linear, angular)
    # dcₖ/dθ = θ (k cₖ₊₂ − cₖ₊₁)
    d1, d2, d3 = (along * (float(k) * c[k + 2] - c[k + 1]) for k in (1, 2, 3))
    axial = f.negate(f.add(f.scale(c[2], linear), f.scale(d2, angular)))
    scaled = f.scale(c[3], linear)
    rows = combination(d1, axial, f.add(scaled, f.scale(d3, angular)), angular)
    return [f.add(row, f.scale(entry, scaled)) for row, entry in zip(rows, angular, strict=True)]


@dataclass(frozen=True)
class SE3(Group):
    """Poses (tx, ty, tz, qx, qy, qz, qw), with tangents ordered as translation, then rotation."""

    dim = 6
    width = 7
    point_dim = 3
    matrix_size = 4
    angular = (False, False, False, True, True, True)
    quaternions = (3,)
    winding_power = 4

    @property
    def decoupled(self) -> Group:
        return Product(Euclidean(3), _ROTATION)

    def exp_formula(self, v: Vector) -> Vector:
        return f.apply(f.transpose(_ROTATION.jacobian_formula(v[3:])), v[:3]) + _ROTATION.exp_formula(v[3:])

    def log_formula(self, g: Vector) -> Vector:
        angular = _ROTATION.log_formula(g[3:])
        return f.apply(f.transpose(_ROTATION.inverse_jacobian_formula(angular)), g[:3]) + angular

    def compose_formula(self, g: Vector, h: Vector) -> Vector:
        return self.act_formula(g, h[:3]) + _ROTATION.compose_formula(g[3:], h[3:])

    def inverse_formula(self, g: Vector) -> Vector:
        back = _ROTATION.inverse_formula(g[3:])
        return _ROTATION.act_formula(back, f.negate(g[:3])) + back

    def between_formula(self, g: Vector, h: Vector) -> Vector:
        # Subtracting before rotating keeps the digits of large coordinates.
        back = _ROTATION.inverse_formula(g[3:])
        shift = f.add(h[:3], f.negate(g[:3]))
        return _ROTATION.act_formula(back, shift) + _ROTATION.compose_formula(back, h[3:])

    def act_formula(self, g: Vector, point: Vector) -> Vector:
        return f.add(_ROTATION.act_formula(g[3:], point), g[:3])

    def adjoint_formula(self, g: Vector) -> Rows:
        rotation = rotation_matrix(g[3:])
        return _triangular(rotation, f.multiply(f.skew(g[:3]), rotation))

    def jacobian_formula(self, v: Vector) -> Rows:
        return _triangular(_ROTATION.jacobian_formula(v[3:]), _coupling(v))

    def inverse_jacobian_formula(self, v: Vector) -> Rows:
        inverse = _ROTATION.inverse_jacobian_formula(v[3:])
        corner = f.multiply(f.multiply(inverse, _coupling(v)), inverse)
        return _triangular(inverse, [f.negate(row) for row in corner])

    def jacobian_determinant_formula(self, v: Vector) -> Vector:
        (determinant,) = _ROTATION.jacobian_determinant_formula(v[3:])
        return [determinant * determinant]

    def turning_formula(self, v: Vector) -> Vector:
        # The travel along the screw's axis is the same on every branch.
        linear, angular = v[:3], v[3:]
        return f.add(linear, f.scale(-f.dot(linear, angular) / f.dot(angular, angular), angular)) + angular

    def from_decoupled_formula(self, g: Vector) -> Rows:
        return f.block_diagonal([f.transpose(rotation_matrix(g[3:])), f.identity(3)])

    def to_matrix_formula(self, g: Vector) -> Rows:
        return f.homogeneous(rotation_matrix(g[3:]), g[:3])

    def from_matrix_formula(self, matrix: Rows) -> Vector:
        return [row[3] for row in matrix[:3]] + _ROTATION.from_matrix_formula([row[:3] for row in matrix[:3]])

    def align_signs(self, path: Tensor) -> Tensor:
        return torch.cat([path[..., :3], _ROTATION.align_signs(path[..., 3:])], -1)
