"""What inference needs to know of a group's axes."""

from __future__ import annotations

from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..compiled.pointwise import Formula, evaluate
from ..groups import Euclidean, Group
from ..groups.formulas import Vector, flatten, negate

# A central difference of Ad(Exp(v)) over this step has ten digits.
_NUDGE = 1e-6


@cache
def unwound(group: Group) -> Group:
    """The group in which the reference path is kept. Angles that commute are not wrapped, so no increment is."""
    return Euclidean(group.dim) if group.is_abelian else group


@cache
def block_width(group: Group) -> int:
    """The fewest axes in equal blocks that no factor mixes with each other."""
    ends = set(accumulate(size for f in group.factors for size in ([1] * f.dim if f.is_abelian else [f.dim])))
    widths = (width for width in range(1, group.dim + 1) if group.dim % width == 0)
    return next(width for width in widths if ends >= set(range(width, group.dim + 1, width)))


def turn(group: Group, tangent: Tensor) -> Tensor:
    """The size (…) of a tangent's angular part."""
    return torch.linalg.vector_norm(tangent * angular_axes(group, tangent.device), dim=-1)


@cache
def bending(group: Group) -> tuple[bool, ...]:
    """The tangent axes on which Exp is not linear: the angles and the scales."""
    return sum(((*f.angular[:-1], f.angular[-1] or bool(f.scales)) for f in group.factors), ())


@cache
@torch.inference_mode(False)
def on_device(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Kept there, since every copy to a device would wait for the work before."""
    return torch.tensor(values, device=device)


def angular_axes(group: Group, device: torch.device) -> Tensor:
    return on_device(group.angular, device)


def factor_mask(group: Group, chosen: Any, size: str, like: Tensor) -> Tensor:
    """Which entries of a tangent (size "dim") or an element ("width") belong to the chosen factors."""
    entries = (bool(chosen(factor)) for factor in group.factors for _ in range(getattr(factor, size)))
    return on_device(tuple(entries), like.device)


def turning(group: Group, size: str, like: Tensor) -> Tensor:
    """The entries of the factors that have an angle."""
    return factor_mask(group, lambda factor: any(factor.angular), size, like)


def like_axes(group: Group, like: Tensor) -> Tensor:
    """The matrix (dim, dim) that averages over the angular, or the linear, axes of each factor."""
    kinds = like.new_tensor(
        [2 * i + angular for i, part in enumerate(group.factors) for angular in part.angular]
    )
    same = (kinds[:, None] == kinds).to(like.dtype)
    return same / same.sum(0)


@cache
@torch.inference_mode(False)
def structure(group: Group, device: torch.device) -> Tensor:
    """The c (dim, dim, dim) for which the Lie bracket [a, b] is Σⱼ aⱼ cⱼ b."""
    nudges = _NUDGE * torch.eye(group.dim, dtype=torch.float64, device=device)
    return (group.adjoint(group.exp(nudges)) - group.adjoint(group.exp(-nudges))) / (2 * _NUDGE)


def bracket(group: Group, tangent: Tensor) -> Tensor:
    """The matrix (…, dim, dim) that takes b to [tangent, b]."""
    return (tangent @ structure(group, tangent.device).flatten(1)).unflatten(-1, (group.dim, -1))


def propagators(group: Group, increment: Tensor, is_straight: Tensor) -> tuple[Tensor, Tensor]:
    """Ad(Exp(−Ω)) and J(Ω), with which δ' = Ad δ + J dΩ. Where a step (…) is straight, J is the identity."""
    bend = (~is_straight).unsqueeze(-1).to(increment.dtype)
    carry, mix = evaluate(_propagator_formula(group), increment, bend)
    return carry.unflatten(-1, (group.dim, -1)), mix.unflatten(-1, (group.dim, -1))


@cache
def _propagator_formula(group: Group) -> Formula:
    def formula(increment: Vector, bend: Vector) -> tuple[Vector, ...]:
        carry = group.adjoint_formula(group.exp_formula(negate(increment)))
        return flatten(carry), flatten(group.jacobian_formula([bend[0] * entry for entry in increment]))

    return formula
