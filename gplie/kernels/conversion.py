"""From GPyTorch's kernels to their state-space twins."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy

from gpytorch import kernels as stock

from .base import AdditiveKernel, ProductKernel, StateSpaceKernel, check_tolerance
from .constant import ConstantKernel
from .cosine import CosineKernel
from .linear import LinearKernel
from .matern import MaternKernel
from .multitask import IndexKernel, LCMKernel, MultitaskKernel
from .periodic import PeriodicKernel
from .rbf import RBFKernel
from .scale import ScaleKernel
from .spectral_mixture import SpectralMixtureKernel

#: Exact types only: a subclass may compute something else.
TWINS = {
    getattr(stock, twin.__name__): twin
    for twin in (
        AdditiveKernel,
        ConstantKernel,
        CosineKernel,
        IndexKernel,
        LCMKernel,
        LinearKernel,
        MaternKernel,
        MultitaskKernel,
        PeriodicKernel,
        ProductKernel,
        RBFKernel,
        ScaleKernel,
        SpectralMixtureKernel,
    )
}


def convert(kernel: stock.Kernel, tolerance: float | None = None) -> StateSpaceKernel:
    """A copy of a GPyTorch kernel tree made of gplie's kernels. One of gplie's is returned as it is.

    The copy keeps the values, priors, constraints, `active_dims` and the names in the state dict. In a product,
    time is the column of the first factor that reads only one, and factors over other columns stay as they are.
    `tolerance` is given to the series kernels that are converted.
    """
    if isinstance(kernel, StateSpaceKernel) and not kernel.has_adopted_part():
        return kernel
    if not isinstance(kernel, stock.Kernel):
        raise TypeError(f"Expected a GPyTorch kernel, got {kernel!r}.")
    copy = deepcopy(kernel)
    _convert(copy, "kernel", tolerance)
    return copy


def _convert(kernel: stock.Kernel, path: str, tolerance: float | None) -> None:
    """Changes classes in place. Twins have the same attributes, so nothing that a user attached is lost."""
    is_ours = isinstance(kernel, StateSpaceKernel | IndexKernel)
    if not is_ours and type(kernel) not in TWINS:
        raise ValueError(
            f"{path} is a {type(kernel).__name__}, which has no state-space form in gplie. These convert: "
            f"{', '.join(kind.__name__ for kind in TWINS)}."
        )
    if kernel.ard_num_dims not in (None, 1):
        raise ValueError(
            f"{path} is a {type(kernel).__name__} over {kernel.ard_num_dims} input dimensions. Only a kernel "
            "over one has a state-space form: keep GPyTorch's, or pick the time column with active_dims=[i]."
        )
    for name, part in _parts_in_time(kernel):
        _convert(part, f"{path}.{name}", tolerance)
    vars(kernel).pop("is_adopted", None)
    if not is_ours:
        kernel.__class__ = TWINS[type(kernel)]
        if tolerance is not None and hasattr(kernel, "tolerance"):
            kernel.tolerance = check_tolerance(tolerance)


def _parts_in_time(kernel: stock.Kernel) -> Iterator[tuple[str, stock.Kernel]]:
    for name in ("base_kernel", "data_covar_module"):
        if hasattr(kernel, name):
            yield name, getattr(kernel, name)
    for name in ("kernels", "covar_module_list"):
        parts = list(getattr(kernel, name, ()))
        time = _time_of(parts) if isinstance(kernel, stock.ProductKernel) else None
        for i, part in enumerate(parts):
            columns = _columns(part)
            if time is None or columns is None or time in columns:
                yield f"{name}[{i}]", part


def _time_of(factors: list[stock.Kernel]) -> int | None:
    """A factor that is already gplie's comes first."""
    for factor in sorted(factors, key=lambda factor: not isinstance(factor, StateSpaceKernel)):
        columns = _columns(factor)
        if (
            columns
            and len(columns) == 1
            and not any(isinstance(m, stock.IndexKernel) for m in factor.modules())
        ):
            return min(columns)
    return None


def _columns(kernel: stock.Kernel) -> set[int] | None:
    """The columns that `active_dims` pick anywhere in the kernel. None is all."""
    if kernel.active_dims is not None:
        return set(kernel.active_dims.flatten().tolist())
    parts = [kernel.base_kernel] if hasattr(kernel, "base_kernel") else getattr(kernel, "kernels", ())
    each = [_columns(part) for part in parts]
    return {column for own in each for column in own or ()} if each and all(each) else None
