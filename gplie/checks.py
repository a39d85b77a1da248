"""Turns arguments into tensors, or says which one is wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .compiled.algebra import broadcast_shapes
from .groups import Group

# Rounding by more than this part of a step would show as jitter in the velocity.
_COARSEST_ROUNDING = 0.02
#: Rounding, even to two decimals, leaves a quaternion's length this near one. Columns in the wrong order rarely do.
QUATERNION_TOLERANCE = 0.1


def require_group(group: Any) -> Group:
    if not isinstance(group, Group):
        raise TypeError(f"group must be a group such as gplie.SO3(), got {group!r}.")
    return group


def placement(*values: Any, default: torch.dtype | None = None) -> dict[str, Any]:
    """The dtype and device for results: those of the arrays among `values`, or else the defaults."""
    tensors = [
        value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
        for value in values
        if hasattr(value, "dtype")
    ]
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    dtype = reduce(torch.promote_types, dtypes) if dtypes else default or torch.get_default_dtype()
    devices = sorted((tensor.device for tensor in tensors), key=lambda device: device.type == "cpu")
    return {"dtype": dtype, "device": devices[0] if devices else None}


def shaped(name: str, value: Any, *trailing: int | str, **placed: Any) -> Tensor:
    """The value as a tensor whose last axes are `trailing`. An axis given by name may have any size."""
    tensor = torch.as_tensor(value, **placed)
    sizes = tensor.shape[tensor.ndim - len(trailing) :]
    if tensor.ndim < len(trailing) or any(
        isinstance(wanted, int) and wanted != size for wanted, size in zip(trailing, sizes, strict=True)
    ):
        wanted = ", ".join(map(str, ("...", *trailing)))
        raise ValueError(f"{name} must have shape ({wanted}), got {tuple(tensor.shape)}.")
    return tensor


def finite(name: str, tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite.")
    return tensor


def positive(name: str, tensor: Tensor) -> Tensor:
    if not (finite(name, tensor) > 0).all():
        raise ValueError(f"{name} must be positive, got {tensor.min().item()}.")
    return tensor


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")
    return int(value)


def elements(name: str, group: Group, value: Any, *leading: int | str, device: Any = None) -> Tensor:
    """Float64 elements (..., *leading, width) with quaternions of unit length. NaN passes through."""

    def normalize(g: Tensor) -> Tensor:
        if any((g[..., place] <= 0).any() for place in group.scales):
            raise ValueError(f"{name} has a scale that is not positive.")
        for start in group.quaternions:
            if (g.detach()[..., start : start + 4].square().sum(-1) == 0).any():
                raise ValueError(f"{name} has a quaternion of length zero, which is no rotation.")
        return group.normalize(g) if group.quaternions else g

    g = shaped(name, value, *leading, group.width, dtype=torch.float64, device=device)
    if g.isfinite().all():
        return normalize(g)
    if g.isinf().any():
        raise ValueError(f"{name} must not be infinite. Mark a missing pose with NaN.")
    return map_present(normalize, group, g)


def clean_poses(group: Group, poses: Tensor) -> Tensor:
    """Measured poses with their quaternions normalised. One that is zero or far from unit length is refused."""

    def clean(present: Tensor) -> Tensor:
        for place in group.scales:
            refuse_rows(present[..., place] <= 0, f"has a scale, in column {place}, that is not positive")
        for start in group.quaternions:
            length = torch.linalg.vector_norm(present.detach()[..., start : start + 4], dim=-1)
            if (is_far := (length - 1).abs() > QUATERNION_TOLERANCE).any():
                refuse_rows(length == 0, "has a zero quaternion. Mark a missing pose with NaN")
                where = f"In {group} it is in columns {start} to {start + 3}"
                refuse_rows(is_far, f"has a quaternion far from unit length. {where}")
        return group.normalize(present) if group.quaternions else present

    return map_present(clean, group, poses) if group.quaternions or group.scales else poses


def refuse_rows(bad: Tensor, complaint: str) -> None:
    """Raises for the first true entry of a mask (..., N), naming its row and series."""
    if bad.any():
        *series, row = bad.nonzero()[0].tolist()
        place = f" of series {', '.join(map(str, series))}" if series else ""
        raise ValueError(f"Row {row}{place} {complaint}.")


def require_float64(device: torch.device) -> None:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"gplie computes in float64, which the device {device} lacks. Keep the model and its data on the CPU."
        ) from error


def map_present(function: Callable[[Tensor], Tensor], group: Group, g: Tensor) -> Tensor:
    """`function` of the elements that hold no NaN. The others come back as NaN, and spoil no gradient."""
    is_missing = g.isnan().any(-1, keepdim=True)
    if not is_missing.any():
        return function(g)
    identity = group.identity(dtype=g.dtype, device=g.device)
    return function(torch.where(is_missing, identity, g)).masked_fill(is_missing, torch.nan)


def time_rounding(times: Tensor) -> float:
    """How far their dtype may have moved the largest of the finite times. Zero for integers."""
    if not times.is_floating_point() or not times.numel():
        return 0.0
    first, last = (end.item() for end in times.detach().aminmax())
    if not (math.isfinite(first) and math.isfinite(last)):
        return time_rounding(times.detach().nan_to_num(0.0, 0.0, 0.0))
    return max(-first, last) * torch.finfo(times.dtype).eps / 2


def require_time_precision(times: Tensor, step: float, ticks: int = 1) -> None:
    """Refuses times, at `ticks` a second, whose dtype cannot resolve a step of this many seconds."""
    rounding = time_rounding(times) / ticks
    if rounding > _COARSEST_ROUNDING * step:
        raise ValueError(
            f"The precision of times is too coarse: {times.dtype} rounds times to about {rounding:.2g} s. "
            "Keep them in float64 from the start, or subtract the first before casting."
        )


def require_covariance(name: str, matrix: Tensor, definite: bool) -> None:
    """Refuses a matrix that is not symmetric and positive definite, or semidefinite up to rounding."""
    tolerance = torch.finfo(matrix.dtype).eps ** 0.5
    matrix = finite(name, matrix.detach().double())
    slack = tolerance * matrix.diagonal(dim1=-2, dim2=-1).abs().amax(-1)[..., None, None] + 1e-300
    if ((matrix - matrix.mT).abs() > slack).any():
        raise ValueError(f"{name} must be symmetric.")
    if not definite:
        matrix = matrix + slack * torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    if torch.linalg.cholesky_ex(matrix).info.any():
        raise ValueError(f"{name} must be positive definite{'' if definite else ' or semidefinite'}.")


def broadcast(**shapes: tuple[int, ...]) -> torch.Size:
    """The common batch shape of the named arguments."""
    try:
        return broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"These batch shapes do not broadcast: {listed}.") from None
