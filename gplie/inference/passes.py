"""Gauss-Newton passes over one problem: as one compiled program on the CPU, and as a scan of tensors elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import settings
from ..chain import Sites, Start
from ..compiled.launch import Program, launch
from ..compiled.memory import allocate
from ..compiled.packed import Packed
from ..compiled.pointwise import Formula, evaluate
from ..compiled.trace import Scalar, when
from ..groups import Group
from . import traced
from .linearise import Linearisation, Reference, blocks_of, observe
from .problem import Grid, Past, Problem
from .sensor import Sensor
from .sites import PoseSite
from .traced import Path, PoseReadings, Readings

# What a pass does with each series.
_SKIP, _STAY, _MOVE = 0.0, 1.0, 2.0


def passes_over(problem: Problem, start: Reference) -> Passes:
    is_compiled = settings.sweeps(start.poses.device) and blocks_of(problem).count == 1
    return (CompiledPasses if is_compiled else Passes)(problem, start)


class Passes:
    """Holds a reference, and after each pass the smoothed states (B, K, n) about it."""

    means: Tensor

    def __init__(self, problem: Problem, start: Reference) -> None:
        self.problem, self.reference = problem, start
        # A pass may turn out to be the last, whose chain then serves the evidence too.
        self.keeps_graph = (
            torch.is_grad_enabled() and problem.is_separable and not problem.has_moving_curvature
        )
        self.linearisation: Linearisation | None = None

    def place(self, reference: Reference) -> None:
        self.reference = reference

    def run(self, moving: np.ndarray | None = None) -> np.ndarray:
        """Smooths about the reference, after the `moving` series (B,) have taken the last pass's whole step.

        Gives `traced.measure`'s largest values (B, 3). On a device, that is the only wait.
        """
        if moving is not None:
            self._step(moving)
        self.linearisation = None
        with torch.set_grad_enabled(self.keeps_graph):
            self.linearisation = Linearisation(self.problem, self.reference)
        with torch.no_grad():
            self.means, state = self.linearisation.means(), self.problem.state
            arguments = self.reference.poses, state.pose(self.means), self.deviations(state.dim).square()
            (sizes,) = evaluate(_bound(traced.measure, self.problem.frame.own), *arguments)
            return np.array(self._with_states(sizes.amax(1)).tolist())

    def deviations(self, count: int) -> Tensor:
        """The filter's standard deviations (B, K, count) of the leading states."""
        assert self.linearisation is not None
        return self.linearisation.deviations(count)

    def filtered_at(self, members: Tensor, knots: Tensor) -> Start:
        """The states (Q, n, 1 or n) at flat indices, given the readings up to them."""
        assert self.linearisation is not None
        return self.linearisation.filtered_at(members, knots)

    def pose_covariances(self) -> Tensor | None:
        """The smoothed ones (B, K, dim, dim) of δ, if they can be had for less than those of the whole state."""
        return None

    def change(self) -> Tensor:
        """The step (B, K, searched) that the last pass proposes."""
        change, states = self.means[..., : self.problem.searched], self.reference.states
        return change - states if self.problem.reads_states and states is not None else change

    @torch.no_grad()
    def moved(self, change: Tensor, length: Tensor) -> Reference:
        """The reference after `length` (B, K or 1, 1) times a change."""
        (poses, states), state = self.reference, self.problem.state
        formula = _bound(_move_formula, self.problem.frame.own)
        (poses,) = evaluate(formula, poses, state.pose(change), length)
        if self.problem.reads_states:
            states = state.without_pose(change * length) + (0.0 if states is None else states)
        return Reference(poses, states)

    def _step(self, moving: np.ndarray) -> None:
        self.place(self.moved(self.change(), self.means.new_tensor(moving)[:, None, None]))

    def _with_states(self, sizes: Tensor) -> Tensor:
        """Where sites depend on more than the pose, the search also waits for the rest."""
        if self.problem.reads_states:
            state, scale = self.problem.state, self.deviations(self.problem.searched)
            scale = scale + traced.ROUNDING * self.means.abs().amax(1, keepdim=True) + 1e-300
            sizes[:, 0] = sizes[:, 0].maximum(state.without_pose(self.change() / scale).abs().amax((1, 2)))
        return sizes


class CompiledPasses(Passes):
    """The program is tied to its buffers once. A likelihood that is not compiled fills a buffer of sites."""

    def __init__(self, problem: Problem, start: Reference) -> None:
        self.problem, self.linearisation = problem, None
        batch, length, _ = start.poses.shape
        self._path = empty_path(batch, length, problem.frame.own, problem.state.size)
        self.means, self.reference = self._path.states[..., 0], Reference(self._path.poses[:, :, 0])
        self.place(start)
        self._control = np.zeros((batch, 1, 1, 4))
        self._sites: Sites | None = None

    def place(self, reference: Reference) -> None:
        self.reference = Reference(self.reference.poses.copy_(reference.poses), reference.states)
        if self.problem.is_separable and self.problem.reads_states:
            # The program finds the reference's wander where it will write its own result.
            self.means.zero_() if reference.states is None else self.means.copy_(reference.states)

    def run(self, moving: np.ndarray | None = None) -> np.ndarray:
        control = self._control[:, 0, 0]
        if self.problem.is_separable and not self.problem.reads_states:
            control[:, 0] = _STAY if moving is None else _MOVE * moving
            self._program()
            return control[:, 1:].copy()
        with torch.no_grad():
            if moving is not None:
                self._step(moving)
            if not self.problem.is_separable:
                self._refill(observe(self.problem, self.reference)[0])
            control[:, 0] = _STAY
            self._program()
            return self._with_states(torch.tensor(control[:, 1:], device="cpu")).numpy()

    def deviations(self, count: int) -> Tensor:
        return self._path.covariance.diagonal(count).abs().sqrt_()

    def filtered_at(self, members: Tensor, knots: Tensor) -> Start:
        return Start(self._path.mean[members, knots], self._path.covariance.at(members, knots))

    def pose_covariances(self) -> Tensor:
        (batch, length, _), group = self.means.shape, self.problem.frame.own
        result = allocate(batch, length, group.dim, group.dim)
        launch(traced.spread, batch, length, group, self.problem.grid, self._path, result)
        return result

    def _refill(self, sites: Sites) -> None:
        if self._sites is None:
            self._sites = Sites(*(field.clone(memory_format=torch.contiguous_format) for field in sites))
        else:
            for buffer, field in zip(self._sites, sites, strict=True):
                buffer.copy_(field)

    @cached_property
    def _program(self) -> Program:
        problem = self.problem
        observed = self._sites or readings_of(problem, problem.on_knots, problem.owner.double())
        arguments = problem.frame.own, problem.grid, _as_buffers(problem.past), observed, self._path
        return Program(_one_pass, *self.means.shape[:2], *arguments, torch.from_numpy(self._control))


def empty_path(batch: int, length: int, group: Group, size: int) -> Path:
    poses, mean, folds, states = (
        allocate(batch, length, *shape)
        for shape in ((1, group.width), (size, 1), Packed.shape_for(size), (size, 1))
    )
    return Path(poses, mean, Packed(folds), states)


def readings_of(problem: Problem, sensors: tuple[Sensor, ...], owner: Tensor) -> Readings:
    """The problem's sensors of poses as a program takes them, given with a row for each knot."""
    parts = []
    for sensor, readout in zip(sensors, problem.process.readouts, strict=True):
        noise = sensor.noise
        assert noise is not None
        parameters = None if noise.parameters is None else noise.parameters.unsqueeze(2)
        rest = noise.covariance, parameters, None if readout is None else readout.unsqueeze(1)
        parts.append(PoseReadings(PoseSite(problem.frame, noise.tails), sensor.readings.unsqueeze(2), *rest))
    return Readings(owner[..., None, None], tuple(parts))


def _as_buffers(past: Past | None) -> Past | None:
    return past and past._replace(pose=past.pose.unsqueeze(2))


def _one_pass(
    count: Scalar, group: Group, grid: Grid, past: Past | None, observed: Any, path: Path, control: Any
) -> None:
    order = control[0].item()
    with when(order > _STAY):
        traced.move(count, group, path)
    with when(order > _SKIP):
        control.write(0, [order, *traced.smooth(count, group, grid, past, observed, path)[1]])


@cache
def _bound(formula: Callable[..., Any], group: Group) -> Formula:
    def bound(*arguments: Any) -> Any:
        return formula(group, *arguments)

    return bound


def _move_formula(group: Group, pose: Any, change: Any, length: Any) -> tuple[Any]:
    return (traced.move_formula(group, pose, change, length[0]),)
