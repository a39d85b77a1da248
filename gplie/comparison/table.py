"""From times and poses to a table of priors and their scores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import pandas as pd
from tqdm import tqdm

from ..checks import whole_number
from ..groups import Group
from ..inference import ConvergenceError
from ..likelihoods import WrappedGaussianLikelihood
from ..models.clock import Clock
from ..models.inputs import read_sensor
from .priors import Priors
from .scores import score, summarise
from .split import FEWEST_FOLDS, Split

_QUIET_SECONDS = 2.0


def compare(
    times: Any,
    poses: Any,
    group: Group,
    *,
    priors: Sequence[str] | None = None,
    extra: Mapping[str, Any] | None = None,
    gap: float | None = None,
    horizon: float | None = None,
    folds: int = 10,
    time_unit: str | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Scores Lie and Euclidean priors on held-out poses of one series. Returns one row for each prior.

    For each of `interpolation`, `gap` and `forecast` there are the columns `_rotation_error` (radians),
    `_position_error`, `_log_density` (nats a pose, against the Haar measure) and `_coverage` (of the 95%
    region), each with its standard error over folds in `_se`.

    Args:
        priors: the names of the built-in rows to run, instead of the usual ones.
        extra: more rows by name: a kernel, a dict of options for `gplie.fit`, or a function of (times,
            poses, group) that returns a fitted `LieGP`. Held-out poses reach it as NaN.
        gap, horizon: the seconds that a gap lasts and that a forecast looks ahead. One sets both.
        folds: into how many stretches of time the scores are divided, at most.
        progress: False hides the progress bar, which shows on standard error when the work is long.
    """
    sensor = read_sensor(times, poses, WrappedGaussianLikelihood(group), Clock.starting_at(times, time_unit))
    seconds, values = sensor.times, sensor.readings
    if seconds.ndim > 1:
        raise ValueError(f"compare takes one series, got a batch of shape {tuple(seconds.shape[:-1])}.")
    is_valid = ~values.isnan().any(-1)
    seconds, order = seconds.detach()[is_valid].sort(stable=True)
    truth = values.detach()[is_valid][order]
    split = Split.of(group, seconds, truth, gap, horizon, whole_number("folds", folds, FEWEST_FOLDS))

    known, extra = Priors(split), extra or {}
    names = [priors] if isinstance(priors, str) else priors
    names = [name for name, row in known.rows.items() if row.is_default] if names is None else names
    for name in set(names) - set(known.rows):
        raise ValueError(f"{name!r} is not a prior on {group}. Choose from: {', '.join(known.rows)}.")
    for name in set(names) & set(extra):
        raise ValueError(f"{name!r} is a built-in prior. Give yours another name.")
    rows = {name: known.rows[name] for name in names} | {
        name: known.custom(name, own) for name, own in extra.items()
    }
    if not rows:
        raise ValueError("There is no prior to compare: priors and extra are both empty.")

    by_fold: dict[str, dict[str, list[float]]] = defaultdict(dict)
    durations, notes = {}, dict.fromkeys(rows, "")
    for name in tqdm(
        rows, "Comparing", unit=" priors", delay=_QUIET_SECONDS, disable=progress is False, leave=False
    ):
        if rows[name].kind == "Euclidean":
            _ = known.guide  # Made off this row's clock.
        start = perf_counter()
        try:
            for column, own in score(split, truth, rows[name].run()).items():
                by_fold[column][name] = own
        except (ValueError, ConvergenceError) as error:
            if name in extra and isinstance(error, ValueError):
                raise
            notes[name] = str(error)
        durations[name] = perf_counter() - start
    table = summarise(by_fold, pd.Index(list(rows), name="prior"))
    table.insert(0, "kind", [row.kind for row in rows.values()])
    table = table.assign(seconds=pd.Series(durations), note=pd.Series(notes))
    table.attrs = {"gap": split.gap, "horizon": split.horizon, "folds": dict(by_fold)}
    return table
