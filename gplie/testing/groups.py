"""A group's formulas against its own matrices, SciPy's matrix exponential and autograd."""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor
from torch.autograd.functional import jacobian

from ..groups import Group
from .close import require_close

# Zero, the rounding of it, both sides of where series usually give way to closed forms, and nearly half a turn.
_ANGLES = (0.0, 1e-12, 1e-7, 1e-3, 0.06, 0.07, 0.999, 1.001, 1.999, 2.001, 3.0, math.pi - 1e-4)
_TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12}


def check_group(group: Group, seed: int = 0) -> None:
    """Checks Exp, Log, products, Jacobians and their gradients, in both precisions and at the singular points."""
    tangents = partial(_tangents, group, torch.Generator().manual_seed(seed))
    for dtype, tolerance in _TOLERANCES.items():
        _check_exp_and_log(group, tangents(_ANGLES), dtype, tolerance)
        _check_jacobians(group, tangents(_ANGLES), dtype, tolerance)
    _check_products(group, tangents(_ANGLES), tangents(_ANGLES[::-1]), tangents(_ANGLES))
    v = tangents((0.0, 1e-7, 1.0, 2.0, 3.1)).requires_grad_()
    g = group.exp(v).detach().requires_grad_()
    for name, argument in (("exp", v), ("right_jacobian", v), ("log", g), ("adjoint", g)):
        options = {"fast_mode": True, "check_forward_ad": True, "raise_exception": False}
        if not torch.autograd.gradcheck(getattr(group, name), argument, **options):  # type: ignore[arg-type]
            raise AssertionError(f"The gradient of {name} differs from finite differences.")
    if pickle.loads(pickle.dumps(group)) != group:
        raise AssertionError("A copy of the group is not equal to it. Make it a frozen dataclass.")


def _tangents(group: Group, generator: torch.Generator, angles: Sequence[float]) -> Tensor:
    """One for each angle, in which every factor turns by that angle."""
    parts = []
    for factor in group.factors:
        v = torch.randn(len(angles), factor.dim, generator=generator, dtype=torch.float64)
        angular = torch.tensor(factor.angular)
        v[:, angular] *= v.new_tensor(angles)[:, None] / v[:, angular].norm(dim=-1, keepdim=True)
        parts.append(v)
    return torch.cat(parts, -1)


def _check_exp_and_log(group: Group, v: Tensor, dtype: torch.dtype, tolerance: float) -> None:
    generators = jacobian(lambda v: group.to_matrix(group.exp(v)), torch.zeros_like(v[0]))
    g = group.exp(v.to(dtype))
    if g.dtype != dtype:
        raise AssertionError(f"exp turns {dtype} into {g.dtype}.")
    exponentials = np.stack([expm((generators @ row).numpy()) for row in v])
    require_close("exp and the matrix exponential", group.to_matrix(g), exponentials, tolerance)
    require_close("log of exp", group.log(g), v, tolerance)
    for own in (torch.zeros_like(v[0]), *v):
        round_trip = jacobian(lambda v: group.log(group.exp(v)), own.to(dtype))
        require_close("The Jacobian of log of exp", round_trip, torch.eye(group.dim), 10 * tolerance)


def _check_jacobians(group: Group, tangents: Tensor, dtype: torch.dtype, tolerance: float) -> None:
    for v in tangents:
        expected = jacobian(lambda w, v=v: group.difference(group.exp(v), group.exp(w)), v)
        require_close("right_jacobian", group.right_jacobian(v.to(dtype)), expected, tolerance)
        require_close(
            "inverse_right_jacobian", group.inverse_right_jacobian(v.to(dtype)), expected.inverse(), tolerance
        )
        require_close("log_det_jacobian", group.log_det_jacobian(v.to(dtype)), expected.logdet(), tolerance)


def _check_products(group: Group, u: Tensor, w: Tensor, v: Tensor) -> None:
    matrix, g, h, tolerance = group.to_matrix, group.exp(u), group.exp(w), _TOLERANCES[torch.float64]
    a, b = matrix(g), matrix(h)
    require_close("compose", matrix(group.compose(g, h)), a @ b, tolerance)
    require_close("inverse", matrix(group.inverse(g)), a.inverse(), tolerance)
    require_close("between", matrix(group.between(g, h)), a.inverse() @ b, tolerance)
    require_close("from_matrix", matrix(group.from_matrix(a)), a, tolerance)
    require_close("retract by a difference", matrix(group.retract(g, group.difference(g, h))), b, tolerance)
    points = torch.linspace(-2, 2, len(g) * group.point_dim, dtype=g.dtype).view(len(g), -1)
    require_close(
        "act", group.act(group.compose(g, h), points), group.act(g, group.act(h, points)), tolerance
    )
    moved = group.exp((group.adjoint(g) @ v[..., None])[..., 0])
    require_close("adjoint", matrix(moved), a @ matrix(group.exp(v)) @ a.inverse(), 10 * tolerance)
    change = jacobian(
        lambda v: group.difference(g[-3], group.decoupled.retract(g[-3], v)), torch.zeros_like(v[0])
    )
    require_close("from_decoupled", group.from_decoupled(g[-3]), change, tolerance)
