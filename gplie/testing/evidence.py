"""A model's gradients against finite differences."""

from __future__ import annotations

import torch

from ..models import LieGP

_NUDGE = 1e-2


def check_gradients(model: LieGP, tolerance: float) -> None:
    """Compares the evidence's gradient in each parameter with central differences, each solved afresh."""
    named = [(name, raw) for name, raw in model.named_parameters() if raw.requires_grad]
    evidence = model.train().log_evidence()[0].sum()
    gradients = torch.autograd.grad(evidence, [raw for _, raw in named], materialize_grads=True)
    for (name, raw), gradient in zip(named, gradients, strict=True):
        values, differences = raw.data.view(-1), torch.zeros_like(gradient).view(-1)
        for i, sign in ((i, sign) for i in range(len(values)) for sign in (1, -1)):
            values[i] += sign * _NUDGE
            with torch.no_grad():
                differences[i] += sign * model.train().log_evidence()[0].sum() / (2 * _NUDGE)
            values[i] -= sign * _NUDGE
        if not (gradient.flatten() - differences).norm() <= tolerance * differences.norm() + 1e-9:
            raise AssertionError(
                f"The gradient in {name} is {gradient.flatten()}, and differences give {differences}."
            )
