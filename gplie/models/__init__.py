"""The GPyTorch face of the Lie model."""

from .batching import pad
from .dispersion import Dispersion
from .intensity import Intensity
from .jumps import Jumps
from .lie_gp import LieGP
from .markov_gp import MarkovGP
from .posterior import LiePosterior

__all__ = ["Dispersion", "Intensity", "Jumps", "LieGP", "LiePosterior", "MarkovGP", "pad"]
