"""Learns the hyperparameters of one given prior: cheaply on unrolled stretches, then on the group."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..inference import ConvergenceError, Solver, lay_out
from ..likelihoods import WrappedGaussianLikelihood
from ..mlls.lie import log_prior
from ..models import LieGP
from ..models.hyperparameters import Hyperparameter, series_shape
from .bfgs import Minimum, minimise
from .coordinates import Coordinates, is_logarithmic
from .starts import TIMESCALES, assign, learned, noise_floor, start_kernel
from .unrolled import Unrolled

# Each positive hyperparameter has a log-normal prior this wide about its value from the data, and stays
# within a range of that value.
_PRIOR_WIDTH = 4.0
_RANGE = 20.0
_TOLERANCE = 0.01

Tick = Callable[[], object]


class Hyperprior(NamedTuple):
    """For each parameter, by its id: the centre, the precision and the bounds of its coordinates."""

    parts: dict[int, Tensor]

    @classmethod
    def around(cls, parameters: list[Hyperparameter], floors: dict[int, Tensor]) -> Hyperprior:
        parts = {}
        for each in parameters:
            centre = Coordinates([each], 1).read().view_as(each.raw)
            reach = _RANGE if is_logarithmic(each) else math.inf
            precision = torch.full_like(centre, _PRIOR_WIDTH**-2 * is_logarithmic(each))
            parts[id(each.raw)] = torch.stack(
                [centre, precision, floors.get(id(each.raw), centre - reach), centre + reach]
            )
        return cls(parts)

    def rows(self, coordinates: Coordinates) -> list[Tensor]:
        return [
            coordinates.join([self.parts[id(p.raw)][i] for p in coordinates.parameters]) for i in range(4)
        ]


class Sketch(NamedTuple):
    """What the fit to unrolled stretches hands on. The values themselves are in the model."""

    loss: float
    hyperprior: Hyperprior
    #: The inverse Hessian, times the number of poses, and the coordinates that it is in.
    curvature: Tensor
    coordinates: Coordinates


def sketch(model: LieGP, tick: Tick) -> Sketch:
    """Fits the model's kernel and noise to the unrolled path, from several starts."""
    data, batch, dim = model.assemble()[2], model.batch_shape, model.group.dim
    unrolled = Unrolled.of(data)
    own = [
        each for each in learned(model.likelihood) if each.kind == "noise" and each.raw.shape[-1:] == (dim,)
    ]
    noise = (
        own[0]
        if own
        else learned(WrappedGaussianLikelihood(model.group, batch_shape=batch).to(data.guess))[0]
    )
    assign(noise, noise_floor(data), model)
    floors = (
        {id(noise.raw): Coordinates([noise], 1).read().view_as(noise.raw)} if is_logarithmic(noise) else {}
    )
    assign(noise, unrolled.noise_estimate() + noise_floor(data), model)
    parameters = [*learned(model.covar_module), noise]
    shapes = {p.raw.shape if p is noise else p.module.batch_shape for p in parameters}
    series = {series_shape(p.module) for p in parameters}
    if len(shapes) == 1:
        problems = shapes.pop()
    else:
        problems = torch.Size([*(series.pop() if len(series) == 1 else ()), 1])
    coordinates = Coordinates(parameters, problems.numel())
    starts = []
    for timescale in TIMESCALES:
        start_kernel(model, unrolled, timescale)
        starts.append(coordinates.read())
    coordinates.write(torch.stack(starts).mean(0))
    hyperprior = Hyperprior.around([*learned(model), noise], floors)

    def loss() -> Tensor:
        variance = noise.value.expand(*batch, dim).reshape(-1, dim)
        return (
            -unrolled.log_evidence(model.assemble()[0], variance)
            .view(*batch, dim)
            .sum_to_size(problems)
            .flatten()
        )

    count = (
        unrolled.count.view(*batch, 1).expand(*batch, dim).sum_to_size(problems).view(-1, 1, 1)
        * problems[-1]
        / dim
    )
    curvature = torch.diag_embed(torch.full_like(starts[0], 20.0)) / (count + 10)
    results = [_descend(loss, coordinates, hyperprior, start, curvature, tick) for start in starts]
    winner = torch.stack([result.loss.nan_to_num(math.inf) for result in results]).argmin(0)
    best = Minimum(
        *(torch.stack(field)[winner, torch.arange(len(winner))] for field in zip(*results, strict=True))
    )
    coordinates.write(best.point)
    return Sketch(float(best.loss.sum()), hyperprior, best.curvature * count, coordinates)


def train(model: LieGP) -> LieGP:
    """Maximises any model's evidence from its present hyperparameters, and returns it in eval mode."""
    with torch.enable_grad():
        refine(model.train(), None, lambda: None)
    return model.eval()


def refine(model: LieGP, first: Sketch | None, tick: Tick) -> None:
    """Maximises the evidence on the group, laying the knots and windings again if the fit moves them."""
    parameters, batch = learned(model), model.batch_shape
    if not parameters:
        return
    shapes = {series_shape(each.module) for each in parameters}
    problems = shapes.pop() if len(shapes) == 1 else torch.Size()
    coordinates, data = Coordinates(parameters, problems.numel()), model.assemble()[2]
    count = data.count.view(batch).sum_to_size(problems).view(-1, 1, 1)
    hyperprior = first.hyperprior if first else Hyperprior.around(parameters, {})
    cautious = torch.diag_embed(torch.full_like(coordinates.read(), 10.0))
    curvature = (_carry_over(first, coordinates) if first else cautious) / count
    owner = torch.arange(problems.numel(), device=count.device).view(problems).expand(batch).flatten()

    def loss() -> Tensor:
        evidence = model.log_evidence()[0].sum_to_size(problems)
        return -(evidence + log_prior(model, evidence).sum_to_size(problems)).flatten()

    def descend() -> Minimum:
        model.solver = Solver(data, hold_knots=True)
        return _descend(loss, coordinates, hyperprior, coordinates.read(), curvature, tick, owner)

    best = descend()
    coordinates.write(best.point)
    assert model.solver is not None and model.solver.reference is not None
    with torch.no_grad():
        used, fresh = model.solver.reference.knots, lay_out(*model.assemble(), model.solver.splits).knots
    if not (torch.equal(used.times, fresh.times) and torch.equal(used.is_split, fresh.is_split)):
        curvature = best.curvature
        again = descend()
        # A split changes what the evidence is of, so only fits with the same splits can be compared.
        is_kept = (again.loss > best.loss) & (used.is_split.sum() == fresh.is_split.sum())
        coordinates.write(torch.where(is_kept[:, None], best.point, again.point))


def _descend(
    loss: Callable[[], Tensor],
    coordinates: Coordinates,
    hyperprior: Hyperprior,
    start: Tensor,
    curvature: Tensor,
    tick: Tick,
    owner: Tensor | None = None,
) -> Minimum:
    """`owner` maps each series to its problem, so that one that fails to converge rejects only its own step."""
    centre, precision, lower, upper = hyperprior.rows(coordinates)
    safe: Tensor | None = None

    def objective(point: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal safe
        tick()
        is_failed = torch.zeros_like(point[:, 0], dtype=torch.bool)
        while True:
            slopes = coordinates.write(point)
            try:
                losses = loss()
                break
            except ConvergenceError as error:
                if safe is None or owner is None or is_failed[owner[list(error.members)]].all():
                    raise
                is_failed[owner[list(error.members)]] = True
                point = torch.where(is_failed[:, None], safe, point)
        safe = point
        pull = precision * (point - centre)
        total = losses.detach() + 0.5 * (pull * (point - centre)).sum(1)
        return total.masked_fill(is_failed, math.inf), coordinates.gradient(losses) * slopes + pull

    return minimise(objective, start, curvature, (lower, upper), _TOLERANCE)


def _carry_over(first: Sketch, coordinates: Coordinates) -> Tensor:
    """The sketch's curvature in other coordinates. Parameters that it did not have get a cautious guess."""
    offset, labels = 0, {}
    for each in (*first.coordinates.parameters, *coordinates.parameters):
        if id(each.raw) not in labels:
            labels[id(each.raw)] = offset + torch.arange(each.raw.numel(), device=each.raw.device)
            offset += each.raw.numel()
    old, new = (c.join([labels[id(p.raw)] for p in c.parameters]) for c in (first.coordinates, coordinates))
    place = old.new_full((offset,), -1).index_put(
        (old.flatten(),), torch.arange(old.numel(), device=old.device)
    )[new]
    problem, column = place // old.shape[1], place % old.shape[1]
    is_known = (problem[:, :, None] == problem[:, None, :]) & (place >= 0)[:, :, None]
    known = first.curvature[problem[:, :, None], column[:, :, None], column[:, None, :]]
    return known * is_known + torch.diag_embed(10.0 * (place < 0))
