"""The linear operators and the prediction strategy that keep GPyTorch's `ExactGP` exact and O(N + M)."""

from .base import MarkovOperator
from .gaussian import evaluate, is_linear
from .lazy import LazyKernelOperator
from .posterior import PosteriorOperator
from .prior import PriorOperator
from .strategy import PredictionStrategy

__all__ = [
    "LazyKernelOperator",
    "MarkovOperator",
    "PosteriorOperator",
    "PredictionStrategy",
    "PriorOperator",
    "evaluate",
    "is_linear",
]
