"""Which poses are held out, and for which task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..groups import Group

TASKS = ("interpolation", "gap", "forecast")
FEWEST_FOLDS = 3
_FEWEST_TIMES = 40
_EVERY = 10
_MOST_HOLES = 40
_GAP_STEPS = 10
# A hole and the poses before it take this many times the hole's own length, at least.
_SPACING = 5


class Task(NamedTuple):
    """Held-out rows, the fold of each, and for a forecast the last row that it may use."""

    rows: Tensor
    folds: Tensor
    origins: Tensor


@dataclass(frozen=True)
class Split:
    """Sorted times (N,) and poses in which every held-out row is NaN. Priors see nothing else."""

    group: Group
    times: Tensor
    poses: Tensor
    tasks: dict[str, Task]
    gap: float
    horizon: float

    @property
    def is_seen(self) -> Tensor:
        return ~self.poses.isnan().any(-1)

    @classmethod
    def of(
        cls, group: Group, times: Tensor, poses: Tensor, gap: float | None, horizon: float | None, folds: int
    ) -> Split:
        """Rows that share a time are held out together: a logger's repeat would give the answer away."""
        stamps, first, place = np.unique(times.cpu().numpy(), return_index=True, return_inverse=True)
        (step, usual), count = step_and_usual_gap(times), len(stamps)
        gap = gap or horizon or usual
        horizon = horizon or gap
        # One hole serves both tasks if they are equally long. Otherwise they take turns.
        holes = _holes(stamps, step, list(dict.fromkeys([gap, horizon])))
        gaps, forecasts = holes[gap], holes[horizon]
        folds = min(folds, len(gaps), len(forecasts))
        if folds < FEWEST_FOLDS:
            raise ValueError(
                f"{stamps[-1] - stamps[0]:.3g} s of poses, {step:.3g} s apart, have no room for {FEWEST_FOLDS} gaps "
                f"of {gap:.3g} s and {FEWEST_FOLDS} forecasts of {horizon:.3g} s. Each must span a step or more, "
                f"and needs {_SPACING} times its length in data."
            )
        is_held, is_near = np.zeros((2, count), bool)
        for origin, last in (*gaps, *forecasts):
            is_held[origin + 1 : last + 1] = is_near[max(origin - 2, 0) : last + 3] = True
        single = np.flatnonzero(~is_near[:-1])[_EVERY // 2 :: _EVERY]
        is_held[single] = True
        folds = min(folds, len(single))
        cases: list[list[tuple[Any, Any]]] = [
            [(k - 1, [k]) for k in single],
            [(origin, range(origin + 1, last + 1)) for origin, last in gaps],
            [(origin, [last]) for origin, last in forecasts],
        ]
        final = np.append(first[1:], len(place)) - 1
        tasks = {}
        for name, own in zip(TASKS, cases, strict=True):
            entries = [
                (first[k], n * folds // len(own), final[o]) for n, (o, ks) in enumerate(own) for k in ks
            ]
            tasks[name] = Task(*torch.tensor(np.array(entries), device=times.device).T)
        hidden = torch.tensor(is_held[place], device=times.device)
        return cls(group, times, poses.masked_fill(hidden[:, None], torch.nan), tasks, gap, horizon)


def step_and_usual_gap(times: Tensor) -> tuple[float, float]:
    """A series' median step, and the length of gap that suits it."""
    stamps = np.unique(times.cpu().numpy())
    if (count := len(stamps)) < _FEWEST_TIMES:
        raise ValueError(
            f"Comparing needs valid poses at {_FEWEST_TIMES} or more different times. There are {count}."
        )
    step = float(np.median(np.diff(stamps)))
    return step, step * max(min(_GAP_STEPS, count // (_SPACING * 6)), 2, count // (_SPACING * _MOST_HOLES))


def _holes(stamps: np.ndarray, step: float, lengths: list[float]) -> dict[float, list[tuple[int, int]]]:
    """For each length, the index before each of its holes and the last one in it. They are spread evenly."""
    mean = max(sum(lengths) / len(lengths) / step, 2)
    count = min(int(len(stamps) / (_SPACING * mean)), _MOST_HOLES * len(lengths))
    holes: dict[float, list[tuple[int, int]]] = {length: [] for length in lengths}
    free = 2
    for k in range(count):
        origin, length = int((k + 0.6) * len(stamps) / count), lengths[k % len(lengths)]
        last = int(np.searchsorted(stamps, stamps[origin] + length + step / 2)) - 1
        # One that a real gap cuts short, or a burst of poses makes too long, is left out.
        if free <= origin < last < len(stamps) - 1 and stamps[last] - stamps[origin] >= 0.7 * length:
            holes[length].append((origin, last))
            free = last + 3
    return holes
