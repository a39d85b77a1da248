"""Recognises poses that come as SciPy objects, as matrices or in pandas."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..groups import SE2, Group
from ..io import Hints, to_poses
from ..io.layout import named_layout
from ..io.names import TIME_ROLES, find_roles
from ..io.objects import element_names
from ..io.tabular import decode_poses

_ADVICE = "gplie.io.from_dataframe reads other layouts, and .to_numpy() takes the columns in their order."
# Admits rotations that were printed with two decimals.
_UNIT_TOLERANCE = 0.02


def from_object(values: Any, group: Group | None) -> Any:
    """Elements from SciPy's and pandas's objects, and from lists of SciPy's. Anything else passes through."""
    if _is_scipy(values):
        return to_poses(values, group)[0]
    if isinstance(values, list | tuple) and values and all(map(_is_scipy, values)):
        return np.stack([to_poses(value, group)[0].numpy() for value in values])
    if isinstance(values, pd.Series) and pd.api.types.is_string_dtype(values.index):
        return _from_frame(values.to_frame().T, group)[0]
    if isinstance(values, pd.Series):
        return _from_frame(values.to_frame(), group)[:, 0]
    return _from_frame(values, group) if isinstance(values, pd.DataFrame) else values


def from_matrices(values: Tensor, group: Group, length: int | None = None) -> Tensor:
    """Elements from the 3×3, 3×4 or 4×4 matrices of a group. Anything else passes through."""
    size = group.matrix_size
    shapes = {3: [(3, 3)], 4: [(4, 4), (3, 4)]}.get(size, [])
    if group.is_abelian or values.shape[-2:] not in shapes:
        return values
    if size == group.width and not (group == SE2() and _are_planar_motions(values, length)):
        return values
    if values.requires_grad and values.shape[-2] == size:
        return group.from_matrix(values)
    return to_poses(values, group)[0].to(values)


def _is_scipy(value: Any) -> bool:
    return any(kind.__name__ in ("Rotation", "RigidTransform") for kind in type(value).__mro__)


def _are_planar_motions(values: Tensor, length: int | None) -> bool:
    """On SE(2) a matrix has the shape of three poses, so the times and the content decide."""
    if length not in (None, 3) and values.shape[-3:-2] == (length,):
        return True
    if length == 3 and values.shape[-3:-2] != (3,):
        return False
    known = values.detach()[values.isfinite().all(-1).all(-1)]
    misfit = known[:, 2] - known.new_tensor([0, 0, 1]), known[:, :2, :2].norm(dim=-1) - 1
    return len(known) > 0 and bool(torch.cat(misfit, -1).abs().max() < _UNIT_TOLERANCE)


def _from_frame(frame: pd.DataFrame, group: Group | None) -> Any:
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame]
    if group is not None and len(group.factors) > 1:
        own = element_names(group)
        if all(names.count(name) == 1 for name in own):
            return _numbers(frame.iloc[:, [names.index(name) for name in own]])
    roles = find_roles(names)
    # On a flat group, columns such as roll and pitch are plain coordinates.
    is_flat = (
        group
        and group.is_abelian
        and group.width == len(names) > 1
        and roles.keys() != set(element_names(group))
    )
    if is_flat or roles.keys() <= set(TIME_ROLES):
        return _by_position(frame, names, group)
    try:
        layout = named_layout(names, Hints(), "The DataFrame")
        poses, layout, _ = decode_poses(
            frame, layout, Hints(), lambda k: f"The DataFrame, row {frame.index[k]}"
        )
    except ValueError as error:
        raise ValueError(f"{error} In Python, {_ADVICE}") from None
    found = layout.encoding.group
    if group is not None and element_names(found) != element_names(group):
        raise ValueError(f"The DataFrame's columns hold elements of {found}, not of {group}. {_ADVICE}")
    return poses.float() if (frame.dtypes.iloc[list(layout.pose)] == np.float32).all() else poses


def _by_position(frame: pd.DataFrame, names: list[str], group: Group | None) -> np.ndarray:
    values = _numbers(frame)
    if bool(group.quaternions) if group else _holds_quaternions(values):
        raise ValueError(
            f"The DataFrame's columns ({', '.join(names)[:200]}) do not say in which order the quaternion is. "
            f"Name them qx, qy, qz and qw. {_ADVICE}"
        )
    return values


def _holds_quaternions(values: np.ndarray) -> bool:
    squares = values[np.isfinite(values).all(1)] ** 2
    lengths = (squares[:, k : k + 4].sum(1) for k in range(values.shape[1] - 3))
    return len(squares) > 0 and any(np.median(np.abs(own - 1)) < _UNIT_TOLERANCE for own in lengths)


def _numbers(frame: pd.DataFrame) -> np.ndarray:
    frame = frame.infer_objects()
    for name, dtype in frame.dtypes.items():
        if not pd.api.types.is_numeric_dtype(dtype):
            raise ValueError(f"The DataFrame's column {name!r} holds {dtype}, not numbers.")
    return frame.to_numpy(np.float32 if (frame.dtypes == np.float32).all() else float, na_value=np.nan)
