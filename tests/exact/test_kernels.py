import math
import pickle

import gpytorch
import pytest
import torch
from gpytorch import kernels as stock
from torch.testing import assert_close

import gplie
from gplie import kernels, settings
from gplie.kernels import convert

from .models import GP, assert_same, data, jiggle, matern, moments, objective, twins

EXACT = {
    "matern12": lambda k: matern(k, 0.5),
    "matern32": lambda k: matern(k, 1.5),
    "matern52": lambda k: k.MaternKernel(),
    "constant": lambda k: k.ConstantKernel(),
    "cosine": lambda k: k.CosineKernel(),
    "sum": lambda k: matern(k, 0.5) + matern(k, 2.5) + k.ConstantKernel(),
    "product": lambda k: k.ScaleKernel(k.MaternKernel(nu=1.5) * k.CosineKernel()),
    "product of sums": lambda k: (matern(k) + k.ConstantKernel()) * matern(k, 0.5) * k.MaternKernel(nu=1.5),
}
SERIES = {
    "rbf": lambda k: k.ScaleKernel(k.RBFKernel()),
    "periodic": lambda k: k.ScaleKernel(k.PeriodicKernel()),
    "quasi-periodic": lambda k: k.PeriodicKernel() * k.MaternKernel(nu=0.5),
}


@pytest.fixture(autouse=True)
def no_compiling():
    """Each state size would be compiled. test_exact_gp.py holds the sweep to the same reference."""
    with settings.schedule("scan"):
        yield


class Formula(stock.Kernel):
    """A dense kernel from a function of (twin, s, t), which reads the parameters of one of ours."""

    def __init__(self, twin, function):
        super().__init__()
        self.twin, self.function = twin, function

    def forward(self, x1, x2, diag=False, **params):
        matrix = self.function(self.twin, x1, x2.mT)
        return matrix.diagonal(dim1=-2, dim2=-1) if diag else matrix


def check_against(ours, reference, tolerance=1e-8):
    x, queries = ours.train_inputs[0], torch.linspace(-0.9, 8, 9)[:, None].requires_grad_()
    assert_same(ours, reference, objective, [x], tolerance, 100 * tolerance)
    assert_same(ours, reference, moments(queries), [x, queries], 10 * tolerance, 100 * tolerance)


@pytest.mark.parametrize("name", [*EXACT, *SERIES])
def test_equals_gpytorch(name):
    x, y = data(25)
    models = twins(lambda k: GP(x.requires_grad_(), y, (EXACT | SERIES)[name](k)))
    check_against(*models, tolerance=1e-8 if name in EXACT else 1e-7)


def damped(kernel, s, t):
    """celerite's SHO in complex numbers, which covers both sides of critical damping."""
    x, quality = math.tau / kernel.period_length * (s - t).abs(), kernel.quality_factor
    root = (4 * quality**2 - 1 + 0j).sqrt()
    angle = x * root / (2 * quality)
    return (-x / (2 * quality)).exp() * (angle.cos() + angle.sin() / root).real


def oscillator(quality):
    kernel = kernels.OscillatorKernel()
    kernel.period_length, kernel.quality_factor = 2.0, quality
    return kernel


def integrated_exponential(kernel, s, t):
    scale, s, t = kernel.base_kernel.lengthscale, s + 1, t + 1
    decays = (-s / scale).exp() + (-t / scale).exp() - (-(s - t).abs() / scale).exp() - 1
    return 0.3 + 2 * scale * torch.minimum(s, t) + scale**2 * decays


FORMULAS = {
    "ringing": (lambda: oscillator(6.0), damped),
    "overdamped": (lambda: oscillator(0.2), damped),
    "nearly critical": (lambda: oscillator(0.5001), damped),
    "brownian": (
        lambda: kernels.ScaleKernel(kernels.BrownianKernel(origin=-1.0, initial_variance=0.2)),
        lambda k, s, t: k.outputscale * (1.2 + torch.minimum(s, t)),
    ),
    "integrated": (
        lambda: kernels.IntegratedKernel(kernels.MaternKernel(nu=0.5), origin=-1.0, initial_variance=0.3),
        integrated_exponential,
    ),
    "trend": (
        lambda: kernels.IntegratedKernel(kernels.ConstantKernel(), origin=-2.0),
        lambda k, s, t: k.base_kernel.constant * (s + 2) * (t + 2),
    ),
    "brownian times cosine": (
        lambda: kernels.BrownianKernel(origin=-1.0) * kernels.CosineKernel(),
        lambda k, s, t: (1 + torch.minimum(s, t)) * (math.pi * (s - t) / k.kernels[1].period_length).cos(),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_equals_its_formula(name):
    (make, function), (x, y) = FORMULAS[name], data(25)
    x.requires_grad_()
    check_against(GP(x, y, make()), GP(x, y, Formula(make(), function)))


def test_critical_damping_is_a_matern():
    reference, x = stock.MaternKernel(nu=1.5), data(9)[0]
    reference.lengthscale = torch.tensor(3**0.5 / math.pi)
    kernel = oscillator(0.5)
    matrix = kernel(x).to_dense()
    assert_close(matrix, reference(x).to_dense())
    slope = (
        torch.autograd.grad(matrix.sum(), kernel.raw_quality_factor)[0] / kernel.raw_quality_factor.sigmoid()
    )
    above, below = (damped(oscillator(0.5 + step), x, x.T).sum() for step in (1e-5, -1e-5))
    assert slope.item() == pytest.approx((above - below).item() / 2e-5, rel=1e-6)


@pytest.mark.parametrize("tolerance", [1e-2, 1e-6, 1e-10])
@pytest.mark.parametrize(
    "name, lengthscale", [("RBF", 0.7), ("Periodic", 0.06), ("Periodic", 1), ("Periodic", 1e4)]
)
def test_series_meet_their_tolerance(name, lengthscale, tolerance):
    ours, reference = (
        getattr(kernels, f"{name}Kernel")(tolerance=tolerance),
        getattr(stock, f"{name}Kernel")(),
    )
    ours.lengthscale = lengthscale
    reference.load_state_dict(ours.state_dict())
    lags = torch.zeros(1), torch.linspace(0, 9, 100)
    # A product goes through the chain, where a dense matrix would come from the formula.
    assert (ours(*lags) @ torch.eye(100) - reference(*lags).to_dense()).abs().max() <= tolerance


def spectral_mixture(k):
    kernel = k.SpectralMixtureKernel(num_mixtures=4)
    x = torch.linspace(0, 6, 15)
    kernel.initialize_from_data(x, x.sin())
    return kernel


@pytest.mark.parametrize(
    "build",
    [
        spectral_mixture,
        lambda k: k.LinearKernel(),
        lambda k: k.LinearKernel() * k.LinearKernel() + matern(k),
        lambda k: k.LinearKernel(batch_shape=torch.Size([2])) * k.CosineKernel(),
    ],
)
def test_lines_and_spectral_mixtures_equal_gpytorch(build):
    (x, y), queries = data(12), data(4)[0] * 1.3 - 3
    models = twins(lambda k: GP(x - 2, y, build(k)))
    for compute in (objective, moments(queries)):
        assert_same(*models, compute, value=1e-6)


@pytest.mark.parametrize("name", [*EXACT, *SERIES, "brownian", "linear", "mixture"])
def test_a_dense_matrix_comes_from_the_formula_and_equals_the_chain(name, monkeypatch):
    more = {
        "brownian": lambda k: k.BrownianKernel(-1.0, 2.0),
        "linear": lambda k: k.LinearKernel(),
        "mixture": lambda k: k.SpectralMixtureKernel(2, batch_shape=torch.Size([2])),
    }
    kernel, x = jiggle((EXACT | SERIES | more)[name](kernels)), data(9)[0].requires_grad_()
    monkeypatch.setattr(gplie.operators.MarkovOperator, "_write_out", None)
    for block in kernel(x[:4], x[4:]), kernel(x).add_jitter(0.1):
        both = block.to_dense(), block @ torch.eye(block.shape[-1])
        assert_close(*both)
        weights, leaves = torch.randn_like(both[0]), [x, *kernel.parameters()]
        slopes = (torch.autograd.grad(m, leaves, weights, True, materialize_grads=True) for m in both)
        assert_close(*slopes, rtol=1e-5, atol=1e-5)


@torch.no_grad()
def test_a_line_far_from_zero_has_its_closed_form_posterior():
    x, queries = 1000 * torch.rand(1500) - 300, torch.linspace(-500, 900, 20)
    model = GP(x, 0.1 * x + x.sin(), kernels.LinearKernel()).eval()
    variance = 1 / (1 / model.covar_module.variance[0] + x @ x / model.likelihood.noise)
    posterior = model(queries)
    assert_close(posterior.mean, queries * variance * (x @ model.train_targets) / model.likelihood.noise)
    assert_close(posterior.variance, queries.square() * variance, rtol=0, atol=1e-8)
    assert_close(posterior.rsample(torch.Size([4000])).var(0), posterior.variance, rtol=0.1, atol=0)


def test_a_subclass_with_its_own_process_inherits_no_formula():
    class Doubled(kernels.MaternKernel):
        def state_space(self, start=None):
            return super().state_space(start).scaled(torch.tensor(2.0))

    assert_close(Doubled()(torch.zeros(1)).to_dense(), torch.full((1, 1), 2.0))


@pytest.mark.parametrize("name", [*EXACT, *SERIES, "ringing"])
def test_roles_hold_for_use_on_a_group(name):
    kernel = jiggle(oscillator(3.0) if name == "ringing" else (EXACT | SERIES)[name](kernels))
    space = kernel.state_space()
    # Flipping the odd states turns the process into its own past.
    flip, step = torch.tensor([float(role.parity) for role in space.roles]), torch.tensor([0.4])
    lagged = space.discretise(step)[0][0] @ space.initial
    assert_close(flip[:, None] * lagged * flip, lagged.T)
    assert_close(flip * space.readout, space.readout)
    increment = space.increments().covariance_after(step)[0, 0, 0]
    matrix = kernel(torch.tensor([0.0, 0.4])).to_dense()
    assert_close(increment, 2 * (matrix[0, 0] - matrix[0, 1]))


@pytest.mark.parametrize("name", ["constant", "cosine", "product", *SERIES, "ringing"])
def test_on_a_flat_group_equals_an_exact_gp_with_an_unknown_offset(name):
    kernel = oscillator(3.0) if name == "ringing" else (EXACT | SERIES)[name](stock)
    (x, y), queries = data(12), torch.tensor([-0.7, 2.0, 6.4])
    likelihood = gplie.likelihoods.WrappedGaussianLikelihood(gplie.Euclidean(1))
    likelihood.noise = 0.1
    posterior = gplie.models.LieGP(x[:, 0], y[:, None], likelihood, kernel).predict(queries)
    reference = GP(x, y, Formula(kernel, lambda k, s, t: k(s, t.mT).to_dense() + 1e6))
    reference.likelihood.noise = 0.1
    expected = reference.eval()(queries)
    assert_close(posterior.mean[:, 0], expected.mean, rtol=0, atol=1e-5)
    assert_close(posterior.covariance[:, 0, 0], expected.variance, rtol=0, atol=1e-5)


@torch.no_grad()
def test_samples_of_a_very_smooth_kernel_keep_their_variance():
    """Rounding makes the noise of its short steps indefinite."""
    model = GP(*data(300), kernels.RBFKernel(tolerance=1e-10))
    model.likelihood.noise = 0.01
    for distribution in (model.forward(data(200)[0]), model.eval()(data(200)[0])):
        assert (
            distribution.rsample(torch.Size([1000])).var(0) / distribution.variance - 1
        ).abs().max() < 0.25


def test_convert_keeps_everything():
    prior, bounds = gpytorch.priors.GammaPrior(2.0, 3.0), gpytorch.constraints.Interval(0.1, 4.0)
    inner = stock.MaternKernel(
        nu=1.5, lengthscale_prior=prior, lengthscale_constraint=bounds, active_dims=[1]
    )
    tree = jiggle(
        stock.ScaleKernel(inner) * stock.CosineKernel(active_dims=[1]) + stock.RBFKernel(active_dims=[1])
    )
    inner.raw_lengthscale.requires_grad_(False)
    ours, x, y = convert(tree, tolerance=1e-9), torch.rand(12, 2), torch.randn(12)
    assert all(isinstance(k, kernels.StateSpaceKernel) for k in (ours, *ours.sub_kernels()))
    assert convert(ours) is ours and type(inner) is stock.MaternKernel
    assert_close(ours.state_dict(), tree.state_dict())
    assert [p.requires_grad for p in ours.parameters()] == [p.requires_grad for p in tree.parameters()]
    assert_close(objective(GP(x, y, ours)), objective(GP(x, y, tree)))
    assert_close(pickle.loads(pickle.dumps(ours))(x).to_dense(), tree(x).to_dense(), atol=1e-8, rtol=0)


def test_oscillator_takes_priors_and_pickles():
    kernel = kernels.OscillatorKernel(quality_factor_prior=gpytorch.priors.LogNormalPrior(0.0, 1.0))
    copy = pickle.loads(pickle.dumps(kernel))
    copy.sample_from_prior("quality_factor_prior")
    ((_, module, _, read, _),) = copy.named_priors()
    assert read(module) == copy.quality_factor != kernel.quality_factor


def short_periodic():
    kernel = kernels.PeriodicKernel()
    kernel.lengthscale = 1e-3
    return kernel


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: kernels.MaternKernel(nu=2.0), "nu=0.5, 1.5, 2.5"),
        (lambda: kernels.MaternKernel(nu=100.5), "RBFKernel"),
        (lambda: kernels.MaternKernel(ard_num_dims=2), "active_dims"),
        (lambda: matern(kernels)(torch.rand(5, 2)).to_dense(), "active_dims"),
        (lambda: matern(kernels, active_dims=[0, 1])(torch.rand(5, 3)).to_dense(), "gpytorch.kernels"),
        (
            lambda: (matern(kernels, active_dims=[0]) + matern(kernels, active_dims=[1]))(
                torch.rand(5, 2)
            ).to_dense(),
            r"columns \[0, 1\]",
        ),
        (lambda: matern(kernels)(torch.tensor([0.0, math.nan, 1.0])).to_dense(), "must be finite"),
        (lambda: matern(kernels)(torch.tensor([0.0, 1.0, math.inf])).logdet(), "must be finite"),
        (lambda: (kernels.RBFKernel() * kernels.PeriodicKernel()).state_space(), "limit is 128"),
        (lambda: short_periodic().state_space(), "lengthscale_constraint"),
        (
            lambda: (kernels.BrownianKernel() * matern(kernels)).state_space(),
            "BrownianKernel and ScaleKernel",
        ),
        (lambda: kernels.SpectralMixtureKernel(7).state_space(), "7 mixtures"),
        (lambda: matern(kernels)(torch.rand(5, 1), last_dim_is_batch=True).to_dense(), "last_dim_is_batch"),
        (lambda: kernels.RBFKernel(tolerance=0.0), "tolerance"),
        (
            lambda: convert(matern(stock) + stock.ScaleKernel(stock.RQKernel())),
            r"kernels\[1\].base_kernel is a RQ",
        ),
        (lambda: convert(stock.RBFKernel(ard_num_dims=3)), "3 input dimensions"),
    ],
)
def test_refusals_name_the_cause(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
