"""Continuous-time Gaussian-process priors on Lie groups."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import comparison, distributions, fitting, io, kernels, likelihoods, mlls, models, nn, settings  # noqa: F401
    from .comparison import compare  # noqa: F401
    from .fitting.fit import fit  # noqa: F401
    from .groups import S3, SE2, SE3, SO3, Circle, Euclidean, Group, Product, Sim3, Torus  # noqa: F401
    from .models import pad  # noqa: F401
    from .saving import load, save  # noqa: F401

__version__ = "0.2.0"

# Names load on first use, so that the command line can print its help without importing torch.
_MODULES = (
    "comparison",
    "distributions",
    "fitting",
    "io",
    "kernels",
    "likelihoods",
    "mlls",
    "models",
    "nn",
    "settings",
    "testing",
)
_HOMES = {
    **dict.fromkeys(
        ("S3", "SE2", "SE3", "SO3", "Circle", "Euclidean", "Group", "Product", "Sim3", "Torus"), "groups"
    ),
    "compare": "comparison",
    "fit": "fitting",
    "load": "saving",
    "pad": "models",
    "save": "saving",
}
__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    if name in _HOMES:
        globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
