"""The prior over paths in continuous time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..chain import Chain, Sites
from ..groups import Group
from ..inference import Frame, PoseNoise, Problem, Process, Sensor, Splits, Timeline, solve
from ..inference.indexing import take
from .path import Increments, PathDistribution, kernel_batch
from .simulation import simulate


class LieProcess(PathDistribution):
    """The path with dg = g ∘ (dx + mean_velocity dt) at sorted `times` (..., N), where x is a GP.

    Args:
        kernel: The kernel of x, with batch shape () or (..., 1 or dim). It is read at each call, so one
            distribution serves a whole optimisation.
        noise: Variances (..., dim), or one number, of ε in the observed poses g Exp(ε).
        start: The first pose (..., width) of samples, before any noise. By default it is the identity.
        mean_velocity: (..., dim), in the body frame.

    `log_prob` is given the first pose, and skips poses that hold a NaN. With no noise it is the Gaussian
    density of the increments Log(gₖ₋₁⁻¹ gₖ) less their log det J. With noise it is the Laplace evidence.

    Where a kernel leaves the first velocity open, samples start at rest and `log_prob` starts wide, so a
    body already in motion pays nothing for it. Set the kernel's `initial_variance` to make them one law.
    """

    def __init__(
        self,
        group: Group,
        kernel: Any,
        times: Any,
        noise: Any = None,
        start: Any = None,
        mean_velocity: Any = None,
    ) -> None:
        batches: dict[str, tuple[int, ...]] = {"kernel": kernel_batch(checks.require_group(group), kernel)}
        placed = checks.placement(times, noise, start, mean_velocity, *kernel.parameters())
        self.kernel, self.times = kernel, _read_times(times, placed["device"])
        self.noise = None if noise is None else read_noise(group, noise, self.times.device)
        self.mean_velocity = read_mean_velocity(group, mean_velocity, self.times.device)
        batches |= {"times": self.times.shape[:-1], "mean_velocity": self.mean_velocity.shape[:-1]}
        if self.noise is not None:
            batches["noise"] = self.noise.shape[:-1]
        super().__init__(group, self.times.shape[-1], start, placed, **batches)

    def _draw(self, shape: torch.Size) -> Tensor:
        group, count = self.group, shape[: len(shape) - len(self.batch_shape)].numel()
        space, times = Increments.of(self.kernel.state_space()), self.times.expand(*self.batch_shape, -1)
        path = simulate(group, space, self.mean_velocity, times, count).reshape(shape + self.event_shape)
        if self.start is not None:
            path = group.compose(self.start.unsqueeze(-2), path)
        if self.noise is not None:
            path = group.retract(
                path, self.noise.sqrt().unsqueeze(-2) * self._white(*path.shape[:-1], group.dim)
            )
        return path

    def _log_density(self, value: Tensor) -> Tensor:
        if value.isnan().any(-1).all(-1).any():
            raise ValueError("value has a path in which every pose is missing (NaN).")
        group, batch = self.group, torch.broadcast_shapes(value.shape[:-2], self.batch_shape)
        if not batch.numel():
            return value.new_zeros(batch)
        variances = value.new_ones(1) if self.noise is None else self.noise
        covariance = variances.expand(*variances.shape[:-1], group.dim).diag_embed().unsqueeze(-3)
        sensor = Sensor(self.times, value, None, value).flat(batch, PoseNoise(covariance, is_diagonal=True))
        timeline = Timeline.merge(group, [sensor])
        # The density is a function of the poses here, also through the width of a free first velocity.
        followed = replace(
            timeline, guess=take(sensor.readings, take(timeline.knots.row, timeline.knots.last_real))
        )
        process = Process.build(self.kernel.state_space(), self.mean_velocity, batch, followed, [None])
        if self.noise is None:
            return _noise_free(process, followed).view(batch)
        problem = Problem(Frame(group, group), process, (sensor,), timeline, timeline.knots)
        return solve(problem, Splits.LOST_GAPS).log_evidence().view(batch)


def _noise_free(process: Process, timeline: Timeline) -> Tensor:
    """The increments add up to x, which each axis's filter observes exactly."""
    knots, group = timeline.knots, process.group
    is_scored = knots.sensor >= 0
    is_scored[:, 0] = False
    if (is_scored & (knots.steps == 0)).any():
        raise ValueError("times repeat, and two poses at one time have no density. Give noise=, or drop one.")
    if not process.space.diffusion.flatten(-2).any(-1).all():
        raise ValueError("A few poses fix a path of this kernel, so it has no density. Give noise=.")
    x = (timeline.moves - process.mean_velocity[:, None] * knots.steps[..., None]).cumsum(1)
    observed = torch.where(is_scored[..., None], x, torch.nan).mT[..., None, None]
    chain = Chain(process.space.steps(knots.times[:, None]), Sites(None, observed, x.new_zeros(1, 1, 1)))
    density = chain.log_likelihood().sum(-1)
    return density if group.is_abelian else density - group.log_det_jacobian(timeline.moves).sum(-1)


def read_noise(group: Group, noise: Any, device: Any) -> Tensor:
    variances = torch.as_tensor(noise, dtype=torch.float64, device=device)
    if variances.shape[-1:] not in ((), (1,), (group.dim,)):
        raise ValueError(
            f"noise must be one variance or have shape (..., {group.dim}), got {tuple(variances.shape)}."
        )
    if not variances.any():
        raise ValueError("noise must be positive. For poses with no noise, pass noise=None.")
    return torch.atleast_1d(checks.positive("noise", variances))


def read_mean_velocity(group: Group, velocity: Any, device: Any) -> Tensor:
    velocity = [0.0] * group.dim if velocity is None else velocity
    velocity = checks.shaped("mean_velocity", velocity, group.dim, dtype=torch.float64, device=device)
    return checks.finite("mean_velocity", velocity)


def _read_times(times: Any, device: Any) -> Tensor:
    seconds = checks.shaped("times", times, "N", dtype=torch.float64, device=device).detach()
    if not seconds.shape[-1]:
        raise ValueError("times must hold at least one time.")
    steps = checks.finite("times", seconds).diff()
    if (steps < 0).any():
        raise ValueError("times must be sorted.")
    if steps.any():
        dtype = checks.placement(times, default=torch.float64)["dtype"]
        checks.require_time_precision(seconds.to(dtype), steps[steps > 0].mean().item())
    return seconds
