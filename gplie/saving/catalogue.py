"""The only classes and functions that a file can name, and the arguments that build each again."""

from __future__ import annotations

import inspect
from typing import Any

import gpytorch
import torch
from gpytorch.utils.transforms import inv_sigmoid, inv_softplus

from .. import groups, kernels, likelihoods
from ..groups import Group, Product
from ..kernels import AdditiveKernel, ProductKernel
from ..models import Dispersion, Intensity, Jumps

FUNCTIONS = {
    "exp": torch.exp,
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "inverse sigmoid": inv_sigmoid,
    "softplus": torch.nn.functional.softplus,
    "inverse softplus": inv_softplus,
}
# Arguments that are kept under another name.
_ATTRIBUTES = {
    "transform": "_transform",
    "inv_transform": "_inv_transform",
    "batch_shape": "_batch_shape",
    "scale_tril": "_unbroadcasted_scale_tril",
}
_UNIFORM_ATTRIBUTES = {"a": "low", "b": "high"}
# These only start a value that is saved anyway, or say again what another argument does.
_REDUNDANT = {"self", "initial_value", "validate_args", "covariance_matrix", "precision_matrix"}


def classes() -> dict[str, type]:
    packages: tuple[Any, ...] = (groups, kernels, likelihoods, gpytorch.constraints, gpytorch.priors)
    public = {name: getattr(package, name) for package in packages for name in package.__all__}
    found = {
        name: kind
        for name, kind in public.items()
        # The LKJ priors are for matrices, which no kernel or likelihood here learns.
        if inspect.isclass(kind) and issubclass(kind, Group | torch.nn.Module) and not name.startswith("LKJ")
    }
    return found | {
        "Dispersion": Dispersion,
        "Intensity": Intensity,
        "Jumps": Jumps,
        "Softplus": torch.nn.Softplus,
    }


def arguments(thing: Any) -> tuple[list[Any], dict[str, Any]]:
    """Positional and named arguments for the constructor. Priors and constraints are attached afterwards."""
    if isinstance(thing, Product | AdditiveKernel | ProductKernel):
        return list(thing.groups if isinstance(thing, Product) else thing.kernels), {}
    if isinstance(thing, Intensity):
        return [thing.times, thing.log_levels], {}
    declared = inspect.signature(type(thing)).parameters.values()
    names = [each.name for each in declared if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if isinstance(thing, gpytorch.kernels.Kernel):
        names += ["batch_shape", "active_dims"] + ["ard_num_dims"] * bool(thing.ard_num_dims)
        names += ["origin", "initial_variance"] * hasattr(thing, "origin")
    elif any(each.kind == each.VAR_KEYWORD for each in declared) and hasattr(thing, "batch_shape"):
        names += ["batch_shape"] + ["covariance", "deg_free"] * isinstance(
            thing, likelihoods.ResidualLikelihood
        )
    renamed = _ATTRIBUTES | (_UNIFORM_ATTRIBUTES if isinstance(thing, gpytorch.priors.UniformPrior) else {})
    return [], {
        name: getattr(thing, renamed[name] if hasattr(thing, renamed.get(name, "")) else name)
        for name in names
        if name not in _REDUNDANT and not name.endswith(("_prior", "_constraint"))
    }


def prior_target(name: str, closure: Any) -> str | None:
    """The attribute that a prior is on, or None if the user's own function picks its value."""
    function = getattr(closure, "func", closure)
    if not str(getattr(function, "__module__", "")).startswith(("gpytorch.", "gplie.")):
        return None
    given = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    return given.get("param", name.removesuffix("_prior"))
