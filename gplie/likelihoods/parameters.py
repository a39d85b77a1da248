"""Parameters in GPyTorch's manner, without its boilerplate."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch

from ..kernels.hyperparameters import register_hyperparameter


class Positive:
    """A class attribute `name` that reads and writes `raw_name` through its constraint. Without one it is None.

    There is no absolute floor by default: GPyTorch's 1e-4 is a standard deviation of 1 cm or 0.57°.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        raw = getattr(module, f"raw_{self.name}", None)
        return None if raw is None else getattr(module, f"raw_{self.name}_constraint").transform(raw)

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
