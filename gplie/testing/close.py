"""A comparison that says what was compared."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def require_close(what: str, actual: Tensor, expected: Any, tolerance: float) -> None:
    expected = torch.as_tensor(expected).to(actual)
    torch.testing.assert_close(
        actual, expected, atol=tolerance, rtol=tolerance, msg=lambda why: f"{what}: {why}"
    )
