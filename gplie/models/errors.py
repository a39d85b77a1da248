"""Standard errors of a model's hyperparameters, from the curvature of its evidence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from ..compiled.algebra import symmetric
from ..inference import ConvergenceError, Problem, WarmSolver
from .coordinates import Coordinates, is_logarithmic
from .hyperparameters import Hyperparameter, series_shape

_NUDGE = 1e-3
# A value that the evidence does not feel gets this precision, and so a large error in place of an infinite one.
_LEAST_PRECISION = 1e-4
# Each entry costs a solve. A parameter with more, such as a network's weights, is taken as known and gets no error.
_MOST_ENTRIES = 200


def log_errors(parameters: Sequence[Hyperparameter], problem: Callable[[], Problem]) -> dict[str, np.ndarray]:
    """Each entry's error over its size, or NaN. `problem` poses the model at the parameters' present values.

    Those that are learned vary together. One that is fixed gets the error it would have if it alone were learned.
    """
    errors = {each.name: np.full(each.raw.numel(), np.nan) for each in parameters}
    small = [
        each for each in parameters if each.raw.numel() <= _MOST_ENTRIES * series_shape(each.module).numel()
    ]
    if not small:
        return errors
    (coordinates, problems), solver = Coordinates.by_series(small), WarmSolver(hold_knots=True)
    is_learned = (
        coordinates.join([torch.full_like(each.raw, each.raw.requires_grad) for each in small])[0] > 0
    )

    def loss() -> Tensor:
        posed = problem()
        return -solver.log_evidence(posed).view(posed.sensors[0].batch).sum_to_size(problems).flatten()

    with torch.inference_mode(False), torch.enable_grad(), suppress(ConvergenceError), _lent(small):
        point = coordinates.read()
        nudges = _NUDGE * torch.eye(point.shape[1], dtype=point.dtype, device=point.device)
        slope = coordinates.differentiate(loss, point)[1]
        hessian = (
            torch.stack([coordinates.differentiate(loss, point + own)[1] - slope for own in nudges], 1)
            / _NUDGE
        )
        is_together = (is_learned[:, None] & is_learned) | (nudges > 0)
        values, vectors = torch.linalg.eigh(symmetric(hessian).nan_to_num(0.0, 0.0, 0.0) * is_together)
        deviations = (vectors.square() / (values.abs() + _LEAST_PRECISION).unsqueeze(1)).sum(-1).sqrt()
        coordinates.write(point)
        for each, own in zip(small, coordinates.split(deviations), strict=True):
            errors[each.name] = (
                (own * _slope(each) / each.value.abs().clamp(min=1e-300)).numpy(force=True).ravel()
            )
    return errors


def _slope(parameter: Hyperparameter) -> Tensor:
    """How fast the value changes with its coordinate."""
    value = parameter.value
    if is_logarithmic(parameter):
        return value - parameter.constraint.lower_bound
    return torch.autograd.grad(value.sum(), parameter.raw)[0].abs()


@contextmanager
def _lent(parameters: Sequence[Hyperparameter]) -> Iterator[None]:
    """For a while the parameters are float64 copies that require gradients. They come back bit for bit."""
    kept = [(each.raw.data, each.raw.requires_grad) for each in parameters]
    try:
        for each in parameters:
            each.raw.data = each.raw.data.to(torch.float64, copy=True)
            each.raw.requires_grad_()
        yield
    finally:
        for each, (data, requires_grad) in zip(parameters, kept, strict=True):
            each.raw.data = data
            each.raw.requires_grad_(requires_grad)
