"""Puts files in place whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def check_target(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuses an output that could not be written, or that is one of the inputs."""
    if not path.parent.is_dir():
        raise ValueError(f"{path}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file. Name a file to write.")
    if path.exists() and any(file.exists() and path.samefile(file) for file in inputs):
        raise ValueError(f"{path} is an input. Write to another file, or give --overwrite to replace it.")
    if not os.access(folder := path.resolve().parent, os.W_OK):
        raise PermissionError(f"{path}: the folder {folder} cannot be written to.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A file to write to, which takes the place of `path` if the block ends without an error."""
    check_target(path)
    path = path.resolve()
    draft = path.with_name(f".gplie-{secrets.token_hex(6)}{path.suffix}")
    try:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
