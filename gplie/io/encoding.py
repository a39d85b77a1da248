"""The ways that a pose is spelled as numbers, to and from group elements."""

from __future__ import annotations

import bisect
import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from ..groups import SE2, SE3, SO3, Circle, Euclidean, Group, Product
from .table import Where, refuse

POSITION = ("x", "y", "z")
# The columns of each kind of rotation. When a file has several kinds, the first is read.
ROTATIONS = {
    "quaternion": ("qx", "qy", "qz", "qw"),
    "numbered": ("q1", "q2", "q3", "q4"),
    "matrix": tuple(f"r{i}{j}" for i in "123" for j in "123"),
    "euler": ("roll", "pitch", "yaw"),
    "axes": ("rx", "ry", "rz"),
    "sequence": ("e1", "e2", "e3"),
    "heading": ("yaw",),
}
# Admits quaternions that were printed with two decimals.
_NORM_TOLERANCE = 0.02


@dataclass(frozen=True)
class Encoding:
    """`positions` coordinates, then a rotation.

    Attributes:
        rotation: "quaternion" (x, y, z, w), "matrix" (by rows), "heading", "rotvec", a sequence of Euler
            axes as SciPy spells it, or "" for none.
        degrees: Whether angles are in degrees.
    """

    positions: int
    rotation: str
    degrees: bool = False

    @property
    def group(self) -> Group:
        if not self.rotation:
            return Euclidean(self.positions)
        turn, rigid = (Circle(), SE2()) if self.rotation == "heading" else (SO3(), SE3())
        if not self.positions:
            return turn
        return rigid if self.positions == rigid.point_dim else Product(Euclidean(self.positions), turn)

    @property
    def has_angles(self) -> bool:
        return self.rotation not in ("", "quaternion", "matrix")

    def decode(self, values: np.ndarray, where: Where) -> np.ndarray:
        """Elements (N, width) from rows of numbers. A row with a NaN becomes all NaN."""
        missing = np.isnan(values).any(1)
        turn = values[:, self.positions :]
        if self.degrees:
            turn = np.radians(turn)
        if self.rotation == "quaternion":
            turn = unit_quaternions(turn, where)
        elif self.rotation == "matrix":
            turn = from_matrices(SO3(), turn.reshape(-1, 3, 3), where)
        elif self.rotation == "rotvec":
            turn = Rotation.from_rotvec(np.nan_to_num(turn)).as_quat()
        elif self.rotation not in ("", "heading"):
            turn = Rotation.from_euler(self.rotation, np.nan_to_num(turn)).as_quat()
        poses = np.ascontiguousarray(np.concatenate([values[:, : self.positions], turn], 1))
        poses[missing] = np.nan
        return poses

    def encode(self, poses: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
        """Rows of numbers from elements. Angles take the branch nearest to those of the rows `like`."""
        missing = np.isnan(poses).any(1)
        turn = poses[:, self.positions :]
        if self.rotation not in ("", "quaternion", "heading"):
            rotations = Rotation.from_quat(np.where(missing[:, None], 0.5, turn))
            if self.rotation == "matrix":
                turn = rotations.as_matrix().reshape(-1, 9)
            elif self.rotation == "rotvec":
                turn = rotations.as_rotvec()
            else:
                # At gimbal lock SciPy warns, and still gives angles of the right rotation.
                with warnings.catch_warnings(action="ignore"):
                    turn = rotations.as_euler(self.rotation)
        if self.has_angles:
            unit = math.radians(1) if self.degrees else 1.0
            if like is not None and self.rotation != "rotvec":
                turn = self._nearest(turn, unit * np.nan_to_num(like[:, self.positions :]))
            turn = turn / unit
        values = np.concatenate([poses[:, : self.positions], turn], 1)
        values[missing] = np.nan
        return values

    def _nearest(self, angles: np.ndarray, like: np.ndarray) -> np.ndarray:
        options = [angles]
        if self.rotation != "heading":
            # Every rotation has a second set of Euler angles.
            middle = 0.0 if self.rotation[0] == self.rotation[2] else math.pi
            options.append(angles * [1, -1, 1] + [math.pi, middle, math.pi])
        offsets = (np.stack(options) - like + math.pi) % math.tau - math.pi
        return like + offsets[np.abs(offsets).sum(-1).argmin(0), np.arange(len(like))]


def without_placeholders(values: np.ndarray, encoding: Encoding, placeholder: float | None) -> np.ndarray:
    """Rows of numbers, with NaN for the poses that a logger marked as missing."""
    # Zeros are no quaternion and no matrix.
    needs_length = encoding.rotation in ("quaternion", "matrix")
    if placeholder is None:
        # A run of zero poses is a tracker that lost sight. A lone one may be damage, and is refused later.
        missing = np.asarray(~values.any(1) & needs_length)
        return np.where(missing[:, None], np.nan, values) if (missing[1:] & missing[:-1]).any() else values
    marked = values == placeholder
    missing = marked.all(1)
    if placeholder == 0:
        missing |= marked[:, encoding.positions :].all(1) & needs_length
    else:
        # In a single cell the number may be true, where the path comes within a step of it.
        for column, is_marked in zip(values.T, marked.T, strict=True):
            rows = np.flatnonzero(~is_marked & ~np.isnan(column))
            if is_marked.any() and len(rows):
                expected = np.interp(np.arange(len(column)), rows, column[rows])
                missing |= is_marked & (
                    np.abs(expected - placeholder) > np.abs(np.diff(column[rows])).max(initial=0)
                )
    return np.where(missing[:, None], np.nan, values)


def unit_quaternions(quaternions: np.ndarray, where: Where) -> np.ndarray:
    """Normalises rounding error away, and refuses anything more."""
    with np.errstate(over="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->i", quaternions, quaternions))

    def cause(k: int) -> str:
        if norms[k] == 0:
            return "a zero quaternion is not a rotation. If it marks a missing pose, give --missing 0."
        return f"the quaternion has length {norms[k]:.4g}, not 1. Check the order of the columns."

    refuse(np.abs(norms - 1) > _NORM_TOLERANCE, where, cause)
    return quaternions / norms[:, None]


def from_matrices(group: Group, matrices: np.ndarray, where: Where) -> np.ndarray:
    """`group.from_matrix` on (N, size, size), with the first bad matrix named."""
    tensor = torch.tensor(matrices)

    def fault(rows: slice) -> str:
        try:
            group.from_matrix(tensor[rows])
        except ValueError as error:
            return str(error)
        return ""

    try:
        return group.from_matrix(tensor).numpy()
    except ValueError:
        row = bisect.bisect(range(len(tensor)), False, key=lambda k: bool(fault(slice(k + 1))))
        raise ValueError(f"{where(row)}: {fault(slice(row, row + 1))}") from None
