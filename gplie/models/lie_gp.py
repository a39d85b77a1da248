"""The Gaussian process on a Lie group."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from .. import kernels
from ..distributions import WrappedNormal
from ..groups import Group
from ..inference import (
    Linearisation,
    Observations,
    PathPosterior,
    Prior,
    Problem,
    Reference,
    Sensor,
    Solver,
    Splits,
)
from ..likelihoods import LieLikelihood, PoseLikelihood
from ..likelihoods.base import clean_poses
from ..likelihoods.parameters import register_constant
from .clock import Clock, require_precision
from .intensity import Intensity
from .posterior import Arrangement, LiePosterior
from .series import Series, as_tensor, broadcast
from .summary import Summary

_LARGEST_COMPARED_TENSOR = 4096
# A far forecast needs its time only to this part of the way there.
_FORECAST_PRECISION = 0.005


class PriorAt(NamedTuple):
    """What a model in training mode returns: its prior at these times, for the marginal likelihood to score."""

    model: LieGP
    times: Any


class _Solved(NamedTuple):
    fingerprint: list[Any]
    reference: Reference
    posterior: PathPosterior


class LieGP(gpytorch.models.GP):
    """A path g(t) on the likelihood's group with dg = g ∘ (dx + mean_velocity dt), where x is a GP.

    Args:
        times: (..., N), in seconds or `time_unit`, or dates. They may be unsorted and repeated.
        poses: the likelihood's observations (..., N, width). A row with a NaN is missing.
        likelihood: one of `gplie.likelihoods`.
        covar_module: the kernel of x. Its batch shape is () or (..., 1 or dim), ending in the tangent axis.
        mean_velocity: (..., dim) in the body frame. A tensor is fixed; True or a `Parameter` is learned.
        prior_group: `group.decoupled`, for a prior under which translation is independent of rotation.
        initial_path: a first guess (..., N, group.width), for observations that are not poses.
        time_unit: "s", "ms", "us" or "ns": the unit of plain numbers, here and in queries.

    Results have the dtype and device of `poses`. All arithmetic is in float64.
    """

    def __init__(
        self,
        times: Any,
        poses: Any,
        likelihood: LieLikelihood,
        covar_module: gpytorch.kernels.Kernel,
        mean_velocity: Any = None,
        prior_group: Group | None = None,
        initial_path: Any = None,
        time_unit: str | None = None,
    ) -> None:
        super().__init__()
        self.likelihood, self.group = _require_likelihood(likelihood), likelihood.group
        self.covar_module = kernels.convert(covar_module)
        self.prior_group = prior_group or self.group
        if self.prior_group.factors not in (self.group.factors, self.group.decoupled.factors):
            raise ValueError(
                f"prior_group must be {self.group} or {self.group.decoupled}, got {prior_group}."
            )
        if self.prior_group.factors == self.group.factors:
            self.prior_group = self.group
        self.other_likelihoods = torch.nn.ModuleList()
        self.intensity: Intensity | None = None
        poses = as_tensor(poses, "poses")
        register_constant(self, "mean_velocity", mean_velocity, self.group.dim)
        self.register_buffer("_like", poses.new_zeros(0).detach(), persistent=False)
        self._clock = Clock.starting_at(times, time_unit)
        self._series: list[Series] = []
        self._initial_path: Tensor | None = None
        self.to(poses.device, poses.dtype)
        self.set_train_data(times, poses, initial_path)

    def set_train_data(self, times: Any, poses: Any, initial_path: Any = None) -> None:
        """Replaces the first sensor's observations, and keeps the hyperparameters."""
        series = Series.read(
            times, as_tensor(poses, "poses").detach().to(self._like.device), self.likelihood, self._clock
        )
        is_empty = series.values.isnan().any(-1).all(-1)
        if is_empty.any():
            which = (
                f" in series {', '.join(map(str, is_empty.nonzero()[0].tolist()))}" if is_empty.ndim else ""
            )
            raise ValueError(f"There is no valid pose{which}: at least one row must be free of NaN.")
        if initial_path is not None:
            initial_path = self._read_initial_path(initial_path, series)
        everything = [series, *self._series[1:]]
        self._batch_shape(everything, self.covar_module.state_space(), self._site_arguments())
        self._series, self._initial_path = everything, initial_path
        self._clear_cache()

    def add_sensor(self, times: Any, observations: Any, likelihood: LieLikelihood) -> None:
        """Lets another sensor, with its own times, observe the same path. It joins the evidence too."""
        if _require_likelihood(likelihood).group != self.group:
            raise ValueError(f"The sensor is on {likelihood.group}, and the model on {self.group}.")
        values = as_tensor(observations, "observations").detach().to(self._like.device)
        series = Series.read(times, values, likelihood, self._clock)
        broadcast(model=self.batch_shape, sensor=series.times.shape[:-1])
        self.other_likelihoods.append(likelihood.to(self._like))
        self._series.append(series)
        self._clear_cache()

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The first sensor's times, in float64 seconds."""
        return (self._series[0].times + self._clock.origin,)

    @property
    def train_targets(self) -> Tensor:
        return self._series[0].values.to(self._like.dtype)

    @property
    def batch_shape(self) -> torch.Size:
        return self._batch_shape(self._series, self.covar_module.state_space(), self._site_arguments())

    def __call__(self, times: Any, observation_noise: bool = False) -> Any:
        """In training mode, the prior for `LieMarginalLogLikelihood`. Otherwise the differentiable posterior."""
        return PriorAt(self, times) if self.training else self._posterior(times, observation_noise)

    @torch.no_grad()
    def predict(self, times: Any, observation_noise: bool = False) -> LiePosterior:
        """The posterior at any times (..., M), in either mode and with no graph."""
        return self._posterior(times, observation_noise)

    def relative(self, t_from: Any, t_to: Any) -> WrappedNormal:
        """The law of g(t_from)⁻¹ g(t_to). The two ends' errors are correlated, and largely cancel."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.training):
            path, batch = self._path()
            ends = torch.broadcast_tensors(self._read_query(t_from, path), self._read_query(t_to, path))
            arrangement = Arrangement(batch, ends[0].shape or torch.Size([1]))
            mean, covariance = path.relative(self.group, *map(arrangement.flatten, ends))
            results = [arrangement.restore(part).to(self._like.dtype) for part in (mean, covariance)]
            if not ends[0].ndim:
                results = [part.squeeze(len(arrangement.shape) - 1) for part in results]
            return WrappedNormal(self.group, *results)

    def log_evidence(self, times: Any = None, poses: Any = None) -> tuple[Tensor, Tensor]:
        """The log-evidence of all observations given a first pose, and their number, each of the batch's shape.

        `times` and `poses` stand in for the first sensor's own.
        """
        series = self._series
        if poses is not None:
            given = Series.read(
                times, as_tensor(poses, "poses").to(self._like.device), self.likelihood, self._clock
            )
            series = [given, *series[1:]]
        batch, prior, sensors, data = self._assemble(series)
        if data is not self._data:
            solver = Solver(data)
        else:
            solver = self.solver = self.solver or Solver(data)
        evidence = solver.solve(prior, sensors).log_evidence()
        return evidence.view(batch).to(self._like.dtype), data.count.view(batch)

    def assemble(self) -> tuple[Prior, list[Sensor], Observations]:
        """The model as `gplie.inference` takes it: plain float64 tensors with one batch axis."""
        return self._assemble(self._series)[1:]

    def summary(self) -> Summary:
        """The prior and its hyperparameters. Print it to read it."""
        return Summary.of(self)

    def _posterior(self, times: Any, observation_noise: bool) -> LiePosterior:
        noise = None
        if observation_noise:
            if not isinstance(self.likelihood, PoseLikelihood):
                raise ValueError(
                    f"observation_noise needs a sensor of poses, not {type(self.likelihood).__name__}."
                )
            noise = self.likelihood.typical_covariance()
        path, batch = self._path()
        seconds = torch.atleast_1d(self._read_query(times, path))
        if seconds.ndim == len(batch) + 2 and seconds.shape[-1] == 1:
            seconds = seconds.squeeze(-1)
        return LiePosterior(path, self.group, seconds, batch, self._like.dtype, noise)

    def _read_query(self, times: Any, path: PathPosterior) -> Tensor:
        seconds = self._clock.seconds(times).to(self._like.device)
        if not seconds.isfinite().all():
            raise ValueError("The times asked for must be finite, and one is NaN or infinite.")
        if seconds.numel():
            farthest = (seconds.detach() - path.segment.times[0, 0]).abs().max()
            require_precision(
                times,
                self._clock.unit,
                max(float(path.typical_step.min()), _FORECAST_PRECISION * float(farthest)),
            )
        return seconds

    def _path(self) -> tuple[PathPosterior, torch.Size]:
        """The posterior under the present hyperparameters, however the model came by them."""
        fingerprint = [_fingerprint(tensor) for tensor in (*self.parameters(), *self.buffers())]
        if self._solved is None or self._solved.fingerprint != fingerprint:
            with torch.inference_mode(False), torch.no_grad():
                _, prior, sensors, data = self._assemble(self._series)
                solution = Solver(data, Splits.LOST).solve(prior, sensors)
                self._solved = _Solved(
                    fingerprint, solution.reference, PathPosterior(solution, data.typical_step)
                )
        if not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters())):
            return self._solved.posterior, self._batch
        batch, prior, sensors, data = self._assemble(self._series)
        knots, poses, velocities = self._solved.reference
        solution = Linearisation(Problem.build(prior, sensors, knots), poses, velocities)
        return PathPosterior(solution, data.typical_step), batch

    def _assemble(self, series: list[Series]) -> tuple[torch.Size, Prior, list[Sensor], Observations]:
        space, arguments = self.covar_module.state_space(), self._site_arguments()
        batch = self._batch_shape(series, space, arguments)
        flat = [part.flat(batch) for part in series]
        sensors = [
            Sensor(
                likelihood,
                part.values,
                tuple(a.double().expand(*batch, -1, -1, -1).reshape(-1, *a.shape[-3:]) for a in own),
            )
            for likelihood, part, own in zip(self._likelihoods, flat, arguments, strict=True)
        ]
        is_own = series[0] is self._series[0] or series[0].matches(self._series[0])
        data = self._data if is_own and batch == self._batch else None
        if data is None:
            guess = self._initial_path
            if guess is not None:
                guess = guess.expand(*batch, -1, -1).reshape(-1, *guess.shape[-2:])
            with torch.no_grad():
                data = Observations.merge(
                    self.prior_group, [part.times.detach() for part in flat], sensors, guess
                )
            if is_own:
                self._clear_cache()
                self._data, self._batch = data, batch
        prior = Prior.build(self.prior_group, space, self.mean_velocity.double(), batch, data)
        if self.intensity is not None:
            prior = replace(prior, intensity=self.intensity.flat(batch))
        return batch, prior, sensors, data

    def _batch_shape(
        self, series: list[Series], space: Any, arguments: list[tuple[Tensor, ...]]
    ) -> torch.Size:
        axes = space.batch_shape
        if axes and axes[-1] not in (1, self.group.dim):
            raise ValueError(
                f"The kernel's batch shape must end in 1 or {self.group.dim}, the tangent axes of {self.group}; "
                f"got {tuple(axes)}."
            )
        shapes = {"kernel": axes[:-1], "mean_velocity": self.mean_velocity.shape[:-1]}
        for index, (part, own) in enumerate(zip(series, arguments, strict=True)):
            suffix, length = f" {index}" if index else "", part.times.shape[-1]
            shapes[f"observations{suffix}"] = part.times.shape[:-1]
            for place, argument in enumerate(own):
                if argument.shape[-3] not in (1, length):
                    name = type(self._likelihoods[index]).__name__
                    raise ValueError(
                        f"{name} has values for {argument.shape[-3]} rows, and there are {length} times."
                    )
                shapes[f"likelihood{suffix}" + "'" * place] = argument.shape[:-3]
        return broadcast(**shapes)

    @property
    def _likelihoods(self) -> list[LieLikelihood]:
        return [self.likelihood, *self.other_likelihoods]

    def _site_arguments(self) -> list[tuple[Tensor, ...]]:
        return [likelihood.site_arguments() for likelihood in self._likelihoods]

    def _read_initial_path(self, path: Any, series: Series) -> Tensor:
        path = as_tensor(path, "initial_path").detach().to(series.values)
        expected = (series.times.shape[-1], self.group.width)
        if (
            path.shape[-2:] != expected
            or not (path.isfinite() | series.values.isnan().any(-1, keepdim=True)).all()
        ):
            raise ValueError(
                f"initial_path must be finite, of shape (..., {expected[0]}, {expected[1]}); got {tuple(path.shape)}."
            )
        return clean_poses(self.group, path).clone()

    def _clear_cache(self) -> None:
        """GPyTorch calls this on a change of mode and when a state dict is loaded."""
        self.solver: Solver | None = None
        self._solved: _Solved | None = None
        self._data: Observations | None = None
        self._batch = torch.Size()

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        # The data follow the model to another device, but never to a coarser dtype.
        super()._apply(fn, *args, **kwargs)
        device = self._like.device
        self._series = [Series(*(tensor.to(device) for tensor in part)) for part in self._series]
        self._initial_path = None if self._initial_path is None else self._initial_path.to(device)
        self._clear_cache()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "solver": None, "_solved": None, "_data": None}


def _require_likelihood(likelihood: Any) -> LieLikelihood:
    if not isinstance(likelihood, LieLikelihood):
        raise TypeError(f"Expected a likelihood from gplie.likelihoods, got {type(likelihood).__name__}.")
    return likelihood


def _fingerprint(tensor: Tensor) -> Any:
    """Changes when the tensor does. Reading a large one would cost more than the query."""
    if tensor.numel() <= _LARGEST_COMPARED_TENSOR:
        return tensor.tolist()
    return tensor.data_ptr(), tensor._version, float(tensor.detach().sum()) if tensor.requires_grad else None
