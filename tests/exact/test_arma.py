import math

import mpmath
import pytest
import torch
from scipy.linalg import solve_toeplitz
from torch.testing import assert_close

from gplie import settings
from gplie.kernels import (
    BrownianKernel,
    CosineKernel,
    IntegratedKernel,
    MaternKernel,
    OscillatorKernel,
    RBFKernel,
    ScaleKernel,
)
from gplie.statespace.arma import to_ar_table

from .models import jiggle

KERNELS = {
    "matern12": lambda: MaternKernel(nu=0.5),
    "matern52": lambda: ScaleKernel(MaternKernel(nu=2.5)),
    "oscillator": OscillatorKernel,
    "sum": lambda: ScaleKernel(MaternKernel(nu=1.5)) + MaternKernel(nu=0.5),
    "product": lambda: MaternKernel(nu=1.5) * CosineKernel(),
    "rbf": lambda: RBFKernel(tolerance=1e-4),
}


@pytest.fixture(autouse=True)
def no_compiling():
    with settings.schedule("scan"):
        yield


def unit_rate_matern(size):
    kernel = MaternKernel(nu=size - 0.5)
    kernel.lengthscale = math.sqrt(2 * size - 1)
    return kernel


def precise_matern(size, lag):
    nu, lag = mpmath.mpf(size) - 0.5, abs(lag)
    return 2 ** (1 - nu) / mpmath.gamma(nu) * lag**nu * mpmath.besselk(nu, lag) if lag else mpmath.mpf(1)


def precise_arma(covariance, poles):
    """Filters by the AR polynomial, and factors what is left through the roots of its spectrum."""

    def expand(roots):
        coefficients = [mpmath.mpf(1)]
        for root in roots:
            coefficients = [a - root * b for a, b in zip([*coefficients, 0], [0, *coefficients], strict=True)]
        return coefficients

    ar, size = expand(poles), len(poles)
    lags = {lag: covariance(lag) for lag in range(2 * size + 1)}
    left = [
        sum(a * b * lags[abs(lag + i - j)] for i, a in enumerate(ar) for j, b in enumerate(ar))
        for lag in range(size)
    ]
    roots = mpmath.polyroots(left[:0:-1] + left, maxsteps=2000, extraprec=400) if size > 1 else []
    ma = [c.real for c in expand([root for root in roots if abs(root) < 1])]
    parts = [-a.real for a in ar[1:]], ma[1:], left[0].real / sum(c**2 for c in ma)
    return [
        torch.tensor([float(x) for x in p]) if isinstance(p, list) else torch.tensor(float(p)) for p in parts
    ]


def assert_arma(actual, expected, tolerance):
    assert_close(actual[:2], tuple(expected[:2]), rtol=tolerance, atol=tolerance)
    assert_close(actual.variance, expected[2], rtol=tolerance, atol=0)


@pytest.mark.parametrize("name", KERNELS)
@torch.no_grad()
def test_autocovariance_equals_the_kernel(name):
    kernel, dt = jiggle(KERNELS[name]()), 0.4
    ar, ma, variance = kernel.to_arma(dt)
    response = [0.0] * len(ar)
    for shock in [1.0, *ma.tolist(), *[0.0] * 600]:
        response.append(shock + sum(a * x for a, x in zip(ar.tolist(), reversed(response), strict=False)))
    response = torch.tensor(response)
    actual = torch.stack([variance * response[lag:] @ response[: len(response) - lag] for lag in range(12)])
    assert_close(actual, kernel(torch.zeros(1), dt * torch.arange(12.0)).to_dense()[0], rtol=0, atol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("dt", [1e-9, 1e-4, 0.05, 1.0, 30.0])
def test_matern_at_any_step(size, dt):
    with mpmath.workdps(150):
        step = mpmath.mpf(dt)
        expected = precise_arma(lambda lag: precise_matern(size, lag * step), [mpmath.exp(-step)] * size)
    assert_arma(unit_rate_matern(size).to_arma(dt), expected, 1e-9)


@pytest.mark.parametrize("dt", [1e-7, 1e-3])
def test_sum_at_small_steps(dt):
    with mpmath.workdps(150):
        step, rate = mpmath.mpf(dt), 1 / mpmath.log(2)
        expected = precise_arma(
            lambda lag: precise_matern(2, lag * step) + precise_matern(1, lag * step * rate),
            [mpmath.exp(-step)] * 2 + [mpmath.exp(-step * rate)],
        )
    assert_arma((unit_rate_matern(2) + MaternKernel(nu=0.5)).to_arma(dt), expected, 1e-9)


def test_known_values():
    assert unit_rate_matern(2).to_arma(1.0).ma.item() == pytest.approx(0.239050617, abs=1e-9)
    spline = IntegratedKernel(BrownianKernel()).to_arma(0.1)
    expected = [2.0, -1.0], [2 - 3**0.5], 0.1**3 / 6 / (2 - 3**0.5)
    assert_arma(spline, [torch.tensor(part) for part in expected], 1e-12)
    ar = CosineKernel().to_ar(0.1, 4).ar
    assert_close(ar, torch.tensor([2 * math.cos(0.1 * math.pi / math.log(2)), -1.0, 0.0, 0.0]))


@pytest.mark.parametrize("size, order", [(1, 3), (2, 1), (2, 6), (3, 2), (3, 8), (4, 6)])
@pytest.mark.parametrize("dt", [1e-6, 1e-3, 0.7])
def test_yule_walker_at_any_step(size, order, dt):
    with mpmath.workdps(150):
        lags = [precise_matern(size, lag * mpmath.mpf(dt)) for lag in range(order + 1)]
        ar = mpmath.lu_solve([[lags[abs(i - j)] for i in range(order)] for j in range(order)], lags[1:])
        variance = lags[0] - mpmath.fdot(ar, lags[1:])
    expected = torch.tensor([float(a) for a in ar]), torch.zeros(0), torch.tensor(float(variance))
    assert_arma(unit_rate_matern(size).to_ar(dt, order), expected, 1e-8)


def test_one_pass_gives_every_order():
    kernel, dt = unit_rate_matern(3), 0.7
    table = to_ar_table(kernel.state_space(), dt, range(1, 6))
    lags = torch.tensor([float(precise_matern(3, lag * mpmath.mpf(dt))) for lag in range(6)])
    for order, (row, variance) in enumerate(zip(table.ar, table.variance, strict=True), 1):
        ar = torch.as_tensor(solve_toeplitz(lags[:order].numpy(), lags[1 : order + 1].numpy()))
        assert_close(row, torch.cat([ar, torch.zeros(5 - order)]))
        assert_close(variance, lags[0] - ar @ lags[1 : order + 1])


@pytest.mark.parametrize("method, arguments", [("to_arma", ()), ("to_ar", (4,))])
def test_batches_and_gradients(method, arguments):
    kernel = jiggle(ScaleKernel(MaternKernel(nu=2.5, batch_shape=torch.Size([3]))))
    steps = torch.tensor([[0.01], [0.5]], requires_grad=True)

    def convert(steps, *_):
        ar, ma, variance = getattr(kernel, method)(steps, *arguments)
        return torch.cat([ar, ma, variance.log()[..., None]], -1)

    alone = getattr(kernel[2], method)(0.5, *arguments)
    assert_close(convert(steps)[1, 2, :-1], torch.cat(alone[:2]))
    assert torch.autograd.gradcheck(convert, (steps, *kernel.parameters()))


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: MaternKernel().to_arma(0.0), "dt must be positive"),
        (lambda: MaternKernel().to_ar(0.1, -1), "order"),
        (lambda: MaternKernel(nu=11.5).to_arma(1e-3), "too smooth"),
        (lambda: RBFKernel().to_ar(1e-3, 25), "too smooth"),
        (lambda: BrownianKernel().to_ar(0.1, 2), "stationary"),
        (lambda: (MaternKernel() + CosineKernel()).to_arma(0.1), "no new noise"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
