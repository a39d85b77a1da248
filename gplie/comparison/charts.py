"""Ways to write a group's elements as vectors, and what a Gaussian on those vectors means on the group.

Every density is against the group's Haar measure, so it can be set beside a Lie prior's.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..distributions.wrapped import wrapped_log_density
from ..groups import SO3, Circle, Group, Torus
from ..io.encoding import Encoding
from .evidence import Incomparable

_TINY = 1e-300
# Below this many deviations a moment's closed form cancels, and its leading term takes over.
_FAR_TAIL = -30.0


@dataclass(frozen=True)
class Chart(ABC):
    """Coordinates on one factor of a group. An element may have many. Tensors are float64, on the CPU."""

    group: Group

    @abstractmethod
    def unwrap(self, path: Tensor) -> Tensor:
        """Coordinates (N, n) of a path (N, width), with no needless jump."""

    @abstractmethod
    def nearest(self, poses: Tensor, near: Tensor) -> Tensor:
        """Those coordinates of each pose that are closest to `near`."""

    @abstractmethod
    def element(self, coordinates: Tensor) -> Tensor: ...

    @abstractmethod
    def log_density(self, poses: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """The law of element(x) for independent Gaussian coordinates x."""

    @abstractmethod
    def log_volume(self, coordinates: Tensor) -> Tensor:
        """The logarithm (N,) of the Haar measure that a unit volume of coordinates has, at each of these."""

    def distance(self, poses: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """The squared Mahalanobis distance, with `group.dim` degrees of freedom."""
        return ((self.nearest(poses, mean) - mean).square() / variance).sum(-1)


class Embedding(Chart):
    """A quaternion's four numbers, or an angle's cosine and sine. A vector stands for its direction."""

    def unwrap(self, path: Tensor) -> Tensor:
        return self._unit(self.group.align_signs(path))

    def nearest(self, poses: Tensor, near: Tensor) -> Tensor:
        unit = self._unit(poses)
        return torch.where((unit * near).sum(-1, True) < 0, -unit, unit) if self.group == SO3() else unit

    def element(self, coordinates: Tensor) -> Tensor:
        if self.group == Circle():
            return coordinates[:, 1:].atan2(coordinates[:, :1])
        return self.group.normalize(coordinates)

    def log_density(self, poses: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        # The Gaussian is integrated along the ray of each direction, with the volume r^dim dr.
        precision, reach, distance = self._ray(poses, mean, variance)
        dim = self.group.dim
        moment = _log_moment(dim, reach)
        if self.group == SO3():
            moment = torch.logaddexp(moment, _log_moment(dim, -reach))
        exponent = distance + variance.log().sum(-1) + dim * math.log(math.tau) + (dim + 1) * precision.log()
        # A rotation turns twice as far as its quaternion, along each of three axes.
        return moment - exponent / 2 - (math.log(8) if dim == 3 else 0.0)

    def log_volume(self, coordinates: Tensor) -> Tensor:
        raise Incomparable("It has more coordinates than the group has dimensions.")

    def distance(self, poses: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        _, reach, distance = self._ray(poses, mean, variance)
        return distance if self.group == SO3() else distance + reach.clamp(max=0).square()

    def _unit(self, poses: Tensor) -> Tensor:
        return torch.cat([poses.cos(), poses.sin()], -1) if self.group == Circle() else poses

    def _ray(self, poses: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Along each pose's line: the precision, the mode in deviations, and the mode's squared distance."""
        unit = self._unit(poses)
        precision = (unit.square() / variance).sum(-1)
        radius = (unit * mean / variance).sum(-1) / precision
        return (
            precision,
            radius * precision.sqrt(),
            ((radius[:, None] * unit - mean).square() / variance).sum(-1),
        )


def _log_moment(power: int, z: Tensor) -> Tensor:
    """log ∫₀^∞ x^power φ(x − z) dx, for a power of 1 or 3."""
    first, second = (z, 1.0) if power == 1 else (z**3 + 3 * z, z**2 + 2)
    log_normal = -(z.square() + math.log(math.tau)) / 2
    above = (first * torch.special.ndtr(z) + second * log_normal.exp()).log()
    below = (first * math.sqrt(math.pi / 2) * torch.special.erfcx(-z / math.sqrt(2)) + second).log()
    far = math.lgamma(power + 1) - (power + 1) * z.abs().log()
    return torch.where(z >= 0, above, log_normal + torch.where(z > _FAR_TAIL, below, far))


@dataclass(frozen=True)
class Logarithm(Chart):
    """The v with pose = centre Exp(v), on any branch: a rotation vector, an unwrapped angle or a position."""

    centre: Tensor

    def unwrap(self, path: Tensor) -> Tensor:
        v = self.group.difference(self.centre, path)
        if not any(self.group.angular):
            return v
        axis = self._axis(v)
        turns = torch.where((axis[1:] * axis[:-1]).sum(-1, True) < 0, -1.0, 1.0)
        axis = torch.cat([axis[:1], axis[1:] * turns.cumprod(0)])
        return axis * torch.tensor(np.unwrap((axis * v).sum(-1).numpy(), period=self.group.period))[:, None]

    def nearest(self, poses: Tensor, near: Tensor) -> Tensor:
        v = self.group.difference(self.centre, poses)
        if not any(self.group.angular):
            return v
        axis, period = self._axis(v), self.group.period
        return v + axis * period * (((near - v) * axis).sum(-1, True) / period).round()

    def element(self, coordinates: Tensor) -> Tensor:
        return self.group.retract(self.centre, coordinates)

    def log_density(self, poses: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        v = self.group.difference(self.centre, poses)
        return wrapped_log_density(self.group, v, variance.diag_embed(), mean=mean)

    def log_volume(self, coordinates: Tensor) -> Tensor:
        return self.group.log_det_jacobian(coordinates)

    def _axis(self, v: Tensor) -> Tensor:
        length = v.norm(dim=-1, keepdim=True)
        return torch.where(length > 0, v / length, torch.eye(1, v.shape[-1], dtype=v.dtype))


@dataclass(frozen=True)
class Euler(Chart):
    """Three angles about different axes. Each rotation has two sets of them, and every angle may wind."""

    sequence: str

    def unwrap(self, path: Tensor) -> Tensor:
        both = self._both(path)
        swaps = _wrap(both[:, 1:] - both[0, :-1]).norm(dim=-1).argmin(0)
        is_second = torch.nn.functional.pad(swaps, (1, 0)).cumsum(0) % 2 == 1
        return torch.tensor(np.unwrap(torch.where(is_second[:, None], both[1], both[0]).numpy(), axis=0))

    def nearest(self, poses: Tensor, near: Tensor) -> Tensor:
        offsets = _wrap(self._both(poses) - near)
        return near + offsets.take_along_dim(offsets.norm(dim=-1, keepdim=True).argmin(0, True), 0)[0]

    def element(self, coordinates: Tensor) -> Tensor:
        return torch.tensor(Rotation.from_euler(self.sequence, coordinates.numpy()).as_quat())

    def log_density(self, poses: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        both = self._both(poses)
        density = wrapped_log_density(Torus(3), _wrap(both - mean), variance.diag_embed()).logsumexp(0)
        return density - self.log_volume(both[0])

    def log_volume(self, coordinates: Tensor) -> Tensor:
        return coordinates[:, 1].cos().abs().clamp(min=_TINY).log()

    def _both(self, poses: Tensor) -> Tensor:
        angles = torch.tensor(Encoding(0, self.sequence).encode(poses.numpy()))
        return torch.stack([angles, angles * angles.new_tensor([1, -1, 1]) + math.pi])


def _wrap(angles: Tensor) -> Tensor:
    return (angles + math.pi) % math.tau - math.pi
