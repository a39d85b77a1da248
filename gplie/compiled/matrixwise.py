"""Applies a formula on small matrices along the leading axes of tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .launch import Buffer, allocate, can_compile, launch
from .trace import Scalar, loop


def map_matrices(formula: Callable[..., Any], *tensors: Tensor) -> tuple[Tensor, ...]:
    """`formula(*tensors)` for tensors with the same leading axes, compiled where no gradient is needed."""
    if not can_compile(*tensors) or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return formula(*tensors)
    batch = tensors[0].shape[:-2]
    shapes = _result_shapes(formula, tuple(t.shape[-2:] for t in tensors))
    results = tuple(allocate(1, batch.numel(), *shape) for shape in shapes)
    matrices = tuple(t.reshape(1, -1, *t.shape[-2:]) for t in tensors)
    launch(_map_matrices, 1, batch.numel(), formula, matrices, results)
    return tuple(result.view(*batch, *result.shape[2:]) for result in results)


@cache
def _result_shapes(formula: Callable[..., Any], shapes: tuple[torch.Size, ...]) -> list[torch.Size]:
    return [result.shape for result in formula(*(torch.ones(shape, device="cpu") for shape in shapes))]


def _map_matrices(
    count: Scalar, formula: Any, matrices: tuple[Buffer, ...], results: tuple[Buffer, ...]
) -> None:
    for k in loop(0, count):
        for result, value in zip(results, formula(*(matrix[k] for matrix in matrices)), strict=True):
            result[k] = value
