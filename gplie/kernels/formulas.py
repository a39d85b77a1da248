"""Covariances in closed form, for callers that want every entry. Hyperparameters are (..., 1, 1)."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..compiled import pointwise
from ..compiled.algebra import where
from ..operators.structured import Formula


def matern(size: int, lengthscale: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    rate = math.sqrt(2 * size - 1) / lengthscale.to(rows.dtype)
    return pointwise.evaluate(_matern(size), _lags(rows, columns)[..., None], rate[..., None])[0].squeeze(-1)


@cache
def _matern(size: int) -> pointwise.Formula:
    last = size - 1
    terms = tuple(2**i * math.comb(last, i) / math.perm(2 * last, i) for i in reversed(range(size)))

    def formula(lag: list[Any], rate: list[Any]) -> tuple[list[Any]]:
        # Unlike `abs`, this keeps the curvature at a lag of zero.
        distance = (where(lag[0] < 0.0, -lag[0], lag[0]) if size > 1 else lag[0].abs()) * rate[0]
        polynomial: Any = terms[0]
        for term in terms[1:]:
            polynomial = distance * polynomial + term
        return ([(-distance).exp() * polynomial],)

    return formula


def rbf(lengthscale: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (_lags(rows, columns).square() * (-0.5 / lengthscale.to(rows.dtype).square())).exp_()


def cosine(period: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (_lags(rows, columns) * (math.pi / period.to(rows.dtype))).cos()


def periodic(period: Tensor, lengthscale: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return ((cosine(period / 2, rows, columns) - 1.0) / lengthscale.to(rows.dtype)).exp_()


def spectral_mixture(weights: Tensor, means: Tensor, scales: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Here they are (..., Q, 1, 1)."""
    rows, columns = rows.unsqueeze(-2), columns.unsqueeze(-2)
    return (rbf(1.0 / (math.tau * scales), rows, columns) * cosine(0.5 / means, rows, columns) * weights).sum(
        -3
    )


def constant(variance: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return variance + rows.new_zeros(rows.shape[-1], columns.shape[-1])


def linear(variance: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (variance * rows[..., :, None]) * columns[..., None, :]


def brownian(origin: float, initial_variance: float, rows: Tensor, columns: Tensor) -> Tensor:
    first, second = (times - origin + initial_variance for times in (rows, columns))
    return torch.minimum(first[..., :, None], second[..., None, :])


def scaled(variance: Tensor, formula: Formula, rows: Tensor, columns: Tensor) -> Tensor:
    return formula(rows, columns) * variance


def _lags(rows: Tensor, columns: Tensor) -> Tensor:
    return rows[..., :, None] - columns[..., None, :]
