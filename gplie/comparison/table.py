"""From times and poses to a table of priors and their scores."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor
from tqdm import tqdm

from ..checks import whole_number
from ..groups import Group
from ..inference import ConvergenceError
from .priors import Priors, Row
from .scores import EVIDENCE, kept, score, summarise
from .series import about, naming, read_series
from .split import FEWEST_FOLDS, Split, step_and_usual_gap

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
    names: Sequence[Any] | None = None,
    time_unit: str | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Scores Lie and Euclidean priors on held-out poses. Returns one row for each prior.

    For each of `interpolation`, `gap` and `forecast` there are the columns `_rotation_error` (radians),
    `_position_error`, `_log_density` (nats a pose, against the Haar measure) and `_coverage` (of the 95%
    region), each with its standard error over folds in `_se`. `log_evidence` is that of the poses that were
    not held out, in nats a pose, and NaN where it cannot be compared with the other rows'.

    Args:
        times, poses: one series, a batch that may be padded, or two lists of clips. Each series is fitted on
            its own. With several, means and standard errors run over them, and
            `gplie.comparison.by_series` gives each one's scores.
        priors: the names of the built-in rows to run, instead of the usual ones.
        extra: more rows by name: a kernel, a dict of options for `gplie.fit`, or a function of (times,
            poses, group) that returns a fitted `LieGP`. Held-out poses reach it as NaN.
        gap, horizon: the seconds that a gap lasts and that a forecast looks ahead. One sets both.
        folds: into how many stretches of time the scores are divided, at most.
        names: what to call each series, instead of its number.
        progress: False hides the progress bar, which shows on standard error when the work is long.
    """
    folds, extra = whole_number("folds", folds, FEWEST_FOLDS), extra or {}
    series = read_series(times, poses, group, names, time_unit)
    splits = _splits(series, group, gap, horizon, folds)
    first = next(iter(splits.values()))
    kinds = {name: row.kind for name, row in _rows(Priors(first), priors, extra).items()}
    outcomes: dict[Any, dict[str, _Outcome]] = {name: {} for name in series}
    quiet = {"delay": _QUIET_SECONDS, "disable": progress is False, "leave": False}
    with tqdm(desc="Comparing", total=len(series) * len(kinds), unit=" fits", **quiet) as bar:
        for name, split in splits.items():
            known = Priors(split)
            for prior, row in _rows(known, priors, extra).items():
                if row.kind == "Euclidean":
                    _ = known.guide  # Made off this row's clock.
                with naming(name, len(series)):
                    outcomes[name][prior] = _run(row, split, series[name][1], is_users=prior in extra)
                bar.update()

    tables = {name: _table(kinds, own) for name, own in outcomes.items()}
    if len(series) > 1:
        table = _table(
            kinds, {prior: _pool({k: own[prior] for k, own in outcomes.items()}) for prior in kinds}
        )
    else:
        (table,) = tables.values()
    # Plain values, since pandas copies and compares attrs, and some formats save them as JSON.
    parts = {
        name: own.assign(poses=int(splits[name].is_seen.sum()) - 1).to_dict("index")
        for name, own in tables.items()
    }
    table.attrs |= {"gap": first.gap, "horizon": first.horizon, "series": parts}
    return table


def by_series(table: pd.DataFrame) -> pd.DataFrame:
    """Each series' own scores, from a table of `gplie.compare`, with a row for each series and prior.

    Standard errors run over that series' folds. `poses` is the number of poses in its evidence.
    """
    parts = {
        name: pd.DataFrame.from_dict(own, "index").loc[table.index]
        for name, own in kept(table, "series").items()
    }
    index = pd.Index(list(parts), name="series", tupleize_cols=False)
    rows = pd.concat(parts.values())
    return rows[[*table.columns.intersection(rows.columns), "poses"]].set_axis(
        pd.MultiIndex.from_product([index, table.index])
    )


class _Outcome(NamedTuple):
    """One prior's scores in each fold, with why it has none and why it has no evidence."""

    scores: dict[str, list[float]]
    seconds: float
    note: str = ""
    no_evidence: str = ""


def _splits(
    series: Mapping[Any, tuple[Tensor, Tensor]],
    group: Group,
    gap: float | None,
    horizon: float | None,
    folds: int,
) -> dict[Any, Split]:
    """All have gaps of one length. By default it suits the shortest series, and spans a step of the slowest."""
    for option, value in (("gap", gap), ("horizon", horizon)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{option} must be a positive number of seconds, got {value}.")
    lengths, splits = [], {}
    for name, (times, _) in series.items():
        with naming(name, len(series)):
            lengths.append(step_and_usual_gap(times))
    steps, usual = zip(*lengths, strict=True)
    gap = gap or horizon or max(min(usual), *steps)
    for name, (times, poses) in series.items():
        with naming(name, len(series)):
            splits[name] = Split.of(group, times, poses, gap, horizon, folds)
    return splits


def _rows(known: Priors, priors: Sequence[str] | None, extra: Mapping[str, Any]) -> dict[str, Row]:
    names = [priors] if isinstance(priors, str) else priors
    names = [name for name, row in known.rows.items() if row.is_default] if names is None else names
    for name in set(names) - set(known.rows):
        raise ValueError(
            f"{name!r} is not a prior on {known.split.group}. Choose from: {', '.join(known.rows)}."
        )
    for name in set(names) & set(extra):
        raise ValueError(f"{name!r} is a built-in prior. Give yours another name.")
    rows = {name: known.rows[name] for name in names} | {
        name: known.custom(name, own) for name, own in extra.items()
    }
    if not rows:
        raise ValueError("There is no prior to compare: priors and extra are both empty.")
    return rows


def _run(row: Row, split: Split, truth: Tensor, is_users: bool) -> _Outcome:
    start = perf_counter()
    try:
        fitted = row.run()
        scores = score(split, truth, fitted.predictions)
    except (ValueError, ConvergenceError) as error:
        if is_users and isinstance(error, ValueError):
            raise
        return _Outcome({}, perf_counter() - start, note=str(error))
    seconds = perf_counter() - start
    try:
        return _Outcome(scores | {EVIDENCE: [fitted.log_evidence()]}, seconds)
    except (ValueError, ConvergenceError) as error:
        return _Outcome(scores, seconds, no_evidence=str(error))


def _pool(outcomes: Mapping[Any, _Outcome]) -> _Outcome:
    """Makes a fold of each series. A score that one lacks is NaN there, so no mean is over fewer series."""
    columns = dict.fromkeys(column for own in outcomes.values() for column in own.scores)
    return _Outcome(
        {
            column: [fmean(own.scores.get(column, [math.nan])) for own in outcomes.values()]
            for column in columns
        },
        sum(own.seconds for own in outcomes.values()),
        _first_reason({name: own.note for name, own in outcomes.items()}),
        _first_reason({name: own.no_evidence for name, own in outcomes.items()}),
    )


def _first_reason(reasons: Mapping[Any, str]) -> str:
    """With its series, unless it is the same for all."""
    name = next((name for name, reason in reasons.items() if reason), next(iter(reasons)))
    return reasons[name] if len(set(reasons.values())) == 1 else about(name, reasons[name])


def _table(kinds: Mapping[str, str], outcomes: Mapping[str, _Outcome]) -> pd.DataFrame:
    by_fold: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for prior, outcome in outcomes.items():
        for column, own in outcome.scores.items():
            by_fold[column][prior] = own
    # The evidence comes last, and is there even if no row has one.
    by_fold[EVIDENCE] = by_fold.pop(EVIDENCE, {})
    table = summarise(by_fold, pd.Index(list(kinds), name="prior"))
    table.insert(0, "kind", list(kinds.values()))
    table = table.assign(
        seconds=[own.seconds for own in outcomes.values()], note=[own.note for own in outcomes.values()]
    )
    reasons = {prior: own.no_evidence for prior, own in outcomes.items() if own.no_evidence}
    table.attrs = {"folds": dict(by_fold), "no_evidence": reasons}
    return table
