"""Solves one set of observations again and again as the hyperparameters change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from .chunks import log_evidence
from .layout import Splits, angular_spread, lay_out
from .linearise import Linearisation, Problem, Reference
from .loop import ConvergenceError, converge
from .observations import Observations, Sensor
from .prior import Prior, turn

# Knots are laid again when the prior's reach over the longest step has changed by this factor.
_OUTGROWN = 2.0
_NEGLIGIBLE_TURN = 0.05
# A path is not started from again if its evidence was this much, for each reading, below the best.
_SETBACK = 0.02

T = TypeVar("T")


class Solver:
    """Starts each solve from the last one's path and knots, so that an optimiser sees a smooth evidence."""

    def __init__(
        self, data: Observations, splits: Splits = Splits.LOST_GAPS, hold_knots: bool = False
    ) -> None:
        self.data, self.splits, self.hold_knots = data, splits, hold_knots
        self.reference: Reference | None = None
        self._reach: Tensor | None = None
        self._best: Tensor | None = None

    def solve(self, prior: Prior, sensors: Sequence[Sensor]) -> Linearisation:
        def search(start: Reference) -> tuple[Linearisation, Reference]:
            solution = converge(Problem.build(prior, sensors, start.knots), start)
            return solution, solution.reference

        result, self.reference = self._from_best_start(prior, sensors, search)
        return result

    def log_evidence(self, prior: Prior, sensors: Sequence[Sensor]) -> Tensor:
        evidence, found = self._from_best_start(prior, sensors, partial(log_evidence, prior, sensors))
        best = evidence.detach()
        if self._best is not None and self.reference is not None and found.knots is self.reference.knots:
            # A line search's wild trial can wind the path wrongly, and the next trial must not start from that.
            is_sound = (best > self._best - _SETBACK * (1 + self.data.count))[:, None, None]
            paths = (
                torch.where(is_sound, new, old)
                for new, old in zip(found[1:], self.reference[1:], strict=True)
            )
            found, best = Reference(found.knots, *paths), best.maximum(self._best)
        self.reference, self._best = found, best
        return evidence

    def _from_best_start(
        self, prior: Prior, sensors: Sequence[Sensor], search: Callable[[Reference], T]
    ) -> T:
        if self.reference is not None and (self.hold_knots or not self._is_outgrown(prior)):
            try:
                return search(self.reference)
            except ConvergenceError:
                if self.hold_knots:
                    raise
        self._reach = self._measure_reach(prior)
        start = lay_out(prior, sensors, self.data, self.splits)
        try:
            return search(start)
        except ConvergenceError:
            cautious = lay_out(prior, sensors, self.data, Splits.LOST)
            if cautious.knots.is_split.sum() <= start.knots.is_split.sum():
                raise
            return search(cautious)

    def _is_outgrown(self, prior: Prior) -> bool:
        if self._reach is None or not any(prior.group.angular):
            return False
        ratio = self._measure_reach(prior) / self._reach
        return bool(((ratio > _OUTGROWN) | (ratio < 1 / _OUTGROWN)).any())

    @torch.no_grad()
    def _measure_reach(self, prior: Prior) -> Tensor:
        longest = self.data.knots.steps.amax(1, keepdim=True)
        reach = angular_spread(prior, longest) + turn(prior.group, prior.mean_velocity)[:, None] * longest
        return reach.clamp(min=_NEGLIGIBLE_TURN)
