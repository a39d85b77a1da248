"""Checks, order and batch shapes of the times that GPyTorch passes in."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from ..checks import time_rounding
from ..compiled.algebra import broadcast_shapes
from ..compiled.derivatives import has_tangent, is_transformed

# The share of the kernel's fastest timescale by which rounding may move a time.
_COARSEST_ROUNDING = 0.005


def sort_times(times: Tensor) -> tuple[Tensor, Tensor | None]:
    """The times (..., N) in order and in float64, and that order, which is None if they came sorted."""
    times = times.double()
    # NumPy compares several times faster than torch. A NaN fails every comparison, so the ends tell the rest.
    values = times.detach().numpy() if times.is_cpu and not is_transformed() else times.detach()
    if (values[..., 1:] >= values[..., :-1]).all():
        require_finite(values[..., :: max(times.shape[-1] - 1, 1)])
        return times, None
    require_finite(values)
    ordered, order = times.sort(stable=True)
    return ordered, order


def may_vary(*tensors: Tensor) -> bool:
    """Whether a derivative of any kind may be taken along one of these."""
    return any(tensor.requires_grad or has_tangent(tensor) for tensor in tensors)


def require_finite(times: Any) -> None:
    if not (abs(times) < math.inf).all():
        raise ValueError(
            "The input times must be finite, but some are NaN or infinite. Only targets may be NaN."
        )


def check_precision(times: Tensor, rate: Tensor) -> None:
    """Warns if the times' dtype is too coarse for a kernel whose fastest timescale is 1 / rate."""
    if times.dtype == torch.float64 or not times.numel():
        return
    rounding, fastest = time_rounding(times), rate.max().item()
    timescale = 1.0 / fastest if fastest else (times.max() - times.min()).item() or 1.0
    if rounding > _COARSEST_ROUNDING * timescale:
        warnings.warn(
            f"These times have a precision of only {rounding:.2g} in {times.dtype}, "
            "which is too coarse for this kernel. Keep them in float64, or shift them before casting.",
            NumericalWarning,
            stacklevel=2,
        )


def take_rows(matrix: Tensor, order: Tensor | None) -> Tensor:
    """The rows of (..., N, k) in the order (..., M). Batch axes broadcast."""
    if order is None:
        return matrix
    batch = broadcast_shapes(matrix.shape[:-2], order.shape[:-1])
    return matrix.expand(*batch, -1, -1).gather(-2, order[..., None].expand(*batch, -1, matrix.shape[-1]))


def invert(order: Tensor | None) -> Tensor | None:
    """The order that undoes a permutation (..., N)."""
    if order is None:
        return None
    ranks = torch.arange(order.shape[-1], device=order.device)
    return torch.empty_like(order).scatter_(-1, order, ranks.expand_as(order))


def join_times(first: Tensor, second: Tensor) -> Tensor:
    batch = broadcast_shapes(first.shape[:-1], second.shape[:-1])
    return torch.cat([first.expand(*batch, -1), second.expand(*batch, -1)], -1)


def flat_positions(positions: Tensor, length: int) -> Tensor:
    """Positions (..., M) in series of this length, as positions in all those series laid end to end."""
    batch = positions.shape[:-1]
    return positions + length * torch.arange(batch.numel(), device=positions.device).view(*batch, 1)


def whole_runs(index: Any, size: int, tasks: int) -> Any:
    """The inputs that an index of rows picks, if each input has a run of `tasks` rows and none is cut. Else None."""
    if tasks == 1:
        return index
    if not isinstance(index, slice):
        return None
    start, stop, step = index.indices(size)
    return None if step != 1 or start % tasks or stop % tasks else slice(start // tasks, stop // tasks)
