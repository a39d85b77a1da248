"""Puts files in place whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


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
    target = path.resolve()
    draft = target.with_name(f".gplie-{secrets.token_hex(6)}{target.suffix}")
    with _unwinding_on_signals():
        try:
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        except OSError as error:
            if error.filename not in (None, draft, str(draft)):
                raise
            raise OSError(error.errno, error.strerror or str(error), str(path)) from error
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default a request to end kills Python on the spot, and no `finally` runs."""

    def unwind(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    # Only the main thread may set handlers, and a program's own are left alone.
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in _ENDINGS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
