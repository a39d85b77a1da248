import mpmath
import pytest
import torch
from scipy.special import gamma, kv
from torch.testing import assert_close

from gplie.kernels import BrownianKernel, IntegratedKernel, MaternKernel, ScaleKernel
from gplie.statespace import discretise, matern

pytestmark = pytest.mark.usefixtures("schedule")
STEPS = [0.0, 1e-12, 1e-6, 1e-3, 0.1, 0.29, 1.0, 7.0, 100.0, 1e6]


def exact_step(space, step):
    """Van Loan's matrix exponential in 60 digits, on a step short enough for it, then doubled."""
    m, halvings = space.size, 30
    with mpmath.workdps(60):
        joint = torch.cat(
            [torch.cat([space.drift, space.diffusion], 1), torch.cat([0 * space.drift, -space.drift.T], 1)]
        )
        both = mpmath.expm(mpmath.matrix(joint.tolist()) * mpmath.mpf(step) / 2**halvings, method="taylor")
        transition = both[:m, :m]
        noise = both[:m, m:] * transition.T
        for _ in range(halvings):
            transition, noise = transition * transition, noise + transition * noise * transition.T
        return [
            torch.tensor([[float(x) for x in row] for row in part.tolist()]) for part in (transition, noise)
        ]


def spaces():
    one = torch.tensor(1.0)
    return {
        "matern12": matern(1, one),
        "matern52": matern(3, one),
        "increments of matern32": matern(2, one).increments(),
        "integrated matern32": matern(2, one).integrated(None).increments(),
        "two timescales": matern(2, 1e5 * one) + matern(1, one),
        "white jerk": IntegratedKernel(IntegratedKernel(BrownianKernel())).state_space(),
    }


@pytest.mark.parametrize("name", list(spaces()))
@pytest.mark.parametrize("copies", [1, 3000], ids=["doubled", "tabulated"])
def test_steps_from_zero_to_a_million_lengthscales(name, copies):
    space = spaces()[name]
    transitions, noises = space.discretise(torch.tensor(STEPS).repeat(copies))
    for step, transition, noise in zip(STEPS, transitions, noises, strict=False):
        expected_transition, expected_noise = exact_step(space, step)
        scale = expected_noise.diagonal().sqrt()
        tolerance = 1e-9 if step > 1e3 else 1e-12
        assert ((noise - expected_noise).abs() <= tolerance * scale.outer(scale)).all(), step
        assert_close(transition, expected_transition, rtol=tolerance, atol=1e-14)


@pytest.mark.parametrize("copies", [1, 200], ids=["doubled", "tabulated"])
def test_gradients_match_finite_differences(copies):
    space = matern(3, torch.tensor([0.5, 2.0]))
    steps = torch.tensor([1e-4, 0.2, 0.9, 30.0], requires_grad=True)

    def step(drift, root, steps):
        with_zero = torch.cat([steps, torch.zeros(1)]).repeat(copies)
        return [part[:, :5] for part in discretise(drift, root @ root.mT, space.rate, 3, with_zero)]

    arguments = space.drift.requires_grad_(), torch.randn(3, 2, requires_grad=True), steps
    assert torch.autograd.gradcheck(step, arguments, atol=1e-6, rtol=1e-5)


def test_gradient_at_a_step_of_zero():
    space, step = matern(2, torch.tensor(0.7)), torch.zeros(1, requires_grad=True)
    transition, noise = space.discretise(step)
    assert_close(
        torch.autograd.grad((transition + noise).sum(), step)[0][0], (space.drift + space.diffusion).sum()
    )


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, 3.5, 6.5, 10.5])
def test_matern_equals_its_bessel_form(nu):
    kernel = ScaleKernel(MaternKernel(nu=nu))
    kernel.outputscale, kernel.base_kernel.lengthscale = 1.3, 0.7
    lags = torch.logspace(-3, 1, 20)
    x = (2 * nu) ** 0.5 * lags.numpy() / 0.7
    expected = torch.tensor(1.3 * 2 ** (1 - nu) / gamma(nu) * x**nu * kv(nu, x))
    assert_close(kernel(torch.zeros(1), lags).to_dense()[0], expected, rtol=1e-9, atol=1e-11)
    space = kernel.state_space()
    assert_close(space.covariance_after(torch.tensor([0.3]))[0], space.initial)


def test_integrals_of_brownian_motion():
    t = torch.tensor([2.0, 2.5, 4.0])
    early, late = torch.minimum(t[:, None], t) - 1, torch.maximum(t[:, None], t) - 1
    velocity = BrownianKernel(origin=1.0, initial_variance=0.5)
    path = IntegratedKernel(velocity, origin=1.0, initial_variance=3.0)
    expected = 3 + 0.5 * early * late + early**2 * (3 * late - early) / 6
    assert_close(path(t).to_dense(), expected)
    assert_close((path + velocity)(t).to_dense(), expected + 0.5 + early)
    with pytest.raises(ValueError, match="origin=1.0"):
        path(t - 2).to_dense()
