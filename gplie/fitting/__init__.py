"""Starting values, optimising, and choosing a prior."""

from .fit import fit
from .refine import train

__all__ = ["fit", "train"]
