"""The linear-Gaussian chain that approximates the model near a reference path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..chain import BlockChain, Chain, CoupledSteps, Sites, Start
from ..compiled.algebra import block, eye, where, zeros
from ..compiled.pointwise import Formula, evaluate
from ..groups import Group
from ..groups.formulas import Vector, flatten, negate, scale
from ..likelihoods import Site
from .flat import flat_variance, may_be_carried
from .indexing import apply, positions
from .observations import Knots, Sensor
from .prior import Prior, angular_axes, as_rows, block_width, turning, unwound
from .relaxation import solve_fixed_point

# Fewer axes cost less in one chain than it takes to sort them into several.
_FEWEST_AXES_APART = 4


class Reference(NamedTuple):
    """The path that a chain is linearised about, with its velocity in the prior's group."""

    knots: Knots
    poses: Tensor
    velocities: Tensor

    def select(self, members: Tensor | slice) -> Reference:
        return Reference(self.knots.select(members), self.poses[members], self.velocities[members])


@dataclass(frozen=True)
class Problem:
    """The parts of the chain that no reference changes: a prior and sensors, laid on knots."""

    prior: Prior
    knots: Knots
    #: With one reading for each knot.
    sensors: tuple[Sensor, ...]
    #: Each axis's first state (B, 1, dim, m²) and steps (B, K, dim, m²).
    initial: Tensor
    transition: Tensor
    noise: Tensor
    #: The flat prior's variance (B, K, dim) on the axes that start afresh at a knot, and zero on the others.
    restart: Tensor
    #: What the flat priors take from the log-likelihood (B,).
    normaliser: Tensor

    @classmethod
    def build(cls, prior: Prior, sensors: Sequence[Sensor], knots: Knots) -> Problem:
        if any(sensor.likelihood.observes_velocity for sensor in sensors) and prior.is_rough.any():
            raise ValueError(
                "A sensor of velocity needs a kernel whose paths have one: put the kernel inside an "
                "IntegratedKernel, or use a Matérn order of 1.5 or more."
            )
        is_loose = knots.is_split.unsqueeze(-1) & turning(prior.group, "dim", knots.times)
        is_loose[:, 0] = prior.opening is None
        width = flat_variance(prior, sensors, knots, is_loose.any(-1))
        transition, noise = (part.flatten(-2).contiguous() for part in prior.discretise(knots.steps))
        initial = prior.space.initial.flatten(-2).unsqueeze(1) * (prior.opening is None)
        if prior.intensity is not None:
            level = prior.level(knots.middles).unsqueeze(-1)
            initial, noise = initial * level[:, :1], noise * level
        normaliser = 0.5 * (is_loose.sum(1) * (math.tau * width).log()).sum(-1)
        readings = tuple(knots.readings(i, sensor) for i, sensor in enumerate(sensors))
        restart = torch.where(is_loose, width.unsqueeze(1), 0.0)
        return cls(prior, knots, readings, initial, transition, noise, restart, normaliser)

    def select(self, members: Tensor) -> Problem:
        sensors = tuple(sensor.select(members) for sensor in self.sensors)
        tensors = (
            t[members] for t in (self.initial, self.transition, self.noise, self.restart, self.normaliser)
        )
        return Problem(self.prior.select(members), self.knots.select(members), sensors, *tensors)

    def chain(self, steps: CoupledSteps, sites: Sites, start: Start | None) -> Chain | BlockChain:
        """The group's factors are solved apart, unless a sensor ties them together."""
        group, likelihood = self.prior.group, self.sensors[0].likelihood
        is_apart = len(self.sensors) == 1 and likelihood.group == group and likelihood.keeps_axes_apart
        if is_apart and group.dim >= _FEWEST_AXES_APART and block_width(group) < group.dim:
            return BlockChain(steps, sites, start, block_width(group))
        return Chain(steps, sites, start, has_wide_states=may_be_carried(self.sensors))

    @property
    def has_moving_curvature(self) -> bool:
        return any(sensor.likelihood.has_moving_curvature for sensor in self.sensors)

    @cached_property
    def steps(self) -> Tensor:
        return self.knots.steps.unsqueeze(-1)

    @cached_property
    def last_real(self) -> Tensor:
        """Each knot's own index (B, K), or for padding that of the last knot with a reading."""
        index = positions(self.knots.times)
        return torch.minimum(index, (index * (self.knots.sensor >= 0)).amax(1, keepdim=True))

    @cached_property
    def is_real(self) -> Tensor:
        return (self.last_real == positions(self.knots.times)).unsqueeze(-1)


class Linearisation:
    """The chain of (δ, kernel states) at one reference."""

    def __init__(self, problem: Problem, poses: Tensor, velocities: Tensor) -> None:
        self.problem, self.poses, self.velocities = problem, poses, velocities
        group = problem.prior.group
        first, start = problem.prior.opening or (poses[:, :1], None)
        earlier = torch.cat([first, poses[:, :-1]], 1)
        *matrices, offset = evaluate(_step_formula(unwound(group)), earlier, poses, problem.restart)
        carry, mix = (matrix.unflatten(-1, (group.dim, -1)) for matrix in matrices)
        offset = offset.addcmul(problem.prior.mean_velocity[:, None], problem.steps).unsqueeze(-1)
        per_axis = problem.initial, problem.transition, problem.noise
        self.steps = CoupledSteps(carry, mix, offset, problem.restart.unsqueeze(-1), *per_axis)
        self.sites, self.log_scale = observe(problem, poses, velocities)
        self.chain = problem.chain(self.steps, self.sites, start)

    @cached_property
    def means(self) -> Tensor:
        """The smoothed chain states (B, K, n, 1). They have a graph only if it was on when first asked for."""
        return self.chain.means()

    @property
    def reference(self) -> Reference:
        return Reference(self.problem.knots, self.poses.detach(), self.velocities.detach())

    def log_evidence(self) -> Tensor:
        """The Laplace approximation (B,), given a first pose. It holds where the reference is the mode."""
        if not self.problem.has_moving_curvature:
            return self.chain.log_likelihood() + self.log_scale + self.problem.normaliser
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            evidence = self._follow_the_mode() + self.problem.normaliser
        return evidence if keeps_graph else evidence.detach()

    def _follow_the_mode(self) -> Tensor:
        """The evidence, with a gradient that counts how the sites' curvature changes as the mode moves.

        Sites taken at a shifted reference ξ give an evidence L(ξ) and a mode T(ξ), and the true mode has
        ξ = T(ξ). With w = ∂L + ∂Tᵀ w, the sum L + w · T has the total derivative as its partial one.
        """
        group = self.problem.prior.group
        shift = torch.zeros_like(self.velocities, requires_grad=True)
        sites, log_scale = observe(self.problem, group.retract(self.poses, shift), self.velocities)
        value = sites.value + sites.design[..., : group.dim] @ shift.unsqueeze(-1)
        chain = self.problem.chain(self.steps, sites._replace(value=value), None)
        evidence, mode = chain.log_likelihood() + log_scale, chain.means()[..., : group.dim, 0]

        def pull(output: Tensor, weights: Tensor) -> Tensor:
            return torch.autograd.grad(output, shift, weights, retain_graph=True)[0]

        slope = pull(evidence, torch.ones_like(evidence))
        weights = solve_fixed_point(lambda weights: pull(mode, weights), slope, deviations(chain, group.dim))
        return evidence + (weights * mode).sum((1, 2))


@cache
def _step_formula(group: Group) -> Formula:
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


def deviations(chain: Chain | BlockChain, dim: int) -> Tensor:
    """The filter's standard deviations (B, K, dim) of δ, as a scale for changes of the reference."""
    return chain.lead_variances(dim).abs().sqrt_()


def observe(problem: Problem, poses: Tensor, velocities: Tensor) -> tuple[Sites, Tensor]:
    """The sensors' sites on the chain's state, and the sum (B,) of their log-scales."""
    sites = [_site(problem.prior, sensor, poses, velocities) for sensor in problem.sensors]
    owner = problem.knots.sensor
    design, value, noise, log_scale = sites[0]
    if len(sites) > 1:
        rows, columns = (max(site.design.shape[axis] for site in sites) for axis in (-2, -1))
        design, value, noise, log_scale = _enlarge(sites[0], rows, columns)
        for index, site in enumerate(sites[1:], 1):
            site, is_own = _enlarge(site, rows, columns), owner == index
            design = torch.where(is_own[..., None, None], site.design, design)
            noise = torch.where(is_own[..., None, None], site.noise, noise)
            value = torch.where(is_own[..., None], site.value, value)
            log_scale = torch.where(is_own, site.log_scale, log_scale)
    is_empty = owner < 0
    if problem.prior.opening is not None:
        is_empty[:, 0] = True
    value = value.masked_fill(is_empty.unsqueeze(-1), torch.nan).unsqueeze(-1)
    design, noise = (part[(None,) * (4 - part.ndim)] for part in (design, noise))
    return Sites(design, value, noise), torch.where(is_empty, 0.0, log_scale).sum(1)


def _site(prior: Prior, sensor: Sensor, poses: Tensor, velocities: Tensor) -> Site:
    """A sensor's site, with its design on the leading states of the chain."""
    likelihood, group = sensor.likelihood, sensor.likelihood.group
    if not likelihood.observes_velocity:
        site = likelihood.site(poses, None, sensor.values, *sensor.arguments)
        return (
            site if group == prior.group else site._replace(design=site.design @ group.from_decoupled(poses))
        )
    body, change = change_group(group, prior.group, poses, velocities)
    site = likelihood.site(poses, body, sensor.values, *sensor.arguments)
    on_pose, on_velocity = (site.design @ change).split(group.dim, -1)
    # The chain holds the kernel's states themselves, not their change from a reference.
    value = site.value + apply(on_velocity, velocities - prior.mean_velocity[:, None])
    on_states = on_velocity @ as_rows(prior.space.drift[:, None, :, 0])[..., group.dim :]
    return site._replace(design=block([[on_pose, on_states]]), value=value)


def change_group(named: Group, own: Group, poses: Tensor, velocities: Tensor) -> tuple[Tensor, Tensor]:
    """The prior's velocities in the named group, and the matrix that does the same to (δ, δ velocity)."""
    if named == own:
        return velocities, eye(poses, 2 * named.dim)
    change = named.from_decoupled(poses)
    body = apply(change, velocities)
    # Turning the body turns its view of a velocity that is fixed in the world.
    linear = body * ~angular_axes(named, body.device)
    swing = named.adjoint(named.exp(linear)) - eye(body, named.dim)
    return body, block([[change, zeros(change, named.dim, named.dim)], [swing, change]])


def _enlarge(site: Site, rows: int, columns: int) -> Site:
    """The same site with more rows, which observe nothing."""
    extra = rows - site.value.shape[-1]
    filler = pad(eye(site.noise, extra), (rows - extra, 0, rows - extra, 0))
    return Site(
        pad(site.design, (0, columns - site.design.shape[-1], 0, extra)),
        pad(site.value, (0, extra)),
        pad(site.noise, (0, extra, 0, extra)) + filler,
        site.log_scale + 0.5 * extra * math.log(math.tau),
    )
