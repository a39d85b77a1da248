"""The linear kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..statespace import StateSpace, constant
from . import formulas
from .base import Formula, StateSpaceKernel


class LinearKernel(StateSpaceKernel, gpytorch.kernels.LinearKernel):
    """k(s, t) = `variance` · s t: a line through zero. On a group it is an unknown steady velocity."""

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        variance = self.variance.double()
        line = constant(variance[..., 0, 0]).integrated(0.0)
        if start is None:
            return line
        state = torch.stack([start, torch.ones_like(start)], -1).unsqueeze(-1)
        return replace(line, initial=variance * state * state.mT)

    def formula(self) -> Formula:
        return partial(formulas.linear, self.variance)

    def _set_variance(self, value: Any) -> None:
        self._assign("variance", value)
