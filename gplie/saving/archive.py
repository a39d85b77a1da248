"""The container: a ZIP file, not compressed, of one JSON header and the bytes of each array."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..io.staging import staged

VERSION = 2
MOST_BYTES = 8 * 2**30
MOST_HEADER_BYTES = 64 * 2**20
_FORMAT, _HEADER = "gplie model", "gplie.json"


class Refusal(ValueError):
    """An error whose message already says what is wrong with the file, or with what was to go in it."""


def write(path: Path, content: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
    arrays = [array.astype(array.dtype.newbyteorder("<"), order="C", copy=False) for array in arrays]
    layouts = [[array.dtype.str, array.shape] for array in arrays]
    header = json.dumps({"format": _FORMAT, "version": VERSION, "arrays": layouts, **content}).encode()
    _check_size("The model", sum(array.nbytes for array in arrays), len(header))
    with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        # A ZipInfo has a fixed date, so that the same model gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_HEADER), header)
        for index, array in enumerate(arrays):
            archive.writestr(zipfile.ZipInfo(f"arrays/{index}"), array.tobytes())


def read(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The header and the arrays. Sizes are checked before anything is read."""
    foreign = Refusal(f"{path} is not a gplie model. gplie.save and `gplie fit -o` write one.")
    with path.open("rb") as file:
        size, start = path.stat().st_size, file.read(30 + len(_HEADER))
        if not (start.startswith(b"PK") and (start.endswith(_HEADER.encode()) or zipfile.is_zipfile(file))):
            raise foreign
        with zipfile.ZipFile(file) as archive:
            if _HEADER not in archive.namelist():
                raise foreign
            entries, header_size = archive.infolist(), archive.getinfo(_HEADER).file_size
            _check_size(str(path), sum(entry.file_size for entry in entries) - header_size, header_size)
            if (
                any(entry.compress_type for entry in entries)
                or sum(entry.file_size for entry in entries) > size
            ):
                raise ValueError("its entries are compressed, or larger than the file")
            header = json.loads(archive.read(_HEADER))
            if header["format"] != _FORMAT:
                raise foreign
            if header["version"] not in range(1, VERSION + 1):
                raise Refusal(
                    f"{path} has format version {header['version']!r:.20}, and this gplie reads up to {VERSION}. "
                    "Upgrade gplie to read a newer file."
                )
            layouts = enumerate(header["arrays"])
            return header, [
                np.frombuffer(archive.read(f"arrays/{k}"), kind).reshape(shape)
                for k, (kind, shape) in layouts
            ]


def _check_size(what: str, array_bytes: int, header_bytes: int) -> None:
    if array_bytes > MOST_BYTES or header_bytes > MOST_HEADER_BYTES:
        raise Refusal(
            f"{what} is too large: {array_bytes:,} bytes of arrays and {header_bytes:,} of description, where "
            f"the limits are {MOST_BYTES:,} and {MOST_HEADER_BYTES:,}."
        )
