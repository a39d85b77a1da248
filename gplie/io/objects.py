"""Poses to and from arrays, SciPy's rotations and transforms, and DataFrames."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy
import torch
from numpy.lib import NumpyVersion
from scipy.spatial import transform
from torch import Tensor

from ..groups import S3, SE3, SO3, Group
from .encoding import POSITION, ROTATIONS, from_matrices
from .header import Header
from .hints import Hints
from .schema import named_schema
from .tabular import decode_table
from .trajectory import Trajectory, as_array


def to_poses(value: Any, group: Group | None = None) -> tuple[Tensor, Group]:
    """Elements (..., width) and their group, from a `Rotation`, a `RigidTransform` or matrices.

    Without `group`, 3×3 matrices are rotations and 4×4 matrices are rigid motions of space.
    """
    found: Group
    if isinstance(value, transform.Rotation):
        poses, found = value.as_quat(), SO3()
    elif isinstance(value, transform.RigidTransform):
        poses, found = np.concatenate([value.translation, value.rotation.as_quat()], -1), SE3()
    else:
        return _from_matrices(as_array(value), group)
    if group is not None and (group.width, group.quaternions) != (found.width, found.quaternions):
        raise ValueError(f"A {type(value).__name__} is an element of {found}, not of {group}.")
    return torch.tensor(poses), group or found


def _from_matrices(matrices: np.ndarray, group: Group | None) -> tuple[Tensor, Group]:
    if matrices.shape[-2:] == (3, 4):
        last = np.broadcast_to([0.0, 0.0, 0.0, 1.0], (*matrices.shape[:-2], 1, 4))
        matrices = np.concatenate([matrices, last], -2)
    group = group or (SO3() if matrices.shape[-1:] == (3,) else SE3())
    size, batch = group.matrix_size, matrices.shape[:-2]
    if matrices.shape[-2:] != (size, size) or np.isinf(matrices).any():
        raise ValueError(f"{group} has finite {size}×{size} matrices, got shape {matrices.shape}.")
    flat = matrices.reshape(-1, size, size)
    poses = from_matrices(group, flat, lambda k: f"Matrix {list(map(int, np.unravel_index(k, batch)))}")
    poses[np.isnan(flat).any((1, 2))] = np.nan
    return torch.from_numpy(poses).reshape(*batch, group.width), group


def to_scipy(poses: Any, group: Group) -> Any:
    """A `Rotation` of poses in SO(3), or a `RigidTransform` of poses in SE(3).

    Before SciPy 1.17 these have one axis at most, so there a batch becomes a list of them.
    """
    values = as_array(poses)
    if group not in (SO3(), S3(), SE3(), SE3().decoupled) or values.shape[-1:] != (group.width,):
        raise ValueError(f"SciPy holds elements of SO3() and SE3(), got shape {values.shape} in {group}.")
    if np.isnan(values).any():
        raise ValueError("SciPy cannot hold missing poses. Drop the NaN rows, or fill them with predict.")
    if values.ndim > 2 and NumpyVersion(scipy.__version__) < "1.17.0":
        return [to_scipy(member, group) for member in values]
    rotation = transform.Rotation.from_quat(values[..., -4:])
    return (
        rotation if group.width == 4 else transform.RigidTransform.from_components(values[..., :3], rotation)
    )


def from_dataframe(frame: pd.DataFrame, **hints: Any) -> Trajectory:
    """A trajectory from columns named as in a CSV file. The keywords are those of `Hints`.

    The time is the index, if that holds dates or durations or is named as a time, or else a column.
    """
    given = Hints(**hints)
    if frame.empty:
        raise ValueError("The DataFrame is empty.")
    index, names = frame.index, [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in frame]
    cells = pd.concat([frame.reset_index(drop=True), pd.Series(index.to_flat_index())], axis=1)
    schema = named_schema(Header([*names, str(index.name or "")]))
    layouts = schema.layouts(given, "The DataFrame")
    if index.dtype.kind in "Mm" and "t" not in next(iter(layouts.values())).time.columns:
        schema = named_schema(Header([*names, "t"]))
        layouts = schema.layouts(given, "The DataFrame")
    return decode_table(cells, schema, layouts, given, lambda k: f"The DataFrame, row {index[k]}")


def to_dataframe(
    times: Any,
    poses: Any,
    group: Group,
    covariance: Any = None,
    velocity: Any = None,
    velocity_covariance: Any = None,
) -> pd.DataFrame:
    """One row for each time, which is the index: seconds, or the dates that were given.

    The optional arguments add columns such as `std_x`, `vel_x` and `std_vel_x`, all in the body frame.
    Batch axes become outer levels of the index.
    """
    values = as_array(poses)
    if values.ndim < 2 or values.shape[-1] != group.width:
        raise ValueError(f"Expected poses (..., N, {group.width}) in {group}, got shape {values.shape}.")
    columns = dict(zip(element_names(group), np.moveaxis(values, -1, 0), strict=True))
    given = {"covariance": covariance, "velocity": velocity, "velocity_covariance": velocity_covariance}
    estimates = {field: as_array(value) for field, value in given.items() if value is not None}
    for field in estimates.keys() - {"velocity"}:
        estimates[field] = np.sqrt(np.einsum("...ii->...i", estimates[field]))
    columns |= estimate_columns(group, estimates)
    shape = values.shape[:-1]
    if not isinstance(times, pd.Index | pd.Series):
        times = np.broadcast_to(as_array(times) if isinstance(times, Tensor) else times, shape).ravel()
    elif len(shape) > 1:
        times = times.take(np.broadcast_to(np.arange(len(times)), shape).ravel())
    index = pd.Index(times, name="t")
    if len(shape) > 1:
        index = pd.MultiIndex.from_arrays([*np.indices(shape)[:-1].reshape(len(shape) - 1, -1), index])
    return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, index=index)


def estimate_columns(group: Group, estimates: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Named columns from fields (..., dim) of a posterior, with covariances as standard deviations."""
    prefixes = {"covariance": "std", "velocity": "vel", "velocity_covariance": "std_vel"}
    return {
        f"{prefixes[field]}_{name}": as_array(values)[..., k]
        for field, values in estimates.items()
        for k, name in enumerate(tangent_names(group))
    }


def element_names(group: Group) -> list[str]:
    return _names(group, ROTATIONS["quaternion"], "scale")


def tangent_names(group: Group) -> list[str]:
    return _names(group, ROTATIONS["axes"], "log_scale")


def _names(group: Group, rotation: tuple[str, ...], scale: str) -> list[str]:
    names: list[str] = []
    for factor in group.factors:
        linear = factor.angular.count(False) - len(factor.scales)
        names += POSITION[:linear] if linear <= 3 else ["x"] * linear
        names += rotation if factor.quaternions else ["yaw"] * factor.angular.count(True)
        names += [scale] * len(factor.scales)
    # Names that repeat are numbered.
    total, seen = Counter(names), Counter[str]()
    for k, name in enumerate(names):
        seen[name] += 1
        names[k] += f"_{seen[name]}" if total[name] > 1 else ""
    return names
