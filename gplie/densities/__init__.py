"""Densities on groups, on plain tensors."""

from .heat import has_heat_kernel, heat_log_density, sample_heat
from .wrapped import wrapped_log_density

__all__ = ["has_heat_kernel", "heat_log_density", "sample_heat", "wrapped_log_density"]
