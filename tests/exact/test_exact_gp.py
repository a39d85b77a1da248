import gpytorch
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from linear_operator.utils.errors import NotPSDError
from torch.testing import assert_close

from gplie import kernels, settings
from gplie.mlls.exact import ExactMarginalLogLikelihood
from gplie.mlls.leave_one_out import LeaveOneOutPseudoLikelihood

from .models import GP, assert_same, cholesky, data, matern, moments, objective, twins

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch.utils.warnings.GPInputWarning")
THREE = torch.Size([3])


@pytest.fixture
def scan():
    with settings.schedule("scan"):
        yield


def around(x):
    """Queries before, between, on and after the times x (N, 1), out of order and with a repeat."""
    return torch.cat([torch.tensor([[9.0], [-2.0], [3.1], [3.1], [-0.1], [6.2]]), x.detach()[[0, 4]]])


@pytest.mark.parametrize("build", [matern, lambda k: matern(k, 0.5) + k.ConstantKernel()], ids=["one", "sum"])
def test_loss_and_posterior(schedule, build):
    x, y = data(40)
    models = twins(lambda k: GP(x.requires_grad_(), y.requires_grad_(), build(k)))
    assert_same(*models, objective, [x, y])
    assert_same(*models, moments(around(x)), [y])


def test_gradients_to_queries_on_and_off_repeated_times(schedule):
    x, y = data(30)
    x[7], queries = x[4], around(x).requires_grad_()
    models = twins(lambda k: GP(x.requires_grad_(), y, matern(k)))
    assert_same(*models, objective, [x])
    assert_same(*models, moments(queries), [x, queries])


VARIANTS = {
    "fixed noise": lambda k, x, y: GP(x, y, matern(k), FixedNoiseGaussianLikelihood(0.1 + x[:, 0] / 10)),
    "fixed and learned noise": lambda k, x, y: GP(
        x, y, matern(k), FixedNoiseGaussianLikelihood(0.1 + x[:, 0] / 10, learn_additional_noise=True)
    ),
    "mean and warp": lambda k, x, y: GP(
        x,
        y,
        matern(k),
        mean=gpytorch.means.LinearMean(1),
        warp=torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)),
    ),
    "active_dims": lambda k, x, y: GP(
        x,
        y,
        matern(k, active_dims=[2]) + k.CosineKernel(active_dims=[2]),
        warp=torch.nn.Linear(1, 3),
    ),
    "priors": lambda k, x, y: GP(x, y, matern(k, lengthscale_prior=gpytorch.priors.GammaPrior(3.0, 6.0))),
    "stock scale": lambda k, x, y: GP(x, y, gpytorch.kernels.ScaleKernel(k.MaternKernel(nu=1.5))),
    "stock scale with a batch": lambda k, x, y: GP(
        x, y, gpytorch.kernels.ScaleKernel(k.MaternKernel(nu=1.5), batch_shape=THREE)
    ),
    "stock sum": lambda k, x, y: GP(x, y, gpytorch.kernels.AdditiveKernel(matern(k), matern(k, 0.5))),
    "stock product": lambda k, x, y: GP(x, y, gpytorch.kernels.ProductKernel(matern(k), k.CosineKernel())),
    "sum with a dense kernel": lambda k, x, y: GP(x, y, matern(k) + gpytorch.kernels.RQKernel()),
    "batch of kernels": lambda k, x, y: GP(x, y, matern(k, batch_shape=THREE)),
    "batch of everything": lambda k, x, y: GP(
        *(
            part.expand(2, 3, *part.shape) * torch.linspace(1, 2, 3).view(3, *[1] * part.ndim)
            for part in (x, y)
        ),
        matern(k, batch_shape=THREE),
        GaussianLikelihood(batch_shape=torch.Size([2, 1])),
    ),
    "one point": lambda k, x, y: GP(x[:1], y[:1], matern(k)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_equal_gpytorch(scan, name):
    x, y = data(20)
    models = twins(lambda k: VARIANTS[name](k, x, y))
    assert_same(*models, objective)
    # GPyTorch's own strategy, which stock sums and products get, would detach what it caches.
    with gpytorch.settings.detach_test_caches(False):
        assert_same(*models, moments(around(x)))


@pytest.mark.parametrize("batch", [(4, 1), (4, 3), (2, 1, 1)])
def test_batches_of_queries(scan, batch):
    x, y = data(20)
    queries = data(3, *batch)[0].requires_grad_()
    assert_same(*twins(lambda k: GP(x, y, matern(k, batch_shape=THREE))), moments(queries), [queries])


@torch.no_grad()
@pytest.mark.parametrize("name", ["RBFKernel", "PeriodicKernel"])
@pytest.mark.parametrize("tolerance, noise", [(1e-8, 1e-4), (1e-10, 1e-6)])
def test_the_posterior_error_of_a_series_kernel(scan, name, tolerance, noise):
    x, queries, stock = data(300)[0], torch.linspace(-2, 8, 50), getattr(gpytorch.kernels, name)()
    y = torch.linalg.cholesky(stock(x).to_dense() + noise * torch.eye(300)) @ torch.randn(300)
    likelihood = GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    likelihood.noise = torch.tensor(noise)
    actual, expected = (
        GP(x, y, kernel, likelihood).eval()(queries) for kernel in (kernels.convert(stock, tolerance), stock)
    )
    assert ((actual.mean - expected.mean) / expected.stddev).abs().max() < 50 * tolerance / noise
    assert_close(actual.variance, expected.variance, rtol=50 * tolerance / noise, atol=0)


def test_batch_of_targets_alone(scan):
    x, y = data(20)
    assert_same(*twins(lambda k: GP(x, y + torch.arange(3.0)[:, None], matern(k))), objective)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_held_out_log_prob(schedule, batch):
    x, y = data(30)
    queries, values = around(x).requires_grad_(), torch.randn(*batch, 8, requires_grad=True)

    def held_out(model):
        return model.likelihood(model.eval()(queries)).log_prob(values)

    assert_same(*twins(lambda k: GP(x, y, matern(k))), held_out, [queries, values])


@torch.no_grad()
@pytest.mark.parametrize("build", [matern, lambda k: k.RBFKernel() + k.CosineKernel()], ids=["matern", "rbf"])
@pytest.mark.parametrize("kind", ["prior", "posterior", "noisy"])
def test_samples_are_joint(scan, build, kind):
    x, y = data(30)
    queries = torch.cat([around(x), torch.tensor([[3.1001], [3.13]])])

    def predict(model):
        if kind == "prior":
            return model.forward(queries)
        return model.likelihood(model.eval()(queries)) if kind == "noisy" else model.eval()(queries)

    actual, expected = map(predict, twins(lambda k: GP(x, y, build(k))))
    draws, scale = actual.rsample(torch.Size([40_000])), expected.stddev
    assert ((draws.mean(0) - expected.mean) / scale).abs().max() < 0.03
    assert ((draws.T.cov() - expected.covariance_matrix) / scale.outer(scale)).abs().max() < 0.03


def test_base_samples_and_slices_equal_gpytorch(scan):
    (x, y), queries, white = data(30), data(5)[0], torch.randn(2, 5)

    def compute(model):
        posterior = model.likelihood(model.eval()(queries))
        parts = posterior[1:4].covariance_matrix, posterior[torch.tensor([3, 0])].covariance_matrix
        parts += posterior.rsample(base_samples=white), (posterior * 2).variance
        return torch.cat([part.flatten() for part in parts])

    assert_same(*twins(lambda k: GP(x, y, matern(k))), compute)


@torch.no_grad()
@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("fixed", [False, True])
def test_fantasies_equal_a_fresh_model(scan, batch, fixed):
    (x, y), noise = data(26), 0.1 + torch.rand(26)
    y = torch.cat([y[:20].expand(*batch, -1), torch.randn(*batch, 6)], -1)
    first = y.reshape(-1, 26)[0, :20]
    model = GP(x[:20], first, matern(kernels), FixedNoiseGaussianLikelihood(noise[:20]) if fixed else None)
    model.eval()(x[:1])
    for part in (slice(20, 23), slice(23, 26)):
        inputs = x[part] if part.start == 20 else x[part].expand(*batch, -1, -1)
        model = model.get_fantasy_model(inputs, y[..., part], **({"noise": noise[part]} if fixed else {}))
    likelihood = FixedNoiseGaussianLikelihood(noise) if fixed else None
    fresh = GP(x.expand(*batch, -1, -1), y, matern(gpytorch.kernels), likelihood)
    if not fixed:
        model.likelihood.noise = fresh.likelihood.noise = 0.05
    assert_close(moments(around(x))(model), moments(around(x))(fresh))


@pytest.mark.parametrize("stock_scale", [False, True])
def test_nan_targets_are_missing(schedule, stock_scale):
    x, y = data(30)
    kept = torch.arange(30) % 4 > 0

    def build(k):
        kernel = gpytorch.kernels.ScaleKernel(k.MaternKernel(nu=1.5)) if stock_scale else matern(k)
        return GP(x, y.where(kept, torch.nan), kernel) if k is kernels else GP(x[kept], y[kept], kernel)

    models = twins(build)
    assert_same(*models, lambda model: objective(model) * len(model.train_targets))
    assert_same(*models, moments(around(x)))
    with gpytorch.settings.observation_nan_policy("mask"):
        masked = objective(models[0], ExactMarginalLogLikelihood)
    assert_close(masked, objective(models[0]))
    ours = objective(models[0], LeaveOneOutPseudoLikelihood)
    assert_close(30 * ours, 22 * objective(models[1], gpytorch.mlls.LeaveOneOutPseudoLikelihood))
    assert all(g.isfinite().all() for g in torch.autograd.grad(ours, list(models[0].parameters())))


@pytest.mark.parametrize("name", ["fixed noise", "priors", "stock scale", "batch of everything"])
def test_leave_one_out(schedule, name):
    x, y = data(20)
    ours, stock = twins(lambda k: VARIANTS[name](k, x, y))

    def compute(model):
        reference = gpytorch.mlls.LeaveOneOutPseudoLikelihood
        return objective(model, LeaveOneOutPseudoLikelihood if model is ours else reference)

    assert_same(ours, stock, compute)


def test_our_losses_leave_other_kernels_to_gpytorch():
    model = GP(*data(10), matern(gpytorch.kernels))
    for ours in (ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood):
        assert_close(objective(model, ours), objective(model, getattr(gpytorch.mlls, ours.__name__)))


def test_nothing_goes_stale_in_eval_mode(scan):
    (x, y), queries = data(20), data(5)[0]
    ours, stock = twins(lambda k: VARIANTS["mean and warp"](k, x, y))
    ours.eval()(queries)
    for parameters in zip(ours.parameters(), stock.parameters(), strict=True):
        for parameter in parameters:
            parameter.data += 0.2
        actual, expected = ours(queries), stock.train().eval()(queries)
        assert_close((actual.mean, actual.variance), (expected.mean, expected.variance))
    single = ours.float()(queries.float())
    assert_close((single.mean, single.variance), (expected.mean.float(), expected.variance.float()))


def test_float32_trains_like_float64(scan):
    model = GP(*data(30), matern(kernels))
    expected = objective(model).float()
    torch.set_default_dtype(torch.float32)
    actual = objective(model.float())
    actual.backward()
    assert_close(actual, expected)


def test_float64_times_in_a_float32_model(scan):
    x, y = data(30)
    expected = moments(around(x))(GP(x, y, matern(gpytorch.kernels)))
    torch.set_default_dtype(torch.float32)
    actual = moments(around(x) + 1.7e9)(GP(x + 1.7e9, y.float(), matern(kernels)))
    assert_close(actual, expected, rtol=0, atol=1e-5)


def test_diagonal_of_as_many_batches_as_points(scan):
    (first, second), (ours, stock) = torch.rand(2, 3, 1), twins(lambda k: matern(k, batch_shape=THREE))
    assert_close(ours(first, second, diag=True), stock(first, second).to_dense().diagonal(dim1=1, dim2=2))


def test_equal_warps_each_get_their_gradient(scan):
    x, y = data(10)
    stretches = torch.ones(2, requires_grad=True)

    def compute(kernel):
        return (kernel(x * stretches[0]) + kernel(2 * x * stretches[1] / 2)).add_jitter(0.1).inv_quad(y)

    assert_same(*twins(matern), compute, [stretches])


def test_no_queries_and_no_data(scan):
    x, y = data(5)
    posterior = GP(x, y, matern(kernels)).eval()(x[:0])
    assert posterior.mean.shape == posterior.variance.shape == posterior.rsample().shape == (0,)
    empty = GP(x[:0], y[:0], matern(kernels)).eval()
    with cholesky():
        assert_close(empty(x).covariance_matrix, matern(gpytorch.kernels)(x).to_dense())


def test_singular_covariance_is_an_error(schedule):
    with pytest.raises(NotPSDError, match="repeated time"):
        matern(kernels)(torch.tensor([0.0, 1.0, 1.0])).logdet()
