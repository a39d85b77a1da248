"""From times and poses to a fitted model, in one call."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import gpytorch
import torch
from torch import Tensor
from tqdm import tqdm

from ..groups import Group
from ..inference.indexing import before, take
from ..kernels import IntegratedKernel, MaternKernel, ScaleKernel, convert
from ..likelihoods import KnownCovarianceLikelihood, LieLikelihood, WrappedGaussianLikelihood
from ..models import LieGP
from ..models.clock import Clock
from ..models.series import Series, as_tensor
from .learn import refine, sketch

_FEWEST_TIMES = 3
_QUIET_SECONDS = 2.0


def fit(
    times: Any,
    poses: Any,
    group: Group,
    *,
    kernel: gpytorch.kernels.Kernel | None = None,
    likelihood: LieLikelihood | None = None,
    prior_group: Group | None = None,
    covariance: Any = None,
    share: bool = False,
    time_unit: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> LieGP:
    """Learns a prior and the noise from poses (..., N, width) at times (..., N). Returns a model in eval mode.

    Args:
        kernel, likelihood, prior_group: fix that choice. Modules are copied, and their values are learned
            from the data, except those that do not require a gradient.
        covariance: the known noise (..., N, dim, dim) of each pose, in the body frame.
        share: learn one set of hyperparameters for a whole batch, instead of one for each series.
        progress: False hides the progress bar, which shows on standard error when the work is long.
        options: passed to `LieGP`.
    """
    poses = as_tensor(poses, "poses")
    if covariance is not None:
        if likelihood is not None:
            raise ValueError("Give covariance= or likelihood=, not both.")
        likelihood = KnownCovarianceLikelihood(group, covariance)
    probe = likelihood or WrappedGaussianLikelihood(group)
    if probe.group != group:
        raise ValueError(f"The likelihood is on {probe.group}, and the poses are on {group}.")
    series = Series.read(times, poses.detach(), probe, Clock.starting_at(times, time_unit))
    values = _without_copies(series)
    batch = torch.Size() if share else series.times.shape[:-1]

    def candidates() -> Iterator[LieGP]:
        for own_group in [prior_group] if prior_group else dict.fromkeys([group, group.decoupled]):
            for own_kernel in [_for_batch(kernel, batch)] if kernel else _default_kernels(batch, group):
                noise = deepcopy(likelihood) or WrappedGaussianLikelihood(group, batch_shape=batch)
                yield LieGP(
                    times, values, noise, own_kernel, prior_group=own_group, time_unit=time_unit, **options
                )

    bar = tqdm(desc="Fitting", unit=" steps", delay=_QUIET_SECONDS, disable=progress is False, leave=False)
    with bar, torch.inference_mode(False), torch.enable_grad():
        sketches = [(model, sketch(model, bar.update)) for model in candidates()]
        model, first = min(sketches, key=lambda pair: pair[1].loss)
        refine(model, first, bar.update)
    return model.to(poses.dtype).eval()


def _default_kernels(batch: torch.Size, group: Group) -> list[gpytorch.kernels.Kernel]:
    axes = torch.Size([*batch, group.dim])
    return [
        IntegratedKernel(ScaleKernel(MaternKernel(nu, batch_shape=axes), batch_shape=axes))
        for nu in (0.5, 1.5)
    ]


def _for_batch(kernel: gpytorch.kernels.Kernel, batch: torch.Size) -> gpytorch.kernels.Kernel:
    """A copy of the kernel, with its own values for each series unless it has series axes already."""
    kernel = deepcopy(convert(kernel))
    if not batch or len(kernel.batch_shape) > 1:
        return kernel
    for part in (module for module in kernel.modules() if isinstance(module, gpytorch.kernels.Kernel)):
        for raw in part.parameters(recurse=False):
            own = raw.data if part.batch_shape else raw.data[None]
            raw.data = own.expand(*batch, *own.shape).clone()
        part.batch_shape = batch + (part.batch_shape or (1,))
    return kernel


def _without_copies(series: Series) -> Tensor:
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
