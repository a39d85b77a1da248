"""Laws of elements and of paths on a group, as torch distributions."""

from ..densities import HeatKernel, WrappedNormal
from .autoregressive import LieAutoregressive
from .process import LieProcess

__all__ = ["HeatKernel", "LieAutoregressive", "LieProcess", "WrappedNormal"]
