"""GPyTorch's wrappers become gplie's subclasses of themselves when they are built around gplie's kernels.

Left as they are, they would predict by dense matrices and conjugate gradients. Only those objects change, and no
class or function of GPyTorch's does.
"""

from __future__ import annotations

from gpytorch import kernels as stock
from gpytorch.models import ExactGP
from torch.nn import Module, ModuleList
from torch.nn.modules.module import register_module_module_registration_hook

from ..operators.gaussian import LIKELIHOODS
from .base import StateSpaceKernel
from .conversion import TWINS

# The attribute that holds a wrapper's parts, and how many of those must be gplie's.
_WRAPPERS = {
    (stock.ScaleKernel, "base_kernel"): all,
    (stock.AdditiveKernel, "kernels"): all,
    (stock.ProductKernel, "kernels"): any,
    (stock.MultitaskKernel, "data_covar_module"): all,
    (stock.LCMKernel, "covar_module_list"): all,
}


def adopt(owner: Module, name: str, part: Module | None) -> None:
    """Called by torch as any module is given a part."""
    if enough := _WRAPPERS.get((type(owner), name)):
        parts = part if isinstance(part, ModuleList) else [part]
        if len(parts) and enough(isinstance(each, StateSpaceKernel) for each in parts):
            owner.__class__ = TWINS[type(owner)]
            vars(owner)["is_adopted"] = True
    elif isinstance(owner, ExactGP) and part is not None:
        likelihood = part if name == "likelihood" else getattr(owner, "likelihood", None)
        modules = (*owner.modules(), *part.modules())
        if type(likelihood) in LIKELIHOODS and any(isinstance(each, StateSpaceKernel) for each in modules):
            likelihood.__class__ = LIKELIHOODS[type(likelihood)]


register_module_module_registration_hook(adopt)
