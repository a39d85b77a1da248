"""A solved problem: its evidence, and the posterior at any time."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .geometry import unwound
from .indexing import before
from .linearise import Linearisation
from .passes import Passes
from .problem import Problem
from .query import Query, relative_motion
from .segment import Segment


class Solution:
    """The Laplace posterior of B paths. Each result is worked out when it is first asked for."""

    def __init__(self, passes: Passes) -> None:
        self.passes, self.problem, self.reference = passes, passes.problem, passes.reference
        # Not a method, since the segment holds it. A cycle would keep a dropped model's gigabytes alive.
        self.linearisation: Callable[[], Linearisation] = cache(partial(_linearise, passes))

    def with_graph(self, problem: Problem) -> Solution:
        """The same mode, with gradients to the tensors of a problem that has the same values."""
        passes = Passes(problem.on(self.problem.knots), self.reference)
        passes.linearisation = Linearisation(passes.problem, self.reference)
        passes.means = passes.linearisation.means()
        return Solution(passes)

    def log_evidence(self) -> Tensor:
        """The Laplace approximation (B,), given a first pose."""
        has_graph = self.passes.linearisation is not None and self.passes.keeps_graph
        is_fresh = torch.is_grad_enabled() and not has_graph
        return (
            Linearisation(self.problem, self.reference) if is_fresh else self.linearisation()
        ).log_evidence()

    def left_out(self) -> tuple[Tensor, Tensor]:
        """As `Linearisation.left_out`."""
        with torch.no_grad():
            return self.linearisation().left_out()

    @property
    def poses(self) -> Tensor:
        """The most probable ones (B, K, width) at the knots."""
        return self._segment.poses

    def at(self, times: Tensor) -> Query:
        return Query(self._segment, self.problem.timeline, times)

    def relative(self, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and covariance of g(start)⁻¹ g(end) in the user's group, for times (B, M)."""
        ends = (times.split(self._segment.columns_at_once, 1) for times in (start, end))
        pieces = map(partial(relative_motion, self.at, self.problem.frame), *ends)
        mean, covariance = (torch.cat(field, 1) for field in zip(*pieces, strict=True))
        return mean, covariance

    @cached_property
    def _segment(self) -> Segment:
        problem, states, linearisation = self.problem, self.passes.means, self.linearisation
        group, kept_in = problem.frame.own, unwound(problem.frame.own)
        path = kept_in.retract(self.reference.poses, problem.state.pose(states))

        def with_its_graph(find: Callable[[], Any]) -> Callable[[], Any]:
            """Whoever asks first, in whatever mode, the result is kept for all."""
            return torch.inference_mode(False)(torch.set_grad_enabled(states.requires_grad)(find))

        return Segment(
            problem.process,
            problem.times.contiguous(),
            group.exp(path) if group.is_abelian else path,
            states,
            problem.knots.is_split,
            with_its_graph(lambda: kept_in.difference(before(path), path)),
            with_its_graph(lambda: linearisation().smoother()),
            with_its_graph(self.passes.pose_covariances),
        )


def _linearise(passes: Passes) -> Linearisation:
    return passes.linearisation or Linearisation(passes.problem, passes.reference)
