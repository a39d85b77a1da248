"""Checks that a series can be fitted, and finds the rows that a logger wrote twice."""

from __future__ import annotations

import torch
from torch import Tensor

from ..inference import Sensor
from ..inference.indexing import before, take

FEWEST_TIMES = 3


def without_copies(sensor: Sensor) -> Tensor:
    """The readings with exact copies of a row marked missing. A logger's repeat would pass for tiny noise."""
    flat = sensor.flat(sensor.times.shape[:-1], None)
    times, values = flat.times, flat.readings
    stamps, order = times.masked_fill(~flat.is_present, torch.inf).sort(dim=1, stable=True)
    is_repeat = stamps == before(stamps)
    is_repeat[:, 0] = False
    distinct = (stamps.isfinite() & ~is_repeat).sum(1)
    if (distinct < FEWEST_TIMES).any():
        worst = int(distinct.argmin())
        which = f"Series {worst} has" if len(times) > 1 else "There are"
        raise ValueError(
            f"Fitting needs valid poses at {FEWEST_TIMES} or more different times. {which} {int(distinct[worst])}."
        )
    if not (is_repeat & stamps.isfinite()).any():
        return sensor.readings
    for column in (*values.unbind(-1), times):
        order = take(order, take(column, order).argsort(dim=1, stable=True))
    rows = take(torch.cat([times.unsqueeze(-1), values], -1), order)
    is_copy = (rows == before(rows)).all(-1)
    is_copy[:, 0] = False
    is_copy = torch.empty_like(is_copy).scatter_(1, order, is_copy)
    return values.masked_fill(is_copy.unsqueeze(-1), torch.nan).view_as(sensor.readings)
