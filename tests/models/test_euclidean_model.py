"""On Rⁿ the Lie model is an ordinary GP with a flat offset, which can be solved densely."""

import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.kernels import BrownianKernel, IntegratedKernel, ScaleKernel

from ..dense import flat_offset_gp
from ..paths import lie_gp, matern

pytestmark = pytest.mark.usefixtures("schedule")
GROUP = gplie.Euclidean(2)


def matern32(kernel, t):
    tau = 3**0.5 * (t[:, None] - t).abs() / kernel.base_kernel.lengthscale
    return kernel.outputscale[..., None, None] * (1 + tau) * (-tau).exp()


def brownian(kernel, t):
    return kernel.outputscale * (t[:, None].abs() + t.abs() - (t[:, None] - t).abs()) / 2


def integrated_matern12(kernel, t):
    scale, variance = kernel.base_kernel.base_kernel.lengthscale, kernel.base_kernel.outputscale

    def variogram(lag):
        return 2 * variance * scale**2 * (lag.abs() / scale + (-lag.abs() / scale).expm1())

    return (variogram(t[:, None]) + variogram(t) - variogram(t[:, None] - t)) / 2


def integrated_brownian(kernel, t):
    """Two-sided about t = 0, the first observation, where the velocity has variance 2."""
    early, late = torch.minimum(t[:, None].abs(), t.abs()), torch.maximum(t[:, None].abs(), t.abs())
    shape = early**2 * (3 * late - early) / 6 * (t[:, None] * t > 0) + 2 * t[:, None] * t
    return kernel.base_kernel.outputscale * shape


CASES = {
    "path": (
        lambda: matern(1.5, torch.tensor([0.7, 2.0]).view(2, 1, 1), torch.tensor([1.3, 0.4]), (2,)),
        matern32,
    ),
    "brownian": (lambda: ScaleKernel(BrownianKernel()), brownian),
    "velocity": (lambda: IntegratedKernel(matern(0.5, 0.8, 2.0)), integrated_matern12),
    "acceleration": (
        lambda: IntegratedKernel(ScaleKernel(BrownianKernel(initial_variance=2.0))),
        integrated_brownian,
    ),
    "sum": (
        lambda: matern(1.5, 0.3, 0.1) + IntegratedKernel(matern(0.5, 2.0, 1.0)),
        lambda kernel, t: matern32(kernel.kernels[0], t) + integrated_matern12(kernel.kernels[1], t),
    ),
}
TIMES = torch.tensor([0.0, 1.1, 0.3, 0.35, 1.1, 2.0, 2.4, 9.0, 9.5, 5.0], dtype=torch.float64)
QUERIES = torch.tensor([0.31, -0.4, 1.1, 4.0, 6.0, 30.0, 9.5, 0.0, -7.0, 9.51, 0.34], dtype=torch.float64)


@pytest.fixture(params=CASES)
def twins(request):
    """A model, and the dense evidence, mean (M, 2) and covariance (2, M, M) as a function of the times."""
    make_kernel, covariance = CASES[request.param]
    values = torch.randn(10, 2)
    values[-1, 1] = torch.nan
    model = lie_gp(GROUP, TIMES, values, make_kernel(), torch.tensor([0.01, 0.2]), mean_velocity=True)
    model.mean_velocity.data = torch.tensor([0.3, -0.1])

    def dense(queries):
        t = torch.cat([TIMES[:9], queries])
        prior = covariance(model.covar_module, t).expand(2, -1, -1)
        trend = t[:, None] * model.mean_velocity
        axes = [
            flat_offset_gp(prior[i], 9, values[:9, i] - trend[:9, i], model.likelihood.noise[i])
            for i in (0, 1)
        ]
        evidence, mean, joint = (torch.stack(part) for part in zip(*axes, strict=True))
        return evidence.sum(), (mean.T + trend)[9:], joint[:, 9:, 9:]

    return model, values, dense


def assert_same_with_gradients(model, actual, expected, tolerance=1e-8):
    assert_close(actual, expected, rtol=1e-8, atol=1e-8)
    weights, parameters = torch.randn_like(actual), list(model.parameters())
    both = [
        torch.autograd.grad(x, parameters, weights, retain_graph=True, materialize_grads=True)
        for x in (actual, expected)
    ]
    assert_close(*both, rtol=tolerance, atol=tolerance)


def test_evidence(twins):
    model, values, dense = twins
    mll = gplie.mlls.LieMarginalLogLikelihood(model.likelihood, model)
    assert_same_with_gradients(model, 9 * mll(model(TIMES), values), dense(QUERIES)[0])


def test_posterior(twins):
    model, _, dense = twins
    posterior, (_, mean, joint) = model.eval()(QUERIES), dense(QUERIES)
    assert_same_with_gradients(model, posterior.mean, mean, 1e-6)
    assert_same_with_gradients(
        model, posterior.covariance, joint.diagonal(dim1=1, dim2=2).T.diag_embed(), 1e-6
    )
    expected = (
        torch.distributions.Normal(mean, joint.diagonal(dim1=1, dim2=2).T.sqrt()).log_prob(mean + 0.1).sum(-1)
    )
    assert_close(posterior.marginal_log_prob(mean + 0.1), expected)
    noisy = model.predict(QUERIES, observation_noise=True).covariance
    assert_close(noisy, posterior.covariance + model.likelihood.noise.diag())


@torch.no_grad()
def test_velocity(twins):
    model, _, dense = twins
    t, step = torch.tensor([0.32, -0.4, 4.0, 12.0]), 1e-3
    _, mean, joint = dense(torch.cat([t - step / 2, t + step / 2]))
    slope = torch.cat([-torch.eye(4), torch.eye(4)], 1) / step
    posterior = model.predict(t)
    assert_close(posterior.velocity, slope @ mean, rtol=1e-4, atol=1e-5)
    variance = posterior.velocity_covariance.diagonal(dim1=1, dim2=2)
    if isinstance(getattr(model.covar_module, "base_kernel", None), BrownianKernel):
        assert variance.isposinf().all()
    else:
        assert_close(variance, (slope @ joint @ slope.T).diagonal(dim1=1, dim2=2).T, rtol=1e-2, atol=0)


@torch.no_grad()
def test_relative_motion_between_every_pair(twins):
    model, _, dense = twins
    _, mean, joint = dense(QUERIES)
    start, end = torch.cartesian_prod(*[torch.arange(len(QUERIES))] * 2).T
    relative = model.relative(QUERIES[start], QUERIES[end])
    variance = joint[:, start, start] + joint[:, end, end] - 2 * joint[:, start, end]
    assert_close(relative.loc, mean[end] - mean[start], rtol=1e-8, atol=1e-8)
    assert_close(relative.covariance, variance.T.diag_embed(), rtol=1e-8, atol=1e-8)


@torch.no_grad()
def test_samples_are_joint(twins):
    model, _, dense = twins
    _, mean, joint = dense(QUERIES)
    draws = model.predict(QUERIES).rsample(torch.Size([40_000])) - mean
    # Differences of neighbouring times show errors that the marginals hide.
    contrasts = torch.cat([torch.eye(len(QUERIES)), torch.eye(len(QUERIES))[QUERIES.argsort()].diff(dim=0)])
    for axis in (0, 1):
        expected, values = contrasts @ joint[axis] @ contrasts.T, draws[..., axis] @ contrasts.T
        scale = expected.diagonal().sqrt()
        assert ((values.T @ values / len(values) - expected) / scale.outer(scale)).abs().max() < 0.03


def test_an_intensity_scales_the_noise_of_each_step():
    times, values = torch.tensor([0.0, 1.0, 3.0, 4.0]), torch.randn(4, 1)
    model = lie_gp(gplie.Euclidean(1), times, values, BrownianKernel(), 0.1)
    model.intensity = gplie.models.Intensity(
        torch.tensor([0.5, 2.0, 3.5]), torch.tensor([[2.0], [0.5], [3.0]]).log()
    )
    # Brownian motion with a varying rate is Brownian motion on a warped clock.
    warped = lie_gp(gplie.Euclidean(1), torch.tensor([0.0, 2.0, 3.0, 6.0]), values, BrownianKernel(), 0.1)
    assert_close(model.log_evidence()[0], warped.log_evidence()[0])
    ours, theirs = model.predict([-1.0, 0.5, 2.0, 5.0]), warped.predict([-2.0, 1.0, 2.5, 9.0])
    assert_close((ours.mean, ours.covariance), (theirs.mean, theirs.covariance))
