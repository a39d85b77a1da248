"""WrappedGaussianLikelihood in stock variational models, against GPyTorch, closed forms and Monte Carlo."""

import math

import gpytorch
import pytest
import torch
from gpytorch import variational
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch.testing import assert_close

from gplie.distributions import WrappedNormal
from gplie.groups import SE2, SE3, SO3, Circle, Euclidean
from gplie.likelihoods import WrappedGaussianLikelihood

from ..distributions.test_wrapped_normal import random_covariance


class StockModel(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, outputs, mixed=False):
        batch = torch.Size([outputs])
        q = variational.CholeskyVariationalDistribution(len(inducing), batch_shape=batch)
        wrap = (
            variational.LMCVariationalStrategy
            if mixed
            else variational.IndependentMultitaskVariationalStrategy
        )
        super().__init__(wrap(variational.VariationalStrategy(self, inducing, q), *[outputs] * (1 + mixed)))
        self.kernel = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.RBFKernel(batch_shape=batch), batch_shape=batch
        )

    def forward(self, x):
        return MultivariateNormal(x.new_zeros(*self.kernel.batch_shape, x.shape[-2]), self.kernel(x))


def likelihood_with(group, noise):
    likelihood = WrappedGaussianLikelihood(group)
    likelihood.noise = noise
    return likelihood


def latent(mean, covariance, interleaved=True):
    """Independent inputs, each with this covariance between its outputs."""
    identity = torch.eye(mean.shape[-2], dtype=mean.dtype)
    joint = identity.kron(covariance) if interleaved else covariance.kron(identity)
    return MultitaskMultivariateNormal(mean, joint, interleaved=interleaved)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_euclidean_elbo_and_its_gradient_are_gpytorchs(mixed):
    x, y, noise = torch.randn(9, 2), torch.randn(9, 3), torch.tensor([0.1, 0.2, 0.3])
    stock = gpytorch.likelihoods.MultitaskGaussianLikelihood(3, has_global_noise=False)
    stock.task_noises = noise
    model, results = StockModel(x[:4], 3, mixed), []
    for likelihood in (stock, likelihood_with(Euclidean(3), noise)):
        elbo = gpytorch.mlls.VariationalELBO(likelihood, model, 9)(model(x), y)
        results.append((elbo, torch.autograd.grad(elbo, list(model.parameters()))))
    assert_close(*results)
    blocks = model(x).covariance_matrix.view(9, 3, 9, 3).diagonal(dim1=0, dim2=2).movedim(-1, 0)
    assert_close(likelihood(model(x)).covariance, blocks + noise.diag())


@pytest.mark.parametrize("interleaved", [True, False])
def test_the_euclidean_marginal_keeps_the_covariance_between_outputs(interleaved):
    (mean, base, y), dt = torch.randn(3, 5, 3), torch.tensor([0.0, 0.1, 0.5, 1.0, 2.0])
    covariance, likelihood = random_covariance(3), likelihood_with(Euclidean(3), 1e-3)
    q = latent(mean.requires_grad_(), covariance, interleaved)
    expected = MultivariateNormal(
        base + mean * dt[:, None], covariance * dt[:, None, None] ** 2 + 1e-3 * torch.eye(3)
    )
    densities = likelihood.log_marginal(y, q, base=base, dt=dt), expected.log_prob(y)
    assert_close(*densities)
    assert_close(*(torch.autograd.grad(density.sum(), mean) for density in densities))
    marginal = likelihood(q, base=base, dt=dt)
    assert_close((marginal.mean, marginal.covariance), (expected.mean, expected.covariance_matrix))
    assert_close(marginal.sample((40_000,))[:, 3].T.cov(), expected.covariance_matrix[3], atol=0.05, rtol=0)


@pytest.mark.parametrize("spread, noise", [(0.01, 1e-6), (9.0, 1e-6), (0.01, 4.0), (2.0, 3.0), (0.3, 0.2)])
def test_the_marginal_on_a_circle_sums_over_windings(spread, noise):
    mean = torch.tensor([0.0, 3.0, 20.0])
    q, exact = (
        MultivariateNormal(mean, spread * torch.eye(3)),
        WrappedNormal(Circle(), mean[:, None], [[spread + noise]]),
    )
    y = exact.sample()
    with gpytorch.settings.num_likelihood_samples(4000):
        density = likelihood_with(Circle(), noise).log_marginal(y[:, 0], q)
    assert_close(density, exact.log_prob(y), atol=0.05, rtol=0)


@pytest.mark.parametrize("group", [SO3(), SE2()], ids=repr)
@pytest.mark.parametrize("scale, noise", [(0.2, 0.02), (0.8, 0.05), (0.8, 1.0)])
def test_both_expectations_match_plain_monte_carlo(group, scale, noise):
    likelihood, base = likelihood_with(group, noise), group.exp(torch.randn(3, 3))
    q = latent(2 * torch.randn(3, 3), 4 * random_covariance(3, scale))
    y = likelihood(q, base=base, dt=0.5).sample()
    with torch.no_grad(), gpytorch.settings.num_likelihood_samples(6000):
        poses = group.retract(base, 0.5 * q.sample(torch.Size([60_000])))
        terms = WrappedNormal(group, poses, noise * torch.eye(3)).log_prob(y)
        assert_close(
            likelihood.expected_log_prob(y, q, base=base, dt=0.5), terms.mean(0), atol=0.02, rtol=0.03
        )
        marginal = terms.logsumexp(0) - math.log(len(terms))
        assert_close(likelihood.log_marginal(y, q, base=base, dt=0.5), marginal, atol=0.12, rtol=0)


@pytest.mark.parametrize("scale", [0.1, 1.5])
def test_with_tiny_noise_the_marginal_is_the_law_of_the_increment(scale):
    covariance = random_covariance(6, scale)
    exact = WrappedNormal(SE3(), SE3().identity(8), covariance)
    y = exact.sample()
    density = likelihood_with(SE3(), 1e-12).log_marginal(y, latent(torch.zeros(8, 6), covariance))
    assert_close(density, exact.log_prob(y), atol=1e-4, rtol=0)


def test_a_stock_model_learns_a_spin_and_its_noise():
    group, times = SO3(), torch.linspace(0, 4, 161)
    steps, x = times.diff(), times[1:, None]
    velocity = torch.cat([x.sin(), 3 + 0 * x, (0.7 * x).cos()], -1)
    poses = group.develop(
        group.log(group.retract(group.exp(velocity * steps[:, None]), 0.005 * torch.randn(160, 3)))
    )
    model, likelihood = StockModel(x[::20], 3), likelihood_with(group, 1e-3)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, 160)
    optimiser = torch.optim.Adam(elbo.parameters(), 0.1)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 250)
    for _ in range(250):
        optimiser.zero_grad()
        (-elbo(model(x), poses[1:], base=poses[:-1], dt=steps)).backward()
        optimiser.step()
        decay.step()
    assert (model(x).mean - velocity).square().mean().sqrt() < 0.08
    assert_close(likelihood.noise.sqrt(), torch.full((3,), 0.005), atol=0.001, rtol=0)
    paths = group.develop(model(x).sample(torch.Size([5])) * steps[:, None], poses[0])
    assert group.difference(paths, poses).norm(dim=-1).max() < 0.5


@pytest.mark.parametrize("method", ["expected_log_prob", "log_marginal"])
def test_batches_missing_rows_dtypes_and_devices(method):
    likelihood = WrappedGaussianLikelihood(SE3(), batch_shape=(2, 1)).float()
    mean, poses = torch.randn(3, 5, 6).float().requires_grad_(), SE3().exp(torch.randn(6, 6)).float()
    poses[2, 0] = math.nan
    q = latent(mean, random_covariance(6, 0.3).float())
    with torch.device("meta"):
        scores = getattr(likelihood, method)(poses[1:], q, base=poses[:-1], dt=0.1)
        assert likelihood(mean, base=poses[0]).sample().shape == (2, 3, 5, 7)
    assert scores.shape == (2, 3, 5) and scores.dtype == torch.float32
    assert (scores == 0).all(0).all(0).tolist() == [False, True, True, False, False]
    assert all(g.isfinite().all() for g in torch.autograd.grad(scores.sum(), [mean, likelihood.raw_noise]))


def test_bad_arguments_are_named():
    score, y = WrappedGaussianLikelihood(SO3()).expected_log_prob, SO3().identity(5)
    q = latent(torch.zeros(5, 3), torch.eye(3))
    with pytest.raises(TypeError, match="got steps="):
        score(y, q, steps=0.1)
    for call, message in [
        (lambda: score(y[1:], q), r"observations must have shape \(\.\.\., 5, 4\)"),
        (lambda: score(y, q, base=y[1:]), "base must have shape"),
        (lambda: score(y, q, dt=torch.ones(5, 1)), "dt must be one number"),
        (lambda: score(y, q, dt=-1.0), "dt must not be negative"),
        (lambda: score(y, latent(torch.zeros(5, 4), torch.eye(4))), "must have 3 outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
