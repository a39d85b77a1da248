"""A kernel's increments on each tangent axis, and what they do to a pose."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..chain import Start
from ..compiled.pointwise import Formula, evaluate
from ..groups import Euclidean, Group
from ..groups.formulas import Vector, flatten, negate
from ..statespace import StateSpace
from .indexing import take
from .observations import Observations

# A free state starts with this many times the mean square that the data suggest for it.
_FREE_VARIANCE = 100.0


@dataclass(frozen=True)
class Prior:
    """dg = g ∘ (dx + mean_velocity dt), where each axis of x follows `space`.

    `space` is in increment form, with batch shape (B, dim), and `mean_velocity` is (B, dim). A "local
    state" (…, dim, m) holds, for each axis, an increment of x and then the kernel's states.
    """

    group: Group
    space: StateSpace
    mean_velocity: Tensor
    #: Times (B, J) and the logarithms (B, J, 1 or dim) of a factor on the driving noise at them.
    intensity: tuple[Tensor, Tensor] | None = None
    #: In place of a flat start: a pose (B, 1, width) and the law about it of the chain's state at the first
    #: knot, given that knot's reading and all earlier ones.
    opening: tuple[Tensor, Start] | None = None

    @classmethod
    def build(
        cls, group: Group, kernel: StateSpace, mean_velocity: Tensor, batch: torch.Size, data: Observations
    ) -> Prior:
        """From a kernel and a mean velocity whose batch axes broadcast to (*batch, dim).

        The data's series are the last axes of `batch`.
        """
        space = kernel.increments()

        def flat(tensor: Tensor, event: int) -> Tensor:
            shape = tensor.shape[tensor.ndim - event :]
            return tensor.expand(*batch, group.dim, *shape).reshape(-1, group.dim, *shape)

        initial = flat(space.initial, 2)
        if any(role.is_free for role in space.roles[1:]):
            orders = initial.new_tensor([role.derivative or 0 for role in space.roles])
            free = initial.new_tensor([role.is_free for role in space.roles]) * (orders > 0)
            widths = data.mean_square_move[..., None] / data.typical_step[:, None, None] ** (2 * orders)
            wide = torch.diag_embed(_FREE_VARIANCE * free * widths)
            initial = (initial.view(-1, *wide.shape) + wide).flatten(0, 1)
        drift, diffusion, rate = flat(space.drift, 2), flat(space.diffusion, 2), flat(space.rate, 0)
        space = replace(space, drift=drift, diffusion=diffusion, initial=initial, rate=rate)
        return cls(group, space, flat(mean_velocity, 0))

    def select(self, members: Tensor | slice) -> Prior:
        fields = {
            name: getattr(self.space, name)[members] for name in ("drift", "diffusion", "initial", "rate")
        }
        intensity = self.intensity and (self.intensity[0][members], self.intensity[1][members])
        opening = self.opening and (
            self.opening[0][members],
            Start(*(part[members] for part in self.opening[1])),
        )
        return Prior(
            self.group, replace(self.space, **fields), self.mean_velocity[members], intensity, opening
        )

    def level(self, times: Tensor) -> Tensor:
        """The factor (B, K, 1 or dim) on the noise of the steps whose middles are at `times` (B, K)."""
        return (
            times.new_ones(1, 1, 1) if self.intensity is None else interpolate_levels(*self.intensity, times)
        )

    def held_at(self, times: Tensor) -> Prior:
        """The prior whose noise keeps, for all time, the level that it has at `times` (B,)."""
        diffusion = self.space.diffusion * self.level(times[:, None])[:, 0, :, None, None]
        return Prior(self.group, replace(self.space, diffusion=diffusion), self.mean_velocity)

    def discretise(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The local state's transition and noise (B, K, dim, m, m) over steps (B, K), at a level of one."""
        transition, noise = self.space.discretise(steps.unsqueeze(1))
        return transition.transpose(1, 2), noise.transpose(1, 2)

    def local(self, state: Tensor, increment: Tensor | None = None) -> Tensor:
        """The local state (…, dim, m) of a chain state (…, n), with the given increment or none."""
        blocks = state.unflatten(-1, (-1, self.group.dim)).mT
        first = torch.zeros_like(blocks[..., 0]) if increment is None else increment
        return torch.cat([first.unsqueeze(-1), blocks[..., 1:]], -1)

    def velocity(self, local: Tensor) -> Tensor:
        """The smooth part of the velocity (B, K, dim), from local states (B, K, dim, m)."""
        return (self.space.drift[:, None, :, 0] * local).sum(-1) + self.mean_velocity[:, None]

    @property
    def is_rough(self) -> Tensor:
        """The axes (B, dim) whose paths have no derivative."""
        return self.space.diffusion[..., 0, 0] > 0


def interpolate_levels(known: Tensor, logs: Tensor, times: Tensor) -> Tensor:
    """exp of the logarithms (B, J, n) at the `known` times (B, J), interpolated to times (B, K)."""
    right = torch.searchsorted(known, times.detach().contiguous()).clamp(max=known.shape[1] - 1)
    left = (right - 1).clamp(min=0)
    start, end = take(known, left), take(known, right)
    fraction = ((times.detach() - start) / (end - start)).nan_to_num(0.0).clamp(0, 1)
    return torch.lerp(take(logs, left), take(logs, right), fraction.unsqueeze(-1)).exp()


def as_rows(per_axis: Tensor) -> Tensor:
    """The matrix (…, dim, n) that applies each axis's weights (…, dim, m) to its share of a chain state."""
    return torch.diag_embed(per_axis.mT).movedim(-3, -2).flatten(-2)


@cache
def unwound(group: Group) -> Group:
    """The group in which the reference path is kept. Angles that commute are not wrapped, so no increment is."""
    return Euclidean(group.dim) if group.is_abelian else group


@cache
def block_width(group: Group) -> int:
    """The fewest axes in equal blocks that no factor mixes with each other."""
    ends = set(accumulate(size for f in group.factors for size in ([1] * f.dim if f.is_abelian else [f.dim])))
    widths = (width for width in range(1, group.dim + 1) if group.dim % width == 0)
    return next(width for width in widths if ends >= set(range(width, group.dim + 1, width)))


def turn(group: Group, tangent: Tensor) -> Tensor:
    """The size (…) of a tangent's angular part."""
    return (tangent * angular_axes(group, tangent.device)).norm(dim=-1)


@cache
@torch.inference_mode(False)
def angular_axes(group: Group, device: torch.device) -> Tensor:
    """Kept on the device, since every copy to it would wait for the work before."""
    return torch.tensor(group.angular, device=device)


@cache
@torch.inference_mode(False)
def bending_axes(group: Group, device: torch.device) -> Tensor:
    """The tangent axes on which Exp is not linear: the angles and the scales."""
    axes = [(*factor.angular[:-1], factor.angular[-1] or bool(factor.scales)) for factor in group.factors]
    return torch.tensor(sum(axes, ()), device=device)


def factor_mask(group: Group, chosen: Any, size: str, like: Tensor) -> Tensor:
    """Which entries of a tangent (size "dim") or an element ("width") belong to the chosen factors."""
    entries = [bool(chosen(factor)) for factor in group.factors for _ in range(getattr(factor, size))]
    return torch.tensor(entries, device=like.device)


def turning(group: Group, size: str, like: Tensor) -> Tensor:
    """The entries of the factors that have an angle."""
    return factor_mask(group, lambda factor: any(factor.angular), size, like)


def propagators(group: Group, increment: Tensor, is_straight: Tensor) -> tuple[Tensor, Tensor]:
    """Ad(Exp(−Ω)) and J(Ω), with which δ' = Ad δ + J dΩ. Where a step (…) is straight, J is the identity."""
    bend = (~is_straight).unsqueeze(-1).to(increment.dtype)
    carry, mix = evaluate(_propagator_formula(group), increment, bend)
    return carry.unflatten(-1, (group.dim, -1)), mix.unflatten(-1, (group.dim, -1))


@cache
def _propagator_formula(group: Group) -> Formula:
    def formula(increment: Vector, bend: Vector) -> tuple[Vector, ...]:
        carry = group.adjoint_formula(group.exp_formula(negate(increment)))
        return flatten(carry), flatten(group.jacobian_formula([bend[0] * entry for entry in increment]))

    return formula
