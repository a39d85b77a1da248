"""Saves a fit, and applies its hyperparameters to the poses of other files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..fitting.draft import Draft
from ..fitting.inspection import inspect_rows
from ..fitting.outliers import Outliers
from ..groups import SO3, Euclidean, Group
from ..io import Trajectory
from ..likelihoods import KnownCovarianceLikelihood
from ..models import Intensity, LieGP
from ..models.clock import Clock
from ..models.inputs import read_sensor
from ..models.rows import same_rows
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
    sensor = read_sensor(times, poses, likelihood, _SECONDS, must_have_rows=True)
    sensor, _, seen, _ = inspect_rows(sensor)
    if covariance is None and saved.clock == _SECONDS and same_rows(sensor, saved.sensors[0]):
        return saved
    if covariance is None and likelihood.extent(sensor.times.shape).rows > 1:
        raise ValueError(
            f"{path} has the noise of its own poses only. Give --known-noise, or fit without it."
        )
    # The saved level belongs to the saved noise, and would rescale a known one.
    level = _on_average(saved.noise_intensity) if covariance is None else None
    prior = saved.prior._replace(jumps=None, intensity=_on_average(saved.intensity), noise_intensity=level)
    draft = Draft.of(prior, sensor)
    if draft.batch != poses.shape[:-2]:
        raise ValueError(
            f"{path} has hyperparameters for a batch of shape {tuple(draft.batch)}, not for one series."
        )
    # A robust likelihood would explain an outlier away, so poses are judged under its narrow part.
    narrow = draft.with_sensor(likelihood=KnownCovarianceLikelihood(group, likelihood.law().covariance))
    outliers = Outliers(narrow)
    prior = prior._replace(jumps=outliers.jumps)
    kept = outliers.settle(outliers.left_out_of(narrow)).sensors[0]
    model = LieGP.of(_SECONDS, (replace(kept, likelihood=likelihood),), prior, torch.float64)
    model.fit_report = seen | outliers.report()
    return model.eval()


def _on_average(intensity: Intensity | None) -> Intensity | None:
    """Its bursts were at the other recording's times, so only their mean power carries over."""
    if intensity is None:
        return None
    level = intensity.log_levels.detach().exp().mean(-2, keepdim=True).log()
    return Intensity(level.new_zeros(1), level)


def _load_for(path: Path, joints: Sequence[str], group: Group) -> LieGP:
    """The file's model of these joints, or of a plain trajectory if there are none."""
    saved = load(path)
    if joints and saved.group == SO3() and group == Euclidean(3):
        saved = load(path, companion=_TRANSLATIONS)
    if saved.group != group or not saved.likelihood.reads_poses:
        raise ValueError(
            f"{path} is not a model of poses in {group}: it has a {type(saved.likelihood).__name__} on {saved.group}."
        )
    own = saved.fit_report.get("joints", list(joints))
    if own != list(joints):
        raise ValueError(f"{path} is a model of a skeleton with other joints: {', '.join(own)[:200]}.")
    return saved.double().eval()
