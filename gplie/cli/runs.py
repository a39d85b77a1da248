"""The work of `smooth`, `fit` and `sample`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..io import write_trajectory
from ..io.objects import estimate_columns
from .batches import fit_batches
from .inputs import Inputs
from .options import Writing
from .outputs import Target, at_stamps, check_new, plan, unpack
from .pictures import draw_fits, picture_paths
from .report import describe
from .reuse import save_fit
from .shell import Report


def smooth(
    inputs: Inputs, writing: Writing, velocity: bool, std: bool, plot: Path | None, device: str
) -> Report:
    tracks = inputs.tracks
    targets = plan(inputs, writing, has_extras=velocity or std)
    pictures = picture_paths(plot, inputs, [path for target in targets for path in target.paths])
    wanted = {"mean": True, "covariance": std, "velocity": velocity, "velocity_covariance": std and velocity}
    batches = fit_batches(tracks, device, inputs.model)
    targets = unpack(targets, batches, writing)
    results: list[list[dict[str, torch.Tensor]]] = [[] for _ in tracks]
    for batch in batches:
        for k, result in batch.predict(_seconds(targets), [field for field in wanted if wanted[field]]):
            results[k].append(result)
    written = []
    for track, target, parts in zip(tracks, targets, results, strict=True):
        means = [part.pop("mean") for part in parts]
        extra = estimate_columns(track.group, parts[0])
        smoothed = at_stamps(track, target.stamps, means)
        written.append(write_trajectory(target.paths[0], smoothed, target.form, extra, writing.overwrite))
    draw_fits(batches, tracks, pictures)
    return describe(tracks, batches, targets, written, pictures)


def fit(inputs: Inputs, output: Path | None, plot: Path | None, device: str) -> Report:
    tracks = inputs.tracks
    if output is not None:
        if len(tracks) > 1:
            raise ValueError("-o saves the model of one trajectory, not of several files.")
        check_new(output, inputs.files, "model")
    pictures = picture_paths(plot, inputs, [output] if output else [])
    batches = fit_batches(tracks, device)
    if output is not None:
        save_fit([batch.model for batch in batches], tracks[0], output)
    draw_fits(batches, tracks, pictures)
    return describe(tracks, batches, pictures=pictures, saved=output)


def sample(inputs: Inputs, writing: Writing, count: int, seed: int, device: str) -> Report:
    tracks = inputs.tracks
    targets = plan(inputs, writing, count)
    batches = fit_batches(tracks, device, inputs.model)
    targets = unpack(targets, batches, writing)
    torch.manual_seed(seed)
    results: list[list[torch.Tensor]] = [[] for _ in tracks]
    for batch in batches:
        for k, paths in batch.sample(_seconds(targets), count):
            results[k].append(paths)
    written: list[list[Path]] = [[] for _ in tracks]
    for track, target, parts, files in zip(tracks, targets, results, written, strict=True):
        for path, *poses in zip(target.paths, *parts, strict=True):
            drawn = at_stamps(track, target.stamps, poses)
            files += write_trajectory(path, drawn, target.form, overwrite=writing.overwrite)
    return describe(tracks, batches, targets, written)


def _seconds(targets: Sequence[Target]) -> list[np.ndarray]:
    return [target.stamps.seconds for target in targets]
