"""Trees of modules and values, to JSON and arrays and back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..groups import Group
from .archive import Refusal
from .catalogue import FUNCTIONS, arguments, classes, prior_target

# A constructor allocates by these sizes, which cost a damaged file nothing to state.
_MOST_SERIES, _MOST_AXES = 2**24, 4096


class Encoder:
    """Anything but a number, a string or None becomes {"tag": content}. A module or tensor is written once."""

    def __init__(self, supplied: Mapping[str, Any]) -> None:
        self.arrays: list[np.ndarray] = []
        self.modules: list[Any] = []
        self._supplied, self._classes = supplied, classes()
        # Each object is kept with its place, or a new one could take its id.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any, place: str) -> Any:
        if isinstance(value, np.generic):
            return self(value.item(), place)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Size):
            return {"size": list(value)}
        if type(value) in (list, tuple):
            return {type(value).__name__: [self(part, f"{place}[{k}]") for k, part in enumerate(value)]}
        if isinstance(value, dict):
            return {
                "dict": [[self(key, place), self(part, f"{place}[{key!r}]")] for key, part in value.items()]
            }
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._object(value, place)
        return self._seen[id(value)][1]

    def _object(self, value: Any, place: str) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        if isinstance(value, Tensor):
            self.arrays.append(value.detach().cpu().numpy())
            is_parameter = isinstance(value, torch.nn.Parameter)
            return {"tensor": [len(self.arrays) - 1, is_parameter, is_parameter and value.requires_grad]}
        for tag, known in (("function", FUNCTIONS), ("supplied", self._supplied)):
            for name, own in known.items():
                if own is value or (isinstance(value, Group) and own == value):
                    return {tag: name}
        kind = type(value).__name__
        if self._classes.get(kind) is not type(value):
            raise Refusal(
                f"{place} is a {kind} of your own, and a model file holds no code. Name it in both calls: "
                'gplie.save(model, path, supplied={"mine": it}) and gplie.load(path, supplied={"mine": it}).'
            )
        positional, named = arguments(value)
        recipe = {
            "class": kind,
            "positional": [self(part, f"{place}[{k}]") for k, part in enumerate(positional)],
            "named": {name: self(part, f"{place}.{name}") for name, part in named.items()},
            "constraints": {
                name.removesuffix("_constraint"): self(part, f"{place}.{name}")
                for name, part in getattr(value, "_constraints", {}).items()
            },
            "priors": {
                name: self._prior(place, name, *own) for name, own in getattr(value, "_priors", {}).items()
            },
        }
        self.modules.append(recipe)
        return {"object": len(self.modules) - 1}

    def _prior(self, place: str, name: str, prior: Any, closure: Any, setter: Any) -> list[Any]:
        target = prior_target(name, closure)
        functions = [target, None] if target else [closure, setter]
        where = f"{place}.{name}"
        return [self(prior, where), *(self(part, f"The closure of {where}") for part in functions)]


class Decoder:
    """Builds only what the catalogue lists, through the constructors, which check their arguments."""

    def __init__(
        self, modules: Sequence[Any], arrays: Sequence[np.ndarray], supplied: Mapping[str, Any]
    ) -> None:
        self._arrays, self._supplied, self._classes = arrays, supplied, classes()
        self._copies: dict[Any, Any] = {}
        self._objects: list[Any] = []
        for recipe in modules:
            self._objects.append(self._build(recipe))

    def __call__(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case {"size": shape} if math.prod(shape) <= _MOST_SERIES:
                return torch.Size(shape)
            case {"list": parts}:
                return list(map(self, parts))
            case {"tuple": parts}:
                return tuple(map(self, parts))
            case {"dict": pairs}:
                return {self(key): self(part) for key, part in pairs}
            case {"array": index}:
                return self._arrays[index].copy()
            case {"tensor": [index, is_parameter, requires_grad]}:
                tensor = torch.from_numpy(self._arrays[index].copy())
                return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
            case {"function": name}:
                return FUNCTIONS[name]
            case {"object": index}:
                return self._objects[index]
            case {"supplied": name}:
                if name not in self._supplied:
                    raise Refusal(
                        f"The model was saved without some code. Pass it: supplied={{{name!r:.80}: ...}}."
                    )
                # The file's values go into a copy, and the caller's module stays as it is.
                own = self._supplied[name]
                is_module = isinstance(own, torch.nn.Module)
                return self._copies.setdefault(name, deepcopy(own, self._copies) if is_module else own)
        raise ValueError(f"{value!r:.80} is not a value")

    def _build(self, recipe: Mapping[str, Any]) -> Any:
        if recipe["class"] not in self._classes:
            raise Refusal(
                f"The model has a {recipe['class']!r:.80}, which this version of gplie does not know."
            )
        named = {name: self(part) for name, part in recipe["named"].items()}
        built = self._classes[recipe["class"]](*map(self, recipe["positional"]), **named)
        if isinstance(built, Group) and built.width > _MOST_AXES:
            raise Refusal(f"The model is too large: its group has more than {_MOST_AXES} axes.")
        for name, constraint in recipe["constraints"].items():
            built.register_constraint(name, self(constraint))
        for name, parts in recipe["priors"].items():
            prior, closure, setter = map(self, parts)
            if isinstance(closure, str):
                closure, setter = (partial(function, parts[1]) for function in (_read, _initialize))
            built.register_prior(name, prior, closure, setter)
        return built


def _read(name: str, module: Any) -> Tensor:
    return getattr(module, name)


def _initialize(name: str, module: Any, value: Tensor) -> None:
    module.initialize(**{name: value})
