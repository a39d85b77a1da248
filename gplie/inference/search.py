"""The search for the most probable path: smooth, move the reference, and repeat.

While each step is under half the one before, Newton's method is closing in, and all are taken whole. A series
for which that fails goes on under guard: its moves are kept only if they lower the objective.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from . import traced
from .acceleration import LimitedBfgs, Secant
from .geometry import turn
from .indexing import take
from .linearise import Linearisation, Reference
from .passes import Passes, passes_over
from .problem import Problem

# Converged means that no pose is further from the mode than this many of its standard deviations.
_TOLERANCE = 2e-5
# The chain is the same after a turn this small, so a step that does not shrink then is the filter's rounding.
# Curvature that moves also feels any step of more than this many standard deviations.
_UNFELT_TURN, _UNFELT_STEP = 1e-5, 3e-4
# Poses with no noise have deviations so small that rounding can reach this many.
_MOST_ROUNDING = 30.0
_FASTEST_RATE, _CLOSING_IN = 0.01, 0.5
_PLAIN_PASSES, _MOST_PASSES = 40, 3000
# The passes after which the guarded search takes to quasi-Newton steps. Curvature that moves needs many plain ones.
_SECANT_PASSES, _SECANT_PASSES_IF_LOCAL = 8, 100
_LONGEST_TURN = 1.0
# Under a stiff prior a good step first raises the objective, and the next ones mend that. So several make a move.
_PASSES_A_MOVE = 4
# The objective lets each pose slip by this part of its standard deviation, and so is sure to that squared.
_SLACK = 0.01
_LEAST_TRUST = 1e-4


class ConvergenceError(RuntimeError):
    """Gauss-Newton found no most probable path for the series at the flat indices `members`."""

    def __init__(self, what: str, members: Iterable[int], batch: int) -> None:
        self.what, self.members = what, tuple(map(int, members))
        super().__init__(what, self.members, batch)
        self._which = f" of series {', '.join(map(str, self.members[:10]))}" if batch > 1 else ""

    def __str__(self) -> str:
        return (
            f"The search for the most probable path{self._which} {self.what}. The kernel or the noise is far "
            "from what the data show, or the data have outliers. gplie.fit finds starting values from the data."
        )


def search(problem: Problem, start: Reference) -> Passes:
    """The passes, with their reference at the mode. Each series gets the answer that it would alone."""
    passes = passes_over(problem, start)
    sizes = passes.run()
    last, is_going = np.zeros(len(sizes)), np.ones(len(sizes), dtype=bool)
    is_open = ~_has_converged(problem, sizes, last)
    for _ in range(min(_PLAIN_PASSES, _MOST_PASSES)):
        is_going &= (
            is_open & (sizes[:, 1] <= _LONGEST_TURN) & ~((last > 0) & ~(sizes[:, 0] < _CLOSING_IN * last))
        )
        if not is_going.any():
            break
        last = np.where(is_going, sizes[:, 0], last)
        sizes = passes.run(is_going)
        is_open &= ~(is_going & _has_converged(problem, sizes, last))
    if is_open.any():
        with torch.no_grad():
            found = _guarded(problem, start, passes.reference, is_open)
        passes.place(found)
        passes.run()
    return passes


def _has_converged(problem: Problem, sizes: np.ndarray, last: np.ndarray) -> np.ndarray:
    """From the sizes of a pass's step, and of the one before it or zero."""
    size, _, bend = sizes.T
    # The posterior takes this step too. What is left after it shrinks as this step did from the last.
    rate = np.maximum(np.divide(size, last, out=np.ones_like(size), where=last > size), _FASTEST_RATE)
    largest = _UNFELT_STEP if problem.has_moving_curvature else _MOST_ROUNDING
    return (size * rate < _TOLERANCE) | (
        (last > 0) & (rate > _CLOSING_IN) & (size < largest) & (bend < _UNFELT_TURN)
    )


@dataclass
class _Descent:
    """The series that a guarded search is working on. Each tensor has a row for each."""

    passes: Passes
    members: np.ndarray
    is_open: np.ndarray
    #: The size of the last step, or zero.
    last: np.ndarray
    #: The last reference that was kept, its objective, and the slack that it was measured with.
    kept: Reference
    objective: Tensor
    slack: Tensor
    #: The part of each proposed move that is taken.
    trust: Tensor
    history: Secant | LimitedBfgs | None = None

    def select(self, index: np.ndarray) -> _Descent:
        rows = torch.as_tensor(index, device=self.trust.device)
        passes = passes_over(self.passes.problem.select(rows), self.passes.reference.select(rows))
        return _Descent(
            passes,
            self.members[index],
            self.is_open[index],
            self.last[index],
            self.kept.select(rows),
            self.objective[rows],
            self.slack[rows],
            self.trust[rows],
            self.history and self.history.select(rows),
        )

    def review(self) -> None:
        """Keeps the reference if it has lowered the objective. Otherwise goes back, to try a shorter move."""
        problem, reference = self.passes.problem, self.passes.reference
        objective = Linearisation(problem, reference).objective(self.slack)
        doubt = _SLACK**2 * problem.timeline.count + 1e-12 * self.objective.abs()
        is_worse = ~(objective <= self.objective + doubt) & torch.as_tensor(
            self.is_open, device=objective.device
        )
        self.kept = self.kept.where(is_worse, reference)
        self.objective = torch.where(is_worse, self.objective, objective.fmin(self.objective))
        self.trust = torch.where(is_worse, self.trust / 4, 2 * self.trust).clamp(max=1.0)
        self.history = self.history and self.history.forget(is_worse)
        self.last = self.last * ~is_worse.cpu().numpy()
        self.passes.place(self.kept)

    def step(self, is_secant: bool) -> None:
        passes, problem, history = self.passes, self.passes.problem, self.history
        last_real, change = problem.knots.last_real, passes.change()
        floor = traced.ROUNDING * passes.reference.poses.abs().amax((1, 2), keepdim=True) + 1e-300
        deviations = passes.deviations(problem.searched) + floor
        is_real = last_real == torch.arange(last_real.shape[1], device=last_real.device)
        step = (change / deviations * is_real.unsqueeze(-1)).nan_to_num(0.0, 0.0, 0.0)
        if isinstance(history, Secant) and not is_secant:
            history = LimitedBfgs(history.step, history.step * history.length.unsqueeze(-1))
        # Curvature that moves slows the search here and there. Otherwise the slow modes span the path.
        history = history.next(step) if history else Secant.after(step, problem.has_moving_curvature)
        # Padding follows the last real knot, so that it changes nothing.
        if isinstance(history, Secant):
            length = take(history.length, last_real) if problem.has_moving_curvature else history.length
        else:
            change, length = take(history.move * deviations, last_real), step.new_ones(1, 1)
        turns = turn(problem.frame.own, problem.state.pose(change)).amax(1, keepdim=True)
        length = length.minimum(_LONGEST_TURN / turns) * (self.trust * step.new_tensor(self.is_open))[:, None]
        passes.place(passes.moved(change, length.unsqueeze(-1)))
        if isinstance(history, Secant):
            self.history = history._replace(length=length)
        else:
            self.history = history._replace(move=history.move * length.unsqueeze(-1))


def _guarded(problem: Problem, start: Reference, reached: Reference, is_open: np.ndarray) -> Reference:
    """The modes of the open series, from where their plain steps `reached`, unless the start was better."""
    batch, found = len(is_open), _whole(problem, reached)
    members, start = np.arange(batch), _whole(problem, start)
    if problem.is_separable and not is_open.all():
        members = members[is_open]
        rows = torch.as_tensor(members, device=start.poses.device)
        problem, start, reached = problem.select(rows), start.select(rows), found.select(rows)
    first = Linearisation(problem, start)
    slack = (
        _SLACK * first.deviations(problem.state.dim).amin(1) + 1e-13 * start.poses.abs().amax((1, 2))[:, None]
    )
    objective, passes = (
        first.objective(slack).nan_to_num(torch.inf),
        passes_over(problem, _whole(problem, reached)),
    )
    del first
    descent = _Descent(
        passes,
        members,
        is_open[members],
        np.zeros(len(members)),
        start,
        objective,
        slack,
        torch.ones_like(objective),
    )
    secant_passes = _SECANT_PASSES_IF_LOCAL if problem.has_moving_curvature else _SECANT_PASSES
    for done in range(_MOST_PASSES):
        if done % _PASSES_A_MOVE == 0:
            descent.review()
            if (is_lost := (descent.trust < _LEAST_TRUST).cpu().numpy()).any():
                raise ConvergenceError("diverged", descent.members[is_lost], batch)
        sizes = descent.passes.run()
        descent.is_open &= ~_has_converged(problem, sizes, descent.last)
        descent.last = sizes[:, 0]
        if descent.is_open.any():
            descent.step(is_secant=done < secant_passes)
        if not descent.is_open.any() or (problem.is_separable and descent.is_open.mean() <= 0.5):
            rows = torch.as_tensor(descent.members, device=objective.device)
            for whole, part in zip(found, descent.passes.reference, strict=True):
                if whole is not None and part is not None:
                    whole[rows] = part
            if not descent.is_open.any():
                return found
            descent = descent.select(np.flatnonzero(descent.is_open))
    raise ConvergenceError(
        f"did not converge in {_MOST_PASSES} passes", descent.members[descent.is_open], batch
    )


def _whole(problem: Problem, reference: Reference) -> Reference:
    """A copy, with states if and only if the search moves them."""
    poses, states = reference
    if not problem.reads_states:
        return Reference(poses.clone())
    return Reference(
        poses.clone(),
        poses.new_zeros(*poses.shape[:2], problem.searched) if states is None else states.clone(),
    )
