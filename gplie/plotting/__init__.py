"""Pictures of trajectories, fits and priors. Each function returns its matplotlib axes."""

from .comparison import plot_comparison
from .evidence import plot_evidence
from .fits import plot_batch, plot_fit
from .paths import plot_path
from .priors import plot_prior_samples
from .series import plot_series

__all__ = [
    "plot_batch",
    "plot_comparison",
    "plot_evidence",
    "plot_fit",
    "plot_path",
    "plot_prior_samples",
    "plot_series",
]
