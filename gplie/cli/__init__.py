"""The `gplie` command."""

import gc

from .commands import app

__all__ = ["app", "main"]

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    """Garbage collection over torch's modules, as they load and at exit, would add most of a second."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app(prog_name="gplie")
    finally:
        gc.freeze()
