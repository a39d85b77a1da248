"""Takes a batch or a list of clips apart into the series that are compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from torch import Tensor

from ..fitting.inspection import inspect_rows
from ..groups import Group
from ..likelihoods import WrappedGaussianLikelihood
from ..models.clock import Clock
from ..models.inputs import read_sensor


def read_series(
    times: Any, poses: Any, group: Group, names: Sequence[Any] | None, time_unit: str | None
) -> dict[Any, tuple[Tensor, Tensor]]:
    """Each series' sorted seconds and valid poses, by its name."""
    if not _are_clips(times):
        found = _members(times, poses, group, time_unit)
        return dict(zip(_names(names, len(found)), found, strict=True))
    if not hasattr(poses, "__len__") or len(poses) != len(times):
        raise ValueError(f"There are {len(times)} clips of times, so poses must be a list of as many clips.")
    series = {}
    for name, *clip in zip(_names(names, len(times)), times, poses, strict=True):
        with naming(name, len(times)):
            series[name], *others = _members(clip[0], clip[1], group, time_unit)
            if others:
                raise ValueError(f"A clip in a list is one series, got a batch of {1 + len(others)}.")
    return series


@contextmanager
def naming(name: Any, count: int) -> Iterator[None]:
    """Says which of `count` series an error is about."""
    try:
        yield
    except ValueError as error:
        if count == 1:
            raise
        raise ValueError(about(name, str(error))) from error


def about(name: Any, message: str) -> str:
    return f"Series {name}: {message}"


def _are_clips(times: Any) -> bool:
    """A list of single times, bare or each in a list of its own, is one series."""
    return isinstance(times, list | tuple) and any(np.ndim(clip) > 0 and len(clip) > 1 for clip in times)


def _members(times: Any, poses: Any, group: Group, time_unit: str | None) -> list[tuple[Tensor, Tensor]]:
    sensor = read_sensor(times, poses, WrappedGaussianLikelihood(group), Clock.starting_at(times, time_unit))
    # A held row is no truth to score against, and the stamps of a packet are no times to predict at.
    found, members = inspect_rows(sensor), []
    for index in np.ndindex(*sensor.times.shape[:-1]):
        values = sensor.readings[index].detach()
        is_valid = ~values.isnan().any(-1)
        is_valid[reduce(getitem, index, found.report["held"])] = False
        seconds, order = found.sensor.times[index].detach()[is_valid].sort(stable=True)
        members.append((seconds, values[is_valid][order]))
    return members


def _names(names: Sequence[Any] | None, count: int) -> list[Any]:
    if not count:
        raise ValueError("There is no series to compare: the batch is empty.")
    names = list(range(count)) if names is None else [names] if isinstance(names, str) else list(names)
    if len(names) != count:
        raise ValueError(f"There are {count} series, and {len(names)} names.")
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"{uses} series are named {name!r}. Each needs a name of its own.")
    return names
