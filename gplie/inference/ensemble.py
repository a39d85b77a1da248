"""How far the full model's forecasts spread, beside the linear model's.

Increments do not commute, so a path bends and drifts in ways that the linear model misses. Both models are
driven with the same seeded noise. Where they agree the sampling error cancels, and the correction is exact.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiled.algebra import eye, solve, square_root, where
from ..compiled.pointwise import Formula, evaluate
from ..compiled.roots import noise_root
from ..groups import Group
from ..groups.formulas import Vector, add, negate
from .geometry import factor_mask

_PARTICLES = 1024
_PARTICLES_AT_ONCE = 2**16


class Forecasts(NamedTuple):
    """The forecasts of P paths on K knots, in the terms of `CoupledSteps`."""

    #: The anchors' covariance (P, n, n), and the knots' times (P, K).
    covariance: Tensor
    times: Tensor
    increments: Tensor
    is_straight: Tensor
    carry: Tensor
    mix: Tensor
    #: (P, K, dim, m, m).
    transition: Tensor
    noise: Tensor


@torch.no_grad()
def corrections(group: Group, forecasts: Forecasts, fine_steps: int) -> tuple[Tensor, Tensor]:
    """Matrices M (P, K, dim, dim) for which M Σ Mᵀ is the full model's spread, if Σ is the linear one.

    Also the rate (P, dim) at which the excess grew over the fine steps. Later steps are too long to show
    that drift, so it is added to them as Brownian noise.
    """
    shares = zip(*(field.split(_PARTICLES_AT_ONCE // _PARTICLES) for field in forecasts), strict=True)
    matrices, rates = zip(*(_simulate(group, Forecasts(*share), fine_steps) for share in shares), strict=True)
    return torch.cat(matrices), torch.cat(rates)


def move(group: Group, mean: Tensor, deviation: Tensor, is_straight: Tensor) -> Tensor:
    """One step's motion, from its increment's mean and deviation."""
    return evaluate(_move_formula(group), mean, deviation, is_straight.to(mean.dtype))[0]


def _simulate(group: Group, forecasts: Forecasts, fine_steps: int) -> tuple[Tensor, Tensor]:
    (count, length, dim, order, _), device = forecasts.noise.shape, forecasts.noise.device
    generator = torch.Generator(device).manual_seed(0)

    def white(*shape: int) -> Tensor:
        half = torch.randn(*shape, _PARTICLES // 2, generator=generator, dtype=torch.float32, device=device)
        return torch.cat([half, -half], -1).double()

    start = (noise_root(forecasts.covariance) @ white(dim * order)).unflatten(1, (order, dim)).transpose(1, 2)
    linear, states = start[:, :, 0], start[:, :, 1:]
    error, rate = group.exp(linear.mT), start.new_zeros(count, dim)
    bends = factor_mask(group, lambda factor: not factor.is_abelian, "dim", start).unsqueeze(-1)
    drive = torch.cat([forecasts.transition[..., 1:], noise_root(forecasts.noise)], -1)
    straight, has_straight = forecasts.is_straight.to(start.dtype), forecasts.is_straight.any(0).tolist()
    actual, expected = [], []
    for k in range(1, length):
        local = drive[:, k] @ torch.cat([states, white(dim, order).expand(count, -1, -1, -1)], -2)
        deviation, states = local[:, :, 0], local[:, :, 1:]
        linear = forecasts.carry[:, k] @ linear + forecasts.mix[:, k] @ deviation
        if k > fine_steps:
            elapsed = forecasts.times[:, k, None] - forecasts.times[:, k - 1, None]
            deviation = deviation + (rate * elapsed).sqrt().unsqueeze(-1) * white(dim)
        arguments = error, forecasts.increments[:, k, None], deviation.mT, straight[:, k, None, None]
        error, tangent = evaluate(_error_formula(group, has_straight[k]), *arguments)
        tangent = torch.where(bends, tangent.mT, linear)
        actual.append(tangent @ tangent.mT / _PARTICLES)
        expected.append(linear @ linear.mT / _PARTICLES)
        if k == fine_steps:
            rate = (actual[-1] - expected[-1]).diagonal(dim1=-2, dim2=-1).clamp(min=0) / forecasts.times[
                :, k, None
            ]
    target, source = torch.stack(actual, 1), torch.stack(expected, 1)
    matrices = square_root(target) @ solve(source, square_root(source))[0].mT
    return torch.cat([eye(start, dim).expand(count, 1, -1, -1), matrices], 1), rate


@cache
def _move_formula(group: Group) -> Formula:
    def formula(mean: Vector, deviation: Vector, straight: Vector) -> tuple[Vector]:
        # Exp of a long turn would coil up the deviation, so a straight step applies the two one after the other.
        apart = [where(straight[0] > 0.0, entry, 0.0) for entry in deviation]
        motion = group.exp_formula(add(mean, add(deviation, negate(apart))))
        for kind in sorted(set(group.angular)):
            part = [
                entry * float(angular == kind) for entry, angular in zip(apart, group.angular, strict=True)
            ]
            motion = group.retract_formula(motion, part)
        return (motion,)

    return formula


@cache
def _error_formula(group: Group, may_be_straight: bool) -> Formula:
    """A particle's next pose as seen from the mean path, and its logarithm."""

    def formula(error: Vector, mean: Vector, deviation: Vector, straight: Vector) -> tuple[Vector, Vector]:
        if may_be_straight:
            (motion,) = _move_formula(group)(mean, deviation, straight)
        else:
            motion = group.exp_formula(add(mean, deviation))
        error = group.between_formula(group.exp_formula(mean), group.compose_formula(error, motion))
        return error, group.log_formula(error)

    return formula
