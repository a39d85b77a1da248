"""Which times to write, and to which files. All of it is settled, or refused, before the fit begins."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ..fitting.even_clock import PACKET
from ..io import Stamps, Trajectory, read_stamps
from ..io.staging import check_target
from ..io.stamps import MOST_POSES
from ..io.write import choose_format, lay_out
from .batches import Batch
from .inputs import Inputs, parts_of, path_of
from .options import Writing

# Stamps farther from the data than this many times its duration are on another clock.
_REACH = 10


@dataclass(frozen=True)
class Target:
    """Where one input's results go."""

    paths: list[Path]
    form: str
    stamps: Stamps


def at_stamps(track: Trajectory, stamps: Stamps, poses: Sequence[torch.Tensor]) -> Trajectory:
    """The trajectory with new stamps and poses, and new translations if it has those."""
    times, moved = torch.tensor(stamps.seconds), track.translations
    moved = moved and replace(moved, times=times, poses=poses[1])
    return replace(track, times=times, stamps=stamps, poses=poses[0], translations=moved, covariance=None)


def plan(inputs: Inputs, writing: Writing, count: int = 1, has_extras: bool = False) -> list[Target]:
    """A target for each input, with `count` files."""
    tracks, digits = inputs.tracks, len(str(count))
    stamps = _output_stamps(inputs, writing, count)
    targets: list[Target] = []
    written: list[Path] = []
    for track, times, path in zip(tracks, stamps, _output_paths(tracks, writing), strict=True):
        paths = [path.with_stem(f"{path.stem}_{k + 1:0{digits}}") for k in range(count)]
        targets.append(
            Target(paths if count > 1 else [path], choose_format(path, track, writing.form), times)
        )
        written += _rehearse(track, targets[-1], has_extras)
    protected = [] if writing.overwrite else [*inputs.files, *filter(None, [writing.at])]
    for path, uses in Counter(written).items():
        check_target(path, protected)
        if uses > 1:
            raise ValueError(f"Several inputs would be written to {path}. Rename them, or run them apart.")
    return targets


def unpack(targets: Sequence[Target], batches: Sequence[Batch], writing: Writing) -> list[Target]:
    """Rows that came in packets are written at their even times. At their own, a packet would be one pose."""
    targets = list(targets)
    for batch in batches if writing.rate is None and writing.at is None else ():
        for place, k in enumerate(batch.members):
            own = targets[k].stamps
            for found, times in zip(batch.found("restamped", place), batch.fitted_times(place), strict=True):
                if found and found["packet"] >= PACKET:
                    targets[k] = replace(targets[k], stamps=own.corrected(times[: len(own.seconds)]))
                    break
    return targets


def _rehearse(track: Trajectory, target: Target, has_extras: bool) -> list[Path]:
    """Lays out a few rows, to meet the refusals that the real ones would. Returns every file to be written."""
    few = target.stamps.take(slice(3))
    rows = np.zeros(len(few.seconds), dtype=int)
    trial = at_stamps(track, few, [part.poses[..., rows, :] for part in parts_of(track)])
    extra = {"extra": rows} if has_extras else None
    return [
        file for path in target.paths for file in lay_out(path, trial, target.form, extra, overwrite=True)
    ]


def _output_paths(tracks: Sequence[Trajectory], writing: Writing) -> list[Path]:
    output = Path(writing.output)
    names_folder = writing.output.endswith(("/", os.sep))
    if (names_folder or len(tracks) > 1) and not output.is_dir():
        if (output.suffix and not names_folder) or output.exists():
            raise ValueError(f"Here -o names a folder, and {output} is not one.")
        output.mkdir()
    return [output / _name(track, writing.form) for track in tracks] if output.is_dir() else [output]


def _name(track: Trajectory, form: str | None) -> str:
    source = path_of(track)
    if form is None and track.source and track.source.format != "bag":
        return source.name
    return source.resolve().stem + {"csv": ".csv", "euroc": ".csv", "bvh": ".bvh"}.get(form or "", ".txt")


def _output_stamps(inputs: Inputs, writing: Writing, count: int) -> list[Stamps]:
    if writing.rate is not None and writing.at is not None:
        raise ValueError("Give --rate or --at, not both.")
    try:
        given = read_stamps(writing.at, writing.at_unit, inputs.date_format) if writing.at else None
    except ValueError as error:
        # This file's unit has an option of its own.
        raise ValueError(str(error).replace("--time-unit", "--at-unit")) from None
    stamps, total = [], 0
    for track in inputs.tracks:
        series = count * track.poses.shape[:-2].numel()
        stamps.append(_stamps(track, writing.rate, given, series))
        total += series * len(stamps[-1].seconds)
    if total > MOST_POSES:
        raise ValueError(f"This would write {total:,} poses, and the limit for one run is {MOST_POSES:,}.")
    return stamps


def _stamps(track: Trajectory, rate: float | None, given: Stamps | None, series: int) -> Stamps:
    own = track.exact_stamps()
    if given is None:
        return own if rate is None else own.grid(rate, series)
    first, last = own.seconds.min(), own.seconds.max()
    if max(first - given.seconds.min(), given.seconds.max() - last) > _REACH * (last - first):
        raise ValueError(
            f"The stamps of --at run from {given.seconds.min():.3f} to {given.seconds.max():.3f} s, and "
            f"{path_of(track)} from {first:.3f} to {last:.3f} s. The limit is {_REACH} times the data's "
            "duration beyond either end. Check that they share a clock, and the unit (--at-unit)."
        )
    return given


def check_new(path: Path, others: Sequence[Path], what: str) -> None:
    if path.resolve() in [other.resolve() for other in others]:
        raise ValueError(f"{path} is already an input or an output. Give the {what} another name.")
    check_target(path)
