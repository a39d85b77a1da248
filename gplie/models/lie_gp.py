"""The Gaussian process on a Lie group."""

from __future__ import annotations

from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from .. import kernels
from ..checks import require_float64
from ..constants import HasConstants
from ..distributions import WrappedNormal
from ..groups import Group
from ..inference import Problem, Sensor, WarmSolver
from ..likelihoods import LieLikelihood
from .assembly import Prior, batch_shape, read_prior_group
from .clock import Clock
from .dispersion import Dispersion
from .inputs import as_observations, read_query, read_row, read_sensor
from .intensity import Intensity
from .jumps import Jumps
from .posterior import Arrangement, LiePosterior
from .record import Record
from .summary import Summary, summarise


class PriorAt(NamedTuple):
    """What a model in training mode returns: its prior at these times, for the marginal likelihood to score."""

    model: LieGP
    times: Any


class LieGP(HasConstants, gpytorch.models.GP):
    """A path g(t) on the likelihood's group with dg = g ∘ (dx + mean_velocity dt), where x is a GP.

    Args:
        times: (..., N), in seconds or `time_unit`, or dates. They may be unsorted and repeated.
        poses: the likelihood's observations (..., N, width). A pose with a NaN is missing.
        likelihood: one of `gplie.likelihoods`.
        covar_module: the kernel of x. Its batch shape is () or (..., 1 or dim), ending in the tangent axis.
        mean_velocity: (..., dim) in the body frame. A tensor is fixed; True or a `Parameter` is learned.
        prior_group: `group.decoupled`, for a prior under which translation is independent of rotation.
        initial_path: a first guess (..., N, group.width), for observations that are not poses.
        time_unit: "s", "ms", "us" or "ns": the unit of plain numbers, here and in queries.

    Results have the dtype and device of `poses`. All arithmetic is in float64. Gradients reach any times and
    observations that require one. Threads may call `update` and `predict` at once.
    """

    _like: Tensor
    likelihood: Any
    mean_velocity: Tensor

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
        readings = as_observations(poses, _require_likelihood(likelihood))
        clock = Clock.starting_at(times, time_unit)
        self._set_up(clock, readings, likelihood, covar_module, mean_velocity, prior_group)
        self.set_train_data(times, readings, initial_path)

    @classmethod
    def of(cls, clock: Clock, sensors: tuple[Sensor, ...], prior: Prior, dtype: torch.dtype) -> LieGP:
        """The model of sensors that have been checked already."""
        model, first = cls.__new__(cls), sensors[0]
        like = first.readings.new_zeros(0, dtype=dtype)
        model._set_up(clock, like, first.likelihood, prior.kernel, prior.mean_velocity, prior.group)
        model.other_likelihoods.extend(sensor.likelihood for sensor in sensors[1:])
        model.intensity, model.noise_intensity = prior.intensity, prior.noise_intensity
        model.dispersion, model.jumps, model._record = prior.dispersion, prior.jumps, Record(clock, sensors)
        _ = model.batch_shape  # Refuses shapes that do not fit together.
        return model.to(like)

    def _set_up(
        self,
        clock: Clock,
        like: Tensor,
        likelihood: Any,
        kernel: Any,
        mean_velocity: Any,
        prior_group: Group | None,
    ) -> None:
        super().__init__()
        require_float64(like.device)
        # GPyTorch's hook is a bound method. That cycle would keep a dropped model's gigabytes alive.
        self._load_state_dict_pre_hooks.clear()
        self._register_load_state_dict_pre_hook(LieGP._load_state_hook_ignore_shapes, with_module=True)
        self.likelihood, self.group = likelihood, likelihood.group
        self.covar_module = kernels.convert(kernel)
        self.prior_group = read_prior_group(self.group, prior_group)
        self.other_likelihoods = torch.nn.ModuleList()
        self.intensity: Intensity | None = None
        self.noise_intensity: Intensity | None = None
        self.dispersion: Dispersion | None = None
        self.jumps: Jumps | None = None
        self.register_vector("mean_velocity", mean_velocity, self.group.dim)
        self.register_buffer("_like", like.detach().new_zeros(0), persistent=False)
        #: What `gplie.fit` found on the way, as plain values.
        self.fit_report: dict[str, Any] = {}
        self._record = Record(clock, ())
        self.to(like.device, like.dtype)

    def set_train_data(self, times: Any, poses: Any, initial_path: Any = None) -> None:
        """Replaces the first sensor's observations, and keeps the hyperparameters.

        The intensities, the jumps and the fit's report belong to the old times, and are dropped if those change.
        """
        with self._record.lock:
            old = self.sensors
            new = self._put(0, times, poses, self.likelihood, initial_path)
            if old and not (old[0].times.shape == new.times.shape and _same_times(old[0].times, new.times)):
                self.intensity, self.noise_intensity, self.jumps, self.fit_report = None, None, None, {}

    def add_sensor(self, times: Any, observations: Any, likelihood: LieLikelihood) -> None:
        """Lets another sensor, with its own times, observe the same path. It joins the evidence too."""
        if _require_likelihood(likelihood).group != self.group:
            raise ValueError(f"The sensor is on {likelihood.group}, and the model on {self.group}.")
        with self._record.lock:
            self._put(1 + len(self.other_likelihoods), times, observations, likelihood)
            self.other_likelihoods.append(likelihood.to(self._like))

    def update(self, time: Any, pose: Any, sensor: int = 0) -> None:
        """Adds a reading (..., width) at a time (...), at a cost that does not grow with the past.

        Queries near the newest readings, or after them, then cost as little. Nothing is forgotten: a query
        further back, or a reading that arrives that late, smooths the whole series again. Sensors are numbered
        in the order that they were added.
        """
        record = self._record
        with record.lock:
            if not record.take(sensor, time, pose):
                if sensor not in range(1 + len(self.other_likelihoods)):
                    raise ValueError(
                        f"The model's sensors are 0 to {len(self.other_likelihoods)}, got {sensor!r}."
                    )
                with torch.inference_mode(False), torch.no_grad():
                    row = read_row(time, pose, self._likelihoods()[sensor], self.clock, self._like.device)
                    record.advance(self, sensor, row)

    @property
    def clock(self) -> Clock:
        return self._record.clock

    @property
    def sensors(self) -> tuple[Sensor, ...]:
        """Each sensor's checked rows, in seconds on the model's clock."""
        return self._record.sensors(self._likelihoods())

    @property
    def prior(self) -> Prior:
        return Prior(
            self.prior_group,
            self.covar_module,
            self.mean_velocity,
            self.intensity,
            self.noise_intensity,
            self.dispersion,
            self.jumps,
        )

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The first sensor's times, as numbers in the model's time unit."""
        return (self.clock.stamps(self.sensors[0].times),)

    @property
    def train_targets(self) -> Tensor:
        return self.sensors[0].readings.to(self._like.dtype)

    @property
    def batch_shape(self) -> torch.Size:
        return batch_shape(self.prior, self.sensors, self.covar_module.state_space().batch_shape)

    def problem(self) -> Problem:
        """The model as `gplie.inference` takes it."""
        return self._record.problem(self.prior, self.sensors)

    def __call__(self, times: Any, observation_noise: bool = False) -> Any:
        """In training mode, the prior for `LieMarginalLogLikelihood`. Otherwise the differentiable posterior."""
        if self.training:
            return PriorAt(self, times)
        return self._posterior(times, observation_noise, torch.is_grad_enabled())

    def predict(self, times: Any, observation_noise: bool = False) -> LiePosterior:
        """The posterior at any times (..., M), in either mode and with no graph."""
        return self._posterior(times, observation_noise, False)

    def relative(self, t_from: Any, t_to: Any) -> WrappedNormal:
        """The law of g(t_from)⁻¹ g(t_to). The two ends' errors are correlated, and largely cancel.

        In eval mode it has gradients, as `model(times)` does. They cost nothing until they are asked for.
        """
        ends = torch.broadcast_tensors(self._read_query(t_from), self._read_query(t_to))

        def moments(keeps_graph: bool) -> tuple[Tensor, ...]:
            solution = self._record.solution(self, torch.minimum(*ends), keeps_graph)
            arrangement = Arrangement(solution.problem.sensors[0].batch, ends[0].shape or torch.Size([1]))
            results = solution.relative(*map(arrangement.flatten, ends))
            mean, covariance = map(arrangement.restore, results)
            if self.dispersion is not None:
                covariance = covariance * self.dispersion.inflation[..., None, None, None]
            mean, covariance = mean.to(self._like.dtype), covariance.to(self._like.dtype)
            return (mean, covariance) if ends[0].ndim else (mean.squeeze(-2), covariance.squeeze(-3))

        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.training):
            mean, covariance = self._record.with_late_graph(self, moments, ends)
            return WrappedNormal(self.group, mean, covariance, validate_args=False)

    def log_evidence(self, times: Any = None, poses: Any = None) -> tuple[Tensor, Tensor]:
        """The log-evidence of all observations given a first pose, and their number, each of the batch's shape.

        `times` and `poses` stand in for the first sensor's own.
        """
        record = self._record
        with record.lock:
            if poses is None or record.is_own_input(times, poses):
                sensors, is_own = self.sensors, True
            else:
                given = read_sensor(times, poses, self.likelihood, self.clock, self._like.device)
                sensors, is_own = record.standing_in(given, self._likelihoods(), times, poses)
            problem = record.problem(self.prior, sensors, is_own)
            evidence = (record.solver if is_own else WarmSolver()).log_evidence(problem)
        batch = problem.sensors[0].batch
        return evidence.view(batch).to(self._like.dtype), problem.timeline.count.view(batch)

    def summary(self) -> Summary:
        """The prior and its hyperparameters. Print it to read it."""
        with self._record.lock:
            return summarise(self, self.prior, self.sensors, self.fit_report)

    def _posterior(self, times: Any, observation_noise: bool, keeps_graph: bool) -> LiePosterior:
        record = self._record
        if not (observation_noise or keeps_graph) and (newest := record.newest(self, times)):
            return LiePosterior.of_newest(self._buffers["_like"].dtype, self.dispersion, times, *newest)  # type: ignore[union-attr]
        if observation_noise and not self.likelihood.reads_poses:
            raise ValueError(
                f"observation_noise needs a sensor of poses, not {type(self.likelihood).__name__}."
            )
        with torch.set_grad_enabled(keeps_graph):
            noise = self.likelihood.typical_covariance() if observation_noise else None
            seconds = torch.atleast_1d(self._read_query(times))
            solution = record.solution(self, seconds, keeps_graph)
            return LiePosterior(solution, self._like.dtype, times, seconds, noise, self.dispersion)

    def _put(
        self, index: int, times: Any, values: Any, likelihood: LieLikelihood, initial_path: Any = None
    ) -> Sensor:
        sensor = read_sensor(
            times, values, likelihood, self.clock, self._like.device, initial_path, index == 0
        )
        sensors = [*self.sensors]
        sensors[index : index + 1] = [sensor]
        batch_shape(self.prior, sensors, self.covar_module.batch_shape)
        self._record.put(index, sensor, times, values)
        return sensor

    def _likelihoods(self) -> tuple[LieLikelihood, ...]:
        return self.likelihood, *self.other_likelihoods

    def _read_query(self, times: Any) -> Tensor:
        return read_query(times, self.clock, self._record.early_times).to(self._like.device)

    def _clear_cache(self) -> None:
        """GPyTorch calls this on a change of mode and when a state dict is loaded."""
        self._record.forget()

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        # The data follow the model to another device, but never to a coarser dtype.
        device = fn(self._like).device
        require_float64(device)
        self._record.move_to(device)
        return super()._apply(fn, *args, **kwargs)


def _require_likelihood(likelihood: Any) -> LieLikelihood:
    if not isinstance(likelihood, LieLikelihood):
        raise TypeError(f"Expected a likelihood from gplie.likelihoods, got {type(likelihood).__name__}.")
    return likelihood


def _same_times(old: Tensor, new: Tensor) -> bool:
    return torch.allclose(old, new, rtol=0, atol=0, equal_nan=True)
