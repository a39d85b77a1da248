"""Tensors that belong to a module's data, and not to its hyperparameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor


class HasConstants(torch.nn.Module):
    """A constant moves with the module and is in its state dict, as a buffer is.

    It is no buffer, because `DistributedDataParallel` overwrites every process's buffers with those of the first.
    """

    _constants: tuple[str, ...] = ()

    def register_constant(self, name: str, value: Tensor) -> None:
        """A `Parameter` is learned instead."""
        if not isinstance(value, torch.nn.Parameter):
            value, self._constants = value.detach().double().clone(), (*self._constants, name)
        setattr(self, name, value)

    def register_vector(self, name: str, value: Any, size: int, batch: tuple[int, ...] = ()) -> None:
        """A constant (..., size). None is zero, and True a zero that is learned."""
        if value is None or isinstance(value, bool):
            value = torch.nn.Parameter(torch.zeros(*batch, size)) if value else torch.zeros(size)
        else:
            value = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
            if value.shape[-1:] != (size,) or not value.isfinite().all():
                raise ValueError(
                    f"{name} must be finite, of shape (..., {size}); got shape {tuple(value.shape)}."
                )
        self.register_constant(name, value)

    def constants(self) -> list[tuple[str, Tensor]]:
        """This module's own, less any that a `Parameter` has replaced."""
        return [(name, self.__dict__[name]) for name in self._constants if name in self.__dict__]

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Self:
        self.__dict__.update((name, fn(value)) for name, value in self.constants())
        return super()._apply(fn, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update((prefix + name, value) for name, value in self.constants())

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        state_dict = dict(state_dict)
        for name, value in self.constants():
            given = state_dict.pop(prefix + name, None)
            if given is None:
                missing.append(prefix + name)
            elif given.shape != value.shape and self._strict_shapes():
                rest[-1].append(
                    f"size mismatch for {prefix}{name}: {tuple(given.shape)} for {tuple(value.shape)}."
                )
            else:
                self.__dict__[name] = given.detach().to(value, copy=True)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)

    def _strict_shapes(self) -> bool:
        """As GPyTorch's `load_strict_shapes` has set it."""
        return getattr(self, "_load_strict_shapes", True)


def named_constants(root: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, HasConstants):
            yield from ((f"{path}.{name}".lstrip("."), value) for name, value in module.constants())
