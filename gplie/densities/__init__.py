"""Densities on groups, on plain tensors."""

from .wrapped import wrapped_log_density

__all__ = ["wrapped_log_density"]
