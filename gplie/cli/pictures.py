"""Names, draws and saves pictures. matplotlib is slow to import, so it waits until one is drawn."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..io import Trajectory
from ..io.staging import staged
from .batches import Batch
from .inputs import Inputs, path_of, title_of
from .outputs import check_new

_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg")


def check_picture(path: Path, others: Sequence[Path] = ()) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: a picture's name ends in one of {', '.join(_SUFFIXES)}.")
    check_new(path, others, "picture")


def picture_paths(plot: Path | None, inputs: Inputs, outputs: Sequence[Path]) -> list[Path]:
    """With several inputs, each picture's name takes its input's."""
    if plot is None:
        return []
    paths = [plot]
    if len(inputs.tracks) > 1:
        paths = [plot.with_stem(f"{plot.stem}_{path_of(track).stem}") for track in inputs.tracks]
    taken = [*inputs.files, *outputs]
    for k, path in enumerate(paths):
        check_picture(path, [*taken, *paths[:k]])
    return paths


def draw_fits(batches: Sequence[Batch], tracks: Sequence[Trajectory], paths: Sequence[Path]) -> None:
    if not paths:
        return
    from ..plotting import plot_batch

    for batch in batches:
        # Of a file's batch, only the first body, or the first joint's rotation, is drawn.
        if batch.group == tracks[batch.members[0]].group:
            figures = plot_batch(batch.model, batch.times, batch.poses, batch.group)
            for k, axes in zip(batch.members, figures, strict=False):
                save_picture(axes["series"][0].figure.figure, title_of(tracks[k]), paths[k])


def save_picture(figure: Any, title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure.suptitle(title, parse_math=False)
    with staged(path) as draft:
        figure.savefig(draft, dpi=110)
    plt.close(figure)
