"""COLMAP's images.txt: world-to-camera poses, two lines to an image, in no particular order."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ..groups import SE3
from .hints import Hints
from .layout import TimeColumns, named_layout
from .schema import choose_body
from .sheet import Sheet
from .stamps import Stamps
from .table import is_comment
from .tabular import decode_poses, spread_rows
from .timing import find_timing
from .trajectory import Source, Trajectory, own_rows

_FIELDS = ("image", "qw", "qx", "qy", "qz", "x", "y", "z", "camera", "name")
_SIGNATURE = re.compile(
    r"^#\s*IMAGE_ID,\s*QW,\s*QX,\s*QY,\s*QZ,\s*TX,\s*TY,\s*TZ,\s*CAMERA_ID,\s*NAME", re.I | re.M
)
# The last number of a name is its frame or its time, and the rest is its camera.
_NAME = r"^(?P<camera>.*?)(?P<number>\d{9,}\.\d+|\d+)\D*$"
_TIME_OF_DAY = r"(?<!\d)\d{8}[-_T]\d{6}"


@dataclass(frozen=True, eq=False)
class ColmapSource(Source):
    """`rows` has the line of each pose, and `owners` its camera if there are several."""

    lines: list[str]
    rows: np.ndarray
    owners: np.ndarray | None


def is_colmap(text: str) -> bool:
    return bool(_SIGNATURE.search(text[:4096]))


def read_colmap(path: Path, text: str, hints: Hints) -> Trajectory:
    lines = text.removesuffix("\n").split("\n")
    images = _images(path, lines)
    parts = images["name"].str.replace(r"\.[A-Za-z]\w*$", "", regex=True).str.extract(_NAME)
    cameras = parts["camera"].str.rstrip("/_-.")
    # Names that are no numbered series, such as a phone's dates, give only an order.
    is_series = parts.notna().all(axis=None) and not images["name"].str.contains(_TIME_OF_DAY).any()
    if not is_series or 2 * cameras.nunique() > len(images):
        parts["number"], cameras = None, pd.Series("", images.index)
    natural = images["name"].str.replace(r"\d+", lambda digits: digits[0].zfill(20), regex=True)
    images = images.assign(number=parts["number"], camera=cameras, key=natural).sort_values(
        "key", kind="stable"
    )
    if hints.body is not None:
        images = images[
            images["camera"] == choose_body(list(images["camera"].unique()), hints.body, str(path))
        ]

    def where(k: int) -> str:
        return f"{path}, line {images.index[k] + 1}"

    to_camera = decode_poses(images, named_layout(_FIELDS, Hints(), str(path)), Hints(), where)[0]
    poses, (codes, names) = SE3().inverse(to_camera).numpy(), pd.factorize(images["camera"])
    numbers = images["number"].dropna()
    role = "t" if len(numbers) and numbers.str.len().min() >= 10 and numbers.iloc[0][0] != "0" else "frame"
    if role == "frame" and not (hints.input_rate or hints.times):
        counted = "frames that the images' names count" if len(numbers) else "images"
        raise ValueError(f"{path}: COLMAP has no times. Give the rate of the {counted}: --input-rate HZ.")
    timing = find_timing(images[["number"]], TimeColumns({role: 0}, hints.time_unit), hints, where, path=path)
    stamps: Stamps = timing.stamps
    owners = codes if len(names) > 1 else None
    return Trajectory(
        torch.tensor(stamps.seconds),
        torch.from_numpy(poses if owners is None else spread_rows(poses, owners, where)),
        SE3(),
        names=() if owners is None else tuple(names),
        stamps=stamps,
        source=ColmapSource("colmap", (path, *timing.files), stamps, lines, images.index.to_numpy(), owners),
    )


def _images(path: Path, lines: list[str]) -> pd.DataFrame:
    """The fields of each image, by line. Its second line has only numbers, in threes, and may be empty."""
    images = {}
    for k, line in enumerate(lines):
        fields = line.strip().split(None, len(_FIELDS) - 1)
        is_points = k - 1 in images and not re.search(r"[a-df-zA-DF-Z]", line)
        if fields and not is_points and not is_comment(line):
            if len(fields) < len(_FIELDS):
                raise ValueError(
                    f"{path}, line {k + 1}: {len(fields)} columns, where {len(_FIELDS)} are expected."
                )
            images[k] = fields
    if not images:
        raise ValueError(f"{path}: there are no images.")
    return pd.DataFrame.from_dict(images, "index", columns=list(_FIELDS))


def colmap_sheet(track: Trajectory, source: ColmapSource) -> Sheet:
    """The file as it was, with new poses."""
    poses = SE3().inverse(torch.from_numpy(own_rows(track.poses, source.owners, -2))).numpy()
    lines = list(source.lines)
    for row, pose in zip(source.rows, poses[:, [6, 3, 4, 5, 0, 1, 2]], strict=True):
        image, *_, camera, name = lines[row].strip().split(None, len(_FIELDS) - 1)
        lines[row] = " ".join([image, *(f"{value:.13g}" for value in pose), camera, name])
    return Sheet("\n".join(lines) + "\n", [])
