"""A Gauss-Newton pass as one traced function. Steps and sites are formed as it goes, so they take no memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from ..chain import CoupledSteps, Sites, Smoothed, Start, sweep
from ..chain.model import Filtered
from ..compiled.algebra import block, diagonal_matrix, where
from ..compiled.launch import Buffer
from ..compiled.matrix import Matrix
from ..compiled.packed import Packed, PackedBuffer
from ..compiled.trace import Scalar, Variable, loop, when
from ..groups import Group
from ..groups.formulas import Vector, dot, scale
from .geometry import bending, unwound
from .linearise import step_formula
from .problem import Grid, Past
from .sites import PoseSite

# A change this far below the coordinates, in units of the tolerance of a search, is their rounding.
ROUNDING = 2e-10


class Path(NamedTuple):
    """The reference poses, what the filter finds about them, and the smoothed states."""

    poses: Any
    mean: Any
    covariance: Packed
    states: Any


class PoseReadings(NamedTuple):
    """One sensor of poses, with a row for each knot."""

    formula: PoseSite
    readings: Any
    covariance: Any
    parameters: Any
    readout: Any


class Readings(NamedTuple):
    """Sensors of poses, and which of them (as a real number) has a reading at each knot."""

    owner: Any
    sensors: tuple[PoseReadings, ...]


def shifted(buffers: Any, steps: Any) -> Any:
    """The same tree of buffers, from a later step on."""
    if isinstance(buffers, Buffer):
        return buffers.shifted(steps)
    if isinstance(buffers, tuple):
        return getattr(type(buffers), "_make", tuple)([shifted(part, steps) for part in buffers])
    return buffers


def move_formula(group: Group, pose: Vector, change: Vector, length: Any) -> Vector:
    kept_in = unwound(group)
    return kept_in.normalize_formula(kept_in.retract_formula(pose, scale(length, change)))


def move(count: Any, group: Group, path: Path) -> None:
    """Takes the step that the last pass found."""
    for k in loop(0, count):
        path.poses.write(k, move_formula(group, path.poses.read(k), path.states.read(k)[: group.dim], 1.0))


def smooth(
    count: Any, group: Group, grid: Grid, past: Past | None, observed: Readings | Sites, path: Path
) -> tuple[Scalar, list[Scalar]]:
    """Filters and smooths about the path. Gives the innovations' squared distance, and `measure`'s largest."""
    steps: Any = _PathSteps(group, grid, past, path.poses)
    covariance = PackedBuffer(path.covariance)
    sites = observed if isinstance(observed, Sites) else _PoseSites(observed, path, steps.size).fields()
    totals, unused = Matrix.empty(1, 3), _Virtual(lambda *_: None)
    history = Filtered(path.mean, covariance, unused, unused, unused)
    sweep.filter_steps(count, steps, sites, past and Start(past.mean, past.covariance), [totals], history)
    largest = [Variable(0.0) for _ in range(3)]

    def keep(k: Scalar, states: Matrix) -> None:
        path.states[k] = states
        variances = [covariance.entry(k, axis, axis) for axis in range(group.dim)]
        found = measure(group, path.poses.read(k), path.states.read(k)[: group.dim], variances)
        for most, value in zip(largest, found[0], strict=True):
            most.set(_larger(most.get(), value))

    sweep.smooth_means(count, steps, path.mean, covariance, _Virtual(keep, path.states.__getitem__))
    return totals.item(), [most.get() for most in largest]


def spread(count: Scalar, group: Group, grid: Grid, path: Path, result: Buffer) -> None:
    """The smoothed covariances of δ, after `smooth`. That of the whole state is held for one knot at a time."""
    steps: Any = _PathSteps(group, grid, None, path.poses)
    unused = _Virtual(lambda *_: None)
    latest = Matrix.empty(steps.size, steps.size)

    def keep(k: Scalar, covariance: Matrix) -> None:
        latest[...], result[k] = covariance, covariance[..., : group.dim, : group.dim]

    smoothed = Smoothed(_Virtual(keep, lambda _: latest), unused, unused)
    sweep.smooth_covariances(count, steps, PackedBuffer(path.covariance), smoothed)


def measure(group: Group, pose: Vector, change: Vector, variances: Vector) -> tuple[Vector]:
    """The sizes of a change of one pose: in standard deviations, as a turn, and on the axes where Exp bends."""
    floor = ROUNDING * reduce(_larger, (entry.abs() for entry in pose))
    scaled = (entry.abs() / (own.abs().sqrt() + floor) for entry, own in zip(change, variances, strict=True))
    return ([reduce(_larger, scaled), norm(change, group.angular), norm(change, bending(group))],)


def norm(tangent: Vector, is_counted: tuple[bool, ...]) -> Any:
    part = [entry for entry, counts in zip(tangent, is_counted, strict=True) if counts]
    return dot(part, part).sqrt() if part else 0.0


def _larger(a: Any, b: Any) -> Any:
    """A NaN wins, so that it is never overlooked."""
    return where((b > a) | b.isnan(), b, a) if not isinstance(b, float) else a


@dataclass
class _Virtual:
    """Stands for a buffer whose reads and writes go to these functions."""

    write: Any = None
    read: Any = None

    def __setitem__(self, k: Any, value: Matrix) -> None:
        self.write(k, value)

    def __getitem__(self, k: Any) -> Any:
        return self.read(k)


class _PathSteps:
    """`CoupledSteps` whose matrices come from the reference's poses."""

    def __init__(self, group: Group, grid: Any, past: Any, poses: Buffer) -> None:
        self.group, self.grid, self.poses = unwound(group), grid, poses
        self.before = (past.pose if past else poses).read(0)
        self.size = CoupledSteps(None, None, *grid).size

    def reader(self, length: Any, gradients: None) -> _PathSteps:
        return self

    def at(self, k: Scalar) -> tuple[Any, Any, Any]:
        pairs = zip(self.poses.read(where(k > 0, k - 1, 0)), self.before, strict=True)
        earlier, grid = [where(k > 0, *pair) for pair in pairs], self.grid
        found = step_formula(self.group)(earlier, self.poses.read(k), grid.restart.read(k))
        carry, mix, offset = (Matrix.of(entries, self.group.dim) for entries in found)
        return (
            CoupledSteps({k: carry}, {k: mix}, {k: offset + grid.drift[k]}, *grid[1:])
            .reader(None, None)
            .at(k)
        )


class _PoseSites:
    """`Sites` whose matrices come from the reference's poses."""

    def __init__(self, readings: Readings, path: Path, size: int) -> None:
        self.readings, self.path, dim = readings, path, readings.sensors[0].covariance.shape[0]
        columns = size if any(own.readout is not None for own in readings.sensors) else dim
        self.site = Sites(Matrix.empty(dim, columns), Matrix.empty(dim, 1), Matrix.empty(dim, dim))

    def fields(self) -> Sites:
        """The design is read first, so that is when all three are worked out."""
        value, noise = (_Virtual(None, lambda _, part=part: part) for part in self.site[1:])
        return Sites(_Virtual(None, self._fill), value, noise)

    def _fill(self, k: Scalar) -> Matrix:
        (design, value, noise), owner = self.site, self.readings.owner[k].item()
        dim = noise.shape[0]
        value[...] = float("nan")
        for index, own in enumerate(self.readings.sensors):
            with when((owner > index - 0.5) & (owner < index + 0.5)):
                layers = range(1, design.shape[1] // dim)
                weights = [
                    Matrix.zeros(dim, 1) if own.readout is None else own.readout[0][..., :, j : j + 1]
                    for j in layers
                ]
                law = [] if own.parameters is None else [own.covariance.read(k), own.parameters.read(k)]
                if law and own.readout is not None:
                    rows = block([list(map(diagonal_matrix, weights))])
                    law.append((rows @ self.path.states[k][..., dim:, :]).entries())
                found = own.formula(self.path.poses.read(k), own.readings.read(k), *law)
                design[...] = block([[Matrix.of(found[0], dim), *map(diagonal_matrix, weights)]])
                value[...] = Matrix.of(found[1], dim)
                noise[...] = Matrix.of(found[3], dim) if law else own.covariance[k]
        return design
