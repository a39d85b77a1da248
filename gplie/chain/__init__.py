"""The linear-Gaussian chain. It knows nothing of groups or of GPyTorch.

    sₖ = Fₖ sₖ₋₁ + bₖ + N(0, Qₖ)        zₖ = Hₖ sₖ + N(0, Rₖ)

The state before step 0 is zero, so b₀ and Q₀ are the first state's mean and covariance.
"""

from ..compiled.prefix import prefix_scan
from .coupled import CoupledSteps
from .engine import Chain, sample_deviations
from .model import DenseSteps, SignedSites, Sites, Smoothed, Start, Steps
from .recurrence import recur, spread

__all__ = [
    "Chain",
    "CoupledSteps",
    "DenseSteps",
    "SignedSites",
    "Sites",
    "Smoothed",
    "Start",
    "Steps",
    "prefix_scan",
    "recur",
    "sample_deviations",
    "spread",
]
