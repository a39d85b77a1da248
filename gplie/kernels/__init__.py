"""GPyTorch kernels over time that are linear SDEs."""

from .base import AdditiveKernel, StateSpaceKernel
from .brownian import BrownianKernel
from .integrated import IntegratedKernel
from .matern import MaternKernel
from .scale import ScaleKernel

__all__ = [
    "AdditiveKernel",
    "BrownianKernel",
    "IntegratedKernel",
    "MaternKernel",
    "ScaleKernel",
    "StateSpaceKernel",
]
