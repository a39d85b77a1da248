"""A fixed-lag smoother: the newest readings, behind a Gaussian that sums up all older ones."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..chain import Start
from .indexing import positions, take
from .layout import Splits
from .linearise import Linearisation
from .observations import Observations, Sensor
from .posterior import PathPosterior
from .prior import Prior
from .solver import Solver

#: Readings stay open to being linearised again until this many have followed them.
LAG = 32


class Stream:
    """Carries on from a solution with one sensor of poses. Its cost does not depend on the length of the past."""

    _prior: Prior
    _posterior: PathPosterior | None
    _added: int

    def __init__(self, solution: Linearisation, sensor: Sensor) -> None:
        self._sensor = sensor
        self._slide(solution)

    def accepts(self, times: Tensor) -> bool:
        """Whether times (B, M) are all within the window or after it."""
        return bool((times >= self._times[0][:, :1]).all())

    def append(self, times: Tensor, values: Tensor) -> None:
        """Adds readings (B, M, width). They are solved for when asked about, or when the window is full."""
        self._times.append(times)
        self._values.append(values)
        self._posterior = None
        self._added += times.shape[1]
        if self._added >= LAG:
            self._slide(self._solve()[0])

    def posterior(self) -> PathPosterior:
        if self._posterior is None:
            self._posterior = PathPosterior(*self._solve())
        return self._posterior

    def _solve(self) -> tuple[Linearisation, Tensor]:
        """The window's solution, and its typical step."""
        sensors = [self._sensor._replace(values=torch.cat(self._values, 1))]
        data = Observations.merge(self._prior.group, [torch.cat(self._times, 1)], sensors, None)
        return Solver(data, Splits.LOST).solve(self._prior, sensors), data.typical_step

    def _slide(self, solution: Linearisation) -> None:
        """Opens a new window at the reading that is LAG before each series' last."""
        knots, prior = solution.problem.knots, solution.problem.prior
        seen = (knots.sensor >= 0).cumsum(1)
        ranks = (seen[:, -1:] - LAG).clamp(min=1) + positions(seen.new_empty(len(seen), LAG + 1))
        index = torch.searchsorted(seen, torch.minimum(ranks, seen[:, -1:]))
        values = take(solution.problem.sensors[0].values, index)
        members = torch.arange(len(index), device=index.device)
        start = Start(*(part.unsqueeze(1) for part in solution.chain.filtered_at(members, index[:, 0])))
        self._prior = replace(prior, opening=(take(solution.poses, index[:, :1]), start))
        self._times = [take(knots.times, index)]
        self._values = [values.masked_fill((ranks > seen[:, -1:]).unsqueeze(-1), torch.nan)]
        self._posterior = None
        self._added = 0
