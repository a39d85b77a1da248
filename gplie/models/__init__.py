"""The GPyTorch face of the Lie model."""

from .batching import pad
from .intensity import Intensity
from .lie_gp import LieGP
from .markov_gp import MarkovGP
from .posterior import LiePosterior

__all__ = ["Intensity", "LieGP", "LiePosterior", "MarkovGP", "pad"]
