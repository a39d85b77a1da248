"""Maximises the evidence on the group itself."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..inference import ConvergenceError, Splits, WarmSolver, lay_out
from ..mlls.lie import log_prior
from ..models import LieGP
from ..models.coordinates import Coordinates, coordinate, is_logarithmic
from ..models.hyperparameters import learned
from .bfgs import Minimum, Objective, minimise
from .draft import Draft
from .hyperprior import Hyperprior
from .sketch import Sketch, Tick, learned_noise
from .unrolled import Unrolled

# The gain in log-evidence, in all and for each pose, that is not worth another step.
_TOLERANCE = 0.01
_TOLERANCE_A_POSE = 2e-4
_MOST_EVALUATIONS = 300
# After a sketch the first few steps gain nearly all, so a large model gets only those. The work is counted
# in entries of the filter's covariances.
_AFTER_A_SKETCH, _WORK = (3, 25), 3e7
_CAUTIOUS = 10.0
_NUDGE = 1e-3
# The logarithm of the most by which the finish may raise the sketch's wander, for the reason that bounds the noise.
_WANDER_GROWTH = 0.7


def train(model: LieGP) -> LieGP:
    """Maximises any model's evidence from its present hyperparameters, and returns it in eval mode."""
    model.train()
    with torch.enable_grad():
        refine(Draft.of(model.prior, *(own.map(Tensor.detach) for own in model.sensors)), None, lambda: None)
    model.fit_report = {}
    return model.eval()


def refine(draft: Draft, sketch: Sketch | None, tick: Tick) -> None:
    """Lays the knots and windings again if the fit moves them. A sketch lends its hyperprior and curvature."""
    modules, batch = draft.modules(), draft.batch
    if not (parameters := learned(modules)):
        return
    coordinates, problems = Coordinates.by_series(parameters)
    count = draft.timeline.count.view(batch).sum_to_size(problems).flatten()
    hyperprior = Hyperprior.around(coordinates)
    curvature = torch.diag_embed(torch.full_like(hyperprior.centre, _CAUTIOUS)) / count.view(-1, 1, 1)
    tolerance, most = torch.full_like(curvature[:, 0, 0], _TOLERANCE), _MOST_EVALUATIONS
    if sketch is not None:
        hyperprior, curvature, is_complete = _carry_over(sketch, coordinates, hyperprior, curvature)
        hyperprior = _with_most_noise(hyperprior, coordinates, draft)
        if is_complete:
            states = draft.problem().state.size
            most = min(max(int(_WORK / int(count.sum()) / states**2), _AFTER_A_SKETCH[0]), _AFTER_A_SKETCH[1])
            tolerance = tolerance + _TOLERANCE_A_POSE * count
    owner = torch.arange(problems.numel(), device=count.device).view(problems).expand(batch).flatten()
    safe: Tensor | None = None
    solver = WarmSolver(hold_knots=True)

    def loss() -> Tensor:
        evidence = solver.log_evidence(draft.problem()).view(batch).sum_to_size(problems)
        return -(evidence + log_prior(modules, evidence).sum_to_size(problems)).flatten()

    def objective(point: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        """A series that fails to converge rejects only its own problem's step."""
        nonlocal safe
        tick()
        is_failed = torch.zeros_like(count, dtype=torch.bool)
        while True:
            try:
                losses, gradient = coordinates.differentiate(loss, point)
            except ConvergenceError as error:
                if safe is None or is_failed[owner[list(error.members)]].all():
                    raise
                is_failed[owner[list(error.members)]] = True
                point = torch.where(is_failed[:, None], safe, point)
            else:
                safe = point
                return losses.masked_fill(is_failed, math.inf), gradient

    def descend(curvature: Tensor) -> Minimum:
        nonlocal safe, solver
        safe, bounds = None, (hyperprior.lower, hyperprior.upper)
        solver = WarmSolver(hold_knots=True)
        result = minimise(
            hyperprior.added_to(objective), coordinates.read(), curvature, bounds, tolerance, most
        )
        coordinates.write(result.point)
        return result

    if sketch is None:
        curvature = _probe_plain_values(coordinates, objective, curvature)
    best = descend(curvature)
    assert solver.knots is not None
    with torch.no_grad():
        used, fresh = solver.knots, lay_out(draft.problem(), Splits.LOST_GAPS)[0]
    if not (torch.equal(used.times, fresh.times) and torch.equal(used.is_split, fresh.is_split)):
        again = descend(best.curvature)
        # A split changes what the evidence is of, so only fits with the same splits can be compared.
        is_kept = (again.loss > best.loss) & (used.is_split.sum() == fresh.is_split.sum())
        coordinates.write(torch.where(is_kept[:, None], best.point, again.point))


def _with_most_noise(hyperprior: Hyperprior, coordinates: Coordinates, draft: Draft) -> Hyperprior:
    noise = learned_noise(draft.likelihood)
    if noise is None or not is_logarithmic(noise):
        return hyperprior
    # The noise is in the body frame, whatever the prior's.
    most = Unrolled(replace(draft.timeline, group=draft.likelihood.group)).most_noise.view(*draft.batch, -1)
    most = most.sum_to_size(noise.raw.shape) / (most.numel() / noise.raw.numel())
    upper = [
        part.minimum(most.log())
        if each.raw is noise.raw
        else part.minimum(coordinate(each) + _WANDER_GROWTH)
        if ".wander." in each.name
        else part
        for each, part in zip(coordinates.parameters, coordinates.split(hyperprior.upper), strict=True)
    ]
    return hyperprior._replace(upper=coordinates.join(upper).maximum(hyperprior.lower))


def _probe_plain_values(coordinates: Coordinates, objective: Objective, curvature: Tensor) -> Tensor:
    """Measures the curvature of values such as a bias. They have units, so no guess suits them all."""
    is_plain = coordinates.join(
        [torch.full_like(p.raw, not is_logarithmic(p)) for p in coordinates.parameters]
    )
    if not is_plain.any():
        return curvature
    point, everyone = coordinates.read(), torch.ones_like(curvature[:, 0, 0], dtype=torch.bool)
    gradient = objective(point, everyone)[1]
    bend = (objective(point + _NUDGE * is_plain, everyone)[1] - gradient).abs() / _NUDGE
    coordinates.write(point)
    guess = curvature.diagonal(dim1=1, dim2=2)
    return torch.diag_embed(torch.where(is_plain > 0, guess.minimum(1 / bend), guess))


def _carry_over(
    sketch: Sketch, coordinates: Coordinates, hyperprior: Hyperprior, curvature: Tensor
) -> tuple[Hyperprior, Tensor, bool]:
    """Puts the sketch's hyperprior and curvature in place of the given ones. Says if it had every parameter."""
    offset, labels = 0, {}
    for each in (*sketch.coordinates.parameters, *coordinates.parameters):
        if id(each.raw) not in labels:
            labels[id(each.raw)] = offset + torch.arange(each.raw.numel(), device=each.raw.device)
            offset += each.raw.numel()
    old, new = (c.join([labels[id(p.raw)] for p in c.parameters]) for c in (sketch.coordinates, coordinates))
    place = old.new_full((offset,), -1).index_put(
        (old.flatten(),), torch.arange(old.numel(), device=old.device)
    )[new]
    problem, column, is_known = place // old.shape[1], place % old.shape[1], place >= 0
    pairs = zip(sketch.hyperprior, hyperprior, strict=True)
    hyperprior = Hyperprior(*(torch.where(is_known, own[problem, column], other) for own, other in pairs))
    known = sketch.covariance[problem[:, :, None], column[:, :, None], column[:, None]]
    is_together = (problem[:, :, None] == problem[:, None]) & is_known[:, :, None]
    return (
        hyperprior,
        torch.where(is_together, known, curvature * ~is_known[:, :, None]),
        bool(is_known.all()),
    )
