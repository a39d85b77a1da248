"""The linear-Gaussian chain that approximates a problem near a reference path, as tensors."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..chain import Chain, CoupledSteps, Sites, Start
from ..compiled.algebra import block, eye, solve, where, zeros
from ..compiled.matrixwise import map_matrices
from ..compiled.pointwise import Formula, evaluate
from ..compiled.roots import cholesky
from ..groups import Group
from ..groups.formulas import Vector, flatten, negate, scale
from .acceleration import solve_fixed_point
from .blocks import Blocks
from .geometry import block_width, unwound
from .indexing import apply, take
from .problem import Problem
from .sites import Site
from .smoother import Smoother

# Fewer axes cost less in one chain than it takes to sort them into several.
_FEWEST_AXES_APART = 4


class Reference(NamedTuple):
    """What a chain is linearised about: poses (B, K, width), and chain states (B, K, n) whose δ is zero.

    The states matter only to sensors of rates. None stands for zeros.
    """

    poses: Tensor
    states: Tensor | None = None

    def select(self, members: Tensor | slice) -> Reference:
        return Reference(self.poses[members], None if self.states is None else self.states[members])

    def where(self, is_own: Tensor, other: Reference) -> Reference:
        """This one's marked series (B,), and the other's elsewhere."""
        poses, mask = self.poses, is_own[:, None, None]
        if self.states is None or other.states is None:
            return Reference(torch.where(mask, poses, other.poses), self.states)
        return Reference(torch.where(mask, poses, other.poses), torch.where(mask, self.states, other.states))


def blocks_of(problem: Problem) -> Blocks:
    """The group's factors are separate chains, unless a sensor ties them together."""
    group, noise = problem.frame.own, problem.sensors[0].noise
    is_untied = (
        len(problem.sensors) == 1 and noise is not None and noise.is_diagonal and problem.frame.is_same
    )
    width = block_width(group) if is_untied and group.dim >= _FEWEST_AXES_APART else group.dim
    return Blocks(group.dim // width, width)


class Linearisation:
    """The chain of the state's slots at one reference. It serves gradients, and any device."""

    def __init__(self, problem: Problem, reference: Reference) -> None:
        self.problem, self.reference, self.state = problem, reference, problem.state
        group, poses, grid = problem.frame.own, reference.poses, problem.grid
        earlier = torch.cat([problem.past.pose if problem.past else poses[:, :1], poses[:, :-1]], 1)
        *matrices, offset = evaluate(step_formula(unwound(group)), earlier, poses, grid.restart[..., 0])
        carry, mix = (matrix.unflatten(-1, (group.dim, -1)) for matrix in matrices)
        self._blocks = blocks_of(problem)
        self._steps = self._blocks.steps(
            CoupledSteps(carry, mix, offset.unsqueeze(-1) + grid.drift, *grid[1:])
        )
        self._sites, self._log_scale, self._log_volume = observe(problem, reference)
        self._chain = self._chain_of(self._sites)

    def means(self) -> Tensor:
        """The smoothed chain states (B, K, n)."""
        return self._blocks.join_rows(self._chain.means())[..., 0]

    def smoother(self) -> Smoother:
        return Smoother(self._steps, self._chain.filtered().covariance, self._chain.marginals(), self._blocks)

    @torch.no_grad()
    def filtered_at(self, members: Tensor, knots: Tensor) -> Start:
        """The states (Q, n, 1 or n) at flat indices, given the readings up to them."""
        blocks = self._blocks
        index = blocks.members(members), knots.repeat_interleave(blocks.count)
        mean, covariance = (part[index][:, None] for part in self._chain.filtered())
        return Start(blocks.join_rows(mean)[:, 0], blocks.join_diagonal(covariance)[:, 0])

    def deviations(self, count: int) -> Tensor:
        """The filter's standard deviations (B, K, count) of the leading states, as a scale for changes."""
        return self._deviations(self._chain, count)

    def log_evidence(self) -> Tensor:
        """The Laplace approximation (B,), given a first pose. It holds where the reference is the mode."""
        problem = self.problem
        if not (problem.has_moving_curvature and torch.is_grad_enabled()):
            return self._blocks.total(self._chain.log_likelihood()) + self._log_scale + problem.normaliser
        return self._follow_the_mode() + problem.normaliser

    @torch.no_grad()
    def objective(self, slack: Tensor) -> Tensor:
        """Minus the log-density (B,) of the reference's poses and the readings, up to a constant.

        A smooth kernel would make the poses' rounding count for most of it, so each may move by `slack` (B, dim).
        """
        design, value, noise = self._sites
        is_empty = value[..., :1, :].isnan()
        (rows, columns), dim = design.shape[-2:], self.state.dim
        noise = torch.where(is_empty, eye(noise, rows), noise)
        pinned = Sites(
            block(
                [[self.state.without_pose(design).masked_fill(is_empty, 0.0)], [eye(design, columns)[:dim]]]
            ),
            pad(value.masked_fill(is_empty, 0.0), (0, 0, 0, dim)),
            block(
                [
                    [noise, zeros(noise, rows, dim)],
                    [zeros(noise, dim, rows), slack.square()[:, None].diag_embed()],
                ]
            ),
        )
        log_root = cholesky(noise).diagonal(dim1=-2, dim2=-1).log().sum((1, 2))
        misfit = self._blocks.total(self._chain_of(pinned).terms()[0])
        return 0.5 * misfit + log_root - self._log_scale + self._log_volume

    @torch.no_grad()
    def left_out(self) -> tuple[Tensor, Tensor]:
        """How far each knot's reading is from what all others predict: the error, and its squared distance.

        Under the model each distance (B, K) is a chi-square with the reading's dimension. It is NaN without one.
        """
        weighted, precision = self._chain.residuals()
        weighted, error = map(self._blocks.join_rows, (weighted, map_matrices(solve, precision, weighted)[0]))
        distances = (weighted * error).sum((-2, -1)).nan_to_num(0.0).clamp(min=0)
        return error.squeeze(-1), distances.masked_fill(self.problem.owner < 0, torch.nan)

    def _chain_of(self, sites: Sites) -> Chain:
        blocks, past = self._blocks, self.problem.past
        start = past and Start(blocks.rows(past.mean), blocks.diagonal(past.covariance))
        return Chain(self._steps, blocks.sites(sites), start, has_wide_states=not self.problem.is_separable)

    @torch.no_grad()
    def _deviations(self, chain: Chain, count: int) -> Tensor:
        variances = chain.filtered().covariance.diagonal(dim1=-2, dim2=-1)[..., : count // self._blocks.count]
        return self._blocks.join_rows(variances.unsqueeze(-1))[..., 0].abs().sqrt_()

    def _follow_the_mode(self) -> Tensor:
        """The evidence, with a gradient that counts how the sites' curvature changes as the mode moves.

        Sites taken at a shifted reference ξ give an evidence L(ξ) and a mode T(ξ), and the true mode has
        ξ = T(ξ). With w = ∂L + ∂Tᵀ w, the sum L + w · T has the total derivative as its partial one.
        """
        state, (poses, states) = self.state, self.reference
        count = self.problem.searched
        shift = poses.new_zeros(*poses.shape[:2], count, requires_grad=True)
        if self.problem.reads_states:
            states = state.without_pose(shift) + (0.0 if states is None else states)
        shifted = Reference(self.problem.frame.own.retract(poses, state.pose(shift)), states)
        sites, log_scale, _ = observe(self.problem, shifted)
        value = sites.value + apply(state.pose(sites.design), state.pose(shift)).unsqueeze(-1)
        chain = self._chain_of(sites._replace(value=value))
        evidence = self._blocks.total(chain.log_likelihood()) + log_scale
        mode = self._blocks.join_rows(chain.means())[..., :count, 0]

        def pull(output: Tensor, weights: Tensor) -> Tensor:
            return torch.autograd.grad(output, shift, weights, retain_graph=True)[0]

        slope, scale = pull(evidence, torch.ones_like(evidence)), self._deviations(chain, count)
        return evidence + (solve_fixed_point(lambda weights: pull(mode, weights), slope, scale) * mode).sum(
            (1, 2)
        )


@cache
def step_formula(group: Group) -> Formula:
    """Ad(Exp(−Ω)), J(Ω) and −Ω for the reference's increment Ω, all zero on the axes that restart."""

    def formula(earlier: Vector, pose: Vector, restart: Vector) -> tuple[Vector, ...]:
        is_tied = [where(variance > 0.0, 0.0, variance + 1.0) for variance in restart]
        back = group.between_formula(pose, earlier)
        offset = [entry * tied for entry, tied in zip(group.log_formula(back), is_tied, strict=True)]
        carry = [scale(tied, row) for row, tied in zip(group.adjoint_formula(back), is_tied, strict=True)]
        mix = [
            scale(tied, row)
            for row, tied in zip(group.jacobian_formula(negate(offset)), is_tied, strict=True)
        ]
        return flatten(carry), flatten(mix), offset

    return formula


def observe(problem: Problem, reference: Reference) -> tuple[Sites, Tensor, Tensor]:
    """The sites on the chain's state, the sum (B,) of their log-scales, and the part of it that is Exp's volume."""
    owner, found = problem.owner, [_site(problem, index, reference) for index in range(len(problem.sensors))]
    rows, columns = (max(site.design.shape[axis] for site, _ in found) for axis in (-2, -1))
    fields = [*_enlarge(found[0][0], rows, columns), found[0][1]]
    for index, (site, log_volume) in enumerate(found[1:], 1):
        is_own = owner == index
        masks = is_own[..., None, None], is_own[..., None], is_own[..., None, None], is_own, is_own
        fields = list(map(torch.where, masks, (*_enlarge(site, rows, columns), log_volume), fields))
    (design, value, noise, *logs), is_empty = fields, owner < 0
    value = value.masked_fill(is_empty.unsqueeze(-1), torch.nan).unsqueeze(-1)
    log_scale, log_volume = (part.masked_fill(is_empty, 0.0).sum(1) for part in logs)
    return Sites(design, value, noise), log_scale, log_volume


def _site(problem: Problem, index: int, reference: Reference) -> tuple[Site, Tensor]:
    """A sensor's site at every knot, on the leading states of the chain, and the log-volume in it."""
    sensor, process, state = problem.on_knots[index], problem.process, problem.state
    if sensor.noise is not None:
        readout = process.readouts[index]
        rows = None if readout is None else state.rows(readout)[:, None]
        wander = None if rows is None or reference.states is None else apply(rows, reference.states)
        site, log_volume = sensor.noise.site(problem.frame, reference.poses, sensor.readings, wander)
        if rows is not None:
            site = site._replace(design=pad(site.design, (0, state.size - state.dim)) + rows)
        return site, log_volume
    places, knots = problem.knots.places_of(index, sensor.times.shape[1]), problem.knots
    poses = take(reference.poses, places)
    states = (
        poses.new_zeros(*places.shape, state.size)
        if reference.states is None
        else take(reference.states, places)
    )
    site = sensor.site(
        poses, lambda order: problem.frame.rates(poses, process.rates(state.local(states), order))[-1]
    )
    count = site.design.shape[-1] // state.dim - 1
    design = problem.frame.convert(site.design, poses, process.rates(state.local(states), count))
    if count:
        readouts = [state.rows(process.derivative(order + 1)) for order in range(count)]
        design = (
            design @ block([[eye(design, state.size)[: state.dim]], *([own] for own in readouts)])[:, None]
        )
        # The chain holds the kernel's states themselves, not their change from a reference.
        site = site._replace(value=site.value + apply(design, states))
    # The filter would take a NaN for a missing reading.
    site = site._replace(design=design, value=site.value.nan_to_num(math.inf))
    site = Site(*(take(field, knots.rows_of(index)) for field in site))
    return site, torch.zeros_like(site.log_scale)


def _enlarge(site: Site, rows: int, columns: int) -> Site:
    """The same site with more rows, which observe nothing."""
    if site.design.shape[-2:] == (rows, columns):
        return site
    extra = rows - site.value.shape[-1]
    filler = pad(eye(site.noise, extra), (rows - extra, 0, rows - extra, 0))
    return Site(
        pad(site.design, (0, columns - site.design.shape[-1], 0, extra)),
        pad(site.value, (0, extra)),
        pad(site.noise, (0, extra, 0, extra)) + filler,
        site.log_scale + 0.5 * extra * math.log(math.tau),
    )
