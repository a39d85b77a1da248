import mpmath
import pytest
import torch
from torch.testing import assert_close

from gplie.chain import Chain, CoupledSteps, DenseSteps, Sites, recur, sample_deviations
from gplie.statespace import matern

from ..dense import chain_posterior

pytestmark = pytest.mark.usefixtures("schedule")


def leaf(*shape, scale=1.0):
    return (scale * torch.randn(*shape)).requires_grad_()


def square(root):
    return root @ root.mT


def random_sites(length, rows, read, *batch):
    leaves = [
        leaf(*batch, length, rows, read),
        leaf(*batch, length, rows, 1),
        leaf(*batch, 1, rows, rows + 1),
    ]
    holes = torch.zeros(length, 1, 1)
    holes[2::3] = torch.nan
    return leaves, Sites(leaves[0], leaves[1] + holes, square(leaves[2]))


def dense_steps(length, n=3, *batch):
    # The noise has rank n − 1, as that of a kernel on the path does.
    leaves = [leaf(*batch, length, n, n, scale=n**-0.5), leaf(length, n, 1), leaf(length, n, n - 1)]
    return leaves, DenseSteps(leaves[0], leaves[1], square(leaves[2]))


def large_steps(length):
    return dense_steps(length, 35)


def coupled_steps(length, axes=3, order=3):
    leaves = [
        leaf(length, axes, 1),
        leaf(length, axes, order**2, scale=0.5),
        leaf(length, axes, order, order),
    ]
    (carry, mix), noise = 0.5 * torch.randn(2, length, axes, axes), square(leaves[2]).flatten(-2)
    return leaves, CoupledSteps(
        carry, mix, leaves[0], torch.rand(length, axes, 1), noise[-1:], leaves[1], noise
    )


def sde_steps(length):
    leaves = [torch.tensor(0.7, requires_grad=True), (3 * torch.rand(length) ** 3).cumsum(0).requires_grad_()]
    space = matern(2, leaves[0]).scaled(2 * leaves[0]) + matern(1, 3 * leaves[0])
    return leaves, space.steps(leaves[1])


@pytest.mark.parametrize("length", [1, 2, 11])
@pytest.mark.parametrize("make_steps", [dense_steps, large_steps, coupled_steps, sde_steps])
def test_equals_the_dense_twin(make_steps, length):
    (step_leaves, steps), (site_leaves, sites) = make_steps(length), random_sites(length, 2, 3)
    chain, n = Chain(steps, sites), steps.size
    evidence, mean, covariance, residual, inverse = chain_posterior(steps.dense(), sites)
    blocks = covariance.view(length, n, length, n).transpose(1, 2)
    seen = ~sites.value.isnan().any(-2)[:, 0]
    smoothed, (u, precision) = chain.covariances(), chain.residuals()
    pairs = [
        (chain.log_likelihood(), evidence),
        (chain.means().flatten(), mean),
        (smoothed.covariance, blocks.diagonal().permute(2, 0, 1)),
        (smoothed.gain[:-1] @ smoothed.covariance[1:], blocks.diagonal(1).permute(2, 0, 1)),
        (u[seen].flatten(), residual),
        (precision[seen].diagonal(dim1=1, dim2=2).flatten(), inverse.diagonal()),
    ]
    for actual, expected in pairs:
        assert_close(actual, expected, rtol=1e-8, atol=1e-8)
        weights = torch.randn_like(expected)
        both = [
            torch.autograd.grad(
                x, step_leaves + site_leaves, weights, retain_graph=True, materialize_grads=True
            )
            for x in (actual, expected)
        ]
        assert_close(*both, rtol=1e-6, atol=1e-6)


def test_each_term_has_its_own_gradient():
    (leaves, steps), (more, sites) = dense_steps(4), random_sites(4, 2, 3)

    def terms(transition, shift, design, noise_root):
        chain = Chain(
            DenseSteps(transition, shift, steps.noise.detach()),
            Sites(design, sites.value.detach(), square(noise_root)),
        )
        return chain.terms()[:2]

    assert torch.autograd.gradcheck(terms, (leaves[0], leaves[1], more[0], more[2]))


@pytest.mark.parametrize("length", [6, 3000])
def test_batch_axes_broadcast(length):
    (leaves, steps), (_, sites) = dense_steps(length, 3, 2, 1), random_sites(length, 2, 3, 3)
    together = Chain(steps, sites).log_likelihood()
    alone = [
        Chain(
            steps._replace(transition=steps.transition[i, 0]), Sites(*(s[j] for s in sites))
        ).log_likelihood()
        for i in range(2)
        for j in range(3)
    ]
    assert_close(together, torch.stack(alone).view(2, 3))
    expected = torch.autograd.grad(sum(alone), leaves, retain_graph=True)
    assert_close(torch.autograd.grad(together.sum(), leaves), expected)


@torch.no_grad()
def test_samples_have_the_joint_covariance():
    steps, sites = dense_steps(5)[1], random_sites(5, 2, 3)[1]
    expected = chain_posterior(steps, sites)[2]
    draws = sample_deviations(Chain(steps, sites).covariances(), 100_000).flatten(0, 1)
    scale = expected.diagonal().sqrt()
    assert ((draws.cov() - expected) / scale.outer(scale)).abs().max() < 0.02


def test_recurrence_equals_a_loop():
    transition, shift = torch.randn(7, 2, 2), torch.randn(7, 2, 3)
    state = torch.zeros(2, 3)
    for k, actual in enumerate(recur(transition, shift)):
        state = transition[k] @ state + shift[k]
        assert_close(actual, state)


@pytest.mark.parametrize("noise", [1e-2, 1e-10])
def test_covariances_keep_their_digits_through_gaps_and_repeats(noise):
    times = torch.tensor([0, 1e-9, 0.01, 0.02, 0.02, 300, 600, 600.01, 600.02, 900.0])
    values = torch.zeros(10, 1, 1).index_fill(0, torch.tensor([5, 9]), torch.nan)
    steps = matern(2, torch.tensor(3.0)).integrated(1.0).steps(times)
    actual = Chain(steps, Sites(None, values, torch.full((1, 1, 1), noise))).covariances().covariance
    with mpmath.workdps(80):
        transitions, _, noises = ([mpmath.matrix(m.tolist()) for m in part] for part in steps.dense())
        covariance, predicted, filtered = mpmath.zeros(3), [], []
        for transition, spread, value in zip(transitions, noises, values, strict=True):
            covariance = transition * covariance * transition.T + spread
            predicted.append(covariance)
            if not value.isnan():
                covariance = covariance - covariance[:, 0] * covariance[0, :] / (covariance[0, 0] + noise)
            filtered.append(covariance)
        for k in reversed(range(9)):
            gain = filtered[k] * transitions[k + 1].T * predicted[k + 1] ** -1
            covariance = filtered[k] + gain * (covariance - predicted[k + 1]) * gain.T
            expected = torch.tensor([float(covariance[i, i]) for i in range(3)])
            assert_close(actual[k].diagonal(), expected, rtol=1e-6, atol=0)
