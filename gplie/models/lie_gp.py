"""The Gaussian process on a Lie group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import gpytorch
import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..densities.checks import broadcast
from ..distributions import WrappedNormal
from ..groups import Group
from ..inference import Observations, Prior, Sensor, Solver
from ..likelihoods import LieLikelihood, PoseLikelihood
from ..likelihoods.parameters import register_constant
from .clock import Clock, require_precision
from .intensity import Intensity
from .objects import from_matrices
from .posterior import Arrangement, LiePosterior
from .recording import Recording
from .series import Series, as_observations
from .solutions import Solutions
from .summary import Summary

# A far forecast needs its time only to this part of the way there.
_FORECAST_PRECISION = 0.005
_FINEST_QUERY = 0.005
_TIMES_FOR_A_SCALE = 64
_NO_CACHE = dict.fromkeys(("solver", "_data", "_batch", "_solutions", "_own_input"))


class PriorAt(NamedTuple):
    """What a model in training mode returns: its prior at these times, for the marginal likelihood to score."""

    model: LieGP
    times: Any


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

    #: Holds the knots and the last path while the model trains.
    solver: Solver | None
    _data: Observations | None
    _batch: torch.Size
    _solutions: Solutions
    _updates: list[Series]
    #: The tensors that a training loop passes for the model's own data, which need not be checked each time.
    _own_input: tuple[Tensor, Tensor] | None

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
        # GPyTorch's hook is a bound method. That cycle would keep a dropped model's gigabytes alive.
        self._load_state_dict_pre_hooks.clear()
        self._register_load_state_dict_pre_hook(LieGP._load_state_hook_ignore_shapes, with_module=True)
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
        poses = as_observations(poses, likelihood)
        register_constant(self, "mean_velocity", mean_velocity, self.group.dim)
        self.register_buffer("_like", poses.new_zeros(0).detach(), persistent=False)
        #: What `gplie.fit` found on the way, as plain values.
        self.fit_report: dict[str, Any] = {}
        self._recording, self._updates = Recording(Clock.starting_at(times, time_unit)), []
        self.to(poses.device, poses.dtype)
        self.set_train_data(times, poses, initial_path)

    def set_train_data(self, times: Any, poses: Any, initial_path: Any = None) -> None:
        """Replaces the first sensor's observations, and keeps the hyperparameters.

        The intensity and the fit's report belong to the old times, and are dropped if those change.
        """
        series = Series(*(part.detach() for part in self._read(times, poses, self.likelihood)))
        recording = self.recording.with_first(series, self.group, initial_path)
        self._batch_shape(recording, self.covar_module.state_space(), self._site_arguments())
        if self._recording.series and not _same_bits([series.times], [self._recording.series[0].times]):
            self.intensity, self.fit_report = None, {}
        self._recording = recording
        self._clear_cache()

    def add_sensor(self, times: Any, observations: Any, likelihood: LieLikelihood) -> None:
        """Lets another sensor, with its own times, observe the same path. It joins the evidence too."""
        if _require_likelihood(likelihood).group != self.group:
            raise ValueError(f"The sensor is on {likelihood.group}, and the model on {self.group}.")
        series = Series(*(part.detach() for part in self._read(times, observations, likelihood)))
        recording = replace(self.recording, series=(*self.recording.series, series))
        arguments = [*self._site_arguments(), likelihood.site_arguments()]
        self._batch_shape(recording, self.covar_module.state_space(), arguments)
        self.other_likelihoods.append(likelihood.to(self._like))
        self._recording = recording
        self._clear_cache()

    def update(self, time: Any, pose: Any) -> None:
        """Adds a pose (..., width) at a time (...), at a cost that does not grow with the past.

        Queries near the newest poses, or after them, then cost as little. Nothing is forgotten: a query
        further back, or a pose that arrives that late, smooths the whole series again.
        """
        with torch.inference_mode(False), torch.no_grad():
            poses = from_matrices(as_observations(pose, self.likelihood), self.group)
            poses = poses.unsqueeze(-2 if poses.shape[-1:] == (self.group.width,) else -1)
            row = self._read(
                time[..., None] if isinstance(time, Tensor) else np.asarray(time)[..., None],
                poses,
                self.likelihood,
            )
            self._solutions.open_stream(self)
            if broadcast(model=self._batch, pose=row.times.shape[:-1]) != self._batch:
                raise ValueError(
                    f"Expected a pose for each series of {tuple(self._batch)}, got {tuple(poses.shape)}."
                )
            self._updates.append(row)
            self._data = self._own_input = self.solver = None
            self._solutions.append(row.flat(self._batch))

    @property
    def recording(self) -> Recording:
        if self._updates:
            self._recording, self._updates = self._recording.extended(self._updates), []
        return self._recording

    @property
    def observations(self) -> Observations:
        """All sensors' readings, merged in time."""
        return self._data or self.assemble()[2]

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The first sensor's times, as numbers in the model's time unit."""
        return (self.recording.clock.stamps(self.recording.series[0].times),)

    @property
    def train_targets(self) -> Tensor:
        return self.recording.series[0].values.to(self._like.dtype)

    @property
    def batch_shape(self) -> torch.Size:
        return self._batch_shape(self.recording, self.covar_module.state_space(), self._site_arguments())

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
            ends = torch.broadcast_tensors(self._read_query(t_from), self._read_query(t_to))
            path = self._solutions.posterior(self, torch.minimum(*ends))
            arrangement = Arrangement(self._batch, ends[0].shape or torch.Size([1]))
            mean, covariance = path.relative(self.group, *map(arrangement.flatten, ends))
            results = [arrangement.restore(part).to(self._like.dtype) for part in (mean, covariance)]
            if not ends[0].ndim:
                results = [part.squeeze(len(arrangement.shape) - 1) for part in results]
            return WrappedNormal(self.group, results[0], results[1], validate_args=False)

    def log_evidence(self, times: Any = None, poses: Any = None) -> tuple[Tensor, Tensor]:
        """The log-evidence of all observations given a first pose, and their number, each of the batch's shape.

        `times` and `poses` stand in for the first sensor's own.
        """
        recording = self.recording
        if poses is not None and not (self._own_input and _same_bits((times, poses), self._own_input)):
            given = self._read(times, poses, self.likelihood)
            if _same_bits((times, poses), (times, poses)) and given.matches(recording.series[0]):
                self._own_input = times.clone(), poses.clone()
            recording = replace(recording, series=(given, *recording.series[1:]))
        batch, prior, sensors, data = self._assemble(recording)
        if data is self._data:
            solver = self.solver = self.solver or Solver(data)
        else:
            solver = Solver(data)
        return solver.log_evidence(prior, sensors).view(batch).to(self._like.dtype), data.count.view(batch)

    def assemble(self) -> tuple[Prior, list[Sensor], Observations]:
        """The model as `gplie.inference` takes it: plain float64 tensors with one batch axis."""
        return self._assemble(self.recording)[1:]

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
        seconds = torch.atleast_1d(self._read_query(times))
        path = self._solutions.posterior(self, seconds)
        if seconds.ndim == len(self._batch) + 2 and seconds.shape[-1] == 1:
            seconds = seconds.squeeze(-1)
        return LiePosterior(path, self.group, seconds, self._batch, self._like.dtype, noise, times)

    def _read(self, times: Any, values: Any, likelihood: LieLikelihood) -> Series:
        values = as_observations(values, likelihood).to(self._like.device)
        return Series.read(times, values, likelihood, self._recording.clock)

    def _read_query(self, times: Any) -> Tensor:
        clock, known = self._recording.clock, self._recording.series[0]
        seconds = clock.seconds(times).to(self._like.device)
        if not seconds.isfinite().all():
            raise ValueError("The times asked for must be finite, and one is NaN or infinite.")
        if seconds.numel():
            own = known.times.flatten()[:_TIMES_FOR_A_SCALE]
            own = own[own.isfinite()]
            farthest = float((seconds.detach() - own.median()).abs().max()) if len(own) else math.inf
            require_precision(times, clock.unit, max(_FORECAST_PRECISION * farthest, _FINEST_QUERY))
        return seconds

    def _assemble(self, recording: Recording) -> tuple[torch.Size, Prior, list[Sensor], Observations]:
        space, arguments = self.covar_module.state_space(), self._site_arguments()
        batch = self._batch_shape(recording, space, arguments)
        sensors = recording.sensors(batch, [self.likelihood, *self.other_likelihoods], arguments)
        is_own = recording is self.recording or recording.series[0].matches(self.recording.series[0])
        data = self._data if is_own and batch == self._batch else None
        if data is None:
            data = recording.merge(self.prior_group, batch, sensors)
            if is_own:
                self._data, self._batch, self.solver = data, batch, None
        prior = Prior.build(self.prior_group, space, self.mean_velocity.double(), batch, data)
        if self.intensity is not None:
            prior = replace(prior, intensity=self.intensity.flat(batch))
        return batch, prior, sensors, data

    def _batch_shape(
        self, recording: Recording, space: Any, arguments: list[tuple[Tensor, ...]]
    ) -> torch.Size:
        axes = space.batch_shape
        if axes and axes[-1] not in (1, self.group.dim):
            raise ValueError(
                f"The kernel's batch shape must end in 1 or {self.group.dim}, the tangent axes of {self.group}; "
                f"got {tuple(axes)}."
            )
        own = {"kernel": axes[:-1], "mean_velocity": self.mean_velocity.shape[:-1]}
        return broadcast(**own, **recording.batch_shapes(arguments))

    def _site_arguments(self) -> list[tuple[Tensor, ...]]:
        return [likelihood.site_arguments() for likelihood in (self.likelihood, *self.other_likelihoods)]

    def _clear_cache(self) -> None:
        """GPyTorch calls this on a change of mode and when a state dict is loaded."""
        self.__dict__.update(_NO_CACHE, _solutions=Solutions())

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        # The data follow the model to another device, but never to a coarser dtype.
        super()._apply(fn, *args, **kwargs)
        self._recording = self.recording.to(self._like.device)
        self._clear_cache()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, **_NO_CACHE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._clear_cache()


def _require_likelihood(likelihood: Any) -> LieLikelihood:
    if not isinstance(likelihood, LieLikelihood):
        raise TypeError(f"Expected a likelihood from gplie.likelihoods, got {type(likelihood).__name__}.")
    return likelihood


def _same_bits(given: Sequence[Any], known: Sequence[Any]) -> bool:
    """Whether all are tensors that need no gradient, each equal to its counterpart, NaN included."""

    def bits(tensor: Tensor) -> Tensor:
        return tensor.view({8: torch.int64, 4: torch.int32}.get(tensor.element_size(), tensor.dtype))

    return all(
        isinstance(a, Tensor)
        and not a.requires_grad
        and (a.dtype, a.device) == (b.dtype, b.device)
        and bits(a).equal(bits(b))
        for a, b in zip(given, known, strict=True)
    )
