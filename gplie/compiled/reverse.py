"""Reverse-mode differentiation of traced scalar code, by reading its instructions backwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

from .trace import REAL, Scalar

# From the gradient g to a result r, and the operands, the gradient to each operand. None is zero.
_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "fadd": lambda g, r, a, b: (g, g),
    "fsub": lambda g, r, a, b: (g, -g),
    "fmul": lambda g, r, a, b: (g * b, g * a),
    "fdiv": lambda g, r, a, b: (g / b, -(g / b) * r),
    "fneg": lambda g, r, a: (-g,),
    "select": lambda g, r, test, a, b: (None, test.select(g, 0.0), test.select(0.0, g)),
    "llvm.fabs.f64": lambda g, r, a: ((a > 0.0).select(g, (a < 0.0).select(-g, 0.0)),),
    "llvm.sqrt.f64": lambda g, r, a: (0.5 * g / r,),
    "llvm.sin.f64": lambda g, r, a: (g * a.cos(),),
    "llvm.cos.f64": lambda g, r, a: (-g * a.sin(),),
    "llvm.log.f64": lambda g, r, a: (g / a,),
    "llvm.exp.f64": lambda g, r, a: (g * r,),
    "llvm.rint.f64": lambda g, r, a: (None,),
    "atan2": lambda g, r, y, x: (g * x / (x * x + y * y), -g * y / (x * x + y * y)),
    "sitofp": lambda g, r, a: (None,),
}


def pull_back(
    instructions: Sequence[ir.Instruction], seeds: Iterable[tuple[Any, Scalar]]
) -> Callable[[Scalar], Scalar | float]:
    """Records the backward pass of straight-line code, from pairs of a result and the gradient to it.

    Returns a function that gives the gradient to any value which the code read.
    """
    gradients: dict[int, Scalar] = {}

    def accumulate(target: Any, gradient: Scalar | None) -> None:
        if isinstance(target, Scalar) and gradient is not None and target.value.type == REAL:
            key = id(target.value)
            gradients[key] = gradients[key] + gradient if key in gradients else gradient

    for seed in seeds:
        accumulate(*seed)
    for instruction in reversed(instructions):
        if id(instruction) not in gradients:
            continue
        is_call = isinstance(instruction, ir.CallInstr)
        name = instruction.callee.name if is_call else instruction.opname
        if name not in _RULES:
            raise NotImplementedError(f"A compiled formula uses {name}, which has no rule in {__name__}.")
        operands = [Scalar(value) for value in (instruction.args if is_call else instruction.operands)]
        shares = _RULES[name](gradients[id(instruction)], Scalar(instruction), *operands)
        for operand, share in zip(operands, shares, strict=True):
            accumulate(operand, share)
    return lambda scalar: gradients.get(id(scalar.value), 0.0)
