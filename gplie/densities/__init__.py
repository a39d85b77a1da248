"""Laws of one element of a group: the wrapped normal and the heat kernel."""

from .base import GroupDistribution
from .displacement import NoisyDisplacement
from .heat_kernel import HeatKernel
from .wrapped import wrapped_log_density
from .wrapped_normal import WrappedNormal

__all__ = ["GroupDistribution", "HeatKernel", "NoisyDisplacement", "WrappedNormal", "wrapped_log_density"]
