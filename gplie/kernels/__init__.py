"""GPyTorch kernels over time that are linear SDEs."""

from . import adoption  # noqa: F401
from .base import AdditiveKernel, ProductKernel, StateSpaceKernel
from .brownian import BrownianKernel
from .constant import ConstantKernel
from .conversion import convert
from .cosine import CosineKernel
from .integrated import IntegratedKernel
from .linear import LinearKernel
from .matern import MaternKernel
from .multitask import IndexKernel, LCMKernel, MultitaskKernel
from .oscillator import OscillatorKernel
from .periodic import PeriodicKernel
from .rbf import RBFKernel
from .readouts import derivative_posterior, term_posterior
from .scale import ScaleKernel
from .spectral_mixture import SpectralMixtureKernel

__all__ = [
    "AdditiveKernel",
    "BrownianKernel",
    "ConstantKernel",
    "CosineKernel",
    "IndexKernel",
    "IntegratedKernel",
    "LCMKernel",
    "LinearKernel",
    "MaternKernel",
    "MultitaskKernel",
    "OscillatorKernel",
    "PeriodicKernel",
    "ProductKernel",
    "RBFKernel",
    "ScaleKernel",
    "SpectralMixtureKernel",
    "StateSpaceKernel",
    "convert",
    "derivative_posterior",
    "term_posterior",
]
