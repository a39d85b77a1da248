"""A random factor on all of a posterior's variances, which makes its predictions Student's t."""

from __future__ import annotations

from collections.abc import Callable

import torch
from scipy.special import chdtri, fdtri
from torch import Tensor

from ..groups import Group

#: Degrees of freedom that no data could tell from a Gaussian.
GAUSSIAN = 1e8
# The grid of log-precisions in a density, in standard deviations about their mode. The lower tail is the longer.
_NODES = (-7.0, 3.5, 16)


class Dispersion(torch.nn.Module):
    """Multiplies the posterior's variances by `scale` / w, where w is a Gamma with mean 1 and shape `deg_free` / 2.

    Both have the shape () or that of the batch. One w serves a whole path. Assign one to `model.dispersion`.
    """

    scale: Tensor
    deg_free: Tensor

    def __init__(self, scale: Tensor, deg_free: Tensor) -> None:
        super().__init__()
        if scale.shape != deg_free.shape or not ((scale > 0) & (deg_free > 2) & (deg_free <= GAUSSIAN)).all():
            raise ValueError(
                f"Expected positive scales, and as many degrees of freedom from above 2 to {GAUSSIAN:g}."
            )
        self.register_buffer("scale", scale.detach().clone())
        self.register_buffer("deg_free", deg_free.detach().clone())

    @property
    def inflation(self) -> Tensor:
        """The mean of the factor."""
        return self.scale.double() / (1 - 2 / self.deg_free.double())

    def draw(self, batch: torch.Size, count: int) -> Tensor:
        """Roots (B, count) of the factor, for a model with this batch shape."""
        scale, half = (own.double().expand(batch).reshape(-1, 1) for own in (self.scale, self.deg_free / 2))
        return (scale / torch.distributions.Gamma(half, half.expand(-1, count)).sample()).sqrt()

    def log_density(self, gaussian: Callable[[Tensor], Tensor], distance: Tensor, dim: int) -> Tensor:
        """From the Gaussian's with the t's covariance times a factor (..., M), and the squared distances under it.

        Given the distance, w is a Gamma again. Averaging over that law is exact where the density does not wrap.
        """
        freedom = self.deg_free.to(distance).unsqueeze(-1)
        prior, shape, distance = freedom / 2, (freedom + dim) / 2, distance / (1 - 2 / freedom)
        steps = torch.linspace(*_NODES, dtype=distance.dtype, device=distance.device)
        logs = steps.view(-1, *[1] * distance.ndim) / shape.sqrt()
        terms = []
        for log, weight in zip(logs, (shape * (logs - logs.expm1())).log_softmax(0), strict=True):
            w = shape / (prior + distance / 2) * log.exp()
            own = gaussian((1 - 2 / freedom) / w)
            terms.append(weight + own + (w * distance - dim * w.log()) / 2)
        constant = shape.lgamma() - prior.lgamma() - dim / 2 * prior.log()
        return torch.stack(terms).logsumexp(0) + constant - shape * (distance / freedom).log1p()


def region_limit(dispersion: Dispersion | None, dim: int, level: float) -> Tensor | float:
    """The squared distance, under the covariance, within which the law has this share of its mass."""
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, got {level}.")
    if dispersion is None:
        return float(chdtri(dim, 1 - level))
    freedom = dispersion.deg_free.double().unsqueeze(-1)
    return dim * freedom.new_tensor(fdtri(dim, freedom.cpu().numpy(), level)) * (1 - 2 / freedom)


def squared_distance(group: Group, mean: Tensor, covariance: Tensor, poses: Tensor) -> Tensor:
    error = group.difference(mean, poses)
    return (error * torch.linalg.solve(covariance, error.unsqueeze(-1)).squeeze(-1)).sum(-1)
