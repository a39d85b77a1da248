"""Training objectives."""

from .exact import ExactMarginalLogLikelihood
from .leave_one_out import LeaveOneOutPseudoLikelihood
from .lie import LieMarginalLogLikelihood

__all__ = ["ExactMarginalLogLikelihood", "LeaveOneOutPseudoLikelihood", "LieMarginalLogLikelihood"]
