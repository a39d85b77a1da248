"""GPyTorch kernels over time that are linear SDEs."""

from .base import AdditiveKernel, ProductKernel, StateSpaceKernel
from .brownian import BrownianKernel
from .constant import ConstantKernel
from .conversion import convert
from .cosine import CosineKernel
from .integrated import IntegratedKernel
from .matern import MaternKernel
from .oscillator import OscillatorKernel
from .periodic import PeriodicKernel
from .rbf import RBFKernel
from .scale import ScaleKernel

__all__ = [
    "AdditiveKernel",
    "BrownianKernel",
    "ConstantKernel",
    "CosineKernel",
    "IntegratedKernel",
    "MaternKernel",
    "OscillatorKernel",
    "PeriodicKernel",
    "ProductKernel",
    "RBFKernel",
    "ScaleKernel",
    "StateSpaceKernel",
    "convert",
]
