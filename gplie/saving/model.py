"""A `LieGP` as a description and arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..constants import named_constants
from ..inference import Sensor
from ..models import LieGP
from ..models.assembly import Prior
from ..models.clock import Clock
from ..models.inputs import read_sensor
from . import archive
from .archive import Refusal
from .codec import Decoder, Encoder

_PARTS = (
    "covar_module",
    "likelihood",
    "prior_group",
    "mean_velocity",
    "intensity",
    "noise_intensity",
    "dispersion",
    "jumps",
    "fit_report",
)


def save(
    model: LieGP,
    path: str | Path,
    *,
    supplied: Mapping[str, Any] | None = None,
    companions: Mapping[str, LieGP] | None = None,
) -> None:
    """Writes a model with its observations. The file appears whole or not at all, and holds no code.

    `supplied` names the parts that are your own code, such as a tuning function or a kernel class's
    instance. The file keeps each name, and a module's parameters and buffers; `load` needs the same names.
    `companions` are more models for the same file, by name, such as that of a skeleton's translations.
    """
    encode = Encoder(supplied or {})
    main = _describe(model, encode)
    others = {name: _describe(other, encode) for name, other in (companions or {}).items()}
    try:
        for description in (main, *others.values()):
            _build(description, encode.modules, encode.arrays, supplied or {})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"This model would not load again: {error} Give a module that you have changed in supplied=."
        ) from error
    content = {"written_by": __version__, **main, "objects": encode.modules, "companions": others}
    archive.write(Path(path), content, encode.arrays)


def load(
    path: str | Path,
    *,
    device: Any = "cpu",
    supplied: Mapping[str, Any] | None = None,
    companion: str | None = None,
) -> LieGP:
    """Reads a model that `save` wrote, or one of its companions. No code in the file can run.

    `supplied` is as in `save`.
    """
    try:
        header, arrays = archive.read(Path(path))
        descriptions = {None: header, **header.get("companions", {})}
        if companion not in descriptions:
            raise Refusal(f"{path} has no model of {companion!r} beside its main one.")
        model = _build(descriptions[companion], header["objects"], arrays, supplied or {})
    except (Refusal, FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:
        # Damage can trip the ZIP reader, the JSON reader or any constructor.
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error!s:.300}") from error
    return model.to(device)


def _describe(model: LieGP, encode: Encoder) -> dict[str, Any]:
    if type(model) is not LieGP:
        raise TypeError(
            f"gplie.save takes a LieGP, not a subclass or another model; got {type(model).__name__}. "
            "Save its state_dict instead."
        )
    clock, sensors = model.clock, model.sensors
    tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
        *named_constants(model),
    )
    parts = {name: getattr(model, name) for name in _PARTS} | {
        "other_likelihoods": list(model.other_likelihoods),
        "clock": (clock.origin, clock.unit),
        "series": [(sensor.times, sensor.readings) for sensor in sensors],
        "initial_path": sensors[0].initial_path,
        "training": {name: module.training for name, module in model.named_modules()},
    }
    return {
        "parts": {name: encode(part, f"model.{name}") for name, part in parts.items()},
        "tensors": {name: encode(tensor, name) for name, tensor in tensors},
    }


@torch.inference_mode(False)
@torch.no_grad()
def _build(description: Mapping[str, Any], objects: Any, arrays: Any, supplied: Mapping[str, Any]) -> LieGP:
    decode = Decoder(objects, arrays, supplied)
    parts = {name: decode(part) for name, part in description["parts"].items()}
    clock, sensors = Clock(*parts["clock"]), list[Sensor]()
    for rows, likelihood in zip(
        parts["series"], [parts["likelihood"], *parts["other_likelihoods"]], strict=True
    ):
        path = None if sensors else parts["initial_path"]
        times, readings = rows
        checked = read_sensor(
            times, readings, likelihood, Clock(0, "s"), None, path, must_have_rows=not sensors
        )
        # The check also normalises the rows again, which would change their last digits.
        readings = (
            readings.double().view_as(checked.readings).masked_fill(~checked.is_present[..., None], torch.nan)
        )
        sensors.append(replace(checked, readings=readings, initial_path=path))
    prior = Prior(
        parts["prior_group"],
        parts["covar_module"],
        parts["mean_velocity"],
        parts["intensity"],
        parts.get("noise_intensity"),
        parts.get("dispersion"),
        parts.get("jumps"),
    )
    model = LieGP.of(clock, tuple(sensors), prior, decode(description["tensors"]["_like"]).dtype)
    model.fit_report = parts["fit_report"]
    _restore_tensors(model, description["tensors"], decode)
    for name, is_training in parts["training"].items():
        model.get_submodule(name).training = bool(is_training)
    _ = model.batch_shape  # Refuses shapes that do not fit together.
    return model


def _restore_tensors(model: LieGP, entries: Mapping[str, Any], decode: Decoder) -> None:
    """Replaces them, rather than copying into them, so that dtypes, requires_grad and ties come back."""
    made: dict[int, torch.Tensor] = {}
    for name, entry in entries.items():
        path, _, own = name.rpartition(".")
        module, index = model.get_submodule(path), entry["tensor"][0]
        if own not in (*module._parameters, *module._buffers, *getattr(module, "_constants", ())):
            raise ValueError(f"{type(module).__name__} has no tensor {name}.")
        setattr(module, own, made.setdefault(index, decode(entry)))
    if absent := model.state_dict().keys() - entries.keys():
        raise ValueError(f"The file has no tensor {min(absent)}.")
