"""From times and poses to a fitted model, in one call."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import gpytorch
import torch
from tqdm import tqdm

from ..groups import Group
from ..likelihoods import KnownCovarianceLikelihood, LieLikelihood, WrappedGaussianLikelihood
from ..models import LieGP
from ..models.clock import Clock
from ..models.series import Series, as_observations
from .priors import for_batch, pilot_kernel
from .rows import without_copies
from .stages import Stages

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
        options: passed to `LieGP`.
    """
    if covariance is not None:
        if likelihood is not None:
            raise ValueError("Give covariance= or likelihood=, not both.")
        likelihood = KnownCovarianceLikelihood(group, covariance)
    probe = likelihood or WrappedGaussianLikelihood(group)
    if probe.group != group:
        raise ValueError(f"The likelihood is on {probe.group}, and the poses are on {group}.")
    poses = as_observations(poses, probe)
    series = Series.read(times, poses.detach(), probe, Clock.starting_at(times, time_unit))
    values = without_copies(series)
    batch = torch.Size() if share else series.times.shape[:-1]
    axes = torch.Size([*batch, group.dim])

    bar = tqdm(
        desc="Fitting",
        unit=" steps",
        delay=_QUIET_SECONDS,
        mininterval=0.5,
        disable=progress is False,
        leave=False,
    )
    with bar, torch.inference_mode(False), torch.enable_grad():
        values = values.clone()
        models = [
            LieGP(
                times,
                values,
                deepcopy(likelihood) or WrappedGaussianLikelihood(group, batch_shape=batch),
                for_batch(kernel, batch) if kernel else pilot_kernel(axes),
                prior_group=own,
                time_unit=time_unit,
                **options,
            )
            for own in ([prior_group] if prior_group else dict.fromkeys([group, group.decoupled]))
        ]
        stages = Stages(times, values, models, likelihood is None or covariance is not None, bar.update)
        if kernel is None:
            stages.choose_prior(axes, "mean_velocity" not in options, not share or not values.shape[:-2])
        model = stages.finish()
    return model.to(poses.dtype).eval()
