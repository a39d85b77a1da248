"""Catches a traced loop that counts on Python to carry a value from one turn to the next."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType


@contextmanager
def refuse_rebinding(frame: FrameType | None) -> Iterator[None]:
    """Around the one turn that is recorded of the `for` statement which `frame` is running.

    A generator passes the turn on, so the statements that draw on it are watched too.
    """
    watched = []
    while frame is not None:
        if names := _read_then_bound(frame.f_code, frame.f_lasti):
            values = frame.f_locals
            watched += [(frame, name, values[name]) for name in names if name in values]
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    yield
    for frame, name, value in watched:
        # `matrix += other` binds the name again, but to the same memory.
        if frame.f_locals.get(name) is not value:
            raise TypeError(
                f"{frame.f_code.co_name} rebinds `{name}` inside a traced loop, which the next turn would not see. "
                f"Write into a Variable, or into a Matrix with `{name}[...] =`."
            )


@cache
def _read_then_bound(code: CodeType, offset: int) -> frozenset[str]:
    """The local names that the body of the `for` statement at this offset reads, and then assigns."""
    instructions = list(dis.get_instructions(code))
    head = next(each for each in reversed(instructions) if each.offset <= offset)
    if head.opname != "FOR_ITER":
        return frozenset()
    first_use: dict[str, str] = {}
    bound = set()
    for each in instructions:
        if head.offset < each.offset < head.argval and (
            each.opcode in dis.haslocal or "DEREF" in each.opname
        ):
            # From Python 3.13 one instruction can do two things, each to a name of its own.
            uses = [word for word in each.opname.split("_") if word in ("LOAD", "STORE")]
            for use, name in zip(uses, each.argval if len(uses) > 1 else [each.argval], strict=False):
                first_use.setdefault(name, use)
                if use == "STORE":
                    bound.add(name)
    return frozenset(name for name in bound if first_use[name] == "LOAD")
