"""A hyperparameter in GPyTorch's manner: a raw parameter, its constraint and its prior."""

from __future__ import annotations

from functools import partial

import gpytorch
import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.priors import Prior
from torch import Tensor


def register_hyperparameter(
    module: gpytorch.Module,
    name: str,
    shape: tuple[int, ...],
    prior: Prior | None,
    constraint: Interval | None,
) -> None:
    """Creates `raw_name`, by default positive. The module's attribute `name` must read and write it."""
    module.register_parameter(f"raw_{name}", torch.nn.Parameter(torch.zeros(shape)))
    module.register_constraint(f"raw_{name}", constraint or Positive())
    if prior is not None:
        module.register_prior(f"{name}_prior", prior, partial(_read, name), partial(_write, name))


# Unlike the closures that GPyTorch would make, these can be pickled.
def _read(name: str, module: gpytorch.Module) -> Tensor:
    return getattr(module, name)


def _write(name: str, module: gpytorch.Module, value: Tensor) -> None:
    setattr(module, name, value)
