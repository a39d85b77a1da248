"""Hyperparameters as the vectors that the optimiser moves."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..models.hyperparameters import Hyperparameter


class Coordinates:
    """One row for each of some independent problems, which the parameters' leading axes run over.

    A value with only a lower bound is measured by the logarithm of its distance from it. A step then means
    the same in any units, which is not so for GPyTorch's softplus.
    """

    def __init__(self, parameters: Sequence[Hyperparameter], problems: int) -> None:
        self.parameters, self.problems = list(parameters), problems
        self.widths = [each.raw.numel() // problems for each in self.parameters]

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Rows (problems, P) from tensors shaped like the parameters."""
        return torch.cat([tensor.reshape(self.problems, -1) for tensor in tensors], 1)

    def read(self) -> Tensor:
        with torch.no_grad():
            return self.join(
                [
                    (p.value - p.constraint.lower_bound).log() if is_logarithmic(p) else p.raw
                    for p in self.parameters
                ]
            )

    def write(self, rows: Tensor) -> Tensor:
        """Sets the parameters, and gives each raw value's derivative in its coordinate."""
        with torch.enable_grad():
            rows = rows.detach().requires_grad_()
            parts = zip(self.parameters, rows.split(self.widths, 1), strict=True)
            raws = [_raw_value(each, part.reshape(each.raw.shape)) for each, part in parts]
            (slopes,) = torch.autograd.grad(sum(raw.sum() for raw in raws), rows)  # type: ignore[arg-type]
        for each, raw in zip(self.parameters, raws, strict=True):
            each.raw.data.copy_(raw.detach())
        return slopes

    def gradient(self, losses: Tensor) -> Tensor:
        raws = [each.raw for each in self.parameters]
        return self.join(torch.autograd.grad(losses.sum(), raws, materialize_grads=True))


def is_logarithmic(parameter: Hyperparameter) -> bool:
    constraint = parameter.constraint
    if constraint is None or not constraint.enforced:
        return False
    return bool((constraint.upper_bound == math.inf).all() and constraint.lower_bound.isfinite().all())


def _raw_value(parameter: Hyperparameter, coordinate: Tensor) -> Tensor:
    if not is_logarithmic(parameter):
        return coordinate
    return parameter.constraint.inverse_transform(parameter.constraint.lower_bound + coordinate.exp())
