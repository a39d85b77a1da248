"""The Gaussian bridge between two knots. The formulas run on tensors or as compiled code."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ..chain.formulas import reverse
from ..compiled.algebra import block, eye, solve, symmetric
from ..compiled.matrixwise import map_matrices
from .process import Process


class Bridge(NamedTuple):
    """Each axis's local state y between two others: y = carry y_left + gain y_right + N(0, covariance).

    All are (B, M, dim, m, m). `first` and `second` are the transitions up to y and on from it.
    """

    first: Tensor
    first_noise: Tensor
    second: Tensor
    second_noise: Tensor
    gain: Tensor
    carry: Tensor
    covariance: Tensor

    @classmethod
    def across(cls, process: Process, elapsed: Tensor, remaining: Tensor) -> Bridge:
        steps = [part.contiguous() for step in (elapsed, remaining) for part in process.discretise(step)]
        return cls(*steps, *map_matrices(_condition, *steps))

    def mean(self, left: Tensor, right: Tensor) -> Tensor:
        return map_matrices(_mean, self.carry, self.gain, left[..., None], right[..., None])[0][..., 0]

    def pull(self, left: Tensor, right: Tensor) -> Tensor:
        """The p in y' = drift y + diffusion p and p' = −driftᵀ p, which the mean y follows."""
        return map_matrices(_pull, *self[:4], left[..., None], right[..., None])[0][..., 0]


def _condition(first: Any, first_noise: Any, second: Any, second_noise: Any) -> tuple[Any, ...]:
    gain, covariance = reverse(first_noise, second, second_noise)
    return gain, (eye(gain, gain.shape[-1]) - gain @ second) @ first, covariance


def _mean(carry: Any, gain: Any, left: Any, right: Any) -> tuple[Any]:
    return (carry @ left + gain @ right,)


def _pull(first: Any, first_noise: Any, second: Any, second_noise: Any, left: Any, right: Any) -> tuple[Any]:
    whole_noise = second @ first_noise @ second.mT + second_noise
    return (second.mT @ solve(whole_noise, right - second @ (first @ left))[0],)


def dependence(
    carry: Any, mixes: Any, whole_carry: Any, unmix: Any, left: Any, right: Any
) -> tuple[Any, Any]:
    """The matrices that take the chain's deviations at the two knots to δ, and to any further kinds below it.

    `left` and `right` hold each axis's weights on its local states, as a block (dim, m) for each kind, and
    `mixes` a block (dim, dim) that then mixes the axes.
    """
    dim, order = carry.shape[-1], left.shape[-1]
    on_left, on_right = [], []
    for top in range(0, left.shape[-2], dim):
        from_left, from_right = (
            [
                mixes[..., top : top + dim, :] * weights[..., top : top + dim, j : j + 1].mT
                for j in range(order)
            ]
            for weights in (left, right)
        )
        # The whole step's increment deviates by J⁻¹ (δ_right − Ad δ_left).
        on_pose = from_right[0] @ unmix
        moved = on_pose @ whole_carry * -1.0
        on_left.append([moved + carry if top == 0 else moved, *from_left[1:]])
        on_right.append([on_pose, *from_right[1:]])
    return block(on_left), block(on_right)


def marginal(*arguments: Any) -> tuple[Any]:
    """The covariance, from the arguments of `dependence`, the bridge's own, and the smoother's at the knots.

    The bridge's is a row for each axis, holding the covariance of its kinds.
    """
    (own, gain, residual, covariance), dim = arguments[6:], arguments[0].shape[-1]
    on_left, on_right = dependence(*arguments[:6])
    mixes = [arguments[1][..., top : top + dim, :] for top in range(0, on_left.shape[-2], dim)]

    def shared(i: int, j: int) -> Any:
        place = i * len(mixes) + j
        return (mixes[i] * own[..., :, place : place + 1].mT) @ mixes[j].mT

    noise = block([[shared(i, j) for j in range(len(mixes))] for i in range(len(mixes))])
    through_right = on_left @ gain + on_right
    return (
        symmetric(through_right @ covariance @ through_right.mT + on_left @ residual @ on_left.mT + noise),
    )


def read_out(carry: Any, gain: Any, covariance: Any, readouts: Any) -> tuple[Any, Any, Any]:
    return readouts @ carry, readouts @ gain, readouts @ covariance @ readouts.mT
