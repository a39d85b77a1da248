"""The work of `compare`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from ..comparison import compare, ties
from ..comparison.scores import SCORES, task_title
from ..comparison.split import TASKS
from ..io.staging import staged
from .batches import find_device
from .inputs import Inputs, path_of, title_of
from .outputs import check_new
from .pictures import check_picture, save_picture
from .shell import Report


def run(inputs: Inputs, output: Path | None, plot: Path | None, device: str, **options: Any) -> Report:
    (track,), where = inputs.tracks, find_device(device)
    if output is not None:
        check_new(output, inputs.files, "table")
    if plot is not None:
        check_picture(plot, [*inputs.files, *filter(None, [output])])
    # Of a batch, only the first body or joint is compared.
    poses, title = track.poses.reshape(-1, *track.poses.shape[-2:])[0], title_of(track)
    try:
        table = compare(
            track.times.to(where), poses.to(where), track.group, progress=sys.stderr.isatty(), **options
        )
        if table["note"].all():
            raise ValueError(table["note"].iloc[0])
    except ValueError as error:
        error.add_note(str(path_of(track)))
        raise
    if output is not None:
        with staged(output) as draft:
            table.to_csv(draft, compression=None)
    if plot is not None:
        from ..plotting import plot_comparison

        save_picture(plot_comparison(table)[0, 0].figure, title, plot)
    tied = ties(table)
    data = {
        "input": str(path_of(track)),
        "group": repr(track.group),
        "gap": table.attrs["gap"],
        "horizon": table.attrs["horizon"],
        "priors": json.loads(table.reset_index().to_json(orient="records", double_precision=15)),
        "ties": {column: tied.index[tied[column]].tolist() for column in tied},
        "outputs": [str(path) for path in (output, plot) if path],
    }
    lines = [
        f"{title}: {len(poses):,} poses in {track.group}",
        *(f"\n{task_title(table, task)}\n{_block(table, tied, task)}" for task in TASKS),
        "\n± is a standard error over folds. * marks the best, and those that a paired test cannot tell from it.",
        *(f"{name}: {note}" for name, note in table["note"].items() if note),
        *(f"Saved {path}." for path in data["outputs"]),
    ]
    return Report(data, "\n".join(lines))


def _block(table: pd.DataFrame, tied: pd.DataFrame, task: str) -> str:
    block = table[["kind"]].rename_axis(None)
    for score, (label, factor) in SCORES.items():
        if (column := f"{task}_{score}") in table:
            marks = tied.get(column, [False] * len(table))
            block[label] = [
                "  " if pd.isna(value) else f"{value:.4g} ± {error:.2g} {'*' if mark else ' '}"
                for value, error, mark in zip(
                    factor * table[column], factor * table[f"{column}_se"], marks, strict=True
                )
            ]
    if task == TASKS[-1]:
        block["seconds in all"] = table["seconds"].round(1)
    return block.to_string()
