"""Jensen's autoregression on the displacements dₜ = gₜ₋₁⁻¹ gₜ of a path.

    dₜ = Exp(a₁ Log dₜ₋₁) ⋯ Exp(aₚ Log dₜ₋ₚ) eₜ

A `table` (..., p + 1, p, dim) holds the coefficients of step t in its row min(t, p).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..chain import recur
from ..compiled.algebra import smaller
from ..compiled.launch import can_compile, launch
from ..compiled.matrix import Matrix
from ..compiled.memory import allocate
from ..compiled.trace import Scalar, loop
from ..groups import Group


def lagged(logs: Tensor, order: int) -> list[Tensor]:
    """Log dₜ₋₁, …, Log dₜ₋ₚ, each shaped as `logs` (..., T, dim), and zero before the first."""
    padded = pad(logs, (0, 0, order, 0))
    return [padded.narrow(-2, order - lag, logs.shape[-2]) for lag in range(1, order + 1)]


def innovations(group: Group, displacements: Tensor, lags: Sequence[Tensor], coefficients: Tensor) -> Tensor:
    """Log eₜ (..., T, dim), for coefficients (..., T or 1, p, dim)."""
    predicted = _predict(group, lags, coefficients)
    return group.log(displacements) if predicted is None else group.difference(predicted, displacements)


def propagate(group: Group, table: Tensor, noise: Tensor) -> Tensor:
    """Tangents (..., T, dim) whose Exp are the displacements, from tangents `noise` whose Exp are eₜ."""
    if table.shape[-2] == 0 or noise.numel() == 0:
        return noise
    needs_gradient = torch.is_grad_enabled() and (table.requires_grad or noise.requires_grad)
    if can_compile(table, noise) and not needs_gradient:
        batch, length = math.prod(noise.shape[:-2]), noise.shape[-2]
        logs = allocate(batch, length, 1, group.dim)
        rows = table.expand(*noise.shape[:-2], -1, -1, -1).reshape(batch, 1, -1, group.dim)
        identity = group.identity(1, 1, 1, dtype=noise.dtype, device=noise.device)
        launch(_sweep, batch, length, group, table.shape[-2], identity, rows, noise.reshape(logs.shape), logs)
        return logs.view(noise.shape)
    if group.is_abelian:
        logs = _scan(table, noise)
        if (logs[..., list(group.angular)].abs() < math.pi).all():
            return logs
    # Log after Exp makes the recursion nonlinear, so it has no scan.
    order, history = table.shape[-2], list[Tensor]()
    for t, tangent in enumerate(noise.unbind(-2)):
        predicted = _predict(group, history[: -order - 1 : -1], table[..., min(t, order), :, :])
        history.append(
            group.log(group.exp(tangent) if predicted is None else group.retract(predicted, tangent))
        )
    return torch.stack(history, -2)


def _predict(group: Group, lags: Sequence[Tensor], coefficients: Tensor) -> Tensor | None:
    predicted = None
    for lag, coefficient in zip(lags, coefficients.unbind(-2), strict=False):
        term = coefficient * lag
        predicted = group.exp(term) if predicted is None else group.retract(predicted, term)
    return predicted


def _sweep(
    length: Scalar, group: Group, order: int, identity: Any, table: Any, noise: Any, logs: Any
) -> None:
    predicted = Matrix.empty(1, group.width)
    for t in loop(0, length):
        known = smaller(t, order)
        predicted[...] = identity[0]
        for j in loop(0, known):
            term = table[0].row(known * order + j) * logs[t - 1 - j]
            for i, entry in enumerate(group.retract_formula(predicted.entries(), term.entries())):
                predicted.put(0, i, entry)
        logs.write(t, group.log_formula(group.retract_formula(predicted.entries(), noise.read(t))))


def _scan(table: Tensor, noise: Tensor) -> Tensor:
    """The linear recursion. Taking p steps as one keeps the work at T p², where single steps take T p³."""
    order, length = table.shape[-2], noise.shape[-2]
    blocks = -(-length // order)
    steps = torch.arange(order, device=table.device)
    # Entry (i, j) weighs step j of a block, or of the one before it, in step i.
    lag = steps[:, None] - steps
    weights = pad(table.movedim(-1, -3), (1, order))
    identity = torch.eye(order, dtype=table.dtype, device=table.device)
    first = identity - weights[..., steps[:, None], lag.clamp(min=0)]
    within = identity - weights[..., order, lag.clamp(min=0)]
    shocks = pad(noise.mT, (0, blocks * order - length)).unflatten(-1, (blocks, order)).mT
    responses = [
        torch.linalg.solve_triangular(matrix, right, upper=False)
        for matrix, right in [
            (first, shocks[..., :1]),
            (within, shocks[..., 1:]),
            (within, weights[..., order, lag + order]),
        ]
    ]
    transition = responses[2].unsqueeze(-3).expand(*responses[2].shape[:-2], blocks, -1, -1)
    return recur(transition, torch.cat(responses[:2], -1).mT[..., None]).flatten(-3)[..., :length].mT
