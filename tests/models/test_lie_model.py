"""The model on curved groups: gradients, calibration, forecasts and gaps."""

import math

import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.kernels import BrownianKernel, IntegratedKernel, ScaleKernel
from gplie.testing import check_gradients

from ..paths import (
    GROUPS,
    evidence,
    lie_gp,
    matern,
    nees,
    observe,
    simulate,
    travelling,
)

pytestmark = pytest.mark.usefixtures("schedule")
every_group = pytest.mark.parametrize("group", GROUPS, ids=repr)
SO3, SE3 = gplie.SO3(), gplie.SE3()


def noisy_path(group, length=40, kernel=None, batch=()):
    times = (0.2 * torch.rand(length)).cumsum(0)
    return times, observe(group, simulate(group, kernel or travelling(), times, batch)[0], 0.03)


@every_group
def test_gradients_match_finite_differences(group):
    times, poses = noisy_path(group)
    poses[15:22] = torch.nan
    kernel = travelling(lengthscale=0.6, variance=2.0, batch=(group.dim,))
    model = lie_gp(group, times, poses, kernel, 2e-3, mean_velocity=True)
    check_gradients(model, 0.001)


@every_group
def test_error_bars_are_calibrated(group):
    times = torch.arange(140) * 0.025
    truth, velocity = simulate(group, travelling(), times, (300,))
    index = torch.arange(140)
    seen = (index % 4 == 0) & (index >= 16) & (index < 120) & ((index < 50) | (index > 75))
    posterior = lie_gp(group, times[seen], observe(group, truth[:, seen], 0.02), noise=0.02**2).predict(times)
    scores = nees(group.difference(posterior.mean, truth), posterior.covariance)
    regions = {
        "seen": seen,
        "between": seen.roll(2),
        "gap": (index > 50) & (index < 75),
        "ends": (index < 16) | (index > 120),
    }
    for name, region in regions.items():
        assert scores[:, region].mean() == pytest.approx(
            1, abs=0.1 if name in ("seen", "between") else 0.2
        ), name
    assert scores.mean() == pytest.approx(1, abs=0.1)
    assert nees(velocity - posterior.velocity, posterior.velocity_covariance).mean() == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("prior_group", [SE3, SE3.decoupled], ids=["coupled", "decoupled"])
def test_samples_agree_with_the_marginals_and_relative_motions(prior_group):
    times, poses = noisy_path(SE3, 20)
    model = lie_gp(SE3, times, poses, noise=1e-3, prior_group=prior_group)
    t = torch.tensor([-0.5, -0.3, 0.51, 0.52, 1.2, times[-1] + 0.2, times[-1] + 0.7])
    posterior = model.predict(t)
    draws = posterior.rsample(torch.Size([4000]))
    assert_close(
        nees(SE3.difference(posterior.mean, draws), posterior.covariance).mean(0),
        torch.ones(7),
        atol=0.06,
        rtol=0,
    )
    start, end = torch.combinations(torch.arange(7)).T
    start, end = start[(start > 1) | (end < 5)], end[(start > 1) | (end < 5)]
    for a, b in ((start, end), (end, start)):
        relative = model.relative(t[a], t[b])
        errors = SE3.difference(relative.loc, SE3.between(draws[:, a], draws[:, b]))
        assert_close(nees(errors, relative.covariance).mean(0), torch.ones(17), atol=0.15, rtol=0)


@pytest.mark.parametrize("kernel", [travelling, matern, lambda: ScaleKernel(BrownianKernel())])
@pytest.mark.parametrize("prior_group", [SE3, SE3.decoupled], ids=["coupled", "decoupled"])
def test_velocity_is_the_derivative_of_the_mean(kernel, prior_group):
    times, poses = noisy_path(SE3, 20)
    times[10:] += 60
    model = lie_gp(SE3, times, poses, kernel(), 1e-3, prior_group=prior_group)
    t = torch.tensor([-1.234, 0.4321, 3.21, 22.22, 44.44, 61.5, 70.01])
    slope = SE3.difference(model.predict(t - 1e-6).mean, model.predict(t + 1e-6).mean) / 2e-6
    assert_close(model.predict(t).velocity, slope, atol=1e-5, rtol=1e-5)


def test_an_answer_does_not_depend_on_the_other_queries():
    times, poses = noisy_path(SE3, 20)
    times[10:] += 60
    model = lie_gp(SE3, times, poses)
    t = torch.tensor([65.0, times[3], -2.0, 0.7, 30.0, 5.0, 58.0, 90.0])
    together = model.predict(t)
    for i in range(len(t)):
        alone = model.predict(t[i : i + 1])
        for name in ("mean", "covariance", "velocity", "velocity_covariance"):
            assert_close(getattr(alone, name)[0], getattr(together, name)[i], atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize(
    ("group", "kernel", "horizons"),
    [
        (SO3, lambda: matern(1.5, 1.0, 0.09), [10, 100]),
        (SE3, travelling, [1, 3, 30]),
        (gplie.SE2(), travelling, [3, 30]),
    ],
)
def test_far_forecasts_have_the_spread_of_the_full_model(group, kernel, horizons):
    times = torch.arange(10 * horizons[-1] + 11) * 0.1
    truth = simulate(group, kernel(), times, (400,))[0]
    at = 10 + 10 * torch.tensor(horizons)
    model = lie_gp(group, times[:11], observe(group, truth[0, :11], 0.01), kernel())
    posterior = model.predict(times[at])
    draws = posterior.rsample(torch.Size([1000]))
    assert_close(
        nees(group.difference(posterior.mean, draws), posterior.covariance).mean(0),
        torch.ones(len(at)),
        atol=0.15,
        rtol=0,
    )
    spread = group.difference(truth[:, 10], truth[:, -1]).square().mean()
    assert posterior.covariance[-1].diagonal().mean() == pytest.approx(spread.item(), rel=0.3)


def test_a_forecast_far_beyond_the_fine_knots_forgets_the_rotation():
    times, poses = noisy_path(SO3, 10, matern(1.5, 1.0, 0.01))
    covariance = lie_gp(SO3, times, poses, matern(1.5, 1.0, 0.01)).predict(torch.tensor([1e7])).covariance[0]
    assert_close(covariance, (math.pi**2 / 3 + 2) / 3 * torch.eye(3), atol=0.25, rtol=0)


@pytest.mark.parametrize("group", [gplie.Circle(), gplie.S3(), SO3, gplie.SE2(), SE3], ids=repr)
def test_a_fast_spin_winds_through_a_gap(group):
    times = torch.arange(200) * 0.025
    twist = torch.ones(group.dim) * 8 / math.sqrt(sum(group.angular))
    truth = group.exp(times[:, None] * twist)
    poses = observe(group, truth, 0.01)
    poses[60:140] = torch.nan
    kernel = IntegratedKernel(ScaleKernel(BrownianKernel()))
    kernel.base_kernel.outputscale = 0.01
    posterior = lie_gp(group, times, poses, kernel).predict(times)
    assert group.difference(posterior.mean, truth).abs().max() < 0.15
    assert (posterior.velocity - twist).abs().max() < 0.3


@pytest.mark.parametrize("gap", [3.0, 8.0, 30.0, 1e5])
def test_long_gaps(gap):
    first, second = noisy_path(SE3, batch=(12,)), noisy_path(SE3, batch=(12,))
    if gap < 100:
        fine = torch.arange(0, gap + 6, 0.1)
        truth = simulate(SE3, travelling(), fine, (12,))[0]
        seen = (fine < 3) | (fine > gap + 3)
        posterior = lie_gp(SE3, fine[seen], observe(SE3, truth[:, seen], 0.03), noise=9e-4).predict(fine)
        scores = nees(SE3.difference(posterior.mean, truth), posterior.covariance)
        assert scores[:, seen].mean() == pytest.approx(1, abs=0.15)
        assert 0.3 < scores[:, ~seen].mean() < 2
        assert SE3.difference(posterior.mean[:, :-1], posterior.mean[:, 1:]).abs().max() < 1
    else:
        model = lie_gp(
            SE3, torch.cat([first[0], second[0] + gap]), torch.cat([first[1], second[1]], 1), noise=9e-4
        )
        apart = sum(evidence(lie_gp(SE3, *half, noise=9e-4)) for half in (first, second))
        assert_close(evidence(model), apart)


def test_a_split_gap_keeps_the_bridge_of_plain_vectors():
    group = gplie.Product(SO3, gplie.Euclidean(1))
    times, poses = noisy_path(group, 20)
    times[10:] += 60
    t = torch.tensor([5.0, 30.0, 59.0])
    both, alone = (
        lie_gp(group, times, poses).predict(t),
        lie_gp(gplie.Euclidean(1), times, poses[:, 4:]).predict(t),
    )
    assert_close(both.mean[:, 4:], alone.mean)
    assert_close(both.covariance[:, 3:, 3:], alone.covariance)


def test_the_decoupled_prior_fits_translation_and_rotation_apart():
    times, poses = noisy_path(SE3)
    # With exact rotations, the noise of a position does not depend on the frame that it is seen from.
    model = lie_gp(SE3, times, poses, noise=torch.tensor([1e-3] * 3 + [1e-12] * 3), prior_group=SE3.decoupled)
    parts = (
        lie_gp(gplie.Euclidean(3), times, poses[:, :3], noise=1e-3),
        lie_gp(SO3, times, poses[:, 3:], noise=1e-12),
    )
    assert_close(evidence(model), sum(map(evidence, parts)), atol=1e-4, rtol=0)
    posterior, position = model.predict(times + 0.03), parts[0].predict(times + 0.03)
    assert_close(posterior.mean[:, :3], position.mean, atol=1e-6, rtol=0)
    assert_close(
        SO3.act(posterior.mean[:, 3:], posterior.velocity[:, :3]), position.velocity, atol=1e-5, rtol=0
    )


def test_the_posterior_is_differentiable_in_eval_mode():
    times, poses = noisy_path(SO3)
    model = lie_gp(SO3, times, poses, noise=1e-3).eval()
    t = torch.tensor([0.33, 1.7, 4.9], requires_grad=True)

    def score():
        posterior = model(t)
        return posterior.mean[:, :3].sum() + posterior.stddev.sum() + posterior.velocity.sum()

    leaves = [t, *model.parameters()]
    for leaf, gradient in zip(leaves, torch.autograd.grad(score(), leaves), strict=True):
        leaf.data += 1e-4
        above = score()
        leaf.data -= 2e-4
        slope = (above - score()) / 2e-4
        leaf.data += 1e-4
        assert gradient.sum().item() == pytest.approx(slope.item(), rel=0.02)


def test_an_ordinary_training_loop_learns_the_noise():
    times, poses = noisy_path(SE3, 300)
    likelihood = gplie.likelihoods.WrappedGaussianLikelihood(SE3)
    model = gplie.models.LieGP(
        times, poses, likelihood, IntegratedKernel(ScaleKernel(gplie.kernels.MaternKernel(0.5)))
    )
    mll, optimiser = (
        gplie.mlls.LieMarginalLogLikelihood(likelihood, model),
        torch.optim.Adam(model.parameters(), lr=0.2),
    )
    for _ in range(50):
        optimiser.zero_grad()
        (-mll(model(times), poses)).backward()
        optimiser.step()
    assert_close(likelihood.noise.sqrt(), torch.full((6,), 0.03), rtol=0.25, atol=0)


def test_a_fast_vehicle_can_swerve_in_a_gap():
    group, times, speed = gplie.SE2(), torch.arange(60) * 0.1, torch.tensor([10.0, 0, 0])
    kernel = travelling(0.5, 2.0, torch.tensor([1.0, 1e-4, 0.01]), (3,))
    truth = simulate(group, kernel, times, (100,), speed)[0]
    seen, deviation = (times < 2) | (times > 4), torch.tensor([0.01, 0.01, 0.001])
    poses = observe(group, truth[:, seen], deviation)
    posterior = lie_gp(group, times[seen], poses, kernel, deviation**2, mean_velocity=speed).predict(
        times[~seen]
    )
    scores = nees(group.difference(posterior.mean, truth[:, ~seen]), posterior.covariance)
    assert scores.mean() == pytest.approx(1, abs=0.2)
