"""`MarkovGP` against a dense variational GP that an optimiser takes to its optimum."""

import copy

import gpytorch
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch.testing import assert_close

from gplie import kernels, settings
from gplie.mlls import MarkovELBO
from gplie.models import MarkovGP

from .guard import stays_linear
from .models import GP, matern, objective

pytestmark = pytest.mark.filterwarnings("error::linear_operator.utils.warnings.NumericalWarning")


class Counts(likelihoods.Likelihood):
    """A user's own, which leaves its expectation to random samples."""

    def forward(self, f):
        return torch.distributions.Poisson(f.exp())


class Logistic(likelihoods._OneDimensionalLikelihood):
    def forward(self, f):
        return torch.distributions.Bernoulli(logits=f)


def narrow(likelihood):
    likelihood.noise = 0.05
    return likelihood


def with_outliers(f):
    noise = 0.2 * torch.randn_like(f)
    noise[::9] += 1.2
    return f + noise


CASES = {
    "bernoulli": (likelihoods.BernoulliLikelihood, lambda f: (f + torch.randn_like(f) > 0).double()),
    "logistic": (Logistic, lambda f: f.sigmoid().bernoulli()),
    "student": (lambda: narrow(likelihoods.StudentTLikelihood()), with_outliers),
    "laplace": (lambda: narrow(likelihoods.LaplaceLikelihood()), with_outliers),
    "beta": (likelihoods.BetaLikelihood, lambda f: (f + 0.5 * torch.randn_like(f)).sigmoid()),
    "counts": (Counts, lambda f: torch.poisson((f + 2).exp())),
}


def build(name, length, *batch, span=40):
    x = span * torch.rand(length)
    mean = gpytorch.means.ConstantMean()
    return MarkovGP(x, CASES[name][1](x.sin().expand(*batch, -1)), CASES[name][0](), matern(kernels), mean)


def bound(model):
    return MarkovELBO(model.likelihood, model.train())(model(*model.train_inputs), model.train_targets)


def dense_optimum(model, queries):
    """The bound for each target, and the posterior's mean and covariance at the queries."""
    (x,), y, likelihood = model.train_inputs, model.train_targets, model.likelihood
    expect = likelihood.expected_log_prob
    if isinstance(likelihood, Counts):

        def expect(y, q):
            return y * q.mean - (q.mean + q.variance / 2).exp() - (y + 1).lgamma()

    def evaluate(mean, factor):
        """q is N(mean, L Lᵀ), and the prior's covariance is R Rᵀ."""
        prior = model.forward(x)
        root = torch.linalg.cholesky(prior.covariance_matrix)
        laws = (
            torch.distributions.MultivariateNormal(m, scale_tril=r)
            for m, r in ((mean, factor), (prior.mean, root))
        )
        marginals = MultivariateNormal(mean, DiagLinearOperator(factor.square().sum(1)))
        return (expect(y, marginals).sum() - torch.distributions.kl_divergence(*laws)) / len(y)

    with torch.no_grad():
        joint = model.forward(torch.cat([x, queries[:, None]]))
        whole, n = joint.covariance_matrix, len(y)
        root = torch.linalg.cholesky(whole[:n, :n])
    white, spread = torch.zeros(n, requires_grad=True), torch.zeros(n, n, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [white, spread],
        max_iter=600,
        history_size=30,
        tolerance_grad=1e-9,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def posterior():
        return joint.mean[:n] + root @ white, spread.tril(-1) + spread.diagonal().exp().diag()

    def closure():
        (mean, inner), _ = posterior(), optimiser.zero_grad()
        marginals = MultivariateNormal(mean, DiagLinearOperator((root @ inner).square().sum(1)))
        loss = (inner.square().sum() + white @ white) / 2 - spread.trace() - expect(y, marginals).sum()
        loss.backward(inputs=[white, spread])
        return loss

    optimiser.step(closure)
    mean, inner = (part.detach() for part in posterior())
    reach = torch.linalg.solve_triangular(root, whole[:n, n:], upper=False).T
    covariance = whole[n:, n:] + reach @ (inner @ inner.T - torch.eye(n)) @ reach.T
    return evaluate(mean, root @ inner), joint.mean[n:] + reach @ white.detach(), covariance


# GPyTorch's log Φ is an approximation whose gradient is not its own, and by quadrature a Laplace has kinks. Both stop
# the dense optimiser short.
@pytest.mark.parametrize(
    "name, length, tolerance",
    [
        ("logistic", 200, 1e-6),
        ("student", 200, 1e-6),
        ("beta", 60, 1e-6),
        ("counts", 60, 1e-6),
        ("bernoulli", 200, 1e-3),
        ("laplace", 60, 1e-2),
    ],
)
def test_equals_the_dense_optimum(name, length, tolerance):
    model, queries = build(name, length), torch.linspace(-1, 41, 9)
    expected, mean, covariance = dense_optimum(model, queries)
    assert_close(bound(model), expected, rtol=0, atol=max(tolerance**2, 1e-7) * 10)
    posterior = model.eval()(queries)
    assert_close((posterior.mean, posterior.covariance_matrix), (mean, covariance), rtol=0, atol=tolerance)
    assert_close(posterior.variance, covariance.diagonal(), rtol=0, atol=tolerance)
    slopes = (torch.autograd.grad(value, list(model.parameters())) for value in (bound(model), expected))
    assert_close(*slopes, rtol=0, atol=tolerance)
    if name == "student":
        assert (model._sites.precision < 0).any()


def test_a_site_may_make_the_filter_improper(schedule):
    """The first target is an outlier, and only later ones show it."""
    x = torch.linspace(0, 0.3, 12)
    model = MarkovGP(
        x, torch.cat([torch.tensor([1.2]), 0.05 * torch.randn(11)]), CASES["student"][0](), matern(kernels)
    )
    _, mean, covariance = dense_optimum(model, x + 0.03)
    posterior = model.eval()(x + 0.03)
    assert model._sites.precision[0] * model.covar_module.outputscale < -1
    assert_close((posterior.mean, posterior.covariance_matrix), (mean, covariance), rtol=0, atol=1e-6)


def test_gaussian_noise_gives_the_exact_gp_with_tasks_and_missing_targets():
    x = torch.stack([6 * torch.rand(30), torch.randint(2, (30,))], 1)
    y = x.sum(1).sin().where(torch.rand(30) < 0.8, torch.nan)
    exact = GP(x, y, matern(kernels, active_dims=[0]) * kernels.IndexKernel(2, active_dims=[1]))
    model = MarkovGP(x, y, exact.likelihood, exact.covar_module, exact.mean_module)
    with settings.schedule("scan"):
        values = bound(model), objective(exact)
        assert_close(*values)
        assert_close(*(torch.autograd.grad(value, list(exact.parameters())) for value in values))
        ours, expected = (each.eval()(x[:5] + torch.tensor([0.1, 0.0])) for each in (model, exact))
        assert_close((ours.mean, ours.variance), (expected.mean, expected.variance))


def test_a_batch_is_its_members():
    model, queries = build("student", 40, 2), torch.linspace(0, 40, 5)
    members = [
        MarkovGP(*model.train_inputs, y, model.likelihood, model.covar_module) for y in model.train_targets
    ]
    assert_close(bound(model), torch.stack([bound(member) for member in members]), rtol=0, atol=1e-6)
    assert_close(
        model.eval()(queries).mean, torch.stack([m.eval()(queries).mean for m in members]), rtol=0, atol=1e-6
    )


def test_an_ordinary_loop_learns_in_linear_time_and_nothing_goes_stale():
    model, queries = build("bernoulli", 3000, span=300).float(), torch.linspace(0, 300, 2000).float()
    optimiser, before = torch.optim.Adam(model.parameters(), lr=0.2), bound(model)
    with stays_linear(5000):
        for _ in range(15):
            optimiser.zero_grad()
            (-bound(model)).backward()
            optimiser.step()
        posterior = model.eval()(queries)
        assert posterior.rsample().dtype == torch.float32
    errors = (posterior.mean - queries.sin()) / posterior.stddev
    assert bound(model) > before and 0.6 < errors.square().mean() < 1.3
    model.covar_module.base_kernel.lengthscale = 5.0
    fresh = copy.deepcopy(model.eval())
    fresh.set_train_data(*model.train_inputs, model.train_targets)
    with torch.inference_mode():
        assert_close(model(queries).mean, fresh(queries).mean, rtol=0, atol=1e-4)
    bound(model).backward()


def test_whole_numbers_serve_as_times_and_targets():
    x, y = torch.arange(30), torch.rand(30) < 0.5
    whole, real = (
        MarkovGP(*data, Logistic(), matern(kernels)) for data in ((x, y), (x.double(), y.double()))
    )
    assert_close(bound(whole), bound(real))


def test_refusals_name_the_cause():
    model = build("counts", 10)
    (x,), y = model.train_inputs, model.train_targets
    with pytest.raises(TypeError, match="one function value"):
        MarkovGP(x, y, likelihoods.MultitaskGaussianLikelihood(2), matern(kernels))
    with pytest.raises(ValueError, match=r"shape \(..., 10\)"):
        MarkovGP(x, y[:4], Counts(), matern(kernels))
    with pytest.raises(ValueError, match="RQKernel"):
        MarkovGP(x, y, Counts(), gpytorch.kernels.RQKernel())
    with pytest.raises(RuntimeError, match="eval"):
        model(x[:4])
    with pytest.raises(RuntimeError, match="gplie differentiates"):
        slope = torch.autograd.grad(bound(model), model.mean_module.raw_constant, create_graph=True)[0]
        slope.backward()
