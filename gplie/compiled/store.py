"""Has numba compile a traced program, and finds the machine code on disk again without tracing."""

from __future__ import annotations

import dataclasses
import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from .trace import INTEGER

#: A program takes one table of integers.
SIGNATURE = ir.FunctionType(ir.VoidType(), [INTEGER.as_pointer()])
ENTRY = "program"
_PACKAGE = Path(__file__).parents[1]
_LENGTH_OF_A_NAME = 24


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_LENGTH_OF_A_NAME]


# Taken at import, so that it describes the source that is running. File times would not: images fix them.
_VERSIONS = _digest(
    repr(
        [
            numba.__version__,
            *(hashlib.sha256(path.read_bytes()).digest() for path in sorted(_PACKAGE.rglob("*.py"))),
        ]
    )
)


def machine_code(recipe: Any, trace: Callable[[], ir.Module]) -> Callable[[np.ndarray], None]:
    """The function ENTRY of the module that `trace` writes, which depends on nothing but `recipe`.

    Code is named by its instructions, so a cached copy is never stale. Writing those out takes far longer than
    loading it, so a file notes which name each recipe of gplie's own led to.
    """
    source, folder = cache(lambda: str(trace())), _folder()
    if folder is None:
        return _load(_digest(source()), source)
    try:
        note = folder / f"recipe_{_digest(_VERSIONS + _spell(recipe))}.txt"
    except _ForeignCode:
        return _load(_digest(source()), source)
    name = note.read_text(errors="replace") if note.exists() else ""
    if not re.fullmatch(f"[0-9a-f]{{{_LENGTH_OF_A_NAME}}}", name):
        note.write_text(name := _digest(source()))
    return _load(name, source)


class _ForeignCode(Exception):
    """A recipe holds a user's own code, which may have changed since the last run."""


def _spell(part: Any) -> str:
    """The same text in every process."""
    if part is None or type(part) in (bool, int, float, str):
        return repr(part)
    if type(part) is tuple:
        return f"({','.join(map(_spell, part))})"
    if isinstance(part, MethodType):
        return _spell((part.__func__, part.__self__))
    if isinstance(part, type | FunctionType):
        if part is not tuple and not part.__module__.startswith(f"{_PACKAGE.name}."):
            raise _ForeignCode
        cells = getattr(part, "__closure__", None) or ()
        return f"{part.__module__}.{part.__qualname__}{_spell(tuple(cell.cell_contents for cell in cells))}"
    if dataclasses.is_dataclass(part):
        return _spell((type(part), *(getattr(part, field.name) for field in dataclasses.fields(part))))
    raise _ForeignCode


@cache
def _folder() -> Path | None:
    """Where numba keeps this module's code, if it finds a folder that it can write to."""
    try:
        return Path(str(numba.njit(cache=True)(_run).stats.cache_path))
    except RuntimeError:
        return None


def _load(digest: str, source: Callable[[], str]) -> Callable[[np.ndarray], None]:
    name = f"{ENTRY}_{digest}"

    @intrinsic
    def call(_: Any, table: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
            _announce()
            traced = binding.parse_assembly(source().replace(f'@"{ENTRY}"', f'@"{name}"'))
            traced.data_layout = str(context.target_data)
            context.active_code_library.add_llvm_module(traced)
            callee = cgutils.get_or_insert_function(builder.module, SIGNATURE, name)
            # Inlined, the program would be optimised again inside each of numba's wrappers.
            builder.call(
                callee, [context.make_array(table)(context, builder, values[0]).data], attrs=("noinline",)
            )
            return context.get_dummy_value()

        return numba.void(table), generate

    # A global, not a closure: numba hashes closures into its cache key, and this one differs every run.
    run = FunctionType(_run.__code__, {"_call": call, "__name__": __name__})
    run.__qualname__ = name
    folder = _folder()
    build = numba.njit("void(int64[::1])", cache=folder is not None, nogil=True)
    try:
        compiled = build(run)
    except Exception:
        # Unpickling a file that was cut short or overwritten can raise anything. A true fault raises again.
        kept = list(folder.glob(f"*{name}*.nb[ic]")) if folder else []
        if not kept:
            raise
        for path in kept:
            path.unlink(missing_ok=True)
        compiled = build(run)
    # The intrinsic lives on in numba's registry, and `source` holds the tensors of the first call.
    source = str
    return compiled


_call: Any


def _run(table: np.ndarray) -> None:
    _call(table)  # noqa: F821


@cache
def _announce() -> None:
    fate = (
        "The result is kept on disk for later runs."
        if _folder()
        else "Set NUMBA_CACHE_DIR to keep the result."
    )
    print(f"gplie: compiling for this model. {fate}", file=sys.stderr)
