"""From times and poses to a fitted model, in one call."""

from __future__ import annotations

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import gpytorch
import torch
from torch import Tensor
from tqdm import tqdm

from ..checks import require_float64
from ..constants import HasConstants
from ..groups import Group
from ..inference import ConvergenceError, Sensor
from ..likelihoods import KnownCovarianceLikelihood, LieLikelihood, WrappedGaussianLikelihood
from ..models import LieGP
from ..models.assembly import Prior, read_prior_group
from ..models.clock import Clock
from ..models.inputs import as_observations, read_sensor
from .draft import Draft
from .held_out import learn_dispersion
from .inspection import inspect_rows
from .outliers import Outliers
from .priors import for_batch, pilot_kernel
from .report import estimates
from .sketch import Sketch, learned_noise
from .stages import Choices, choose_prior, finish, fit_pilots, keep_kernel
from .starts import assign

_QUIET_SECONDS = 2.0


def fit(
    times: Any,
    poses: Any,
    group: Group,
    *,
    kernel: gpytorch.kernels.Kernel | None = None,
    likelihood: LieLikelihood | None = None,
    prior_group: Group | None = None,
    covariance: Any = None,
    share: bool = False,
    time_unit: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> LieGP:
    """Learns a prior and the noise from poses (..., N, width) at times (..., N). Returns a model in eval mode.

    It chooses the kernel, the mean velocity and the prior's group by their evidence, lets the process noise vary
    in time if the motion comes in bursts, and sets outliers aside. `model.summary()` says what it found.

    Args:
        kernel, likelihood, prior_group: fix that choice. Modules are copied, and their values are learned
            from the data, except those that do not require a gradient. A given kernel gets no mean velocity and
            no bursts, and a given likelihood no search for outliers.
        covariance: the known noise (..., N, dim, dim) of each pose, in the body frame.
        share: learn one set of hyperparameters for a whole batch, instead of one for each series.
        progress: False hides the progress bar, which shows on standard error when the work is long.
        options: `LieGP`'s `mean_velocity` and `initial_path`.
    """
    if unknown := options.keys() - {"mean_velocity", "initial_path"}:
        raise TypeError(f"fit() got an unexpected keyword argument {min(unknown)!r}")
    if covariance is not None:
        if likelihood is not None:
            raise ValueError("Give covariance= or likelihood=, not both.")
        likelihood = KnownCovarianceLikelihood(group, covariance)
    probe = likelihood or WrappedGaussianLikelihood(group)
    if probe.group != group:
        raise ValueError(f"The likelihood is on {probe.group}, and the poses are on {group}.")
    bar = tqdm(
        desc="Fitting",
        unit=" steps",
        delay=_QUIET_SECONDS,
        mininterval=0.5,
        disable=progress is False,
        leave=False,
    )
    with bar, torch.inference_mode(False), torch.enable_grad():
        poses, clock = as_observations(poses, probe), Clock.starting_at(times, time_unit)
        require_float64(poses.device)
        sensor = read_sensor(times, poses, probe, clock, initial_path=options.get("initial_path")).map(
            Tensor.detach
        )
        sensor, least_noise, seen, dtype = inspect_rows(sensor, poses.dtype)
        sensor = replace(sensor, least_noise=least_noise)
        batch = torch.Size() if share else sensor.times.shape[:-1]
        axes, given = torch.Size([*batch, group.dim]), deepcopy(likelihood)
        if given is not None:
            given.to(sensor.readings)
        # A likelihood that is slow to solve and needs a good start is left to the last stage.
        is_deferred = given is not None and given.reads_poses and _has_tails(given)

        def draft(own: Group) -> Draft:
            velocity: Any = HasConstants()
            velocity.register_vector("mean", options.get("mean_velocity"), group.dim)
            start = (for_batch(kernel, batch) if kernel else pilot_kernel(axes)).to(sensor.readings)
            noise = deepcopy(given) if given and not is_deferred else None
            noise = noise or WrappedGaussianLikelihood(
                group, batch_shape=given.batch_shape if given else batch
            )
            prior = Prior(read_prior_group(group, own), start, velocity.to(sensor.readings).mean)
            return Draft.of(prior, replace(sensor, likelihood=noise.to(sensor.readings)))

        drafts = [
            draft(own) for own in ([prior_group] if prior_group else dict.fromkeys([group, group.decoupled]))
        ]
        is_plain = sensor.initial_path is None and drafts[0].batch == sensor.times.shape[:-1]
        is_robust = likelihood is None or covariance is not None or is_deferred
        outliers = Outliers(drafts[0]) if is_plain and is_robust else None
        pilot, groups = fit_pilots(drafts, outliers, bar.update)
        if is_deferred and outliers is not None:
            seen, outliers = seen | {"jumps": outliers.report()["jumps"]}, None

        def finished(sketch: Sketch, **found: Any) -> LieGP:
            own = _under(given, sketch, sensor) if is_deferred else sketch.draft
            own = finish(outliers.left_out_of(own) if outliers else own, sketch, outliers, bar.update)
            found["estimates"] = estimates(sketch, own)
            if likelihood is None and is_plain:
                dispersion, found["held_out_coverage"] = learn_dispersion(own)
                own = own.with_prior(dispersion=dispersion)
            if outliers is not None:
                found, own = found | outliers.report(), outliers.taken_back(own)
            # Copies, since the cast would round the values that a second attempt starts from.
            sensors = (replace(own.sensors[0], likelihood=deepcopy(own.likelihood)),)
            model = LieGP.of(clock, sensors, deepcopy(own.prior), dtype).eval()
            model.fit_report = seen | found | ({"groups": groups} if groups else {})
            # The model keeps this solution for its first query, which therefore cannot fail.
            model.predict(clock.stamps(sensor.times.new_zeros(0)))
            return model

        if kernel is None:
            has_intensity = not share or sensor.times.ndim == 1
            free = Choices("mean_velocity" not in options, has_intensity, likelihood is None)
            sketch, scores = choose_prior(pilot, axes, free, bar.update)
            # A prior that is very sure of itself can fail in a gap, which the sketch did not see.
            with suppress(ConvergenceError):
                return finished(sketch, kernels=scores)
        return finished(keep_kernel(pilot))


def _has_tails(likelihood: LieLikelihood) -> bool:
    noise = likelihood.pose_noise()
    return noise is None or noise.tails is not None


def _under(likelihood: Any, sketch: Sketch, sensor: Sensor) -> Draft:
    """The sketch's prior with every row, under a likelihood whose noise starts as the sketch's."""
    if (own := learned_noise(likelihood)) is not None:
        assign(own, sketch.draft.likelihood.noise.detach().expand(sketch.axes), sketch.batch)
    return Draft.of(sketch.draft.prior, replace(sensor, likelihood=likelihood))
