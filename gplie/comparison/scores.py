"""Scores by fold, and what they say about the differences between priors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from .predictions import LEVEL, Prediction
from .split import Split

#: How each score is shown to people: its label, and the factor to that unit.
SCORES = {
    "rotation_error": ("rotation error (°)", math.degrees(1)),
    "position_error": ("position error", 1.0),
    "log_density": ("log-density (nats)", 1.0),
    "coverage": ("in the 95% region (%)", 100.0),
}
EVIDENCE = "log_evidence"
#: For each score's column, each prior's value in each fold. In a table of many series, each series is a fold.
Folds = Mapping[str, Mapping[str, list[float]]]


def score(split: Split, truth: Tensor, predictions: Mapping[str, Prediction]) -> dict[str, list[float]]:
    """Each column's value in each fold. Errors are root mean squares, and the other scores are means."""
    group, scores = split.group, {}
    is_angle = torch.tensor(group.angular)
    for name, task in split.tasks.items():
        (mean, judge), poses, folds = predictions[name], truth[task.rows].cpu(), task.folds.cpu()
        squares = group.decoupled.difference(mean, poses).square()
        axes = {"rotation_error": is_angle, "position_error": ~is_angle}
        values = {column: squares[:, own].sum(-1) for column, own in axes.items() if own.any()}
        if judge is not None:
            values["log_density"], is_inside = judge(poses)
            values["coverage"] = is_inside.double()
        for column, own in values.items():
            means = folds.bincount(own) / folds.bincount()
            scores[f"{name}_{column}"] = (means.sqrt() if column in axes else means).tolist()
    return scores


def summarise(folds: Folds, priors: pd.Index, reference: str | None = None) -> pd.DataFrame:
    """Each score's mean over folds and its standard error, after taking off the reference's in each fold."""
    columns: dict[str, pd.Series] = {}
    for column, own in folds.items():
        values = pd.DataFrame(own, dtype=float).reindex(columns=priors)
        if reference is not None:
            values = values.sub(values[reference], axis=0)
        columns |= {column: values.mean(skipna=False), f"{column}_se": values.sem(skipna=False)}
    return pd.DataFrame(columns, index=priors)


def differences(table: pd.DataFrame, reference: str = "automatic") -> pd.DataFrame:
    """Each score of a comparison minus the reference prior's, with the standard error of that difference.

    Some stretches or series are hard for every prior. Pairing takes that out, so these errors are smaller.
    """
    if reference not in table.index:
        raise ValueError(f"{reference!r} is not one of the table's priors: {', '.join(table.index)}.")
    return summarise(_folds(table), table.index, reference)


def ties(table: pd.DataFrame) -> pd.DataFrame:
    """For each error and log-density, which priors a paired t-test at 5% cannot tell from the best.

    The evidence is tested too, if there are several series.
    """
    result = {}
    for column, own in _folds(table).items():
        if column.endswith("coverage") or table[column].isna().all() or max(map(len, own.values())) < 2:
            continue
        best = table[column].idxmin() if column.endswith("error") else table[column].idxmax()
        behind = summarise({column: own}, table.index, best)
        margin = stats.t.ppf((1 + LEVEL) / 2, len(own[best]) - 1) * behind[f"{column}_se"]
        result[column] = behind[column].abs() <= margin
    return pd.DataFrame(result, index=table.index)


def task_title(table: pd.DataFrame, task: str) -> str:
    titles = {
        "interpolation": "Between samples",
        "gap": "In gaps of {gap:.3g} s",
        "forecast": "{horizon:.3g} s ahead",
    }
    return titles[task].format(**table.attrs)


def spread_over(table: pd.DataFrame) -> str:
    """What the standard errors run over."""
    count = len(table.attrs.get("series", ()))
    return f"{count} series" if count > 1 else "folds"


def kept(table: pd.DataFrame, key: str) -> Any:
    if key not in table.attrs:
        raise ValueError("Expected a table from gplie.compare, which keeps each fold's scores in its attrs.")
    return table.attrs[key]


def _folds(table: pd.DataFrame) -> Folds:
    return {column: own for column, own in kept(table, "folds").items() if column in table}
