"""Training objectives."""

from .exact import ExactMarginalLogLikelihood
from .leave_one_out import LeaveOneOutPseudoLikelihood
from .lie import LieMarginalLogLikelihood
from .markov import MarkovELBO

__all__ = [
    "ExactMarginalLogLikelihood",
    "LeaveOneOutPseudoLikelihood",
    "LieMarginalLogLikelihood",
    "MarkovELBO",
]
