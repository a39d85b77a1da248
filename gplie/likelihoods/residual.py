"""Sensors that are a residual and a noise. Their Jacobians are derived."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..checks import refuse_rows
from ..compiled.algebra import eye
from ..compiled.pointwise import evaluate
from ..groups import Group
from ..inference import BodyState, Site
from .base import Extent, LieLikelihood
from .known_covariance import read_covariance
from .parameters import Positive, register_positive
from .tails import register_freedom, student, student_parameters


class ResidualLikelihood(LieLikelihood):
    """A sensor for which `residual(state, reading)` is noise. A NaN in a reading drops only the channels it reaches.

    Args:
        width: the numbers in a reading.
        channels: the numbers in a residual, if that differs.
        covariance: the known noise (..., N or 1, channels, channels). Otherwise the variances `noise`
            (*batch_shape, channels) are learned.
        deg_free: makes the noise Student's t, and is where its degrees of freedom start.
    """

    noise = Positive()
    deg_free = Positive()
    covariance: Tensor | None = None

    def __init__(
        self,
        group: Group,
        width: int,
        noise_prior: Any = None,
        noise_constraint: Any = None,
        batch_shape: Any = (),
        *,
        channels: int | None = None,
        covariance: Any = None,
        deg_free: Any = None,
    ) -> None:
        super().__init__(group, width)
        self.batch_shape = torch.Size(batch_shape)
        if covariance is None:
            register_positive(
                self, "noise", (*batch_shape, channels or width), 1e-2, noise_prior, noise_constraint
            )
        else:
            self.register_constant("covariance", read_covariance(covariance, channels or width))
        if deg_free is not None:
            register_freedom(self, deg_free)

    def residual(self, state: BodyState, reading: Tensor) -> Tensor:
        """The reading (..., N, width) less what the state predicts, of shape (..., N, channels).

        `state.pose`, `.velocity` and `.acceleration` are float64 tensors with a row for each reading.
        """
        raise NotImplementedError

    def site(self, pose: Tensor, velocity: Tensor, observed: Tensor) -> Site:
        return self.linearise(BodyState(pose, lambda order: (velocity,)[order - 1]), observed)

    def linearise(self, state: BodyState, observed: Tensor) -> Site:
        is_absent = None
        if observed.isnan().any():
            with torch.no_grad():
                is_absent = self.residual(state, observed).isnan()
            # A NaN would reach the gradients of the other channels, so a reading of the same column stands in.
            stand_in = observed.detach().nanmedian(-2, keepdim=True).values.nan_to_num(1.0)
            observed = torch.where(observed.isnan(), stand_in, observed)
        value, design = self._differentiate(state, observed)
        noise, log_scale = self._covariance_for(value), torch.zeros_like(value[..., 0])
        channels: Tensor | int = value.shape[-1]
        if is_absent is not None:
            value, design = (
                value.masked_fill(is_absent, 0.0),
                design.masked_fill(is_absent.unsqueeze(-1), 0.0),
            )
            noise = torch.where(
                is_absent.unsqueeze(-1) | is_absent.unsqueeze(-2), eye(noise, noise.shape[-1]), noise
            )
            log_scale, channels = (
                log_scale + 0.5 * math.log(math.tau) * is_absent.sum(-1),
                (~is_absent).sum(-1),
            )
        if self.deg_free is None:
            return Site(design, value, noise, log_scale)
        value, flat, extra = evaluate(
            student, value, noise.flatten(-2), student_parameters(noise, self.deg_free, channels)
        )
        return Site(design, value, flat.unflatten(-1, noise.shape[-2:]), log_scale + extra[..., 0])

    def extent(self, shape: torch.Size) -> Extent:
        known = [] if self.covariance is None else [self.covariance.shape[:-2]]
        vectors = (self.for_rows(name, shape, is_strict=True).shape[:-1] for name in self._vectors)
        return Extent.of(torch.Size([*self.batch_shape, 1]), *known, *vectors)

    def is_missing(self, observed: Tensor) -> Tensor:
        return observed.isnan().all(-1)

    def freedom(self, observed: Tensor) -> Tensor | int:
        def rest(_: int) -> Tensor:
            return observed.new_zeros(*observed.shape[:-1], self.group.dim)

        return (~self.residual(BodyState(self.group.exp(rest(0) + 0.1), rest), observed).isnan()).sum(-1)

    def clean(self, observed: Tensor) -> Tensor:
        if self.covariance is not None and self.covariance.shape[-3] == observed.shape[-2]:
            is_unknown = self.covariance.isnan().any((-2, -1)).to(observed.device)
            refuse_rows(is_unknown & ~self.is_missing(observed), "has a reading, but its covariance is NaN")
        return observed

    #: The attributes that hold a vector for all readings, for each series, or for each row.
    _vectors: tuple[str, ...] = ()

    def for_rows(self, name: str, shape: torch.Size, is_strict: bool = False) -> Tensor:
        """Such a vector as (..., N or 1, size), for readings of shape (*batch, N)."""
        vector = getattr(self, name)
        own, batch = vector.shape[:-1], torch.broadcast_shapes(shape[:-1], self.batch_shape)
        fits_rows = own[-1:] == shape[-1:] and own[-1] > 1
        fits_batch = len(own) <= len(batch) and all(
            a in (1, b) for a, b in zip(own[::-1], batch[::-1], strict=False)
        )
        if is_strict and fits_rows and fits_batch and own[-1:] != self.batch_shape[-1:]:
            raise ValueError(
                f"{name} has {own[-1]} entries, and there are that many series and that many rows. For one in each "
                f"series pass batch_shape={tuple(batch)}, and for one in each row give it {len(batch) + 2} axes."
            )
        return vector if fits_rows and not fits_batch else vector.unsqueeze(-2)

    def _differentiate(self, state: BodyState, observed: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and minus its Jacobian in δ and in the rates that it reads."""
        keeps_graph = torch.is_grad_enabled()
        shifts: list[Tensor] = []

        def shift(order: int) -> Tensor:
            while len(shifts) <= order:
                shifts.append(
                    state.pose.new_zeros(*state.pose.shape[:-1], self.group.dim, requires_grad=True)
                )
            return shifts[order]

        def rate(order: int) -> Tensor:
            with torch.set_grad_enabled(keeps_graph):
                reference = state.velocity if order == 1 else state.acceleration
            return reference + shift(order)

        with torch.enable_grad():
            value = self.residual(BodyState(self.group.retract(state.pose, shift(0)), rate), observed)
            if value.shape[:-1] != state.pose.shape[:-1] or not value.requires_grad:
                raise ValueError(
                    f"{type(self).__name__}.residual must be a differentiable function of the state, of shape "
                    f"{(*state.pose.shape[:-1], 'channels')}; got {tuple(value.shape)}. If its parameters have batch "
                    "axes, set its batch_shape."
                )
            # Each row's residual reads that row alone, so one backward pass serves a channel of all rows.
            options: Any = {"retain_graph": True, "create_graph": keeps_graph, "materialize_grads": True}
            rows = [torch.autograd.grad(channel.sum(), shifts, **options) for channel in value.unbind(-1)]
        design = -torch.stack([torch.cat(row, -1) for row in rows], -2)
        return value.double() if keeps_graph else value.detach().double(), design

    def _covariance_for(self, residual: Tensor) -> Tensor:
        channels = residual.shape[-1]
        own = self.noise if self.covariance is None else self.covariance
        if own.shape[-1] != channels and (self.covariance is not None or own.shape[-1] != 1):
            raise ValueError(
                f"{type(self).__name__}'s residual has {channels} channels, and its noise {own.shape[-1]}. "
                f"Build it with channels={channels}."
            )
        if self.covariance is not None:
            return torch.where(own.isnan(), eye(own, channels), own).double()
        return own.double().expand(*own.shape[:-1], channels).diag_embed().unsqueeze(-3)
