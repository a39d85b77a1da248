"""Running products of an associative operation, in O(N) work and O(log N) depth."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def prefix_scan(
    combine: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    elements: Sequence[Tensor],
    axis: int,
) -> list[Tensor]:
    """e₀, e₀∘e₁, e₀∘e₁∘e₂, … along a negative `axis`, where `combine(earlier, later)` is ∘."""
    length = elements[0].shape[axis]
    if length < 2:
        return list(elements)

    def take(tensors: Sequence[Tensor], start: int, stop: int, step: int = 1) -> list[Tensor]:
        index: tuple[Any, ...] = (..., slice(start, stop, step), *[slice(None)] * (-axis - 1))
        return [tensor[index] for tensor in tensors]

    odd = prefix_scan(combine, combine(take(elements, 0, length - 1, 2), take(elements, 1, length, 2)), axis)
    even = combine(take(odd, 0, (length - 1) // 2), take(elements, 2, length, 2))
    results = []
    for first, at_odd, at_even in zip(take(elements, 0, 1), odd, even, strict=True):
        shape = list(at_odd.shape)
        shape[axis] = length
        result = at_odd.new_empty(shape)
        for part, at in ((first, (0, 1)), (at_odd, (1, length, 2)), (at_even, (2, length, 2))):
            take([result], *at)[0].copy_(part)
        results.append(result)
    return results
