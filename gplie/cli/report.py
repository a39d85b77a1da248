"""Says what was read, what was learned and what was written."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..io import Trajectory
from ..io.encoding import POSITION
from ..io.objects import tangent_names
from ..io.schema import STANDARD
from ..io.tabular import TableSource
from ..io.write import keeps_other_columns
from .batches import Batch
from .changes import Changes, change_lines, changes, sum_up
from .inputs import parts_of, path_of
from .outputs import Target
from .shell import Report


def describe(
    tracks: Sequence[Trajectory],
    batches: Sequence[Batch],
    targets: Sequence[Target] = (),
    written: Sequence[Sequence[Path]] = (),
    pictures: Sequence[Path] = (),
    saved: Path | None = None,
) -> Report:
    """With no targets the models are the result, and the text has them in full."""
    files = [_input(track) for track in tracks]
    models = [_model(batch, tracks) for batch in batches]
    changed: list[list[Changes]] = [[] for _ in tracks]
    for batch in batches:
        noise = batch.model.likelihood.typical_covariance().detach().diagonal(0, -2, -1).sqrt()
        noise = noise.expand(*batch.poses.shape[:-2], batch.group.dim)
        moves = batch.moves()
        for place, k in enumerate(batch.members):
            part = next(part for part in parts_of(tracks[k]) if part.group == batch.group)
            changed[k] += changes(batch, place, part.names, batch.share(moves, place))
            # A file's joints or bodies are summed up by their root mean square.
            own = batch.share(noise, place).reshape(-1, batch.group.dim).square().mean(0).sqrt()
            files[k]["noise_std"] |= zip(tangent_names(batch.group), own.tolist(), strict=True)
    for file, series in zip(files, changed, strict=True):
        file |= sum_up(series)
    for file, track, target, paths in zip(files, tracks, targets, written, strict=False):
        file |= {"outputs": list(map(str, paths)), "output_poses": len(target.stamps.seconds)}
        same = keeps_other_columns(track, target.form, target.stamps)
        file["copied_columns" if same else "columns_left_out"] = file.pop("other_columns")
    for file, picture in zip(files, pictures, strict=False):
        file["plot"] = str(picture)
    if saved is not None:
        files[0]["outputs"] = [str(saved)]
    lines = [line for file in files for line in _lines(file)]
    if not targets:
        lines += [f"\n{', '.join(model['inputs'])}\n{model['summary']}" for model in models]
    return Report({"files": files, "models": models}, "\n".join(lines))


def _input(track: Trajectory) -> dict[str, Any]:
    source, used, other = track.source, [], []
    if isinstance(source, TableSource):
        layout = source.layouts[0]
        used = [source.name(k) for k in sorted(source.pose_columns)]
        other = [name for k in source.other_columns if (name := source.name(k))]
        if layout.encoding.has_angles:
            used[-1] += " (as degrees)" if layout.encoding.degrees else " (as radians)"
    missing = track.poses.isnan().any(-1)
    # Where rows take turns between bodies, each row is missing for all but one of them.
    missing = missing.all(0) if getattr(source, "owners", None) is not None else missing
    return {
        "input": str(path_of(track)),
        "format": source and source.format,
        "group": repr(track.group),
        "poses": len(track.times),
        "joints": list(track.names),
        "missing": int(missing.sum()),
        "duration": float(track.times.max() - track.times.min()),
        "pose_columns": used,
        "other_columns": other,
        "noise_std": {},
    }


def _model(batch: Batch, tracks: Sequence[Trajectory]) -> dict[str, Any]:
    summary = batch.model.summary()
    return {
        "inputs": [str(path_of(tracks[k])) for k in batch.members],
        "prior": summary.prior,
        "hyperparameters": {name: value.tolist() for name, value in summary.values.items()},
        "summary": str(summary),
    }


def _lines(file: dict[str, Any]) -> list[str]:
    joints = f" of {len(file['joints'])} {'joints' if file['format'] == 'bvh' else 'bodies'}" * bool(
        file["joints"]
    )
    missing = f", {file['missing']:,} missing" * bool(file["missing"])
    details = {
        "bodies": file["joints"] if file["format"] != "bvh" else [],
        "pose": file["pose_columns"] if file["format"] not in STANDARD and not file["joints"] else [],
        "noise sd": [
            f"{axis} {value:.2g}" + " rad" * (axis not in POSITION)
            for axis, value in file["noise_std"].items()
        ],
        **change_lines(file),
        "copied": file.get("copied_columns"),
        "left out": file.get("columns_left_out"),
        "wrote": [*file.get("outputs", ()), *filter(None, [file.get("plot")])],
    }
    return [
        f"{file['input']}: {file['format'].upper()}, {file['poses']:,} poses{joints} in {file['group']} "
        f"over {file['duration']:.6g} s{missing}",
        *(f"  {label:<10}{_some(items)}" for label, items in details.items() if items),
    ]


def _some(items: Sequence[str], most: int = 12) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)
