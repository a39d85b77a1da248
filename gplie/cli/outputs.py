"""Which times to write, and to which files. All of it is settled, or refused, before the fit begins."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..io import Stamps, Trajectory, read_stamps
from ..io.sheet import check_target, staged
from ..io.stamps import MOST_POSES
from ..io.write import choose_format, lay_out

_PICTURES = (".png", ".pdf", ".svg", ".jpg")
# Stamps farther from the data than this many times its duration are on another clock.
_REACH = 10


@dataclass(frozen=True)
class Request:
    """The options that say what to write. `count` is the number of files for each input."""

    output: str
    form: str | None
    rate: float | None
    at: Path | None
    at_unit: str | None
    overwrite: bool
    count: int = 1


@dataclass(frozen=True)
class Target:
    """Where one input's results go."""

    paths: list[Path]
    form: str
    stamps: Stamps


def files_of(track: Trajectory) -> tuple[Path, ...]:
    return track.source.files if track.source else ()


def at_stamps(track: Trajectory, stamps: Stamps, poses: Sequence[torch.Tensor]) -> Trajectory:
    """The trajectory with new stamps and poses, and new translations if it has those."""
    times, moved = torch.tensor(stamps.seconds), track.translations
    moved = moved and replace(moved, times=times, poses=poses[1])
    return replace(track, times=times, stamps=stamps, poses=poses[0], translations=moved, covariance=None)


def parts_of(track: Trajectory) -> list[Trajectory]:
    return [track, track.translations] if track.translations else [track]


def plan(
    tracks: Sequence[Trajectory],
    request: Request,
    date_format: str | None,
    has_extras: bool = False,
    model: Path | None = None,
) -> list[Target]:
    if request.rate is not None and request.at is not None:
        raise ValueError("Give --rate or --at, not both.")
    given = read_stamps(request.at, request.at_unit, date_format) if request.at else None
    inputs = [file for track in tracks for file in files_of(track)] + list(filter(None, [request.at, model]))
    series = [request.count * track.poses.shape[:-2].numel() for track in tracks]
    stamps = [_stamps(track, request.rate, given, count) for track, count in zip(tracks, series, strict=True)]
    if (total := sum(len(s.seconds) * n for s, n in zip(stamps, series, strict=True))) > MOST_POSES:
        raise ValueError(f"This would write {total:,} poses, and the limit for one run is {MOST_POSES:,}.")
    output = Path(request.output)
    names_folder = request.output.endswith(("/", os.sep))
    if (names_folder or len(tracks) > 1) and not output.is_dir():
        if (output.suffix and not names_folder) or output.exists():
            raise ValueError(f"Here -o names a folder, and {output} is not one.")
        output.mkdir()
    targets: list[Target] = []
    written: list[Path] = []
    for track, times in zip(tracks, stamps, strict=True):
        path = output / _name(track, request.form) if output.is_dir() else output
        form, digits = choose_format(path, track, request.form), len(str(request.count))
        paths = [path.with_stem(f"{path.stem}_{k + 1:0{digits}}") for k in range(request.count)]
        targets.append(Target(paths if request.count > 1 else [path], form, times))
        # Laying out a few rows meets the refusals that the real ones would.
        few = times.take(slice(3))
        rows = np.zeros(len(few.seconds), dtype=int)
        trial = at_stamps(track, few, [part.poses[..., rows, :] for part in parts_of(track)])
        for path in targets[-1].paths:
            written += lay_out(path, trial, form, {"extra": rows} if has_extras else None, overwrite=True)
    for path, uses in Counter(written).items():
        check_target(path, () if request.overwrite else inputs)
        if uses > 1:
            raise ValueError(f"Several inputs would be written to {path}. Rename them, or run them apart.")
    return targets


def _name(track: Trajectory, form: str | None) -> str:
    source = files_of(track)[0]
    if form is None and track.source and track.source.format != "bag":
        return source.name
    return source.resolve().stem + {"csv": ".csv", "euroc": ".csv", "bvh": ".bvh"}.get(form or "", ".txt")


def _stamps(track: Trajectory, rate: float | None, given: Stamps | None, series: int) -> Stamps:
    own = track.exact_stamps()
    if given is None:
        return own if rate is None else own.grid(rate, series)
    first, last = own.seconds.min(), own.seconds.max()
    if max(first - given.seconds.min(), given.seconds.max() - last) > _REACH * (last - first):
        raise ValueError(
            f"The stamps of --at run from {given.seconds.min():.3f} to {given.seconds.max():.3f} s, and "
            f"{files_of(track)[0]} from {first:.3f} to {last:.3f} s. The limit is {_REACH} times the data's "
            "duration beyond either end. Check that they share a clock, and the unit (--at-unit)."
        )
    return given


def check_picture(path: Path, others: Sequence[Path] = ()) -> None:
    if path.suffix.lower() not in _PICTURES:
        raise ValueError(f"{path}: a picture's name ends in one of {', '.join(_PICTURES)}.")
    check_new(path, others, "picture")


def check_new(path: Path, others: Sequence[Path], what: str) -> None:
    if path.resolve() in [other.resolve() for other in others]:
        raise ValueError(f"{path} is already an input or an output. Give the {what} another name.")
    check_target(path)


def save_picture(figure: Any, title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure.suptitle(title, parse_math=False)
    with staged(path) as draft:
        figure.savefig(draft, dpi=110)
    plt.close(figure)
