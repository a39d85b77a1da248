"""The Matérn kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..statespace import StateSpace, matern
from .base import StateSpaceKernel


class MaternKernel(StateSpaceKernel):
    """GPyTorch's Matérn kernel, for any half-integer `nu`. Its paths have nu − ½ derivatives."""

    has_lengthscale = True

    def __init__(self, nu: float = 2.5, **kwargs: Any) -> None:
        if not (nu > 0 and nu % 1 == 0.5):
            raise ValueError(
                f"Only a half-integer order has a state-space form: use nu=0.5, 1.5, 2.5, …, not {nu}."
            )
        super().__init__(**kwargs)
        self.nu = nu

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return matern(round(self.nu + 0.5), self.lengthscale[..., 0, 0].double())
