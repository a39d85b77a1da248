"""The SDE of every slot of the state, on each tangent axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..groups import Group
from ..statespace import StateSpace
from .indexing import before, take
from .state import State
from .timeline import Timeline

# A free state starts with this many times the mean square that the data suggest for it.
_FREE_VARIANCE = 100.0


@dataclass(frozen=True)
class Process:
    """dg = g ∘ (dx + mean_velocity dt), with each sensor's own process running beside x.

    `space` has batch shape (B, dim) and holds an axis's local state: x in increment form, then the sensors'.
    """

    group: Group
    state: State
    space: StateSpace
    #: (B, dim).
    mean_velocity: Tensor
    #: Times (B, J) and the logarithms (B, J, 1 or dim) of a factor on the noise that drives x at them.
    intensity: tuple[Tensor, Tensor] | None = None
    #: The same for all the noise of the first sensor.
    noise_intensity: tuple[Tensor, Tensor] | None = None
    #: For each sensor with a process of its own, the weights (B, dim, layers) that read it from a local state.
    readouts: tuple[Tensor | None, ...] = ()
    #: Sorted times (B, J) at which the pose starts afresh.
    jumps: Tensor | None = None

    @classmethod
    def build(
        cls,
        kernel: StateSpace,
        mean_velocity: Tensor,
        batch: torch.Size,
        timeline: Timeline,
        beside: Sequence[StateSpace | None] = (),
        intensity: tuple[Tensor, Tensor] | None = None,
        noise_intensity: tuple[Tensor, Tensor] | None = None,
    ) -> Process:
        """From SDEs and a mean velocity whose batch axes broadcast to (*batch, dim).

        The timeline's series are the last axes of `batch`. `beside` has an entry for each sensor.
        """
        group, space = timeline.group, kernel.increments()
        state = State(group.dim, space.size - 1, tuple(own.size if own else 0 for own in beside))

        def flat(tensor: Tensor, event: int) -> Tensor:
            shape = tensor.shape[tensor.ndim - event :]
            return tensor.expand(*batch, group.dim, *shape).reshape(-1, group.dim, *shape)

        orders = [(role.derivative or 0) * role.is_free for role in space.roles] + [0] * sum(state.sensors)
        readouts: list[Tensor | None] = [None] * len(beside)
        for index, own in enumerate(beside):
            if own is not None:
                space = space + replace(own, readout=torch.zeros_like(own.readout))
                readouts[index] = flat(
                    pad(own.readout, (space.size - own.size, state.layers - space.size)), 1
                )
        initial = flat(space.initial, 2)
        if any(orders):
            powers = initial.new_tensor(orders)
            widths = timeline.mean_square_move[..., None] / timeline.typical_step[:, None, None] ** (
                2 * powers
            )
            wide = torch.diag_embed(_FREE_VARIANCE * (powers > 0) * widths)
            initial = (initial.view(-1, *wide.shape) + wide).flatten(0, 1)
        drift, diffusion, rate = flat(space.drift, 2), flat(space.diffusion, 2), flat(space.rate, 0)
        space = StateSpace(drift, diffusion, initial, space.readout, rate, space.depth, space.roles)
        return cls(group, state, space, flat(mean_velocity, 0), intensity, noise_intensity, tuple(readouts))

    def select(self, members: Tensor | slice) -> Process:
        fields = {
            name: getattr(self.space, name)[members] for name in ("drift", "diffusion", "initial", "rate")
        }
        return Process(
            self.group,
            self.state,
            replace(self.space, **fields),
            self.mean_velocity[members],
            self.intensity and (self.intensity[0][members], self.intensity[1][members]),
            self.noise_intensity and (self.noise_intensity[0][members], self.noise_intensity[1][members]),
            tuple(None if own is None else own[members] for own in self.readouts),
            None if self.jumps is None else self.jumps[members],
        )

    def jumps_before(self, times: Tensor) -> Tensor:
        """Whether there is a jump in the step up to each of the sorted times (B, K)."""
        if self.jumps is None:
            return torch.zeros_like(times, dtype=torch.bool)
        passed = torch.searchsorted(self.jumps, times.detach().contiguous(), right=True)
        return passed > before(passed)

    def tensors(self) -> list[Tensor]:
        """Those that a gradient can reach."""
        space, readouts = self.space, [own for own in self.readouts if own is not None]
        return [
            space.drift,
            space.diffusion,
            space.initial,
            self.mean_velocity,
            *(self.intensity or ()),
            *(self.noise_intensity or ()),
            *readouts,
        ]

    def at_level(self, covariance: Tensor, times: Tensor) -> Tensor:
        """Local covariances (B, K, dim, m, m), scaled by the intensities at times (B, K)."""
        levels = (own and interpolate_levels(*own, times) for own in (self.intensity, self.noise_intensity))
        factors = self.on_layers(*levels)  # type: ignore[arg-type]
        return covariance if factors is None else covariance * factors.unsqueeze(-2)

    def on_layers(self, motion: Tensor | None, noise: Tensor | None) -> Tensor | None:
        """The factors (…, 1 or m) on the layers' noise, from any levels (…) of the motion and of the first sensor."""
        state = self.state
        if not any(state.sensors) or (motion is None and noise is None):
            return None if motion is None else motion.unsqueeze(-1)
        layers = torch.arange(state.layers, device=self.mean_velocity.device)
        first = state.of_sensor(0)
        factors: Any = 1.0 if motion is None else torch.where(layers < first.start, motion.unsqueeze(-1), 1.0)
        if noise is None:
            return factors
        return torch.where((layers >= first.start) & (layers < first.stop), noise.unsqueeze(-1), factors)

    def white_noise(self, covariance: Tensor, times: Tensor) -> Tensor:
        """The first sensor's (B, K or 1, dim, dim), scaled by its intensity at times (B, K)."""
        if self.noise_intensity is None:
            return covariance
        root = interpolate_levels(*self.noise_intensity, times).sqrt()
        return covariance * root.unsqueeze(-1) * root.unsqueeze(-2)

    def held_at(self, times: Tensor) -> Process:
        """The process whose noise keeps, for all time, the level that it has at `times` (B,)."""
        diffusion = self.at_level(self.space.diffusion[:, None], times[:, None])[:, 0]
        return replace(
            self,
            space=replace(self.space, diffusion=diffusion),
            intensity=None,
            noise_intensity=None,
            jumps=None,
        )

    def discretise(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The local state's transition and noise (B, K, dim, m, m) over steps (B, K), at a level of one."""
        transition, noise = self.space.discretise(steps.unsqueeze(1))
        return transition.transpose(1, 2), noise.transpose(1, 2)

    def derivative(self, order: int) -> Tensor:
        """The weights (B, dim, m) on a local state that give the smooth part of a derivative of x."""
        weights = self.space.drift[..., :1, :]
        for _ in range(order - 1):
            weights = weights @ self.space.drift
        return weights[..., 0, :]

    def readout(self, sensor: int) -> Tensor:
        """The weights (B, dim, m) on a local state that give a sensor's own process."""
        weights = self.readouts[sensor]
        assert weights is not None
        return weights

    def rates(self, local: Tensor, count: int) -> list[Tensor]:
        """The velocity (B, K, dim) and, as the second, the acceleration, from local states (B, K, dim, m)."""
        rates = [(self.derivative(order + 1)[:, None] * local).sum(-1) for order in range(count)]
        return [rate + self.mean_velocity[:, None] for rate in rates[:1]] + rates[1:]

    def lacks_derivative(self, order: int) -> Tensor:
        """The axes (B, dim) whose paths have no derivative of this order."""
        if order == 1:
            return self.space.diffusion[..., 0, 0] > 0
        weights = self.derivative(order - 1).unsqueeze(-1)
        return self.lacks_derivative(order - 1) | (
            (weights.mT @ self.space.diffusion @ weights)[..., 0, 0] > 0
        )


def interpolate_levels(known: Tensor, logs: Tensor, times: Tensor) -> Tensor:
    """exp of the logarithms (B, J, n) at the `known` times (B, J), interpolated to times (B, K)."""
    right = torch.searchsorted(known, times.detach().contiguous()).clamp(max=known.shape[1] - 1)
    left = (right - 1).clamp(min=0)
    start, end = take(known, left), take(known, right)
    fraction = ((times.detach() - start) / (end - start)).nan_to_num(0.0).clamp(0, 1)
    return torch.lerp(take(logs, left), take(logs, right), fraction.unsqueeze(-1)).exp()
