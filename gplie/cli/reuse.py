"""Applies a saved model's hyperparameters to the poses of other files."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from ..fitting.rows import without_copies
from ..groups import Group
from ..likelihoods import KnownCovarianceLikelihood, PoseLikelihood
from ..models import Intensity, LieGP
from ..models.clock import Clock
from ..models.series import Series
from ..saving import load

_SECONDS = Clock(0, None)


def reuse(path: Path, times: Tensor, poses: Tensor, group: Group, covariance: Tensor | None = None) -> LieGP:
    """Takes the place of `gplie.fit`. On the recording that it was fitted to, it is the saved model itself."""
    saved = load(path, device=poses.device).double().eval()
    if saved.group != group or not isinstance(saved.likelihood, PoseLikelihood):
        raise ValueError(
            f"{path} is not a model of poses in {group}: it has a {type(saved.likelihood).__name__} on {saved.group}."
        )
    likelihood = saved.likelihood if covariance is None else KnownCovarianceLikelihood(group, covariance)
    series = Series.read(times, poses, likelihood, _SECONDS)
    series = series._replace(values=without_copies(series))
    if covariance is None and saved.recording.clock == _SECONDS and series.matches(saved.recording.series[0]):
        return saved
    if covariance is None and likelihood.site_arguments()[0].shape[-3] > 1:
        raise ValueError(
            f"{path} has the noise of its own poses only. Give --known-noise, or fit without it."
        )
    model = LieGP(*series, likelihood, saved.covar_module, saved.mean_velocity, saved.prior_group)
    if saved.intensity is not None:
        # Its bursts were at the other recording's times, so only their mean power carries over.
        level = saved.intensity.log_levels.detach().exp().mean(-2, keepdim=True).log()
        model.intensity = Intensity(torch.zeros(1, device=poses.device), level)
    if model.batch_shape != poses.shape[:-2]:
        raise ValueError(
            f"{path} has hyperparameters for a batch of shape {tuple(model.batch_shape)}, not for one series."
        )
    return model.eval()
