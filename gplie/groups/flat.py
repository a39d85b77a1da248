"""The commutative groups: vectors and angles."""

from __future__ import annotations

from dataclasses import dataclass

from . import formulas as f
from .base import Group
from .formulas import Rows, Vector


@dataclass(frozen=True)
class _Flat(Group):
    n: int
    is_abelian = True
    winding_power = 0

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or self.n < 1:
            raise ValueError(f"{type(self).__name__} needs a positive whole number of axes, got {self.n!r}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n})"

    @property
    def dim(self) -> int:
        return self.n

    @property
    def width(self) -> int:
        return self.n

    def log_formula(self, g: Vector) -> Vector:
        return self.exp_formula(g)

    def compose_formula(self, g: Vector, h: Vector) -> Vector:
        return self.exp_formula(f.add(g, h))

    def inverse_formula(self, g: Vector) -> Vector:
        return f.negate(g)

    def adjoint_formula(self, g: Vector) -> Rows:
        return f.identity(self.n)

    def jacobian_formula(self, v: Vector) -> Rows:
        return f.identity(self.n)

    def inverse_jacobian_formula(self, v: Vector) -> Rows:
        return f.identity(self.n)

    def jacobian_determinant_formula(self, v: Vector) -> Vector:
        return [1.0]


class Euclidean(_Flat):
    """Rⁿ under addition. It acts by translation, and its matrices are homogeneous."""

    @property
    def point_dim(self) -> int:
        return self.n

    @property
    def matrix_size(self) -> int:
        return self.n + 1

    @property
    def angular(self) -> tuple[bool, ...]:
        return (False,) * self.n

    def exp_formula(self, v: Vector) -> Vector:
        return v

    def act_formula(self, g: Vector, point: Vector) -> Vector:
        return f.add(g, point)

    def to_matrix_formula(self, g: Vector) -> Rows:
        return f.homogeneous(f.identity(self.n), g)

    def from_matrix_formula(self, matrix: Rows) -> Vector:
        return [row[-1] for row in matrix[:-1]]


class Torus(_Flat):
    """n angles in radians. Any real number is accepted, and results lie in [−π, π].

    Each angle turns its own pair of a point's 2n coordinates.
    """

    @property
    def point_dim(self) -> int:
        return 2 * self.n

    @property
    def matrix_size(self) -> int:
        return 2 * self.n

    @property
    def angular(self) -> tuple[bool, ...]:
        return (True,) * self.n

    @property
    def factors(self) -> tuple[Group, ...]:
        return (Circle(),) * self.n

    def exp_formula(self, v: Vector) -> Vector:
        return [f.wrap(angle) for angle in v]

    def act_formula(self, g: Vector, point: Vector) -> Vector:
        return f.apply(self.to_matrix_formula(g), point)

    def to_matrix_formula(self, g: Vector) -> Rows:
        return f.block_diagonal([f.planar_rotation(angle) for angle in g])

    def from_matrix_formula(self, matrix: Rows) -> Vector:
        return [matrix[i + 1][i].atan2(matrix[i][i]) for i in range(0, 2 * self.n, 2)]


class Circle(Torus):
    """One angle in radians."""

    def __init__(self) -> None:
        super().__init__(1)

    def __repr__(self) -> str:
        return "Circle()"
