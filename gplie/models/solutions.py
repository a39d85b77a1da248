"""What a model has solved, kept for as long as its hyperparameters stay as they were."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..inference import (
    ConvergenceError,
    Linearisation,
    PathPosterior,
    Problem,
    Solver,
    Splits,
    Stream,
)
from ..likelihoods import PoseLikelihood
from .series import Series

if TYPE_CHECKING:
    from .lie_gp import LieGP

_LARGEST_COMPARED_TENSOR = 4096


class Solutions:
    """The posterior of the whole series, and that of a window on its newest poses."""

    def __init__(self) -> None:
        self._fingerprint: list[Any] | None = None
        self._whole: tuple[Linearisation, PathPosterior] | None = None
        self._stream: Stream | None = None

    def posterior(self, model: LieGP, seconds: Tensor) -> PathPosterior:
        """One that can answer for these times, with a graph if gradients are on."""
        needs_graph = torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())
        with torch.inference_mode(False), torch.no_grad():
            self._drop_stale(model)
            if self._whole is None:
                stream = self._stream
                if stream and not needs_graph and seconds.numel() and stream.accepts(seconds.min()):
                    return stream.posterior()
                solution = solve_model(model)
                self._whole = solution, PathPosterior(solution, model.observations.typical_step)
        solution, posterior = self._whole
        if not needs_graph:
            return posterior
        (prior, sensors, _), (knots, poses, velocities) = model.assemble(), solution.reference
        linearisation = Linearisation(Problem.build(prior, sensors, knots), poses, velocities)
        return PathPosterior(linearisation, posterior.typical_step)

    def open_stream(self, model: LieGP) -> None:
        if self._stream is not None:
            return
        self._drop_stale(model)
        sensors = model.assemble()[1]
        is_plain = len(sensors) == 1 and isinstance(model.likelihood, PoseLikelihood)
        if not is_plain or sensors[0].arguments[0].shape[1] > 1:
            raise ValueError("update needs a model with one sensor, of poses that all have the same noise.")
        self._stream = Stream(self._whole[0] if self._whole else solve_model(model), sensors[0])

    def append(self, row: Series) -> None:
        """Takes in a pose (B, 1, width). One that is too late for the window closes it."""
        stream, self._stream, self._whole = self._stream, None, None
        if stream and stream.accepts(row.times):
            # If the window cannot be solved, the next query meets the same failure on the whole series.
            with suppress(ConvergenceError):
                stream.append(*row)
                self._stream = stream

    def _drop_stale(self, model: LieGP) -> None:
        fingerprint = [_fingerprint(tensor) for tensor in (*model.parameters(), *model.buffers())]
        if fingerprint != self._fingerprint:
            self._fingerprint, self._whole, self._stream = fingerprint, None, None


@torch.no_grad()
def solve_model(model: LieGP, splits: Splits = Splits.LOST) -> Linearisation:
    """From a cold start, so that the result depends on the data and the hyperparameters alone."""
    prior, sensors, data = model.assemble()
    return Solver(data, splits).solve(prior, sensors)


def _fingerprint(tensor: Tensor) -> Any:
    """Changes when the tensor does. Reading a large one would cost more than the query."""
    if tensor.numel() <= _LARGEST_COMPARED_TENSOR:
        return tensor.shape, tensor.numpy(force=True).tobytes()
    return tensor.data_ptr(), tensor._version, float(tensor.detach().sum()) if tensor.requires_grad else None
