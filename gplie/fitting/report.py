"""What a fit leaves on its model for `summary`, as plain values."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..models.coordinates import is_logarithmic
from ..models.hyperparameters import hyperparameters
from .draft import Draft
from .sketch import Sketch

# Like axes count as sharing a value if their logarithms are found to be this close.
_SHARED = 0.15


def outlier_rows(is_out: Tensor) -> list[Any]:
    """The rows marked in (*batch, N), in lists nested like the batch."""
    if is_out.ndim == 1:
        return is_out.nonzero()[:, 0].tolist()
    return [outlier_rows(part) for part in is_out]


def estimates(sketch: Sketch, draft: Draft) -> dict[str, dict[str, list[Any]]]:
    """For each positive hyperparameter: its value, its logarithm's standard error, and whether it is shared."""
    coordinates, prior = sketch.coordinates, sketch.hyperprior
    names = {id(each.raw): each.name for each in hyperparameters(draft.modules())}
    errors = sketch.covariance.diagonal(dim1=1, dim2=2).sqrt()
    # A value against a bound, or on an axis at rest, was not set by the data.
    errors = errors.masked_fill(coordinates.read() < prior.lower + 1e-3, 0.0)
    is_shared = errors < 0 if sketch.spread is None else sketch.spread < _SHARED
    parts = zip(coordinates.parameters, coordinates.split(errors), coordinates.split(is_shared), strict=True)
    return {
        names[id(each.raw)]: {
            "value": each.value.flatten().tolist(),
            "log_error": [error or None for error in own.flatten().tolist()],
            "is_shared": shared.flatten().tolist(),
        }
        for each, own, shared in parts
        if id(each.raw) in names and is_logarithmic(each)
    }
