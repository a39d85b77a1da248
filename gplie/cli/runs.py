"""The work of `smooth`, `fit` and `sample`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..io import Trajectory, read_trajectory, write_trajectory
from ..io.objects import estimate_columns
from ..saving import save
from .batches import Batch, fit_batches
from .outputs import Request, Target, at_stamps, check_new, check_picture, files_of, plan, save_picture
from .report import describe
from .shell import Report


@dataclass(frozen=True)
class Inputs:
    tracks: list[Trajectory]
    date_format: str | None
    model: Path | None


def read(
    paths: Sequence[Path], hints: dict[str, Any], known_noise: bool, model: Path | None = None
) -> Inputs:
    tracks = [read_trajectory(path, **hints) for path in paths]
    for path, track in zip(paths, tracks, strict=True):
        if track.poses.isnan().all():
            raise ValueError(f"{path}: every pose is missing.")
        if model and track.translations:
            raise ValueError(f"{path} is a skeleton, which takes two models. Leave out --model.")
        if known_noise and track.covariance is None:
            raise ValueError(f"{path} has no covariances for --known-noise.")
    tracks = [track if known_noise else replace(track, covariance=None) for track in tracks]
    return Inputs(tracks, hints["date_format"], model)


def smooth(
    inputs: Inputs, request: Request, velocity: bool, std: bool, plot: Path | None, device: str
) -> Report:
    tracks = inputs.tracks
    targets = plan(tracks, request, inputs.date_format, velocity or std, inputs.model)
    pictures = _picture_paths(plot, tracks, [path for target in targets for path in target.paths])
    wanted = {"mean": True, "covariance": std, "velocity": velocity, "velocity_covariance": std and velocity}
    batches = fit_batches(tracks, device, inputs.model)
    results: list[list[dict[str, torch.Tensor]]] = [[] for _ in tracks]
    for batch in batches:
        for k, result in batch.predict(_seconds(targets), [field for field in wanted if wanted[field]]):
            results[k].append(result)
    written = []
    for track, target, parts in zip(tracks, targets, results, strict=True):
        means = [part.pop("mean") for part in parts]
        extra = estimate_columns(track.group, parts[0])
        smoothed = at_stamps(track, target.stamps, means)
        written.append(write_trajectory(target.paths[0], smoothed, target.form, extra, request.overwrite))
    _draw(batches, tracks, pictures)
    return describe(tracks, batches, targets, written, pictures)


def fit(inputs: Inputs, output: Path | None, plot: Path | None, device: str) -> Report:
    tracks = inputs.tracks
    if output is not None:
        if len(tracks) > 1 or tracks[0].translations:
            raise ValueError("-o saves the model of one trajectory, not of several files or of a skeleton.")
        check_new(output, files_of(tracks[0]), "model")
    pictures = _picture_paths(plot, tracks, [output] if output else [])
    batches = fit_batches(tracks, device)
    if output is not None:
        save(batches[0].model, output)
    _draw(batches, tracks, pictures)
    return describe(tracks, batches, pictures=pictures, saved=output)


def sample(inputs: Inputs, request: Request, seed: int, device: str) -> Report:
    tracks = inputs.tracks
    targets = plan(tracks, request, inputs.date_format, model=inputs.model)
    batches = fit_batches(tracks, device, inputs.model)
    torch.manual_seed(seed)
    results: list[list[torch.Tensor]] = [[] for _ in tracks]
    for batch in batches:
        for k, paths in batch.sample(_seconds(targets), request.count):
            results[k].append(paths)
    written: list[list[Path]] = [[] for _ in tracks]
    for track, target, parts, files in zip(tracks, targets, results, written, strict=True):
        for path, *poses in zip(target.paths, *parts, strict=True):
            drawn = at_stamps(track, target.stamps, poses)
            files += write_trajectory(path, drawn, target.form, overwrite=request.overwrite)
    return describe(tracks, batches, targets, written)


def _seconds(targets: Sequence[Target]) -> list[np.ndarray]:
    return [target.stamps.seconds for target in targets]


def _picture_paths(plot: Path | None, tracks: Sequence[Trajectory], outputs: list[Path]) -> list[Path]:
    """With several inputs, each picture's name takes its input's."""
    if plot is None:
        return []
    paths = (
        [plot] if len(tracks) == 1 else [plot.with_stem(f"{plot.stem}_{files_of(t)[0].stem}") for t in tracks]
    )
    inputs = [file for track in tracks for file in files_of(track)]
    for k, path in enumerate(paths):
        check_picture(path, [*inputs, *outputs, *paths[:k]])
    return paths


def _draw(batches: Sequence[Batch], tracks: Sequence[Trajectory], pictures: Sequence[Path]) -> None:
    if not pictures:
        return
    # Importing matplotlib takes a while, and most runs draw nothing.
    from ..plotting import plot_batch

    for batch in batches:
        # Of a skeleton, only the first joint's rotation is drawn.
        if batch.group == tracks[batch.members[0]].group:
            figures = plot_batch(batch.model, batch.times, batch.poses, batch.group)
            for k, axes in zip(batch.members, figures, strict=False):
                save_picture(
                    axes["series"][0].figure.figure,
                    ", ".join([files_of(tracks[k])[0].name, *tracks[k].names[:1]]),
                    pictures[k],
                )
