"""Keeps every kind of derivative right, or refuses it, where autograd cannot see into the computation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd.forward_ad import unpack_dual

Results = tuple[Tensor, ...]

_FIRST_ORDER = (
    "gplie differentiates {} once, in reverse mode, so {} not supported. Use backward() or torch.autograd.grad, "
    "and for second derivatives take finite differences of the value."
)


def is_transformed(*arguments: Any) -> bool:
    """Whether torch is following the operations on these, for a tangent, a `torch.func` transform or a trace."""
    # Inside a transform, even a view of a plain tensor has no memory to read.
    if torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return any(map(has_tangent, arguments))


def has_tangent(argument: Any) -> bool:
    return isinstance(argument, Tensor) and unpack_dual(argument).tangent is not None


def needs_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in arguments)


def require_values(*arguments: Any) -> None:
    """For code whose steps depend on the numbers, as a sort's do. A trace or a `vmap` would hide those."""
    if torch.jit.is_tracing():
        raise RuntimeError(
            "gplie chooses its steps from the data, so torch.jit.trace would record a program that is right for "
            "one input only. Call the model untraced, and store it with torch.save or gplie.save."
        )
    if torch._C._are_functorch_transforms_active() and any(map(_is_mapped, arguments)):
        raise RuntimeError(
            "gplie chooses its steps from the data, so torch.func.vmap cannot map over them. Give the data or "
            "the kernel a leading batch axis instead."
        )


def _is_mapped(argument: Any) -> bool:
    while isinstance(argument, Tensor) and _functorch.is_functorch_wrapped_tensor(argument):
        if _functorch.is_batchedtensor(argument):
            return True
        argument = _functorch.get_unwrapped(argument)
    return False


class Differentiable(NamedTuple):
    """A computation that has a fast form, and a `twin` in torch's own operations.

    `run(*arguments)` and `twin(*arguments)` give the same tuple of tensors. `pull(arguments, to_results, wanted)`
    gives a gradient or None for each argument, and finds None in `to_results` for a result that was not used.
    The fast form serves values and first derivatives in reverse mode. The twin serves everything else.
    """

    run: Callable[..., Results]
    twin: Callable[..., Results]
    pull: Callable[..., Sequence[Tensor | None]] | None = None

    def __call__(self, *arguments: Any) -> Results:
        if is_transformed(*arguments):
            return self.twin(*arguments)
        return _Fast.apply(self, *arguments) if needs_gradient(*arguments) else self.run(*arguments)


class _Fast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forms: Differentiable, *arguments: Any) -> Results:
        ctx.forms, ctx.constants = forms, [None if isinstance(a, Tensor) else a for a in arguments]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in arguments))
        ctx.set_materialize_grads(False)
        return forms.run(*arguments)

    @staticmethod
    def backward(ctx: Any, *to_results: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = [c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        wanted, given = list(ctx.needs_input_grad[1:]), [g for g in to_results if g is not None]
        if not given:
            return (None,) * (1 + len(wanted))
        if ctx.forms.pull and not (torch.is_grad_enabled() or is_transformed(*given)) and has_memory(*given):
            return None, *ctx.forms.pull(arguments, to_results, wanted)
        with torch.enable_grad():
            # Through views, so that an argument made from another is not counted twice.
            arguments = [a.view_as(a) if want else a for a, want in zip(arguments, wanted, strict=True)]
            results = ctx.forms.twin(*arguments)
        return None, *pull_through(results, to_results, arguments, wanted)


def has_memory(*tensors: Tensor) -> bool:
    """Whether each has numbers at an address. A batch of gradients that autograd maps over has none."""
    try:
        return all(tensor.data_ptr() != 0 for tensor in tensors)
    except RuntimeError:
        return False


def pull_through(
    results: Sequence[Tensor], to_results: Sequence[Any], arguments: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Carries gradients from the results to the wanted arguments by autograd, with a graph if graphs are on."""
    pairs = [(r, to) for r, to in zip(results, to_results, strict=True) if to is not None and r.requires_grad]
    if not pairs:
        return [None] * len(wanted)
    outputs, weights = zip(*pairs, strict=True)
    sources = [argument for argument, want in zip(arguments, wanted, strict=True) if want]
    found = iter(
        torch.autograd.grad(
            outputs, sources, weights, create_graph=torch.is_grad_enabled(), allow_unused=True
        )
    )
    return [next(found) if want else None for want in wanted]


def require_reverse_mode(what: str, *arguments: Any) -> None:
    """For the inputs of a computation that `first_order_only` ends."""
    require_values()
    if torch._C._are_functorch_transforms_active() or any(map(has_tangent, arguments)):
        raise RuntimeError(_FIRST_ORDER.format(what, "forward mode and torch.func are"))


def first_order_only(what: str, *results: Tensor) -> Results:
    """The same results, for a graph that is right to first order alone. Differentiating its gradient raises."""
    require_reverse_mode(what, *results)
    return _FirstOrder.apply(what, *results) if needs_gradient(*results) else results


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, *results: Tensor) -> Results:
        ctx.what, ctx.sources = what, results
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *to_results: Tensor | None) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, *to_results
        return None, *(g if g is None else _Refusal.apply(ctx.what, g, *ctx.sources) for g in to_results)


class _Refusal(torch.autograd.Function):
    """Tied to the sources too. `once_differentiable` is not, so `torch.autograd.grad` walks round its error."""

    @staticmethod
    def forward(ctx: Any, what: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        ctx.what = what
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise RuntimeError(_FIRST_ORDER.format(ctx.what, "a derivative of its gradient is"))


def graph_on_demand(what: str, results: Results, again: Callable[[], Results], *sources: Tensor) -> Results:
    """Results that hold no graph. A backward pass calls `again` for the same ones with a graph to the sources."""
    require_reverse_mode(what, *sources)
    if not needs_gradient(*sources):
        return results
    return first_order_only(what, *_OnDemand.apply(results, again, *sources))


class _OnDemand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Results, again: Callable[[], Results], *sources: Tensor) -> Results:
        ctx.again, ctx.sources = again, sources
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *to_results: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            results = ctx.again()
        return None, None, *pull_through(results, to_results, ctx.sources, ctx.needs_input_grad[2:])
