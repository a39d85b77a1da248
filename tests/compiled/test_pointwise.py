"""Compiled formulas have the same derivatives as torch gives them, by every route."""

import pytest
import torch
from torch.testing import assert_close

from gplie.compiled.algebra import where
from gplie.compiled.memory import allocate
from gplie.compiled.pointwise import evaluate


def formula(a, b):
    (x, y), (z,) = a, b
    bent = where(x > y, x.sin() / z, -(y * z).cos()) - (x.abs() + 1.0).sqrt().log()
    return [bent, x.atan2(z) + y.round(), 2.0, y], [bent * bent], [1.0]


def flat(a, b):
    return torch.cat(evaluate(formula, a, b), -1)


def arguments():
    return torch.randn(5, 2, requires_grad=True), torch.randn(3, 1, 1, requires_grad=True)


def test_every_derivative_matches_finite_differences():
    function = lambda a, b: evaluate(formula, a, b)  # noqa: E731
    assert torch.autograd.gradcheck(function, arguments(), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, arguments(), check_fwd_over_rev=True)


def test_function_transforms_agree_with_the_compiled_gradient():
    a, b = arguments()
    assert_close(torch.func.grad(lambda a: flat(a, b).sum())(a), torch.autograd.grad(flat(a, b).sum(), a)[0])
    assert_close(torch.vmap(lambda c: c * flat(a, b))(torch.ones(1))[0], flat(a, b))
    fixed = a.detach(), b.detach()
    assert_close(torch.func.grad(lambda c: c * flat(*fixed).sum())(torch.ones(())), flat(a, b).sum())


def test_results_can_be_changed_in_place():
    a, b = arguments()
    (expected,) = torch.autograd.grad(evaluate(formula, a, b)[0].sum(), a)
    assert_close(torch.autograd.grad(evaluate(formula, a, b)[0].mul_(2).sum(), a)[0], 2 * expected)


def test_memory_is_reused_only_once_nothing_holds_it():
    first = allocate(2**19, 2)
    address, view = first.data_ptr(), first[5:].fill_(1.0)
    del first
    assert allocate(2**20).zero_().data_ptr() != address
    assert view.sum() == view.numel()
    del view
    held = [allocate(2**20) for _ in range(12)]
    assert address in [tensor.data_ptr() for tensor in held]


def test_float32_is_float64_rounded_once():
    narrow = [part.detach().float().requires_grad_() for part in arguments()]
    wide = [part.detach().double().requires_grad_() for part in narrow]
    results = [flat(*narrow), flat(*wide)]
    assert torch.equal(results[0], results[1].float())
    gradients = [
        torch.autograd.grad(result.sum(), own) for result, own in zip(results, (narrow, wide), strict=True)
    ]
    assert_close(gradients[0], tuple(gradient.float() for gradient in gradients[1]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchs_tracers_see_the_formula():
    example, other = ([part.detach().float() for part in arguments()] for _ in range(2))
    assert_close(torch.jit.trace(flat, example)(*other), flat(*other))
    assert_close(torch.compile(flat, backend="eager")(*other), flat(*other))
