"""Gauss-Newton inference on a group, on plain float64 tensors with exactly one batch axis.

A reference path ḡ is kept on knots, and the true path is ḡₖ Exp(δₖ). To first order (δ, kernel states)
is a linear-Gaussian chain. Smoothing it moves the reference, and at the fixed point its log-likelihood is
the Laplace evidence.
"""

from .layout import Splits, doubtful_gaps, lay_out
from .linearise import Linearisation, Problem, Reference
from .loop import ConvergenceError, converge
from .observations import Observations, Sensor
from .posterior import PathPosterior
from .prior import Prior
from .solver import Solver
from .stream import Stream

__all__ = [
    "ConvergenceError",
    "Linearisation",
    "Observations",
    "PathPosterior",
    "Prior",
    "Problem",
    "Reference",
    "Sensor",
    "Solver",
    "Splits",
    "Stream",
    "converge",
    "doubtful_gaps",
    "lay_out",
]
