"""Laws of observations given the path, each with its Gaussian site."""

from .base import LieLikelihood, PoseLikelihood, Site
from .carried import DirectionLikelihood, PointLikelihood
from .contaminated import ContaminatedLikelihood
from .known_covariance import KnownCovarianceLikelihood
from .poisson import PoissonLikelihood
from .student_t import StudentTLikelihood
from .velocity import GyroscopeLikelihood, VelocityLikelihood
from .von_mises import VonMisesLikelihood
from .wrapped_gaussian import WrappedGaussianLikelihood

__all__ = [
    "ContaminatedLikelihood",
    "DirectionLikelihood",
    "GyroscopeLikelihood",
    "KnownCovarianceLikelihood",
    "LieLikelihood",
    "PointLikelihood",
    "PoissonLikelihood",
    "PoseLikelihood",
    "Site",
    "StudentTLikelihood",
    "VelocityLikelihood",
    "VonMisesLikelihood",
    "WrappedGaussianLikelihood",
]
