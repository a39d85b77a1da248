"""The learned values of any tree of kernels and likelihoods."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from ..kernels import PeriodicKernel


class Hyperparameter(NamedTuple):
    """A parameter with the module that owns it. `name` has no "raw_" in it."""

    name: str
    module: torch.nn.Module
    raw: torch.nn.Parameter
    constraint: Any

    @property
    def value(self) -> Tensor:
        return self.raw if self.constraint is None else self.constraint.transform(self.raw)

    @property
    def kind(self) -> str:
        """Such as "lengthscale" or "noise"."""
        return self.name.rpartition(".")[2]


def hyperparameters(root: torch.nn.Module) -> Iterator[Hyperparameter]:
    for name, raw in root.named_parameters():
        path, _, own = name.rpartition(".")
        module = root.get_submodule(path)
        yield Hyperparameter(
            name.replace("raw_", ""), module, raw, getattr(module, f"{own}_constraint", None)
        )


def learned(module: torch.nn.Module) -> list[Hyperparameter]:
    return [each for each in hyperparameters(module) if each.raw.requires_grad]


def series_shape(module: Any) -> torch.Size:
    """The batch axes of a module that run over series. A kernel's last one runs over the tangent axes."""
    if hasattr(module, "mean_velocity"):
        return module.mean_velocity.shape[:-1]
    shape = torch.Size(getattr(module, "batch_shape", ()))
    return shape[:-1] if isinstance(module, gpytorch.kernels.Kernel) else shape


def axes_shape(parameter: Hyperparameter) -> torch.Size:
    """Its shape over the series and the tangent axes."""
    module = parameter.module
    return module.batch_shape if isinstance(module, gpytorch.kernels.Kernel) else parameter.raw.shape


def is_duration(parameter: Hyperparameter) -> bool:
    has_no_unit = parameter.kind == "lengthscale" and isinstance(parameter.module, PeriodicKernel)
    return parameter.kind in ("lengthscale", "period_length") and not has_no_unit
