"""The work of `compare`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from ..comparison import by_series, compare, ties
from ..comparison.scores import EVIDENCE, SCORES, spread_over, task_title
from ..comparison.split import TASKS
from ..io.sheet import inert
from ..io.staging import staged
from .batches import find_device
from .inputs import Inputs, path_of, title_of
from .outputs import check_new
from .pictures import check_picture, save_picture
from .shell import Report


def run(
    inputs: Inputs,
    output: Path | None,
    series_output: Path | None,
    plot: Path | None,
    device: str,
    **options: Any,
) -> Report:
    tracks, where, taken = inputs.tracks, find_device(device), inputs.files
    first, names = tracks[0], [str(path_of(track)) for track in tracks]
    for name, track in zip(names, tracks, strict=True):
        if track.group != first.group:
            raise ValueError(
                f"{names[0]} has poses in {first.group}, and {name} in {track.group}. One table takes one group."
            )
    for path in filter(None, [output, series_output]):
        check_new(path, taken, "table")
        taken = [*taken, path]
    if plot is not None:
        check_picture(plot, taken)
    times = [track.times.to(where) for track in tracks]
    # Of a batch, only the first body or joint is compared.
    poses = [track.poses.reshape(-1, *track.poses.shape[-2:])[0].to(where) for track in tracks]
    try:
        table = compare(times, poses, first.group, names=names, progress=sys.stderr.isatty(), **options)
        if table["note"].all():
            raise ValueError(table["note"].iloc[0])
    except ValueError as error:
        if len(tracks) == 1:
            error.add_note(names[0])
        raise
    title, each = title_of(first) if len(tracks) == 1 else f"{len(tracks)} files", by_series(table)
    for frame, target in ((table, output), (each.rename(inert, level="series"), series_output)):
        if target is not None:
            with staged(target) as draft:
                frame.to_csv(draft, compression=None)
    if plot is not None:
        from ..plotting import plot_comparison

        save_picture(plot_comparison(table)[0, 0].figure, title, plot)
    tied = ties(table)
    data = {
        "input": names[0],
        "inputs": names,
        "group": repr(first.group),
        "gap": table.attrs["gap"],
        "horizon": table.attrs["horizon"],
        "priors": _records(table),
        "series": _records(each),
        "no_evidence": table.attrs["no_evidence"],
        "ties": {column: tied.index[tied[column]].tolist() for column in tied},
        "outputs": [str(path) for path in (output, series_output, plot) if path],
    }
    lines = [
        f"{title}: {sum(map(len, poses)):,} poses in {first.group}",
        *(f"\n{task_title(table, task)}\n{_block(table, tied, task)}" for task in TASKS),
        f"\nEvidence of the poses that were not held out\n{_evidence_block(table, tied)}",
        f"\n± is a standard error over {spread_over(table)}. * marks the best, and those that a paired test cannot "
        "tell from it.",
        *(f"{name}: {note}" for name, note in table["note"].items() if note),
        *(f"{name} has no evidence to compare. {why}" for name, why in table.attrs["no_evidence"].items()),
        *(f"Saved {path}." for path in data["outputs"]),
    ]
    return Report(data, "\n".join(lines))


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(table.reset_index().to_json(orient="records", double_precision=15))


def _block(table: pd.DataFrame, tied: pd.DataFrame, task: str) -> str:
    block = table[["kind"]].rename_axis(None)
    for score, (label, factor) in SCORES.items():
        if (column := f"{task}_{score}") in table:
            block[label] = _cells(table, tied, column, factor)
    if task == TASKS[-1]:
        block["seconds in all"] = table["seconds"].round(1)
    return block.to_string()


def _evidence_block(table: pd.DataFrame, tied: pd.DataFrame) -> str:
    block = table[["kind"]].rename_axis(None)
    block["log-evidence (nats a pose)"] = _cells(table, tied, EVIDENCE, 1.0, digits=6)
    return block.to_string()


def _cells(table: pd.DataFrame, tied: pd.DataFrame, column: str, factor: float, digits: int = 4) -> list[str]:
    def cell(value: float, error: float, is_best: bool) -> str:
        spread = "" if pd.isna(error) else f" ± {error:.2g}"
        return "  " if pd.isna(value) else f"{value:.{digits}g}{spread} {'*' if is_best else ' '}"

    marks = tied.get(column, [False] * len(table))
    return list(map(cell, factor * table[column], factor * table[f"{column}_se"], marks))
