"""Rotations of space, as unit quaternions (x, y, z, w) with rotation vectors as tangents."""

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


def rotation_matrix(q: Vector) -> Rows:
    vector, w = q[:3], q[3]
    return combination(w * w - f.dot(vector, vector), f.scale(2.0 * w, vector), f.scale(2.0, vector), vector)


def combination(diagonal: Any, axial: Vector, left: Vector, right: Vector) -> Rows:
    """diagonal · I + [axial]× + left rightᵀ."""
    turn = f.skew(axial)
    return [[left[i] * right[j] + (diagonal if i == j else turn[i][j]) for j in range(3)] for i in range(3)]


@dataclass(frozen=True)
class _Quaternions(Group):
    dim = 3
    width = 4
    point_dim = 3
    angular = (True, True, True)
    quaternions = (0,)
    winding_power = 2

    def exp_formula(self, v: Vector) -> Vector:
        cosine, sinc, *_ = f.trigonometric_ratios(0.25 * f.dot(v, v))
        return [*f.scale(0.5 * sinc, v), cosine]

    def log_formula(self, g: Vector) -> Vector:
        vector, w = g[:3], g[3]
        squared = f.dot(vector, vector)
        at_antipode = (squared <= 0.0) & (w < 0.0)
        x, y, z = f.scale(2.0 * f.angle_over_height(squared, where(at_antipode, 1.0, w)), vector)
        # A full turn about any axis reaches −1.
        return [where(at_antipode, math.tau, x), y, z]

    def compose_formula(self, g: Vector, h: Vector) -> Vector:
        vector = f.add(f.add(f.scale(g[3], h[:3]), f.scale(h[3], g[:3])), f.cross(g[:3], h[:3]))
        return [*vector, g[3] * h[3] - f.dot(g[:3], h[:3])]

    def inverse_formula(self, g: Vector) -> Vector:
        return [*f.negate(g[:3]), g[3]]

    def act_formula(self, g: Vector, point: Vector) -> Vector:
        twice = f.scale(2.0, f.cross(g[:3], point))
        return f.add(point, f.add(f.scale(g[3], twice), f.cross(g[:3], twice)))

    def adjoint_formula(self, g: Vector) -> Rows:
        return rotation_matrix(g)

    def jacobian_formula(self, v: Vector) -> Rows:
        c = f.trigonometric_ratios(f.dot(v, v))
        return combination(c[1], f.scale(-c[2], v), f.scale(c[3], v), v)

    def inverse_jacobian_formula(self, v: Vector) -> Rows:
        squared = f.dot(v, v)
        c = f.trigonometric_ratios(squared)
        outer = (0.5 * c[3] - c[4]) / c[2]
        return combination(1.0 - outer * squared, f.scale(0.5, v), f.scale(outer, v), v)

    def jacobian_determinant_formula(self, v: Vector) -> Vector:
        sinc = f.trigonometric_ratios(0.25 * f.dot(v, v))[1]
        return [sinc * sinc]


class S3(_Quaternions):
    """The unit quaternions. Here q and −q differ, so Log reaches angles up to 2π.

    The matrix form is the 4×4 matrix of multiplication from the left, which keeps the sign.
    """

    matrix_size = 4
    period = 2 * math.tau

    def __repr__(self) -> str:
        return "S3()"

    def to_matrix_formula(self, g: Vector) -> Rows:
        x, y, z, w = g
        return [[w, -z, y, x], [z, w, -x, y], [-y, x, w, z], [-x, -y, -z, w]]

    def from_matrix_formula(self, matrix: Rows) -> Vector:
        return self.normalize_formula([row[3] for row in matrix])


class SO3(_Quaternions):
    """Rotations of space. q and −q are one element."""

    matrix_size = 3

    def __repr__(self) -> str:
        return "SO3()"

    def log_formula(self, g: Vector) -> Vector:
        return super().log_formula([where(g[3] < 0.0, -entry, entry) for entry in g])

    def to_matrix_formula(self, g: Vector) -> Rows:
        return rotation_matrix(g)

    def from_matrix_formula(self, matrix: Rows) -> Vector:
        (a, b, c), (d, e, g), (h, i, j) = matrix
        # This is 4 q qᵀ. Its row with the largest diagonal entry is the safest multiple of q.
        outer = [
            [1.0 + a - e - j, b + d, c + h, i - g],
            [b + d, 1.0 - a + e - j, g + i, c - h],
            [c + h, g + i, 1.0 - a - e + j, d - b],
            [i - g, c - h, d - b, 1.0 + a + e + j],
        ]
        best, largest = outer[3], outer[3][3]
        for k in range(3):
            better = outer[k][k] > largest
            best = [where(better, new, old) for new, old in zip(outer[k], best, strict=True)]
            largest = where(better, outer[k][k], largest)
        # A step of power iteration moves a rounded matrix's quaternion to that of the nearest rotation.
        return self.normalize_formula(f.apply(outer, best))

    def align_signs(self, path: Tensor) -> Tensor:
        flips = ((path[..., 1:, :] * path[..., :-1, :]).sum(-1, keepdim=True) < 0).cumsum(-2) % 2
        return torch.cat([path[..., :1, :], path[..., 1:, :] * (1 - 2 * flips)], -2)
