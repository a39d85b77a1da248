"""Reads the files that a command was given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..io import Trajectory, read_trajectory
from ..io.tabular import FEWEST_POSES
from .options import Reading


@dataclass(frozen=True)
class Inputs:
    tracks: list[Trajectory]
    date_format: str | None
    model: Path | None

    @property
    def files(self) -> list[Path]:
        """Every file that is read, and so must not be written."""
        sources = [track.source for track in self.tracks if track.source]
        return [file for source in sources for file in source.files] + ([self.model] if self.model else [])


def read_inputs(
    paths: Sequence[Path], reading: Reading, known_noise: bool = False, model: Path | None = None
) -> Inputs:
    tracks = [read_trajectory(path, **asdict(reading)) for path in paths]
    for path, track in zip(paths, tracks, strict=True):
        if track.poses.isnan().all():
            raise ValueError(f"{path}: every pose is missing.")
        for name, poses in zip(track.names, track.poses, strict=False):
            if len(track.times) >= FEWEST_POSES > poses[:, 0].isfinite().sum():
                raise ValueError(
                    f"{path}: {name} has too few poses to fit. Choose another body with --body NAME."
                )
        if known_noise and track.covariance is None:
            raise ValueError(f"{path} has no covariances for --known-noise.")
    tracks = [track if known_noise else replace(track, covariance=None) for track in tracks]
    return Inputs(tracks, reading.date_format, model)


def path_of(track: Trajectory) -> Path:
    assert track.source is not None
    return track.source.files[0]


def title_of(track: Trajectory) -> str:
    """The file's name, and a batch's first body or joint, which is the one that is drawn or compared."""
    return ", ".join([path_of(track).name, *track.names[:1]])


def parts_of(track: Trajectory) -> list[Trajectory]:
    """A skeleton's rotations and translations are on different groups, so each has its own model."""
    return [track, track.translations] if track.translations else [track]
