"""The Matérn kernel."""

from __future__ import annotations

from functools import partial
from typing import Any

import gpytorch
from torch import Tensor

from ..statespace import StateSpace, matern
from . import formulas
from .base import Formula, StateSpaceKernel

# Beyond this, the derivatives that make up the state are too nearly dependent for float64.
_HIGHEST_ORDER = 20.5


class MaternKernel(StateSpaceKernel, gpytorch.kernels.MaternKernel):
    """GPyTorch's Matérn kernel, for a half-integer `nu`. Its paths have nu − ½ derivatives."""

    def __init__(self, nu: float = 2.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # GPyTorch's constructor would refuse the higher orders.
        self.nu = nu
        self._count_states()

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return matern(self._count_states(), self.lengthscale[..., 0, 0].double())

    def formula(self) -> Formula:
        return partial(formulas.matern, self._count_states(), self.lengthscale)

    def _count_states(self) -> int:
        if not (0 < self.nu <= _HIGHEST_ORDER and self.nu % 1 == 0.5):
            raise ValueError(
                "Only a half-integer order has a state-space form: use nu=0.5, 1.5, 2.5, …, "
                f"{_HIGHEST_ORDER}, or an RBFKernel for smoother paths, not nu={self.nu}."
            )
        return round(self.nu + 0.5)
