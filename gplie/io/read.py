"""Chooses the reader for a file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .bags import is_bag, read_bag
from .bvh import is_bvh, read_bvh
from .colmap import is_colmap, read_colmap
from .hints import Hints
from .table import read_text
from .tabular import read_table
from .trajectory import Trajectory


def read_trajectory(path: str | Path, **hints: Any) -> Trajectory:
    """Reads a TUM, KITTI, EuRoC, TUM-VI, CSV or BVH file, an instrument's export, or a ROS bag.

    The format comes from the content. The keywords, listed in `Hints`, say what the file does not.
    Quaternions come back as unit (x, y, z, w), angles in radians and times in seconds.

    Raises:
        ValueError: The file is damaged or can be read in two ways. The message names the line and the cause.
    """
    path, given = Path(path), Hints(**hints)
    if path.exists() and is_bag(path):
        return read_bag(path, given)
    text = read_text(path)
    if is_bvh(text):
        return read_bvh(path, text)
    return read_colmap(path, text, given) if is_colmap(text) else read_table(path, text, given)
