"""An ordinary GP on the coordinates of poses, fitted and scored as the Lie priors are."""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations

import torch
from torch import Tensor

from ..groups import SO3, Euclidean, Group
from ..models import LieGP
from .charts import Chart, Embedding, Euler, Logarithm
from .evidence import log_evidence
from .predictions import Prediction, predict
from .split import Split

_EMBEDDED = ("quaternion", "cosine and sine")


def coordinate_names(group: Group) -> list[str]:
    if SO3() in group.decoupled.factors:
        return ["quaternion", "rotation vector", "Euler angles"]
    if group.quaternions:
        return ["quaternion", "rotation vector"]
    return ["cosine and sine", "unwrapped angle"] if any(group.angular) else ["coordinates"]


def euclidean(
    name: str, split: Split, guide: Tensor, fit: Callable[[Tensor, Tensor, Group], LieGP]
) -> tuple[dict[str, Prediction], Callable[[], float]]:
    """The predictions, and a function that gives the evidence against the Haar measure.

    `guide` is a smooth path at every time of the split, made without its held-out poses. It picks each pose's
    sign and winding, so that neither a hole nor an outlier leaves a false jump.
    """
    factors, is_seen = split.group.decoupled.factors, split.is_seen.cpu()
    widths = [factor.width for factor in factors]
    guides = guide.cpu().split(widths, -1)
    charts, near = zip(*map(_smoothest, [name] * len(factors), factors, guides), strict=True)
    sizes = [part.shape[-1] for part in near]
    values = torch.full((len(is_seen), sum(sizes)), torch.nan, dtype=torch.float64)
    seen = zip(charts, split.poses.cpu()[is_seen].split(widths, -1), near, strict=True)
    values[is_seen] = torch.cat([chart.nearest(poses, path[is_seen]) for chart, poses, path in seen], -1)
    model = fit(split.times, values.to(split.poses), Euclidean(sum(sizes)))

    def judge(poses: Tensor, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        # The axes of a Euclidean model are independent.
        laws = mean.split(sizes, -1), covariance.diagonal(0, -2, -1).split(sizes, -1)
        parts = zip(charts, poses.split(widths, -1), *laws, strict=True)
        terms = [torch.stack([chart.log_density(*own), chart.distance(*own)]) for chart, *own in parts]
        density, distance = torch.stack(terms).sum(0)
        return density, distance

    def element(mean: Tensor) -> Tensor:
        return torch.cat(
            [chart.element(part) for chart, part in zip(charts, mean.split(sizes, -1), strict=True)], -1
        )

    def evidence() -> float:
        # The first pose is given, so its volume is not in the evidence.
        parts = zip(charts, values[is_seen][1:].split(sizes, -1), strict=True)
        volume = sum(float(chart.log_volume(part).mean()) for chart, part in parts)
        return log_evidence(model, split) - volume

    laws = predict(model, split)
    return {
        task: law.prediction(element(law.mean), judge, split.group.dim) for task, law in laws.items()
    }, evidence


def _smoothest(name: str, factor: Group, path: Tensor) -> tuple[Chart, Tensor]:
    """Of the charts of this kind, the one that keeps the path farthest from its singularities."""
    charts: list[Chart] = [Logarithm(factor, factor.identity(dtype=torch.float64))]
    if name in _EMBEDDED and any(factor.angular):
        charts = [Embedding(factor)]
    elif name == "Euler angles" and factor == SO3():
        charts = [Euler(factor, "".join(axes)) for axes in permutations("ZYX")]
    elif factor.quaternions:
        charts.append(Logarithm(factor, torch.linalg.eigh(path.T @ path)[1][:, -1]))
    return min(
        ((chart, chart.unwrap(path)) for chart in charts), key=lambda pair: float(pair[1].diff(dim=0).norm())
    )
