"""Several outputs: tasks, independent series and sites, against GPyTorch under Cholesky."""

import gpytorch
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import (
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    HadamardGaussianLikelihood,
    MultitaskGaussianLikelihood,
)
from torch.testing import assert_close

import gplie
from gplie import kernels, settings
from gplie.statespace.blocks import BlockSteps

from ..compiled.test_derivatives import by_double_backward, difference, gradient, of_a_vector
from .guard import stays_linear
from .models import GP, assert_same, cholesky, data, matern, moments, objective, twins

T = 3
TASKS = torch.Size([T])
# A square's corners tie two eigenvalues of any isotropic kernel.
SITES = torch.tensor([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]], dtype=torch.float64)


@pytest.fixture
def scan():
    with settings.schedule("scan"):
        yield


class Multitask(GP):
    def __init__(self, x, y, kernel, **noise):
        mean = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), T)
        super().__init__(x, y, kernel, MultitaskGaussianLikelihood(T, **noise), mean)

    def forward(self, x):
        return MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


class Independent(GP):
    def __init__(self, k, x, y, **noise):
        kernel = k.ScaleKernel(k.MaternKernel(1.5, batch_shape=TASKS), batch_shape=TASKS)
        mean = gpytorch.means.ConstantMean(batch_shape=TASKS)
        super().__init__(x, y, kernel, MultitaskGaussianLikelihood(T, **noise), mean)

    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


class Hadamard(GP):
    """Multiplies the kernels' results, as GPyTorch's example does."""

    def __init__(self, k, x, y, join=lambda time, task: time.mul(task)):
        super().__init__(x, y, k.MaternKernel(1.5))
        self.task_covar_module, self.join = k.IndexKernel(T), join

    def forward(self, x):
        covariance = self.join(self.covar_module(x[..., :1]), self.task_covar_module(x[..., 1:].long()))
        return MultivariateNormal(self.mean_module(x), covariance)


def runs(length, *batch):
    x = data(length, *batch)[0]
    return x, (x + torch.arange(T)).sin() + 0.3 * torch.randn(*batch, length, T)


def at(places, keep=1.0, is_shared=True):
    """Data at about `length` pairs of a time and a place, shuffled."""

    def make(length):
        times = data(length // len(places) + 1)[0].repeat_interleave(len(places), 0)
        x = torch.cat(
            [times if is_shared else 6 * torch.rand_like(times), places.repeat(len(times) // len(places), 1)],
            1,
        )
        x = x[torch.randperm(len(x))[: int(keep * len(x))]]
        return x, x.sum(1).sin() + 0.3 * torch.randn(len(x))

    return make


INDICES = torch.arange(T, dtype=torch.float64)[:, None]


def multitask(k, x, y, **noise):
    return Multitask(x, y, k.MultitaskKernel(k.MaternKernel(1.5), T), **noise)


def by_index(k):
    return matern(k, active_dims=[0]) * k.IndexKernel(T, active_dims=[1])


def in_space(k):
    return matern(k, active_dims=[0]) * stock.RBFKernel(ard_num_dims=2, active_dims=[1, 2])


MODELS = {
    "multitask": (runs, multitask),
    "correlated noise": (runs, lambda k, x, y: multitask(k, x, y, rank=2)),
    "one noise": (runs, lambda k, x, y: multitask(k, x, y, has_task_noise=False)),
    "batch of data": (lambda length: runs(length, 2), multitask),
    "stock multitask": (runs, lambda k, x, y: Multitask(x, y, stock.MultitaskKernel(k.MaternKernel(1.5), T))),
    "lcm": (
        runs,
        lambda k, x, y: Multitask(x, y, k.LCMKernel([k.MaternKernel(0.5), k.MaternKernel(0.5)], T)),
    ),
    "independent": (runs, Independent),
    "independent with correlated noise": (runs, lambda k, x, y: Independent(k, x, y, rank=1)),
    "hadamard": (at(INDICES, is_shared=False), Hadamard),
    "hadamard, index first": (
        at(INDICES, 0.7),
        lambda k, x, y: Hadamard(k, x, y, lambda time, task: task * time),
    ),
    "index": (at(INDICES), lambda k, x, y: GP(x, y, by_index(k))),
    "index with a noise for each task": (
        at(INDICES),
        lambda k, x, y: GP(x, y, by_index(k), HadamardGaussianLikelihood(T, task_feature_index=1)),
    ),
    "index and a shared term": (
        at(INDICES, 0.8),
        lambda k, x, y: GP(x, y, by_index(k) + matern(k, 0.5, active_dims=[0])),
    ),
    "sites": (at(SITES), lambda k, x, y: GP(x, y, in_space(k))),
    "sites with gaps": (at(SITES, 0.7), lambda k, x, y: GP(x, y, k.ScaleKernel(in_space(k)))),
}


def loss(model):
    (x,) = model.train_inputs
    return gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())(
        model(x), model.train_targets, [x]
    )


def held_out(x, y):
    def compute(model):
        density = model.likelihood(model.eval()(x), [x]).log_prob(y)
        model.train()
        return density

    return compute


def pair(name, length=16):
    make, build = MODELS[name]
    x, y = make(length)
    return twins(lambda k: build(k, x, y))


@pytest.mark.parametrize("name", MODELS)
def test_equals_gpytorch(name, scan):
    models, (x, y) = pair(name), MODELS[name][0](7)
    for compute in (loss, moments(x), held_out(x, y)):
        assert_same(*models, compute)


@pytest.mark.parametrize(
    "name", ["multitask", "correlated noise", "lcm", "independent", "hadamard", "sites with gaps"]
)
def test_stays_linear(name):
    make, build = MODELS[name]
    (x, y), (queries, values) = make(1500), make(1200)
    model = build(kernels, x, y)
    with stays_linear(y.numel() + values.numel()):
        loss(model).backward()
        with torch.no_grad():
            posterior = model.eval()(queries)
            results = (
                posterior.mean,
                posterior.variance,
                posterior.rsample(),
                model.likelihood(posterior).log_prob(values),
            )
            assert all(result.isfinite().all() for result in results)
    with torch.no_grad(), settings.schedule("scan"):
        again = model(queries)
        assert_close(results[:2], (again.mean, again.variance))


@pytest.mark.parametrize("name", ["multitask", "correlated noise", "lcm", "independent"])
def test_missing_entries(name, scan):
    (ours, reference), queries = pair(name), data(5)[0]
    (x,), y = ours.train_inputs, ours.train_targets
    y[torch.rand_like(y) < 0.3], y[2] = torch.nan, torch.nan
    seen, count = ~y.isnan().flatten(), y.numel()

    def dense():
        joint, observed = (
            reference.forward(torch.cat([x, queries])),
            reference.likelihood(reference.forward(x)),
        )
        law = torch.distributions.MultivariateNormal(
            observed.loc[seen], observed.covariance_matrix[seen][:, seen]
        )
        cross = joint.covariance_matrix[count:, :count][:, seen]
        gain = cross @ law.precision_matrix
        mean = joint.loc[count:] + gain @ (y.flatten()[seen] - law.loc)
        variance = joint.variance.flatten()[count:] - (gain * cross).sum(1)
        return torch.cat([law.log_prob(y.flatten()[seen])[None] / count, mean, variance])

    assert_same(
        ours,
        reference,
        lambda m: torch.cat([loss(m)[None], moments(queries)(m)[: 10 * T]]) if m is ours else dense(),
    )


@pytest.mark.parametrize("count", [2, 80])
@pytest.mark.parametrize("name", ["sites", "sites with gaps"])
def test_new_sites(name, count, scan):
    """Two fit into the state, and eighty do not."""
    x = torch.cat([data(count + 1)[0], torch.cat([torch.rand(count, 2), SITES[:1]])], 1)
    models = pair(name)
    assert_same(*models, moments(x))
    assert_same(*models, held_out(x, torch.randn(len(x))))
    assert_same(*models, moments(x.requires_grad_()), [x])


@torch.no_grad()
def test_a_map_of_new_sites_stays_linear():
    model = GP(*at(SITES, 0.7)(1500), in_space(kernels)).eval()
    with stays_linear(6500):
        posterior = model.likelihood(model(torch.rand(5000, 3)))
        assert posterior.mean.isfinite().all() and (posterior.variance > model.likelihood.noise).all()


def test_sites_that_are_nearly_dependent(scan):
    x, y = at(torch.rand(12, 2) * torch.tensor([0.3, 0.0]), 0.9)(60)
    for x_, y_ in (x, y), at(x[:, 1:].unique(dim=0))(40):
        models = twins(lambda k: GP(x_, y_, in_space(k)))  # noqa: B023
        assert_same(*models, loss)
        assert_same(*models, moments(torch.rand(6, 3)), value=1e-6, gradient=1e-5)


@pytest.mark.parametrize("name", ["correlated noise", "independent", "sites"])
@torch.no_grad()
def test_samples_have_the_covariance(name, scan):
    model, x = pair(name)[0].eval(), MODELS[name][0](4)[0] + 0.1
    for law in (model.forward(x), model.likelihood(model(x))):
        scale = law.stddev.flatten()
        error = law.rsample(torch.Size([20_000])).flatten(1).T.cov() - law.covariance_matrix
        assert (error / scale.outer(scale)).abs().max() < 0.05


@pytest.mark.parametrize("name", ["correlated noise", "index"])
def test_the_operator_is_its_matrix(name, scan):
    ours, reference = pair(name)
    operator, matrix = (m.likelihood(m(*m.train_inputs)).lazy_covariance_matrix for m in (ours, reference))
    matrix, right, index = matrix.to_dense(), torch.randn(matrix.shape[-1], 2), torch.tensor([4, 0, 5, 5])
    assert_close((operator @ right, operator.solve(right)), (matrix @ right, matrix.inverse() @ right))
    assert_close(operator[index, index.flip(0)], matrix[index, index.flip(0)])
    for rows, columns in [
        (slice(3, 9),) * 2,
        (slice(1, 9, 2),) * 2,
        (slice(4), slice(4, None)),
        (slice(6), slice(3, 8)),
    ]:
        assert_close((2 * operator)[rows, columns].to_dense(), 2 * matrix[rows, columns])


def test_a_large_state_moves_block_by_block(schedule):
    x, y = runs(8)
    models = twins(lambda k: Multitask(x, y, k.LCMKernel([k.MaternKernel(), k.LinearKernel()], T)))
    assert isinstance(models[0].covar_module(x).operator._chain_through(x[:, 0])[0], BlockSteps)
    x.requires_grad_()
    for compute in (loss, moments(data(3)[0])):
        assert_same(*models, compute, [x])


def test_second_derivatives_of_a_complete_grid(scan):
    function, point = of_a_vector(pair("correlated noise")[0], loss)
    direction = torch.randn_like(point)
    expected = difference(lambda x: gradient(function, x), point, direction)
    assert_close(by_double_backward(function, point, direction), expected, rtol=1e-5, atol=1e-7)


def test_noise_for_each_row_of_a_grid(scan):
    x, y = at(INDICES)(12)
    noise = torch.full_like(y, 0.2, requires_grad=True)
    assert_same(
        *twins(lambda k: GP(x, y, by_index(k), FixedNoiseGaussianLikelihood(noise))), objective, [noise]
    )


def test_tasks_at_sites_and_batches_of_queries(scan):
    x = at(SITES[:2], 0.9)(12)[0]
    y = torch.randn(len(x), T)
    models = twins(lambda k: Multitask(x, y, k.MultitaskKernel(in_space(k), T), rank=1))
    assert_same(*models, loss)
    assert_same(*models, moments(torch.rand(4, 3)))
    assert_same(*pair("index"), moments(torch.stack([at(INDICES)(2)[0] for _ in range(2)])))


@pytest.mark.parametrize("name", ["multitask", "lcm", "index and a shared term", "sites with gaps"])
def test_convert(name, scan):
    model = pair(name)[1]
    with cholesky():
        expected = loss(model)
    model.covar_module = kernels.convert(model.covar_module)
    assert gplie.operators.is_linear(model.likelihood(model(*model.train_inputs)).lazy_covariance_matrix)
    assert_close(loss(model), expected)


def test_fantasies(scan):
    (ours, _), (x, y), queries = pair("multitask"), runs(4), data(3)[0]
    fresh = multitask(stock, torch.cat([*ours.train_inputs, x]), torch.cat([ours.train_targets, y]))
    fresh.load_state_dict(ours.state_dict())
    ours.eval()(queries)
    assert_close(ours.get_fantasy_model(x, y)(queries).variance, fresh.eval()(queries).variance)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (
            lambda: loss(GP(torch.rand(5000, 3), torch.rand(5000), in_space(kernels))),
            "5000 sites.* limit is 128",
        ),
        (
            lambda: loss(GP(torch.rand(5, 2) + 3, torch.rand(5), by_index(kernels), GaussianLikelihood())),
            "from 0 to 2",
        ),
        (lambda: kernels.MultitaskKernel(kernels.RBFKernel(), 7)(torch.rand(4)).logdet(), "7 tasks"),
        (
            lambda: gplie.nn.PathPrior(gplie.SO3(), multitask(kernels, *runs(2)).covar_module)(
                [0.0], gplie.SO3().identity(1)
            ),
            "several outputs",
        ),
    ],
)
def test_refusals_name_the_cause(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
