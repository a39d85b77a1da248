"""Gauss-Newton inference on a group, on plain float64 tensors with exactly one batch axis.

A `Problem` holds a `Process`, some `Sensor`s and knots. A reference path ḡ is kept on the knots, and the true path
is ḡₖ Exp(δₖ). To first order the `State`, which is δ and the process's own states, is a linear-Gaussian chain.
Smoothing it moves the reference, and the fixed point is the `Solution`, whose log-likelihood is the Laplace evidence.
"""

from .frame import Frame
from .layout import Splits, doubtful_gaps, lay_out
from .problem import Problem
from .process import Process
from .search import ConvergenceError
from .sensor import Sensor
from .sites import BodyState, PoseNoise, Site
from .solution import Solution
from .solver import WarmSolver, solve
from .state import State
from .stream import Stream
from .timeline import Timeline

__all__ = [
    "BodyState",
    "ConvergenceError",
    "Frame",
    "PoseNoise",
    "Problem",
    "Process",
    "Sensor",
    "Site",
    "Solution",
    "Splits",
    "State",
    "Stream",
    "Timeline",
    "WarmSolver",
    "doubtful_gaps",
    "lay_out",
    "solve",
]
