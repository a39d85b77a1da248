"""Parameters in GPyTorch's manner, without its boilerplate."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor

# Pickles of a likelihood with a prior may name `_read` and `_write` in this module.
from ..kernels.hyperparameters import _read, _write, register_hyperparameter  # noqa: F401


class Positive:
    """A class attribute `name` that reads and writes `raw_name` through its constraint.

    There is no absolute floor by default: GPyTorch's 1e-4 is a standard deviation of 1 cm or 0.57°.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        return getattr(module, f"raw_{self.name}_constraint").transform(getattr(module, f"raw_{self.name}"))

    def __set__(self, module: Any, value: Any) -> None:
        raw, constraint = getattr(module, f"raw_{self.name}"), getattr(module, f"raw_{self.name}_constraint")
        value = torch.as_tensor(value, dtype=torch.float64).to(raw)
        if not ((value > constraint.lower_bound) & (value < constraint.upper_bound)).all():
            raise ValueError(f"{self.name} must lie inside {constraint}, got {value.tolist()}.")
        module.initialize(**{f"raw_{self.name}": constraint.inverse_transform(value).expand_as(raw)})


def register_positive(
    module: gpytorch.Module,
    name: str,
    shape: tuple[int, ...],
    initial: float,
    prior: Any,
    constraint: Any,
    default_constraint: Any = None,
) -> None:
    """Creates the parameter behind a `Positive`. With a constraint of the user's, it starts as in GPyTorch."""
    register_hyperparameter(module, name, shape, prior, constraint or default_constraint)
    if constraint is None:
        setattr(module, name, initial)


def register_constant(
    module: torch.nn.Module, name: str, value: Any, size: int, batch: tuple[int, ...] = ()
) -> None:
    """A vector (..., size) that is fixed, unless it is a `Parameter`. None is zero, and True a learned zero."""
    if value is None or isinstance(value, bool):
        value = torch.nn.Parameter(torch.zeros(*batch, size)) if value else torch.zeros(size)
    value = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
    if value.shape[-1:] != (size,) or not value.isfinite().all():
        raise ValueError(f"{name} must be finite, of shape (..., {size}); got shape {tuple(value.shape)}.")
    if isinstance(value, torch.nn.Parameter):
        module.register_parameter(name, value)
    else:
        module.register_buffer(name, value.detach().double().clone())
