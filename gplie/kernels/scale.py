"""A kernel with a learned variance."""

from __future__ import annotations

from functools import partial
from typing import Any

import gpytorch
from torch import Tensor

from ..statespace import StateSpace
from . import formulas
from .base import Formula, StateSpaceKernel, are_plain, require_state_space, require_terms
from .terms import Term


class ScaleKernel(StateSpaceKernel, gpytorch.kernels.ScaleKernel):
    """`outputscale` times a kernel, with the arguments and parameters of GPyTorch's."""

    def __init__(self, base_kernel: StateSpaceKernel, *args: Any, **kwargs: Any) -> None:
        super().__init__(require_state_space(base_kernel), *args, **kwargs)

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return require_state_space(self.base_kernel).state_space(start).scaled(self.outputscale.double())

    def formula(self) -> Formula | None:
        inner = self.base_kernel.formula()
        return None if inner is None else partial(formulas.scaled, self.outputscale[..., None, None], inner)

    def _terms(self, columns: list[int]) -> list[Term]:
        terms = require_terms(self.base_kernel)._terms(columns)
        if are_plain(terms):
            return [Term(terms[0].column, (self,))]
        return [term.scaled(self.outputscale[..., None, None]) for term in terms]

    def _set_outputscale(self, value: Any) -> None:
        self._assign("outputscale", value)
