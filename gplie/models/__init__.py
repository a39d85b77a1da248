"""The GPyTorch face of the Lie model."""

from .batching import pad
from .lie_gp import LieGP
from .posterior import LiePosterior

__all__ = ["LieGP", "LiePosterior", "pad"]
