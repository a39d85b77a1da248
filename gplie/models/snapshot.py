"""Tells, in a few microseconds, whether anything in a tree of modules has changed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..compiled.derivatives import require_reverse_mode
from .inputs import MODEL_NAME

# Reading more of the data than this would cost more than a query. Parameters are always read, since GPyTorch's
# setters write to them behind autograd's back.
_MOST_READ = 4096
_UNWATCHED = ("training", "fit_report")


class Snapshot:
    """Every public attribute, submodule and tensor of `root`, and some other tensors, as they are now."""

    def __init__(self, root: torch.nn.Module, others: Iterable[Tensor] = ()) -> None:
        self._registries: list[dict[str, Any]] = []
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        # The root holds this snapshot, so its own table is not kept: that cycle would keep a dropped model alive.
        self._own_keys = self._watch(root)
        self._values = list(self._read_values(root))
        self._sizes = list(map(len, self._registries))
        tensors = [value for value in self._values if isinstance(value, Tensor)]
        require_reverse_mode(MODEL_NAME, *tensors)
        self._counted = [t for t in tensors if t.numel() > _MOST_READ and not _hides_writes(t)]
        self._read = [t for t in tensors if t.numel() <= _MOST_READ or _hides_writes(t)] + list(others)
        self._tensors = self._counted + self._read
        is_shared = all(tensor.is_cpu for tensor in self._read)
        self._arrays = [tensor.numpy(force=True) for tensor in self._read] if is_shared else None
        self._marks = self._mark()

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors that require a gradient, each once."""
        return list({id(tensor): tensor for tensor in self._tensors if tensor.requires_grad}.values())

    def is_current(self, root: torch.nn.Module) -> bool:
        is_same = all(map(is_, self._read_values(root), self._values))
        return is_same and list(map(len, self._registries)) == self._sizes and self._mark() == self._marks

    def _read_values(self, root: torch.nn.Module) -> Iterator[Any]:
        return chain(map(root.__dict__.get, self._own_keys), map(dict.get, self._tables, self._keys))

    def _watch(self, module: torch.nn.Module) -> list[str]:
        """Adds all that is inside the module, and gives the names of its own public attributes."""
        own = module.__dict__
        registries = own["_modules"], own["_parameters"], own["_buffers"]
        self._registries += registries
        watched = [(table, list(table)) for table in registries if table]
        watched += [
            (child.__dict__, self._watch(child)) for child in own["_modules"].values() if child is not None
        ]
        for table, keys in watched:
            self._tables += [table] * len(keys)
            self._keys += keys
        return [key for key in own if key[0] != "_" and key not in _UNWATCHED]

    def _mark(self) -> tuple[list[Any], ...]:
        arrays = self._arrays or [tensor.numpy(force=True) for tensor in self._read]
        addresses = list(map(Tensor.data_ptr, self._tensors))
        return addresses, [array.tobytes() for array in arrays], [tensor._version for tensor in self._counted]


def _hides_writes(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or tensor.is_inference()
