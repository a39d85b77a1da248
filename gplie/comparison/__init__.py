"""Euclidean and Lie priors, scored on held-out data."""

from .scores import differences, ties
from .table import compare

__all__ = ["compare", "differences", "ties"]
