"""BVH motion capture: every joint's rotation relative to its parent, as one batch."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from ..groups import SO3, Euclidean
from .encoding import Encoding
from .stamps import Stamps
from .table import Table, to_numbers
from .trajectory import Source, Trajectory, as_array

_MOTION = re.compile(r"^\s*MOTION\s+Frames\s*:\s*(\d+)\s+Frame\s+Time\s*:\s*([-+.\de]+)[ \t]*\n", re.I | re.M)
_JOINT = re.compile(r"\b(?:ROOT|JOINT)[ \t]+([^{\n]*)\s*\{[^{}]*?CHANNELS[ \t]+(\d+)([^\n{}]*)", re.I | re.M)


class _Joint(NamedTuple):
    """The column of each axis. Rotations are in the file's order, which is intrinsic."""

    name: str
    position: dict[str, int]
    rotation: dict[str, int]

    @property
    def encoding(self) -> Encoding:
        return Encoding(0, "".join(dict.fromkeys([*self.rotation, *"XYZ"])), degrees=True)

    def take(self, values: np.ndarray, columns: dict[str, int], axes: str) -> np.ndarray:
        """The channels (N, 3) of these axes, zero where the joint has none."""
        return np.stack([values[:, columns[a]] if a in columns else np.zeros(len(values)) for a in axes], 1)

    def angles(self, values: np.ndarray) -> np.ndarray:
        return self.take(values, self.rotation, self.encoding.rotation)


@dataclass(frozen=True, eq=False)
class BvhSource(Source):
    hierarchy: str
    frame_time: str
    joints: list[_Joint]
    values: np.ndarray


def is_bvh(text: str) -> bool:
    return bool(re.search(r"^\s*HIERARCHY\s+ROOT\b", text[:4096], re.I | re.M))


def read_bvh(path: Path, text: str) -> Trajectory:
    motion = _MOTION.search(text)
    if motion is None:
        raise ValueError(f"{path}: no MOTION section with 'Frames:' and 'Frame Time:' lines.")
    hierarchy, joints, width = text[: motion.start()], [], 0
    for match in _JOINT.finditer(hierarchy):
        channels = match[3].upper().split()
        known = {channel for channel in channels if re.fullmatch("[XYZ](POSITION|ROTATION)", channel)}
        if not len(known) == len(channels) == int(match[2]):
            line = hierarchy.count("\n", 0, match.end()) + 1
            raise ValueError(f"{path}, line {line}: expected {match[2]} channels, Xposition to Zrotation.")
        columns = [{c[0]: width + k for k, c in enumerate(channels) if c[1] == kind} for kind in "PR"]
        joints.append(_Joint(match[1].strip(), *columns))
        width += len(channels)
    turning, moving = [j for j in joints if j.rotation], [j for j in joints if j.position]
    if not turning:
        raise ValueError(f"{path}: no joint has rotation channels.")
    preamble = text[: motion.end() - 1].split("\n")
    step = to_numbers(pd.Series([motion[2]]), lambda _: f"{path}, line {len(preamble)}")[0]
    if not step > 0:
        raise ValueError(f"{path}, line {len(preamble)}: the frame time is {motion[2]}, not positive.")
    cells, where = Table(path, preamble, text[motion.end() :] or "\n", " ", ".", []).read(width, range(width))
    if len(cells) != int(motion[1]) or not len(cells):
        raise ValueError(f"{path}: 'Frames:' says {motion[1]}, and there are {len(cells)} rows.")
    values = np.stack([to_numbers(cells[k], where) for k in range(width)], 1)
    stamps = Stamps.from_seconds(np.arange(len(values)) * step)
    times = torch.tensor(stamps.seconds)
    translations = None
    if moving:
        positions = torch.from_numpy(np.stack([j.take(values, j.position, "XYZ") for j in moving]))
        translations = Trajectory(times, positions, Euclidean(3), names=tuple(j.name for j in moving))
    return Trajectory(
        times,
        torch.from_numpy(np.stack([j.encoding.decode(j.angles(values), where) for j in turning])),
        SO3(),
        names=tuple(j.name for j in turning),
        translations=translations,
        stamps=stamps,
        source=BvhSource("bvh", (path,), stamps, hierarchy, motion[2], joints, values),
    )


def bvh_motion(track: Trajectory) -> tuple[str, np.ndarray]:
    """The text above the frames, and the frames (N, channels)."""
    source, seconds = track.source, track.exact_stamps().seconds
    if not isinstance(source, BvhSource):
        raise ValueError(
            "BVH needs a skeleton, so only a trajectory that was read from BVH is written as BVH."
        )
    frame_time = source.frame_time
    if len(seconds) > 1 and not source.has_times(seconds):
        step = (seconds[-1] - seconds[0]) / (len(seconds) - 1)
        if not (step > 0 and np.allclose(np.diff(seconds), step, rtol=1e-3, atol=0)):
            raise ValueError("BVH holds evenly spaced frames only. Use --rate.")
        frame_time = f"{step:.{9 - math.floor(math.log10(step))}f}".rstrip("0").rstrip(".")
    values = source.values[source.nearest_rows(seconds)]
    for joint, poses in zip((j for j in source.joints if j.rotation), track.poses, strict=True):
        angles = joint.encoding.encode(as_array(poses), like=joint.angles(values))
        values[:, list(joint.rotation.values())] = angles[:, : len(joint.rotation)]
    if track.translations is not None:
        for joint, poses in zip(
            (j for j in source.joints if j.position), track.translations.poses, strict=True
        ):
            for axis, column in joint.position.items():
                values[:, column] = as_array(poses)[:, "XYZ".index(axis)]
    return f"{source.hierarchy}MOTION\nFrames: {len(values)}\nFrame Time: {frame_time}\n", values
