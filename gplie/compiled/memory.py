"""Memory for compiled code to write to."""

from __future__ import annotations

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

# A training loop asks for the same arrays at every step, and the system's page faults on fresh ones cost
# more than a scalar filter does. So the latest are kept for reuse, up to 384 MiB.
_RECYCLED_DOUBLES = range(2**16, 2**22 + 1)
_MOST_SPARE_DOUBLES = 12 * 2**22
_spare: deque[np.ndarray] = deque(maxlen=48)


def allocate(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Uninitialised memory. NumPy asks for huge pages, which makes first touch much cheaper."""
    size = math.prod(shape)
    if dtype == torch.float32:
        return torch.from_numpy(np.empty(shape, np.float32))
    if size not in _RECYCLED_DOUBLES:
        return torch.from_numpy(np.empty(shape))
    memory = _take_spare(size)
    lent = memory.reshape(shape)
    # The tensor and all its views hold `lent`, so it dies only with the last of them.
    weakref.finalize(lent, _keep_spare, memory)
    return torch.from_numpy(lent)


def _keep_spare(memory: np.ndarray) -> None:
    _spare.append(memory)
    with suppress(IndexError):
        while sum(map(len, _spare.copy())) > _MOST_SPARE_DOUBLES:
            _spare.popleft()


def _take_spare(size: int) -> np.ndarray:
    # Each step is atomic, so threads need no lock, which a finalizer could deadlock on.
    with suppress(IndexError):
        for _ in range(len(_spare)):
            memory = _spare.popleft()
            if len(memory) == size:
                return memory
            _spare.append(memory)
    return np.empty(size)
