"""What a prior says of held-out poses, and how a fitted `LieGP` comes to say it."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributions import WrappedNormal
from ..fitting.bursts import level_ahead
from ..groups import Group
from ..likelihoods import ContaminatedLikelihood
from ..models import Dispersion, Intensity, LieGP
from ..models.dispersion import region_limit, squared_distance
from .split import Split

LEVEL = 0.95
# Each forecast is given all of its past, or as much as keeps the whole batch to this many poses.
_POSES_IN_ALL_PASTS = 20_000

#: From poses (M, width), a mean and a covariance: the log-density and the squared distance of each pose.
Judge = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Prediction(NamedTuple):
    """Poses (M, width), and a function that gives the true ones' log-density, and whether they are in their regions."""

    mean: Tensor
    judge: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None


class Law(NamedTuple):
    """A new observation's law in its model's own group. `wild` is the rate and extra variances of outliers."""

    mean: Tensor
    covariance: Tensor
    wild: tuple[Tensor, Tensor] | None = None
    dispersion: Dispersion | None = None

    def prediction(self, mean: Tensor, judge: Judge, dim: int) -> Prediction:
        def mixed(poses: Tensor) -> tuple[Tensor, Tensor]:
            density, distance = judge(poses, self.mean, self.covariance)
            is_inside = distance < region_limit(self.dispersion, dim, LEVEL)
            if self.dispersion is not None:
                density = self.dispersion.log_density(
                    lambda factor: judge(poses, self.mean, self.covariance * factor[:, None, None])[0],
                    distance,
                    dim,
                )
            if self.wild is None:
                return density, is_inside
            rate, variance = self.wild
            wide = judge(poses, self.mean, self.covariance + variance.diag_embed())[0]
            return torch.logaddexp(density + (-rate).log1p(), wide + rate.log()), is_inside

        return Prediction(mean, mixed)

    def on(self, group: Group) -> Prediction:
        def judge(poses: Tensor, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
            density = WrappedNormal(group, mean, covariance, validate_args=False).log_prob(poses)
            return density, squared_distance(group, mean, covariance, poses)

        return self.prediction(self.mean, judge, group.dim)


@torch.no_grad()
def predict(model: LieGP, split: Split) -> dict[str, Law]:
    """Each task's laws, on the CPU, from a model that was fitted to the rows of the split."""
    likelihood, wild = model.likelihood, None
    if isinstance(likelihood, ContaminatedLikelihood):
        wild = likelihood.outlier_rate.double().cpu(), likelihood.outlier_noise.double().cpu()
    laws, dispersion = {}, model.dispersion and deepcopy(model.dispersion).cpu()
    for name, task in split.tasks.items():
        times = split.times[task.rows]
        own, times = (_pasts(model, split), times[:, None]) if name == "forecast" else (model, times)
        posterior = own.predict(times, observation_noise=True)
        mean, covariance = posterior.mean.flatten(0, -2), posterior.covariance.flatten(0, -3)
        laws[name] = Law(mean.double().cpu(), covariance.double().cpu(), wild, dispersion)
    return laws


def _pasts(model: LieGP, split: Split) -> LieGP:
    """The model on a batch of series, each of which ends at a forecast's origin."""
    times, values = model.sensors[0].times, model.sensors[0].readings
    origins = split.tasks["forecast"].origins
    length = min(int(origins.max()) + 1, _POSES_IN_ALL_PASTS // len(origins))
    rows = origins[:, None] + torch.arange(1 - length, 1, device=origins.device)
    copy = deepcopy(model)
    copy.set_train_data(
        times[rows.clamp(min=0)], values[rows.clamp(min=0)].masked_fill(rows[..., None] < 0, torch.nan)
    )
    copy.jumps = model.jumps
    copy.intensity, copy.noise_intensity = (
        None if own is None else _up_to(own, times[origins])
        for own in (model.intensity, model.noise_intensity)
    )
    return copy


def _up_to(intensity: Intensity, origins: Tensor) -> Intensity:
    """One for each origin. A level after it would tell how lively the future is."""
    knots, levels = (part[0] for part in intensity.flat(torch.Size()))
    last = (torch.searchsorted(knots, origins, right=True) - 1).clamp(min=0)
    average = levels.exp().cumsum(0)[last] / (last[:, None] + 1)
    is_past = torch.arange(len(knots), device=last.device) < last[:, None]
    return Intensity(
        knots, torch.where(is_past[..., None], levels, level_ahead(levels[last], average)[:, None])
    )


def geodesic(
    group: Group, times: Tensor, poses: Tensor, queries: Tensor, before: Tensor | None = None
) -> Tensor:
    """Along the geodesic through the two valid poses around each query, or the last two up to `before`."""
    is_seen = ~poses.isnan().any(-1)
    times, poses = times[is_seen], poses[is_seen]
    is_new = times.diff(prepend=times[:1] - 1) > 0
    times, poses = times[is_new], poses[is_new]
    right = torch.searchsorted(times, (queries if before is None else before).contiguous()).clamp(
        1, len(times) - 1
    )
    fraction = (queries - times[right - 1]) / (times[right] - times[right - 1])
    return group.retract(
        poses[right - 1], fraction[:, None] * group.difference(poses[right - 1], poses[right])
    )
