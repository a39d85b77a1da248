"""Laws of observations given the path, each with its Gaussian site."""

from ..inference import BodyState, Site
from .base import LieLikelihood
from .contaminated import ContaminatedLikelihood
from .known_covariance import KnownCovarianceLikelihood
from .landmarks import DirectionLikelihood, PointLikelihood, RangeLikelihood
from .poisson import PoissonLikelihood
from .pose import PoseLikelihood
from .residual import ResidualLikelihood
from .student_t import StudentTLikelihood
from .velocity import GyroscopeLikelihood, VelocityLikelihood
from .von_mises import VonMisesLikelihood
from .wrapped_gaussian import WrappedGaussianLikelihood

__all__ = [
    "BodyState",
    "ContaminatedLikelihood",
    "DirectionLikelihood",
    "GyroscopeLikelihood",
    "KnownCovarianceLikelihood",
    "LieLikelihood",
    "PointLikelihood",
    "PoissonLikelihood",
    "PoseLikelihood",
    "RangeLikelihood",
    "ResidualLikelihood",
    "Site",
    "StudentTLikelihood",
    "VelocityLikelihood",
    "VonMisesLikelihood",
    "WrappedGaussianLikelihood",
]
