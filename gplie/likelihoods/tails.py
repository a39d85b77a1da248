"""Student's t for a residual of any sensor, as a formula that inference can compile."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..groups.formulas import Vector, dot, scale
from .parameters import register_positive


def register_freedom(module: Any, initial: Any, prior: Any = None, constraint: Any = None) -> None:
    """Creates the parameter behind `deg_free`, which is above 2 so that the noise has a variance."""
    above_two = gpytorch.constraints.GreaterThan(2.0)
    register_positive(module, "deg_free", (*module.batch_shape, 1), initial, prior, constraint, above_two)


def student_parameters(scale: Tensor, freedom: Tensor, channels: Tensor | int) -> Tensor:
    """What `student` takes, from scale matrices (..., N or 1, r, r), the degrees (..., 1) and the channels present."""
    freedom, count = torch.broadcast_tensors(
        freedom.double(), torch.as_tensor(channels).to(freedom.device).double()
    )
    constant = ((freedom + count) / 2).lgamma() - (freedom / 2).lgamma() - count / 2 * (freedom / 2).log()
    parts = torch.linalg.inv_ex(scale.double())[0].flatten(-2), torch.stack([freedom, count, constant], -1)
    shape = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*shape, -1) for part in parts], -1)


def student(residual: Vector, covariance: Vector, parameters: Vector) -> tuple[Vector, Vector, Vector]:
    (*precision, freedom, channels, constant), rows = parameters, len(residual)
    distance = dot(residual, [dot(precision[i * rows : (i + 1) * rows], residual) for i in range(rows)])
    # The weight gives the right gradient. As a curvature it would be too sure, by this factor on average.
    weight, excess = (freedom + channels) / (freedom + distance), 1.0 + 2.0 / (freedom + channels)
    # Both densities are taken without their common factor, det(2π scale)^(−½).
    log_student = constant - 0.5 * (freedom + channels) * (1.0 + distance / freedom).log()
    log_normal = 0.5 * rows * (weight / excess).log() - 0.5 * weight * excess * distance
    return scale(excess, residual), scale(excess / weight, covariance), [log_student - log_normal]
