"""Says what a fit did to a file's rows: which were held or set aside, and how far stamps and poses moved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..fitting.inspection import describe_restamping
from ..io.encoding import POSITION
from ..io.objects import tangent_names
from .batches import Batch

# The entries of a fit's report that list rows, and all that are told for each series.
_ROWS = ("outliers", "held", "jumps")
_FOUND = (*_ROWS, "restamped", "rounding")


class Changes(NamedTuple):
    """Of one joint or body, or of a file's only series, which has no name."""

    name: str | None
    found: dict[str, Any]
    #: How far each valid pose is from the fitted path, under "length" and "angle".
    distances: dict[str, np.ndarray]


def changes(batch: Batch, place: int, names: Sequence[str], moves: Tensor) -> list[Changes]:
    """For the member at this place, whose `moves` are (N, dim) or (names, N, dim)."""
    axes, is_angle = tangent_names(batch.group), np.array(batch.group.angular)
    is_length = np.isin(axes, POSITION) if is_angle.any() else ~is_angle
    kinds = {kind: own for kind, own in (("length", is_length), ("angle", is_angle)) if own.any()}
    entries, series = {name: batch.found(name, place) for name in _FOUND}, []
    for k, own in enumerate(moves.numpy().reshape(-1, *moves.shape[-2:])):
        found, own = {name: values[k] for name, values in entries.items()}, own[~np.isnan(own).any(1)]
        found["rounding"] = {
            axis: step for axis, step in zip(axes, found["rounding"] or (), strict=False) if step
        }
        distances = {kind: np.linalg.norm(own[:, columns], axis=1) for kind, columns in kinds.items()}
        series.append(Changes(names[k] if names else None, found, distances))
    return series


def sum_up(series: Sequence[Changes]) -> dict[str, Any]:
    """A file's entries in the report. Those of its joints or bodies are under "series"."""
    if series[0].name is None:
        return series[0].found | {"moved": _moved(series), "series": []}
    each = [{"name": own.name, **own.found, "moved": _moved([own])} for own in series]
    return dict.fromkeys(_FOUND) | {"moved": _moved(series), "series": each}


def change_lines(file: dict[str, Any]) -> dict[str, list[str]]:
    """The items of each line of text."""
    joints, moved = file["series"], []
    for kind, own in file["moved"].items():
        unit, most = " rad" * (kind == "angle"), [joint for joint in joints if kind in joint["moved"]]
        where = f" ({max(most, key=lambda joint: joint['moved'][kind]['most'])['name']})" if most else ""
        moved.append(f"{kind} {own['median']:.2g}{unit} (median) to {own['most']:.2g}{unit}{where}")
    restamped = [own["restamped"] for own in joints or [file] if own["restamped"]]
    among = f" ({len(restamped)} of {len(joints)} series)" * bool(joints)
    return {
        "stamps": [describe_restamping(own) + among for own in restamped[:1]],
        "rounding": [f"{axis} {step:.3g}" for axis, step in (file["rounding"] or {}).items()]
        + [joint["name"] for joint in joints if joint["rounding"]],
        **{
            name: _stretches(file[name] or [])
            + [f"{len(own[name]):,} of {own['name']}" for own in joints if own[name]]
            for name in _ROWS
        },
        "moved": moved,
    }


def _moved(series: Sequence[Changes]) -> dict[str, dict[str, float]]:
    pooled = {
        kind: np.concatenate([own.distances[kind] for own in series if kind in own.distances])
        for kind in sorted({kind for own in series for kind in own.distances}, reverse=True)
    }
    return {kind: {"median": float(np.median(own)), "most": float(own.max())} for kind, own in pooled.items()}


def _stretches(rows: list[int]) -> list[str]:
    """Counted from 1, with neighbours joined."""
    parts = np.split(np.array(rows) + 1, np.flatnonzero(np.diff(rows) != 1) + 1) if rows else []
    return [f"poses {own[0]} to {own[-1]}" if len(own) > 1 else f"pose {own[0]}" for own in parts]
