"""The posterior at any time: inside the data, beyond its ends, and in the gaps where it was split."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..compiled.algebra import block, eye, symmetric, zeros
from ..compiled.roots import cholesky
from .dense_times import poses_by_polynomials
from .frame import Frame
from .geometry import turning
from .indexing import outer, take
from .outside import Outside
from .segment import Dependence, Kinds, Points, Segment
from .smoother import NUMBERS_AT_ONCE
from .timeline import Timeline


class Query:
    """The posterior at times (B, M) in any order, in the prior's group. No answer depends on which others are asked."""

    def __init__(self, segment: Segment, timeline: Timeline, times: Tensor) -> None:
        self.segment, self.group, self.times = segment, segment.process.group, times
        self._clamped = times.clamp(segment.times[:, :1], segment.times[:, -1:])
        self._inside = Points(segment, self._clamped)
        is_outside = times != self._clamped
        if segment.is_straight.any():
            in_split = take(segment.is_straight, self._inside.right) & (self._inside.elapsed > 0)
            is_outside = is_outside | in_split
        else:
            in_split = torch.zeros_like(is_outside)
        where = is_outside.nonzero(as_tuple=True)
        self._outside = (
            Outside(self._inside, times, timeline.typical_step, where, in_split[where])
            if len(where[0])
            else None
        )

    def pose(self) -> Tensor:
        inside = poses_by_polynomials(self._inside)
        return self._merge(self._in_pieces(Points.pose) if inside is None else inside, Outside.pose, "width")

    def rate(self, order: int) -> Tensor:
        """The velocity, or with an order of two the acceleration."""
        return self._merge(
            self._in_pieces(lambda points: points.rate(order)), lambda own: own.rate(order), "dim"
        )

    def reading(self, sensor: int) -> Tensor:
        """The mean of a sensor's own process."""
        weights = self.segment.process.readout(sensor)
        return self._merge(
            self._in_pieces(lambda own: own.reading(weights)), lambda own: own.reading(sensor), "dim"
        )

    def sensed(self, frame: Frame, sensor: int) -> Tensor:
        """The mean of what a sensor of poses would read."""
        pose = self.pose()
        return (
            frame.named.retract(pose, self.reading(sensor))
            if self.segment.process.state.sensors[sensor]
            else pose
        )

    def sensed_covariance(self, frame: Frame, sensor: int) -> Tensor:
        """Its covariance in the user's group, before the white noise."""
        pose = self.pose()
        if not self.segment.process.state.sensors[sensor]:
            return frame.covariance(pose, self.covariance())
        identity = eye(pose, self.group.dim)
        rows = block([[frame.convert(identity, pose, ()), identity]])
        return rows @ self.covariance(Kinds(sensor=sensor)) @ rows.mT

    def covariance(self, kinds: Kinds = Kinds()) -> Tensor:  # noqa: B008
        inside, outside = self._in_pieces(lambda points: points.covariance(kinds)), self._outside
        if outside is None:
            return inside
        replaced = outside.replaced("dim").repeat(1, 1 + kinds.further)
        merged = outside.covariance(kinds) * outer(replaced) + inside[outside.where] * outer(~replaced)
        return inside.index_put(outside.where, merged)

    def sample(self, spread: Tensor, sensor: int | None = None) -> Tensor:
        """Joint draws (B, M, count, width), each with its random parts multiplied by `spread` (B, count).

        With a `sensor`, those of its own process follow as dim more columns.
        """
        segment, outside = self.segment, self._outside
        ordered, order = self._clamped.sort(dim=1)
        points, undo = Points(segment, ordered), order.argsort(1)
        first, last = int(points.left.min()), int(points.right.max())
        if outside is not None:
            first = min(first, int(outside.anchors.min()))
        rows = len(ordered) * (last - first + 1 + ordered.shape[1]) + (outside.size if outside else 0)
        at_once, draws = max(2 * NUMBERS_AT_ONCE // (rows * segment.states.shape[-1]), 1), []
        for part in spread.split(at_once, 1):
            knots = segment.sample_knots(first, last, part.shape[1])
            poses = take(self._sample_inside(points, knots, first, part, sensor), undo)
            if outside is not None:
                beyond, own = outside.sample(
                    knots[outside.members, outside.anchors - first], part[outside.members], sensor
                )
                replaced = outside.replaced("width")
                if own is not None:
                    beyond, replaced = (
                        torch.cat([beyond, own], -1),
                        torch.cat([replaced, outside.replaced("dim")], -1),
                    )
                merged = torch.where(replaced[:, None], beyond, poses[outside.where])
                poses = poses.index_put(outside.where, merged)
            draws.append(poses)
        return torch.cat(draws, -2)

    def _sample_inside(
        self, points: Points, knots: Tensor, first: int, spread: Tensor, sensor: int | None
    ) -> Tensor:
        """Draws at sorted points. Each piece begins with the last time of the one before."""
        segment, columns, length = points.segment, points.segment.columns_at_once, points.times.shape[1]
        poses, carried = [], None
        for start in range(0, length, columns):
            overlap = min(start, 1)
            piece = (
                points
                if length <= columns
                else Points(segment, points.times[:, start - overlap : start + columns])
            )
            deviations, carried = piece.deviations(knots, first, carried, sensor)
            pose, *own = (deviations.mT * spread[:, None, :, None]).split(self.group.dim, -1)
            parts = [self.group.retract(piece.pose().unsqueeze(-2), pose)]
            if sensor is not None:
                parts.append(own[0] + piece.reading(segment.process.readout(sensor)).unsqueeze(-2))
            poses.append(torch.cat(parts, -1)[:, overlap:])
        return torch.cat(poses, 1)

    def relative_covariance(self, carry: Tensor) -> Tensor:
        """Cov(δ(late) − carry δ(early)), where the first half of the times are early and the rest late."""
        segment, outside, dim = self.segment, self._outside, self.group.dim
        members = torch.arange(len(carry), device=carry.device).repeat_interleave(carry.shape[1])
        at, marginal = self._inside.dependence, self._inside.covariance(Kinds())
        if outside is not None:
            at, marginal = outside.extend(at, marginal)
        early, late = _halves(at)
        cross = segment.cross(members, early, late).view_as(carry)
        if outside is not None:
            cross, correction = outside.pair_up(cross, carry)

        def combine(marginal: Tensor, cross: Tensor) -> Tensor:
            first, second = marginal.chunk(2, 1)
            return carry @ first @ carry.mT + second - 2 * symmetric(carry @ cross)

        linear = combine(marginal, cross)
        if outside is None:
            return linear
        # Inside a split gap the angles are taken to be unrelated to those at any other time.
        in_split = torch.zeros_like(self.times, dtype=torch.bool).index_put(outside.where, outside.in_split)
        is_loose = torch.logical_or(*in_split.chunk(2, 1)) & torch.ne(*self.times.chunk(2, 1))
        loose = is_loose.unsqueeze(-1) & turning(self.group, "dim", carry)
        apart = combine(self.covariance(), zeros(cross, dim, dim))
        return correction @ linear @ correction.mT * outer(~loose) + apart * outer(loose)

    def _in_pieces(self, read: Callable[[Points], Tensor]) -> Tensor:
        segment, columns = self.segment, self.segment.columns_at_once
        if self.times.shape[1] <= columns:
            return read(self._inside)
        return torch.cat([read(Points(segment, piece)) for piece in self._clamped.split(columns, 1)], 1)

    def _merge(self, inside: Tensor, read: Callable[[Outside], Tensor], size: str) -> Tensor:
        outside = self._outside
        if outside is None:
            return inside
        return inside.index_put(
            outside.where, torch.where(outside.replaced(size), read(outside), inside[outside.where])
        )


def relative_motion(
    at: Callable[[Tensor], Query], frame: Frame, start: Tensor, end: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and covariance of g(start)⁻¹ g(end) in the user's group, for times (B, M)."""
    group, query = frame.named, at(torch.cat([torch.minimum(start, end), torch.maximum(start, end)], 1))
    early, late = query.pose().chunk(2, 1)
    mean = group.between(early, late)
    carry = frame.carry(group.adjoint(group.inverse(mean)), early, late)
    covariance = frame.covariance(late, query.relative_covariance(carry))
    is_backward, flip = (start > end).unsqueeze(-1), group.adjoint(mean)
    covariance = torch.where(is_backward.unsqueeze(-1), flip @ covariance @ flip.mT, covariance)
    # Close times leave a difference of near equals, whose rounding must not turn negative.
    root = cholesky(covariance * (start != end)[..., None, None])
    return torch.where(is_backward, group.inverse(mean), mean), root @ root.mT


def _halves(at: Dependence) -> tuple[Dependence, Dependence]:
    early, late = ([field.chunk(2, 1)[half].flatten(0, 1) for field in at] for half in (0, 1))
    return Dependence(*early), Dependence(*late)
