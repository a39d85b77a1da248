"""A model's prior and hyperparameters, for people to read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .hyperparameters import hyperparameters


@dataclass(frozen=True)
class Summary:
    """`values` maps each hyperparameter's name to its array. Lengthscales are seconds; the rest are variances."""

    prior: str
    values: dict[str, np.ndarray]

    @classmethod
    def of(cls, model: Any) -> Summary:
        values = {each.name: each.value.detach().cpu().numpy().squeeze() for each in hyperparameters(model)}
        return cls(f"{describe(model.covar_module)} on {model.prior_group}", values)

    def __repr__(self) -> str:
        rows = (f"{name}: {np.array2string(value, precision=3)}" for name, value in self.values.items())
        return "\n".join([self.prior, *rows])


def describe(kernel: Any) -> str:
    """A kernel tree in one line."""
    name = type(kernel).__name__.removesuffix("Kernel")
    parts = [kernel.base_kernel] if hasattr(kernel, "base_kernel") else getattr(kernel, "kernels", [])
    inside = [*map(describe, parts), *([f"nu={kernel.nu}"] if hasattr(kernel, "nu") else [])]
    return f"{name}({', '.join(inside)})"
