"""The heat kernel: the law of Brownian motion from the identity, once each axis has gained a variance t.

On S³, at the angle θ = |Log q|, it has two exact forms. The first converges fast for small t:

    (2πt)^(−3/2) exp(t/8) Σₖ (θ + 4πk) exp(−(θ + 4πk)² / 2t) / (2 sin(θ/2))
    Σₙ n exp(−(n² − 1) t/8) sin(nθ/2) / (16π² sin(θ/2))

On SO(3) it is the sum over q and −q, and on a commutative group it is the wrapped normal.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..compiled.derivatives import first_order_only, require_reverse_mode
from ..groups import S3, SO3, Group
from .wrapped import wrapped_log_density

_SAMPLES = "samples of the heat kernel"
# The variance at which the forms change over. There, these many terms of each reach rounding error.
_WIDE = 4.0
_IMAGES = 3
_CHARACTERS = 10


def has_heat_kernel(group: Group) -> bool:
    return all(factor.is_abelian or isinstance(factor, S3 | SO3) for factor in group.factors)


def heat_log_density(group: Group, g: Tensor, variance: Tensor) -> Tensor:
    """log p(g) against Haar measure, for elements (..., width) and variances (...)."""
    total = torch.zeros_like(variance)
    for factor, part in zip(group.factors, g.split([f.width for f in group.factors], -1), strict=True):
        if factor.is_abelian:
            identity = torch.eye(factor.dim, dtype=g.dtype, device=g.device)
            total = total + wrapped_log_density(
                factor, factor.log(part), variance[..., None, None] * identity
            )
        elif isinstance(factor, S3):
            total = total + _on_sphere(part, variance)
        else:
            total = total + torch.logaddexp(_on_sphere(part, variance), _on_sphere(-part, variance))
    return total


def sample_heat(group: Group, variance: Tensor) -> Tensor:
    """An exact draw (..., dim) of Log g for each variance (...), differentiable in the variance."""
    parts = [
        _gaussian(variance, factor.dim) if factor.is_abelian else _sample_sphere(variance)
        for factor in group.factors
    ]
    return torch.cat(parts, -1)


def _on_sphere(q: Tensor, variance: Tensor) -> Tensor:
    narrow = _images(q, variance.clamp(max=_WIDE))
    return torch.where(variance < _WIDE, narrow, _characters(q[..., 3], variance.clamp(min=_WIDE)))


def _images(q: Tensor, variance: Tensor) -> Tensor:
    """The first form. Its terms are paired about the nearer of ±1, which cancels the pole of 1 / sin."""
    v, is_far = SO3().log(q), (q[..., 3:] < 0).to(q.dtype)
    angle, t = torch.linalg.vector_norm(v, dim=-1, keepdim=True), variance[..., None]
    centre = math.tau * (2 * torch.arange(_IMAGES, device=q.device) + is_far)
    gap = 2 * centre * angle / t
    is_tiny = gap < 1e-5
    ratio = torch.where(
        is_tiny, 1 - gap / 2 + gap * gap / 6, -(-gap).expm1() / torch.where(is_tiny, 1.0, gap)
    )
    # The image at zero is its own partner.
    pairs = torch.where(centre == 0, 1.0, (1 + (-gap).exp() - 2 * centre**2 / t * ratio) * (1 - 2 * is_far))
    exponent = -(centre - angle).square() / (2 * t)
    total = (pairs * (exponent - exponent[..., :1]).exp()).sum(-1).log() + exponent[..., 0]
    return total + variance / 8 - 1.5 * (math.tau * variance).log() - 0.5 * SO3().log_det_jacobian(v)


def _characters(cosine: Tensor, variance: Tensor) -> Tensor:
    """The second form, in which sin(nθ/2) / sin(θ/2) is Chebyshev's polynomial in cos(θ/2)."""
    previous, character, total = torch.zeros_like(cosine), torch.ones_like(cosine), torch.ones_like(variance)
    for n in range(2, _CHARACTERS + 1):
        previous, character = character, 2 * cosine * character - previous
        total = total + n * (-(n * n - 1) * variance / 8).exp() * character
    return total.log() - math.log(16 * math.pi**2)


def _gaussian(variance: Tensor, dim: int) -> Tensor:
    white = torch.randn(*variance.shape, dim, dtype=variance.dtype, device=variance.device)
    return variance.sqrt()[..., None] * white


def _sample_sphere(variance: Tensor) -> Tensor:
    require_reverse_mode(_SAMPLES, variance)
    flat = variance.detach().flatten()
    v, pending = flat.new_empty(len(flat), 3), torch.arange(len(flat), device=flat.device)
    while len(pending):
        proposal, log_chance = _propose(flat[pending])
        v[pending] = proposal
        pending = pending[~(torch.rand_like(log_chance).log() < log_chance)]
    v = v.view(*variance.shape, 3)
    if not (variance.requires_grad and torch.is_grad_enabled()):
        return v
    # By the heat equation, a sample that keeps its quantile moves at −½ ∇ log p as the variance grows.
    (score,) = torch.autograd.grad(_on_sphere(S3().exp(v.requires_grad_()), variance.detach()).sum(), v)
    return first_order_only(_SAMPLES, v.detach() - 0.5 * (variance - variance.detach())[..., None] * score)[0]


def _propose(variance: Tensor) -> tuple[Tensor, Tensor]:
    """Gaussian or uniform tangents, and the log of their chance of acceptance, which is about ½ or more."""
    group, is_narrow = S3(), variance < _WIDE
    uniform = group.log(_gaussian(torch.ones_like(variance), 4))
    v = torch.where(is_narrow[:, None], _gaussian(variance, 3), uniform)
    squared = v.square().sum(-1)
    gaussian = variance / 8 - squared / (2 * variance) - 1.5 * (math.tau * variance).log()
    peak = _characters(torch.ones_like(variance), variance.clamp(min=_WIDE))
    envelope = torch.where(is_narrow, gaussian - group.log_det_jacobian(v), peak)
    return v, torch.where(squared < math.tau**2, _on_sphere(group.exp(v), variance) - envelope, -math.inf)
