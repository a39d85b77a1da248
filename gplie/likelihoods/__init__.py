"""Laws of observations given the path, each with its Gaussian site."""

from .base import LieLikelihood, PoseLikelihood, Site
from .wrapped_gaussian import WrappedGaussianLikelihood

__all__ = ["LieLikelihood", "PoseLikelihood", "Site", "WrappedGaussianLikelihood"]
