"""Direct products of groups."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from . import formulas as f
from .base import Group
from .formulas import Rows, Vector


@dataclass(frozen=True, init=False, repr=False)
class Product(Group):
    """Groups side by side. Elements, tangents and points are concatenated; matrices are block diagonal."""

    groups: tuple[Group, ...]

    def __init__(self, *groups: Group) -> None:
        if not groups or not all(isinstance(group, Group) for group in groups):
            raise TypeError(
                f"Product takes one or more groups, such as Product(SO3(), Circle()); got {groups}."
            )
        object.__setattr__(self, "groups", groups)

    def __repr__(self) -> str:
        return f"Product({', '.join(map(repr, self.groups))})"

    @property
    def dim(self) -> int:
        return sum(group.dim for group in self.groups)

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)

    @property
    def point_dim(self) -> int:
        return sum(group.point_dim for group in self.groups)

    @property
    def matrix_size(self) -> int:
        return sum(group.matrix_size for group in self.groups)

    @property
    def angular(self) -> tuple[bool, ...]:
        return tuple(axis for group in self.groups for axis in group.angular)

    @property
    def is_abelian(self) -> bool:
        return all(group.is_abelian for group in self.groups)

    @property
    def quaternions(self) -> tuple[int, ...]:
        return self._places("quaternions")

    @property
    def scales(self) -> tuple[int, ...]:
        return self._places("scales")

    @property
    def factors(self) -> tuple[Group, ...]:
        return tuple(factor for group in self.groups for factor in group.factors)

    @property
    def decoupled(self) -> Group:
        return Product(*(group.decoupled for group in self.groups))

    def exp_formula(self, v: Vector) -> Vector:
        return f.flatten(self._each("exp_formula", dim=[v]))

    def log_formula(self, g: Vector) -> Vector:
        return f.flatten(self._each("log_formula", width=[g]))

    def compose_formula(self, g: Vector, h: Vector) -> Vector:
        return f.flatten(self._each("compose_formula", width=[g, h]))

    def inverse_formula(self, g: Vector) -> Vector:
        return f.flatten(self._each("inverse_formula", width=[g]))

    def between_formula(self, g: Vector, h: Vector) -> Vector:
        return f.flatten(self._each("between_formula", width=[g, h]))

    def act_formula(self, g: Vector, point: Vector) -> Vector:
        return f.flatten(self._each("act_formula", width=[g], point_dim=[point]))

    def adjoint_formula(self, g: Vector) -> Rows:
        return f.block_diagonal(self._each("adjoint_formula", width=[g]))

    def jacobian_formula(self, v: Vector) -> Rows:
        return f.block_diagonal(self._each("jacobian_formula", dim=[v]))

    def inverse_jacobian_formula(self, v: Vector) -> Rows:
        return f.block_diagonal(self._each("inverse_jacobian_formula", dim=[v]))

    def jacobian_determinant_formula(self, v: Vector) -> Vector:
        return [math.prod(f.flatten(self._each("jacobian_determinant_formula", dim=[v])))]

    def from_decoupled_formula(self, g: Vector) -> Rows:
        return f.block_diagonal(self._each("from_decoupled_formula", width=[g]))

    def to_matrix_formula(self, g: Vector) -> Rows:
        return f.block_diagonal(self._each("to_matrix_formula", width=[g]))

    def from_matrix_formula(self, matrix: Rows) -> Vector:
        parts = zip(self.groups, self._slices("matrix_size"), strict=True)
        return f.flatten([group.from_matrix_formula([row[at] for row in matrix[at]]) for group, at in parts])

    def align_signs(self, path: Tensor) -> Tensor:
        parts = zip(self.groups, self._slices("width"), strict=True)
        return torch.cat([group.align_signs(path[..., part]) for group, part in parts], -1)

    def _places(self, name: str) -> tuple[int, ...]:
        parts = zip(self.groups, self._slices("width"), strict=True)
        return tuple(part.start + place for group, part in parts for place in getattr(group, name))

    def _slices(self, size: str) -> list[slice]:
        ends = accumulate((getattr(group, size) for group in self.groups), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    def _each(self, formula: str, **arguments: list[Vector]) -> list[Any]:
        """Each group's formula on its share of the arguments, which are listed under their size's name."""
        shares = [[v[part] for part in self._slices(size)] for size, some in arguments.items() for v in some]
        return [getattr(group, formula)(*share) for group, *share in zip(self.groups, *shares, strict=True)]
