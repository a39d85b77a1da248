"""Checks that a series can be fitted, and finds the rows that a logger wrote twice."""

from __future__ import annotations

import torch
from torch import Tensor

from ..inference.indexing import before, take
from ..models.series import Series

_FEWEST_TIMES = 3


def without_copies(series: Series) -> Tensor:
    """The readings with exact copies of a row marked missing. A logger's repeat would pass for tiny noise."""
    times, values = series.flat(series.times.shape[:-1])
    stamps, order = times.masked_fill(values.isnan().any(-1), torch.inf).sort(dim=1, stable=True)
    is_repeat = stamps == before(stamps)
    is_repeat[:, 0] = False
    distinct = (stamps.isfinite() & ~is_repeat).sum(1)
    if (distinct < _FEWEST_TIMES).any():
        worst = int(distinct.argmin())
        which = f"Series {worst} has" if len(times) > 1 else "There are"
        raise ValueError(
            f"Fitting needs valid poses at {_FEWEST_TIMES} or more different times. {which} {int(distinct[worst])}."
        )
    if not (is_repeat & stamps.isfinite()).any():
        return series.values
    for column in (*values.unbind(-1), times):
        order = take(order, take(column, order).argsort(dim=1, stable=True))
    rows = take(torch.cat([times.unsqueeze(-1), values], -1), order)
    is_copy = (rows == before(rows)).all(-1)
    is_copy[:, 0] = False
    is_copy = torch.empty_like(is_copy).scatter_(1, order, is_copy)
    return values.masked_fill(is_copy.unsqueeze(-1), torch.nan).view_as(series.values)
