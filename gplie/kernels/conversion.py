"""From GPyTorch's kernels to their state-space twins."""

from __future__ import annotations

from copy import deepcopy

import gpytorch
from gpytorch import kernels as stock

from .base import AdditiveKernel, ProductKernel, StateSpaceKernel, check_tolerance
from .constant import ConstantKernel
from .cosine import CosineKernel
from .matern import MaternKernel
from .periodic import PeriodicKernel
from .rbf import RBFKernel
from .scale import ScaleKernel

# Exact types only: a subclass may compute something else.
_TWINS = {
    stock.AdditiveKernel: AdditiveKernel,
    stock.ConstantKernel: ConstantKernel,
    stock.CosineKernel: CosineKernel,
    stock.MaternKernel: MaternKernel,
    stock.PeriodicKernel: PeriodicKernel,
    stock.ProductKernel: ProductKernel,
    stock.RBFKernel: RBFKernel,
    stock.ScaleKernel: ScaleKernel,
}


def convert(kernel: gpytorch.kernels.Kernel, tolerance: float | None = None) -> StateSpaceKernel:
    """A copy of a GPyTorch kernel tree made of gplie's kernels. One of gplie's is returned as it is.

    The copy keeps the values, priors, constraints, `active_dims` and the names in the state dict.
    `tolerance` is given to the Periodic and RBF kernels that are converted.
    """
    if isinstance(kernel, StateSpaceKernel):
        return kernel
    if not isinstance(kernel, stock.Kernel):
        raise TypeError(f"Expected a GPyTorch kernel, got {kernel!r}.")
    copy = deepcopy(kernel)
    _adopt(copy, "kernel", tolerance)
    return copy


def _adopt(kernel: gpytorch.kernels.Kernel, path: str, tolerance: float | None) -> None:
    """Changes classes in place. Twins have the same attributes, so nothing that a user attached is lost."""
    if isinstance(kernel, StateSpaceKernel):
        return
    if type(kernel) not in _TWINS:
        raise ValueError(
            f"{path} is a {type(kernel).__name__}, which has no state-space form in gplie. These convert: "
            f"{', '.join(kind.__name__ for kind in _TWINS)}."
        )
    if kernel.ard_num_dims not in (None, 1):
        raise ValueError(
            f"{path} is a {type(kernel).__name__} over {kernel.ard_num_dims} input dimensions. Only a kernel "
            "over one has a state-space form: keep GPyTorch's, or pick the time column with active_dims=[i]."
        )
    if isinstance(kernel, stock.ScaleKernel):
        _adopt(kernel.base_kernel, f"{path}.base_kernel", tolerance)
    for i, part in enumerate(getattr(kernel, "kernels", ())):
        _adopt(part, f"{path}.kernels[{i}]", tolerance)
    kernel.__class__ = _TWINS[type(kernel)]
    if tolerance is not None and isinstance(kernel, PeriodicKernel | RBFKernel):
        kernel.tolerance = check_tolerance(tolerance)
