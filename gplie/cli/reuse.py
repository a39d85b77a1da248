"""Saves a fit, and applies its hyperparameters to the poses of other files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..fitting.outliers import Outliers
from ..fitting.report import outlier_rows
from ..fitting.rows import without_copies
from ..groups import SO3, Group
from ..io import Trajectory
from ..likelihoods import KnownCovarianceLikelihood, PoseLikelihood
from ..models import Intensity, LieGP
from ..models.clock import Clock
from ..models.series import Series
from ..saving import load, save
from .inputs import parts_of

_SECONDS = Clock(0, None)
_TRANSLATIONS = "translations"


def save_fit(models: Sequence[LieGP], track: Trajectory, path: Path) -> None:
    """`models` has one model for each of `parts_of(track)`."""
    for model, part in zip(models, parts_of(track), strict=True):
        if part.names:
            model.fit_report["joints"] = list(part.names)
    save(models[0], path, companions=dict(zip([_TRANSLATIONS], models[1:], strict=False)))


def reuse(
    path: Path,
    joints: Sequence[str],
    times: Tensor,
    poses: Tensor,
    group: Group,
    covariance: Tensor | None = None,
) -> LieGP:
    """Takes the place of `gplie.fit`. On the recording that it was fitted to, it is the saved model itself."""
    saved = _load_for(path, joints, group).to(poses.device)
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
    _set_outliers_aside(model, series)
    return model.eval()


def _load_for(path: Path, joints: Sequence[str], group: Group) -> LieGP:
    """The file's model of these joints, or of a plain trajectory if there are none."""
    saved = load(path, companion=_TRANSLATIONS if joints and group != SO3() else None)
    if saved.group != group or not isinstance(saved.likelihood, PoseLikelihood):
        raise ValueError(
            f"{path} is not a model of poses in {group}: it has a {type(saved.likelihood).__name__} on {saved.group}."
        )
    own = saved.fit_report.get("joints", list(joints))
    if own != list(joints):
        raise ValueError(f"{path} is a model of a skeleton with other joints: {', '.join(own)[:200]}.")
    return saved.double().eval()


@torch.no_grad()
def _set_outliers_aside(model: LieGP, series: Series) -> None:
    """As a fit does, but with the hyperparameters fixed."""
    likelihood = model.likelihood
    # A robust likelihood would explain an outlier away, so poses are judged under its narrow part.
    model.likelihood = KnownCovarianceLikelihood(model.group, likelihood.site_arguments()[0])
    outliers = Outliers(*series, model.observations)
    model.set_train_data(series.times, outliers.kept)
    outliers.settle(model)
    model.likelihood, model.fit_report = likelihood, {"outliers": outlier_rows(outliers.by_row)}
