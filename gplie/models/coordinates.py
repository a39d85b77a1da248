"""Hyperparameters as the vectors that the optimiser moves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .hyperparameters import Hyperparameter, series_shape


class Coordinates:
    """One row for each of some independent problems, which the parameters' leading axes run over.

    A value with only a lower bound is measured by the logarithm of its distance from it. A step then means
    the same in any units, which is not so for GPyTorch's softplus.
    """

    def __init__(self, parameters: Sequence[Hyperparameter], problems: int) -> None:
        self.parameters, self.problems = list(parameters), problems
        self.widths = [each.raw.numel() // problems for each in self.parameters]
        self._is_logarithmic = [is_logarithmic(each) for each in self.parameters]

    @classmethod
    def by_series(cls, parameters: Sequence[Hyperparameter]) -> tuple[Coordinates, torch.Size]:
        """With a problem for each series, if each has its own of every parameter. Also gives their shape."""
        shapes = {series_shape(each.module) for each in parameters}
        problems = shapes.pop() if len(shapes) == 1 else torch.Size()
        return cls(parameters, problems.numel()), problems

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Rows (problems, P) from tensors shaped like the parameters."""
        return torch.cat([tensor.reshape(self.problems, -1) for tensor in tensors], 1)

    def split(self, rows: Tensor) -> list[Tensor]:
        parts = zip(self.parameters, rows.split(self.widths, 1), strict=True)
        return [part.reshape(each.raw.shape) for each, part in parts]

    def read(self) -> Tensor:
        return self.join([coordinate(each) for each in self.parameters])

    def write(self, rows: Tensor) -> list[Tensor]:
        """Sets the parameters, and gives their raw values as functions of the rows."""
        raws = [
            each.constraint.inverse_transform(each.constraint.lower_bound + part.exp()) if is_log else part
            for each, part, is_log in zip(
                self.parameters, self.split(rows), self._is_logarithmic, strict=True
            )
        ]
        for each, raw in zip(self.parameters, raws, strict=True):
            each.raw.data.copy_(raw.detach())
        return raws

    def differentiate(self, loss: Callable[[], Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
        """The losses (problems,) at these rows, and their gradients."""
        rows = rows.detach().requires_grad_()
        raws, losses = self.write(rows), loss()
        to_raws = torch.autograd.grad(
            losses.sum(), [each.raw for each in self.parameters], materialize_grads=True
        )
        return losses.detach(), torch.autograd.grad(raws, rows, to_raws)[0]


def is_logarithmic(parameter: Hyperparameter) -> bool:
    constraint = parameter.constraint
    if constraint is None or not constraint.enforced:
        return False
    return bool((constraint.upper_bound == math.inf).all() and constraint.lower_bound.isfinite().all())


@torch.no_grad()
def coordinate(parameter: Hyperparameter) -> Tensor:
    if is_logarithmic(parameter):
        return (parameter.value - parameter.constraint.lower_bound).double().log()
    return parameter.raw.to(torch.float64, copy=True)
