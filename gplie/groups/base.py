"""The contract of a group: formulas on scalars, and the tensor methods made from them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..compiled.pointwise import evaluate
from ..compiled.prefix import prefix_scan
from . import formulas
from .formulas import Rows, Vector

# Admits matrices that were printed with two decimals.
_MATRIX_TOLERANCE = 0.02


@dataclass(frozen=True, slots=True)
class _Named:
    """One formula of a group, in the form that `evaluate` takes and can recognise again."""

    group: Group
    name: str

    def __call__(self, *arguments: Vector) -> tuple[Vector]:
        result = getattr(self.group, self.name)(*arguments)
        return (formulas.flatten(result) if isinstance(result[0], list) else result,)


class Group(ABC):
    """A Lie group whose elements are tensors (..., width) and whose tangents are tensors (..., dim).

    Leading axes broadcast. Perturbations are on the right, in the body frame: g = ḡ Exp(δ).

    A new group is a frozen dataclass that sets the attributes below and writes each `*_formula` on lists
    of scalars. The same formula serves autograd and compiled code, so it branches only through `where`.
    """

    @property
    @abstractmethod
    def dim(self) -> int:
        """Numbers in a tangent."""

    @property
    @abstractmethod
    def width(self) -> int:
        """Numbers in an element."""

    @property
    @abstractmethod
    def point_dim(self) -> int:
        """Numbers in a point that the group acts on."""

    @property
    @abstractmethod
    def matrix_size(self) -> int:
        """Rows in the matrix form."""

    @property
    @abstractmethod
    def angular(self) -> tuple[bool, ...]:
        """Which tangent axes are angles."""

    @property
    def is_abelian(self) -> bool:
        """Whether all elements commute."""
        return False

    @property
    def quaternions(self) -> tuple[int, ...]:
        """Where in an element each unit quaternion starts."""
        return ()

    @property
    def scales(self) -> tuple[int, ...]:
        """Where in an element each positive scale is. It comes last in its factor, as its logarithm does."""
        return ()

    @property
    def factors(self) -> tuple[Group, ...]:
        """The groups that this one is the direct product of."""
        return (self,)

    @property
    def decoupled(self) -> Group:
        """The group on the same elements in which translation is independent of rotation."""
        return self

    @property
    def period(self) -> float:
        """The angle after which Exp repeats itself, in a group that is a single factor."""
        return math.tau

    @property
    def winding_power(self) -> int:
        """The n for which det J(v) falls as angle⁻ⁿ from one branch of Log to the next."""
        raise NotImplementedError(f"{self} must define winding_power for densities to sum over its windings.")

    def winding_shares(self, v: Tensor) -> dict[int, Any]:
        """For a det J that is no pure power: det J(v) / det J(vₖ) = Σₙ sharesₙ (θₖ / θ)ⁿ over the branches vₖ.

        The shares sum to one, and the highest n is `winding_power`.
        """
        return {self.winding_power: 1.0}

    @abstractmethod
    def exp_formula(self, v: Vector) -> Vector: ...

    @abstractmethod
    def log_formula(self, g: Vector) -> Vector: ...

    @abstractmethod
    def compose_formula(self, g: Vector, h: Vector) -> Vector: ...

    @abstractmethod
    def inverse_formula(self, g: Vector) -> Vector: ...

    @abstractmethod
    def act_formula(self, g: Vector, point: Vector) -> Vector: ...

    @abstractmethod
    def adjoint_formula(self, g: Vector) -> Rows: ...

    @abstractmethod
    def jacobian_formula(self, v: Vector) -> Rows: ...

    @abstractmethod
    def inverse_jacobian_formula(self, v: Vector) -> Rows: ...

    @abstractmethod
    def jacobian_determinant_formula(self, v: Vector) -> Vector: ...

    @abstractmethod
    def to_matrix_formula(self, g: Vector) -> Rows: ...

    @abstractmethod
    def from_matrix_formula(self, matrix: Rows) -> Vector: ...

    def between_formula(self, g: Vector, h: Vector) -> Vector:
        return self.compose_formula(self.inverse_formula(g), h)

    def difference_formula(self, g: Vector, h: Vector) -> Vector:
        return self.log_formula(self.between_formula(g, h))

    def retract_formula(self, g: Vector, v: Vector) -> Vector:
        return self.compose_formula(g, self.exp_formula(v))

    def normalize_formula(self, g: Vector) -> Vector:
        result = list(g)
        for start in self.quaternions:
            q = g[start : start + 4]
            result[start : start + 4] = formulas.scale(1.0 / formulas.dot(q, q).sqrt(), q)
        return result

    def from_decoupled_formula(self, g: Vector) -> Rows:
        return formulas.identity(self.dim)

    def turning_formula(self, v: Vector) -> Vector:
        return v

    def _from_flat_matrix(self, flat: Vector) -> Vector:
        size = self.matrix_size
        return self.from_matrix_formula([flat[i * size : (i + 1) * size] for i in range(size)])

    def identity(self, *batch: int, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
        return self.exp(torch.zeros(*batch, self.dim, dtype=dtype, device=device))

    def exp(self, v: Tensor) -> Tensor:
        """The element that the constant body velocity v reaches in one second."""
        return self._run("exp_formula", (v, self.dim))

    def log(self, g: Tensor) -> Tensor:
        """The v of smallest angle with Exp(v) = g."""
        return self._run("log_formula", (g, self.width))

    def compose(self, g: Tensor, h: Tensor) -> Tensor:
        return self._run("compose_formula", (g, self.width), (h, self.width))

    def inverse(self, g: Tensor) -> Tensor:
        return self._run("inverse_formula", (g, self.width))

    def between(self, g: Tensor, h: Tensor) -> Tensor:
        """g⁻¹ h."""
        return self._run("between_formula", (g, self.width), (h, self.width))

    def difference(self, g: Tensor, h: Tensor) -> Tensor:
        """Log(g⁻¹ h)."""
        return self._run("difference_formula", (g, self.width), (h, self.width))

    def retract(self, g: Tensor, v: Tensor) -> Tensor:
        """g Exp(v)."""
        return self._run("retract_formula", (g, self.width), (v, self.dim))

    def develop(self, increments: Tensor, start: Tensor | None = None) -> Tensor:
        """The path (..., N + 1, width) with gₖ = gₖ₋₁ Exp(incrementsₖ), for increments (..., N, dim).

        It begins at `start` (..., width), or at the identity.
        """
        increments = increments if isinstance(increments, Tensor) else torch.as_tensor(increments)
        if increments.ndim < 2 or increments.shape[-1] != self.dim:
            raise ValueError(
                f"increments must have shape (..., N, {self.dim}), got {tuple(increments.shape)}."
            )
        steps = self.exp(torch.nn.functional.pad(increments, (0, 0, 1, 0)))
        (path,) = prefix_scan(lambda earlier, later: [self.compose(earlier[0], later[0])], [steps], -2)
        if start is not None:
            start = torch.as_tensor(start, device=path.device)
            if start.shape[-1:] != (self.width,):
                raise ValueError(f"start must have shape (..., {self.width}), got {tuple(start.shape)}.")
            # Applied last, so that large coordinates are rounded once.
            path = self.compose(self.normalize(start.to(torch.result_type(start, path)))[..., None, :], path)
        return self.normalize(path) if self.quaternions else path

    def turning(self, v: Tensor) -> Tensor:
        """The part of v that grows with the angle θ from one branch of Log to the next.

        In a single factor with θ > 0, the branches are v + k (period / θ) turning(v) for whole k.
        """
        return self._run("turning_formula", (v, self.dim))

    def normalize(self, g: Tensor) -> Tensor:
        """The element with its quaternions scaled to unit length."""
        return self._run("normalize_formula", (g, self.width))

    def act(self, g: Tensor, points: Tensor) -> Tensor:
        """Takes points (..., point_dim) from the body frame to the world frame."""
        return self._run("act_formula", (g, self.width), (points, self.point_dim))

    def adjoint(self, g: Tensor) -> Tensor:
        """The matrix (..., dim, dim) with g Exp(v) g⁻¹ = Exp(Ad v)."""
        return self._run("adjoint_formula", (g, self.width)).unflatten(-1, (self.dim, self.dim))

    def right_jacobian(self, v: Tensor) -> Tensor:
        """The matrix (..., dim, dim) with Exp(v + dv) ≈ Exp(v) Exp(J dv). The left one is J(−v)."""
        return self._run("jacobian_formula", (v, self.dim)).unflatten(-1, (self.dim, self.dim))

    def inverse_right_jacobian(self, v: Tensor) -> Tensor:
        return self._run("inverse_jacobian_formula", (v, self.dim)).unflatten(-1, (self.dim, self.dim))

    def log_det_jacobian(self, v: Tensor) -> Tensor:
        """log |det J(v)|, of shape (...): how much Haar measure Exp gives a unit volume at v."""
        return self._run("jacobian_determinant_formula", (v, self.dim)).squeeze(-1).log()

    def from_decoupled(self, g: Tensor) -> Tensor:
        """The matrix (..., dim, dim) that takes a tangent of `decoupled` at g to one of this group."""
        return self._run("from_decoupled_formula", (g, self.width)).unflatten(-1, (self.dim, self.dim))

    def from_world(self, g: Tensor) -> Tensor:
        """The same for a tangent of `decoupled` that is along and about the world's axes, as ROS has them."""
        return self.from_decoupled(g) @ self.decoupled.adjoint(self.decoupled.inverse(g))

    def to_matrix(self, g: Tensor) -> Tensor:
        """The matrix form (..., matrix_size, matrix_size), in which `compose` is the matrix product."""
        return self._run("to_matrix_formula", (g, self.width)).unflatten(-1, (self.matrix_size,) * 2)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """The element of a matrix. Rounding error is normalised away; anything more is refused."""
        matrix = torch.as_tensor(matrix)
        size = self.matrix_size
        if matrix.shape[-2:] != (size, size):
            raise ValueError(f"{self} has {size}×{size} matrices, got shape {tuple(matrix.shape)}.")
        g = self._run("_from_flat_matrix", (matrix.flatten(-2), size * size))
        if ((self.to_matrix(g.detach()) - matrix).abs() > _MATRIX_TOLERANCE).any():
            cause = "a reflection" if (torch.linalg.det(matrix.to(g)) < 0).any() else "scaled or sheared"
            raise ValueError(f"A matrix is not in {self}: it is {cause}.")
        return g

    def align_signs(self, path: Tensor) -> Tensor:
        """The same elements (..., N, width), with no needless change of quaternion sign along N."""
        return path

    def _run(self, name: str, *arguments: tuple[Any, int]) -> Tensor:
        tensors = [
            torch.as_tensor(value) if not isinstance(value, Tensor) else value for value, _ in arguments
        ]
        for tensor, (_, size) in zip(tensors, arguments, strict=True):
            if tensor.shape[-1:] != (size,):
                raise ValueError(f"{self} expects a last axis of {size}, got shape {tuple(tensor.shape)}.")
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        return evaluate(_Named(self, name), *(tensor.to(dtype) for tensor in tensors))[0]
