"""Laws of elements and of paths on a group, as torch distributions."""

from .autoregressive import LieAutoregressive
from .heat_kernel import HeatKernel
from .process import LieProcess
from .wrapped_normal import WrappedNormal

__all__ = ["HeatKernel", "LieAutoregressive", "LieProcess", "WrappedNormal"]
