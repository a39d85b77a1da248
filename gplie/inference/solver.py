"""Solves a problem from a cold start, or one timeline again and again as the hyperparameters change."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .chunks import log_evidence
from .layout import Splits, lay_out, reach
from .linearise import Reference
from .placement import place
from .problem import Problem
from .search import ConvergenceError, search
from .solution import Solution
from .timeline import Knots

# Knots are laid again when the prior's reach over the longest step has changed by this factor.
_OUTGROWN = 2.0
_NEGLIGIBLE_TURN = 0.05
# A path is not started from again if its evidence was this much, for each reading, below the best.
_SETBACK = 0.02

T = TypeVar("T")


def solve(problem: Problem, splits: Splits = Splits.LOST) -> Solution:
    """From a cold start, so that the result depends on the data and the hyperparameters alone."""
    return _from_cold(problem, splits, lambda laid, start: Solution(search(laid, start)))


def _from_cold(problem: Problem, splits: Splits, work: Callable[[Problem, Reference], T]) -> T:
    def attempt(knots: Knots, start: Reference) -> T:
        laid = problem.on(knots)
        return work(laid, place(laid, start) if problem.timeline.is_adrift else start)

    knots, start = lay_out(problem, splits)
    try:
        return attempt(knots, start)
    except ConvergenceError:
        cautious = lay_out(problem, Splits.LOST)
        if cautious[0].is_split.sum() <= knots.is_split.sum():
            raise
        return attempt(*cautious)


class WarmSolver:
    """Starts each solve from the last one's path and knots, so that an optimiser sees a smooth evidence."""

    def __init__(self, hold_knots: bool = False) -> None:
        self.hold_knots = hold_knots
        self.knots: Knots | None = None
        self._reference: Reference
        self._reach: Tensor
        self._best: Tensor

    def log_evidence(self, problem: Problem) -> Tensor:
        if self.knots is not None and self._still_serves(problem):
            try:
                return self._from_last(problem.on(self.knots))
            except ConvergenceError:
                if self.hold_knots:
                    raise
        self.knots, evidence, self._reference = _from_cold(
            problem, Splits.LOST_GAPS, lambda laid, start: (laid.knots, *log_evidence(laid, start))
        )
        self._reach, self._best = _longest_reach(problem), evidence.detach()
        return evidence

    def _from_last(self, problem: Problem) -> Tensor:
        evidence, found = log_evidence(problem, self._reference)
        # A line search's wild trial can wind the path wrongly, and the next trial must not start from that.
        is_sound = evidence.detach() > self._best - _SETBACK * (1 + problem.timeline.count)
        self._reference, self._best = (
            found.where(is_sound, self._reference),
            self._best.maximum(evidence.detach()),
        )
        return evidence

    def _still_serves(self, problem: Problem) -> bool:
        states = self._reference.states
        if states is not None and states.shape[-1] != problem.state.size:
            return False
        if self.hold_knots or not any(problem.frame.own.angular):
            return True
        ratio = _longest_reach(problem) / self._reach
        return not ((ratio > _OUTGROWN) | (ratio < 1 / _OUTGROWN)).any()


@torch.no_grad()
def _longest_reach(problem: Problem) -> Tensor:
    return reach(problem.process, problem.timeline.steps.amax(1, keepdim=True)).clamp(min=_NEGLIGIBLE_TURN)
