"""Poses at very many times between a few knots, such as those of a lidar's points.

Over a short step the mean increment is a polynomial to the last digit. So the bridge is asked at a few times in
each step, and the polynomial through those answers all the others.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..compiled.derivatives import needs_gradient
from ..compiled.launch import can_compile, launch
from ..compiled.memory import allocate
from ..compiled.trace import Scalar, loop
from ..groups import Group
from .indexing import take
from .segment import Points

# A step of at most one timescale leaves 4⁻ⁿ / n! of the n-th term past the kernel's own polynomial.
_EXTRA_TERMS = 11
_TIMES_FOR_A_NODE = 8


def poses_by_polynomials(points: Points) -> Tensor | None:
    """The same as `points.pose()`, or None where that is the quicker way or the only one."""
    segment, process, (batch, count) = points.segment, points.process, points.times.shape
    terms = 2 * process.state.layers + _EXTRA_TERMS
    tensors = points.times, segment.states, *process.tensors()
    if count < 8 * _TIMES_FOR_A_NODE * terms or needs_gradient(*tensors) or not can_compile(points.times):
        return None
    first, last = points.left.aminmax(dim=1, keepdim=True)
    steps = int((last - first).max()) + 1
    if count < _TIMES_FOR_A_NODE * terms * steps or steps * terms > segment.columns_at_once:
        return None
    left = (first + torch.arange(steps, device=first.device)).minimum(last)
    start = take(segment.times, left)
    width = take(segment.times, (left + 1).clamp(max=segment.times.shape[1] - 1)) - start
    if (width.amax(1) * process.space.rate.amax(1) > 1).any():
        return None
    nodes, to_coefficients = _chebyshev(terms)
    # As times since the left knot, whose digits a large stamp would round away.
    known = Points.after(segment, left.repeat_interleave(terms, 1), (width.unsqueeze(-1) * nodes).flatten(1))
    tables = (
        to_coefficients @ known.increment.view(batch, steps, terms, -1),
        take(segment.poses, left),
        width[..., None],
    )
    table = torch.cat([part.flatten(2) for part in tables], -1).flatten(0, 1)
    rows = (points.left - first + steps * torch.arange(batch, device=first.device)[:, None]).double()
    poses = allocate(1, batch * count, 1, process.group.width)
    each = (part.reshape(1, -1, 1, 1) for part in (rows, points.elapsed))
    launch(_evaluate, 1, batch * count, process.group, table[None, :1, None], *each, poses, stepwise=True)
    return poses.view(batch, count, -1)


@cache
@torch.inference_mode(False)
def _chebyshev(terms: int) -> tuple[Tensor, Tensor]:
    """Nodes in (0, 1), and the matrix from values there to the coefficients of Chebyshev's polynomials."""
    angles = (torch.arange(terms, dtype=torch.float64, device="cpu") + 0.5) * (math.pi / terms)
    matrix = (torch.arange(terms, device="cpu")[:, None] * angles).cos() * (2 / terms)
    matrix[0] /= 2
    return (1 + angles.cos()) / 2, matrix


def _evaluate(count: Scalar, group: Group, table: Any, rows: Any, elapsed: Any, poses: Any) -> None:
    """A row of the table holds a step's coefficients, the pose at its start, and its length."""
    size = table.shape[1]
    terms = (size - group.width - 1) // group.dim
    for k in loop(0, count):
        row = table[0].view(1, size, rows[k].item().long() * size)
        *start, width = row[..., :, terms * group.dim :].entries()
        twice = 4.0 * elapsed[k].item() / (width + 1e-300) - 2.0
        later, last = row.view(1, group.dim, (terms - 1) * group.dim), 0.0
        # Clenshaw's recurrence.
        for term in range(terms - 2, -1, -1):
            own = row.view(1, group.dim, term * group.dim)
            later, last = own + later * (twice if term else 0.5 * twice) - last, later
        poses.write(k, group.retract_formula(start, later.entries()))
