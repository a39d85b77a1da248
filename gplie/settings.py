"""Choices that change how an answer is computed, never the answer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numba
import torch

_schedule: ContextVar[str | None] = ContextVar("schedule", default=None)


@contextmanager
def schedule(name: str) -> Iterator[None]:
    """Runs the filter as a compiled "sweep" (CPU only) or as a parallel "scan" in torch (any device).

    By default the CPU sweeps and every other device scans. With NUMBA_DISABLE_JIT=1 everything scans.
    """
    if name not in ("sweep", "scan"):
        raise ValueError(f'The schedule is "sweep" or "scan", got {name!r}.')
    token = _schedule.set(name)
    try:
        yield
    finally:
        _schedule.reset(token)


def sweeps(device: torch.device) -> bool:
    """Whether work on this device goes through compiled code."""
    name = _schedule.get()
    if name == "sweep" and device.type != "cpu":
        raise ValueError(f'The "sweep" schedule runs on the CPU, and the data are on {device}. Use "scan".')
    return device.type == "cpu" and name != "scan" and not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
