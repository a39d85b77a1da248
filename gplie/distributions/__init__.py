"""Laws of elements and of paths on a group, as torch distributions."""

from .wrapped_normal import WrappedNormal

__all__ = ["WrappedNormal"]
