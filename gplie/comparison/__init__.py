"""Euclidean and Lie priors, scored on held-out data and by their evidence."""

from .profile import evidence_profile
from .scores import differences, ties
from .table import by_series, compare

__all__ = ["by_series", "compare", "differences", "evidence_profile", "ties"]
