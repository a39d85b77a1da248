"""Each kind of derivative agrees with finite differences, or is refused with a remedy that works."""

import gpytorch
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import gplie
from gplie import kernels
from gplie.compiled.launch import launch

from ..exact.models import GP, data, matern
from ..paths import lie_gp

G = gplie.SO3()
TIMES = torch.tensor([0.0, 0.4, 0.9, 1.1, 1.8, 2.2], dtype=torch.float64)


class Call(torch.nn.Module):
    def __init__(self, model, compute):
        super().__init__()
        self.model, self.compute = model, compute

    def forward(self, *arguments):
        return self.compute(self.model, *arguments)


def of_a_vector(model, compute, *tensors):
    """`compute(model, *tensors)` as a function of one vector, of the parameters and the tensors, and that vector."""
    call = Call(model, compute)
    named = dict(call.named_parameters())
    parts = [part.detach() for part in (*named.values(), *tensors)]

    def function(vector):
        pieces = [
            p.view_as(like) for p, like in zip(vector.split([p.numel() for p in parts]), parts, strict=True)
        ]
        return torch.func.functional_call(
            call, dict(zip(named, pieces, strict=False)), (*pieces[len(named) :],)
        )

    return function, torch.cat([part.flatten() for part in parts])


def poses():
    """Gentle turns, since a gradient that holds the path fixed is off by more the more the path bends."""
    return G.exp(0.1 * TIMES[:, None].sin() + 0.01 * torch.randn(6, 3))


def exact_loss():
    x, y = data(8)
    model = GP(x, y, matern(kernels))

    def loss(model, x, y):
        return model.likelihood(model.forward(x)).log_prob(y)

    return of_a_vector(model, loss, x, y)


def exact_prediction():
    def predict(model, x):
        posterior = model(x)
        return (posterior.mean * posterior.variance).sum()

    return of_a_vector(GP(*data(8), matern(kernels)).eval(), predict, data(3)[0])


def path_prior(noise=None):
    prior = gplie.nn.PathPrior(G, matern(kernels), noise)
    return of_a_vector(prior, lambda prior, poses: prior(TIMES, poses), poses())


def noisy_path_prior():
    return path_prior(1e-4)


def lie_evidence():
    return of_a_vector(lie_gp(G, TIMES, poses()), lambda model: model.log_evidence()[0])


def lie_prediction():
    return of_a_vector(
        lie_gp(G, TIMES, poses()).eval(), lambda model: model(TIMES[1:3] + 0.1).mean[..., 0].sum()
    )


def gradient(function, point, **options):
    return torch.autograd.grad(function(point.requires_grad_()), point, **options)[0]


def by_double_backward(function, point, direction):
    return torch.autograd.grad(gradient(function, point, create_graph=True), point, direction)[0]


def by_tangent(function, point, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(point, direction))).tangent


SLOPES = {
    "forward mode": by_tangent,
    "functional.jvp": lambda f, x, v: torch.autograd.functional.jvp(f, x, v)[1],
    "func.jvp": lambda f, x, v: torch.func.jvp(f, (x,), (v,))[1],
    "func.grad": lambda f, x, v: torch.func.grad(f)(x) @ v,
    "func.jacfwd": lambda f, x, v: torch.func.jacfwd(f)(x) @ v,
}
CURVATURES = {
    "double backward": by_double_backward,
    "func.hessian": lambda f, x, v: torch.func.hessian(f)(x) @ v,
    "vectorised": lambda f, x, v: torch.autograd.functional.hessian(f, x, vectorize=True) @ v,
}


def difference(function, point, direction, step=1e-5):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


@pytest.mark.parametrize("way", [*SLOPES, *CURVATURES])
@pytest.mark.parametrize("case", [exact_loss, exact_prediction, path_prior])
def test_exact_models_have_every_derivative(case, way):
    function, point = case()
    direction = torch.randn_like(point)
    expected = difference(function if way in SLOPES else lambda x: gradient(function, x), point, direction)
    assert_close((SLOPES | CURVATURES)[way](function, point, direction), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("way", [*SLOPES, *CURVATURES])
@pytest.mark.parametrize("case", [noisy_path_prior, lie_evidence, lie_prediction])
def test_linearised_models_refuse_the_others(case, way):
    function, point = case()
    with pytest.raises(RuntimeError, match="gplie differentiates .* torch.autograd.grad"):
        (SLOPES | CURVATURES)[way](function, point, torch.randn_like(point))


def test_a_kept_solution_drops_no_tangent():
    function, point = lie_prediction()
    function(point)
    with pytest.raises(RuntimeError, match="gplie differentiates"):
        by_tangent(function, point, torch.randn_like(point))


@pytest.mark.parametrize("case", [noisy_path_prior, lie_evidence, lie_prediction])
def test_the_remedy_works(case):
    function, point = case()
    direction = 0.1 * torch.randn_like(point)
    slope = gradient(function, point.clone(), create_graph=True) @ direction
    assert_close(slope, difference(function, point, direction, 1e-3), rtol=1e-2, atol=0)
    curvatures = [
        difference(lambda x, step=step: difference(function, x, direction, step), point, direction, step)
        for step in (0.1, 0.03)
    ]
    assert_close(*curvatures, rtol=1e-2, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "case",
    ["exact", "prior", "lie"],
)
def test_a_trace_is_refused(case):
    exact, prior = GP(*data(8), matern(kernels)).eval(), gplie.nn.PathPrior(G, matern(kernels))
    lie = lie_gp(G, TIMES, poses())
    for model in (exact, prior, lie):
        model.requires_grad_(False)
    function, argument = {
        "exact": (lambda x: exact(x).mean, data(3)[0]),
        "prior": (lambda poses: prior(TIMES, poses), poses()),
        "lie": (lambda times: lie.predict(times).mean, TIMES + 0.1),
    }[case]
    with pytest.raises(RuntimeError, match="gplie .* untraced"), gpytorch.settings.trace_mode():
        torch.jit.trace(function, argument)


def test_vmap_is_refused():
    function, point = exact_loss()
    with pytest.raises(RuntimeError, match="gplie .* batch axis"):
        torch.func.vmap(function)(point.expand(2, -1))


def test_compiled_code_drops_no_tangent():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="gplie differentiates"):
        launch(lambda *_: None, 1, 1, forward_ad.make_dual(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1)))
