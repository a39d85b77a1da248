"""The posterior at any time: inside the data, beyond its ends, and in the gaps where it was split."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..compiled.algebra import symmetric, zeros
from ..compiled.roots import cholesky
from ..groups import Group
from .indexing import before, outer, take
from .linearise import Linearisation
from .outside import Outside
from .prior import turning, unwound
from .segment import NUMBERS_AT_ONCE, Dependence, Points, Segment
from .smoother import smoother_of


class PathPosterior:
    """The Laplace posterior of B paths, in the prior's group."""

    def __init__(self, linearisation: Linearisation, typical_step: Tensor) -> None:
        problem = linearisation.problem
        self.prior, self.group, self.typical_step = problem.prior, problem.prior.group, typical_step
        self.is_split = problem.knots.is_split
        states = linearisation.means.squeeze(-1)
        poses = unwound(self.group).retract(linearisation.poses, states[..., : self.group.dim])
        increments = unwound(self.group).difference(before(poses), poses)
        poses = self.group.exp(poses) if self.group.is_abelian else poses
        times, smoother = problem.knots.times.contiguous(), smoother_of(linearisation.chain, states)
        self.segment = Segment(self.prior, times, poses, increments, states, self.is_split, smoother)

    def at(self, times: Tensor) -> Query:
        return Query(self, times)

    def relative(self, group: Group, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and covariance of g(start)⁻¹ g(end) in the user's `group`, for times (B, M)."""
        columns = self.segment.columns_at_once
        pieces = map(partial(self._relative, group), start.split(columns, 1), end.split(columns, 1))
        mean, covariance = (torch.cat(field, 1) for field in zip(*pieces, strict=True))
        return mean, covariance

    def _relative(self, group: Group, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        query = Query(self, torch.cat([torch.minimum(start, end), torch.maximum(start, end)], 1))
        early, late = query.pose().chunk(2, 1)
        mean = group.between(early, late)
        carry = group.adjoint(group.inverse(mean))
        if group == self.group:
            covariance = query.relative_covariance(carry)
        else:
            change = group.from_decoupled(late)
            covariance = (
                change
                @ query.relative_covariance(change.mT @ carry @ group.from_decoupled(early))
                @ change.mT
            )
        is_backward, flip = (start > end).unsqueeze(-1), group.adjoint(mean)
        covariance = torch.where(is_backward.unsqueeze(-1), flip @ covariance @ flip.mT, covariance)
        # Close times leave a difference of near equals, whose rounding must not turn negative.
        root = cholesky(covariance * (start != end)[..., None, None])
        return torch.where(is_backward, group.inverse(mean), mean), root @ root.mT


class Query:
    """The posterior at times (B, M) in any order. No answer depends on which other times are asked."""

    def __init__(self, posterior: PathPosterior, times: Tensor) -> None:
        self.posterior, self.group, self.times = posterior, posterior.group, times
        knots = posterior.segment.times
        self._clamped = times.clamp(knots[:, :1], knots[:, -1:])
        self._inside = Points(posterior.segment, self._clamped)
        in_split = take(posterior.is_split, self._inside.right) & (self._inside.elapsed > 0)
        where = (in_split | (times != self._clamped)).nonzero(as_tuple=True)
        self._outside = (
            Outside(self._inside, times, posterior.typical_step, where, in_split[where])
            if len(where[0])
            else None
        )

    def pose(self) -> Tensor:
        return self._merge(self._in_pieces(Points.pose), Outside.pose, "width")

    def velocity(self) -> Tensor:
        return self._merge(self._in_pieces(Points.velocity), Outside.velocity, "dim")

    def covariance(self, with_velocity: bool = False) -> Tensor:
        """That of δ, or of (δ, δ velocity)."""
        inside = self._in_pieces(lambda points: points.covariance(with_velocity))
        outside = self._outside
        if outside is None:
            return inside
        replaced = outside.replaced("dim").repeat(1, 1 + with_velocity)
        merged = outside.covariance(with_velocity) * outer(replaced) + inside[outside.where] * outer(
            ~replaced
        )
        return inside.index_put(outside.where, merged)

    def sample(self, count: int) -> Tensor:
        """Joint draws (B, M, count, width)."""
        segment, outside = self.posterior.segment, self._outside
        ordered, order = self._clamped.sort(dim=1)
        points, undo = Points(segment, ordered), order.argsort(1)
        first, last = int(points.left.min()), int(points.right.max())
        if outside is not None:
            first = min(first, int(outside.anchors.min()))
        rows = len(ordered) * (last - first + 1 + ordered.shape[1]) + (outside.size if outside else 0)
        at_once, draws = max(2 * NUMBERS_AT_ONCE // (rows * segment.states.shape[-1]), 1), []
        for done in range(0, count, at_once):
            knots = segment.sample_knots(first, last, min(at_once, count - done))
            poses = take(self._sample_inside(points, knots, first), undo)
            if outside is not None:
                beyond = outside.sample(knots[outside.members, outside.anchors - first])
                merged = torch.where(outside.replaced("width")[:, None], beyond, poses[outside.where])
                poses = poses.index_put(outside.where, merged)
            draws.append(poses)
        return torch.cat(draws, -2)

    def _sample_inside(self, points: Points, knots: Tensor, first: int) -> Tensor:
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
            deviations, carried = piece.deviations(knots, first, carried)
            poses.append(self.group.retract(piece.pose().unsqueeze(-2), deviations.mT)[:, overlap:])
        return torch.cat(poses, 1)

    def relative_covariance(self, carry: Tensor) -> Tensor:
        """Cov(δ(late) − carry δ(early)), where the first half of the times are early and the rest late."""
        segment, outside, dim = self.posterior.segment, self._outside, self.group.dim
        members = torch.arange(len(carry), device=carry.device).repeat_interleave(carry.shape[1])
        at, marginal = self._inside.dependence, self._inside.covariance(False)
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
        segment, columns = self.posterior.segment, self.posterior.segment.columns_at_once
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


def _halves(at: Dependence) -> tuple[Dependence, Dependence]:
    early, late = ([field.chunk(2, 1)[half].flatten(0, 1) for field in at] for half in (0, 1))
    return Dependence(*early), Dependence(*late)
