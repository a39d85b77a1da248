"""Every sensor on simulated data: its density, its error bars and its gradients."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import gplie
from gplie import likelihoods as lk
from gplie.kernels import BrownianKernel
from gplie.testing import check_gradients

from ..paths import evidence, lie_gp, nees, observe, simulate, travelling

SO3, SE2, SE3, CIRCLE = gplie.SO3(), gplie.SE2(), gplie.SE3(), gplie.Circle()


class Tuning(torch.nn.Module):
    def __init__(self, channels=12):
        super().__init__()
        self.preferred = torch.nn.Parameter(torch.linspace(0, math.tau, channels + 1)[:-1])
        self.sharpness = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, angle):
        return 2 + 60 * (self.sharpness * ((angle - self.preferred).cos() - 1)).exp()


def with_noise(likelihood, noise):
    likelihood.noise = noise
    return likelihood


def known(poses, velocities):
    root = 0.02 * torch.randn(*poses.shape[:-1], 6, 8)
    noisy = SE3.retract(poses, (root @ torch.randn(*poses.shape[:-1], 8, 1))[..., 0])
    return lk.KnownCovarianceLikelihood(SE3, root @ root.mT), noisy


def student(poses, velocities):
    stretch = (4 / torch.distributions.Chi2(4.0).sample((*poses.shape[:-1], 1))).sqrt()
    return with_noise(lk.StudentTLikelihood(SO3), 0.05**2), observe(SO3, poses, 0.05 * stretch)


def von_mises(poses, velocities):
    likelihood = lk.VonMisesLikelihood(CIRCLE)
    likelihood.concentration = 4.0
    return likelihood, torch.distributions.VonMises(poses, 4.0).sample()


def point(fixed_in):
    def sensor(poses, velocities):
        where = torch.nn.Parameter(torch.tensor([0.5, -1.0, 0.3]))
        seen = SE3.act(poses if fixed_in == "body" else SE3.inverse(poses), where.detach())
        return with_noise(lk.PointLikelihood(SE3, where, fixed_in), 0.02**2), seen + 0.02 * torch.randn_like(
            seen
        )

    return sensor


def gravity(poses, velocities):
    seen = SO3.act(SO3.inverse(observe(SO3, poses[..., 3:], 0.03)), torch.tensor([0, 0, 9.81]))
    return with_noise(lk.DirectionLikelihood(SE3, [0, 0, 1]), 0.03**2), seen


def gyroscope(poses, velocities):
    bias = torch.nn.Parameter(torch.tensor([0.1, 0.0, -0.2]))
    seen = velocities[..., -3:] + bias.detach()
    return with_noise(lk.GyroscopeLikelihood(SE3, bias), 0.05**2), seen + 0.05 * torch.randn_like(seen)


def odometry(poses, velocities):
    seen = velocities[..., [0, 2]]
    return with_noise(lk.VelocityLikelihood(SE2, (0, 2)), 0.05**2), seen + 0.05 * torch.randn_like(seen)


def spikes(poses, velocities):
    tuning = Tuning()
    return lk.PoissonLikelihood(CIRCLE, tuning, 0.02), torch.poisson(0.02 * tuning(poses).detach())


# Each sensor with its group, and whether slow poses are needed beside it.
SENSORS = {
    "known": (SE3, known, False),
    "student": (SO3, student, False),
    "von mises": (CIRCLE, von_mises, False),
    "antenna": (SE3, point("body"), True),
    "landmark": (SE3, point("world"), True),
    "gravity": (SE3, gravity, True),
    "gyroscope": (SE3, gyroscope, True),
    "odometry": (SE2, odometry, True),
    "spikes": (CIRCLE, spikes, False),
}
every_sensor = pytest.mark.parametrize("name", SENSORS)


def scenario(name, length, batch=(), **options):
    group, sensor, needs_poses = SENSORS[name]
    times = torch.arange(length) * 0.02
    truth, velocities = simulate(group, travelling(1.5), times, batch)
    likelihood, readings = sensor(truth, velocities)
    if needs_poses:
        model = lie_gp(
            group, times[5::20], observe(group, truth[..., 5::20, :], 0.03), travelling(1.5), 9e-4, **options
        )
        model.add_sensor(times, readings, likelihood)
    else:
        guess = observe(group, truth, 0.3) if name == "spikes" else None
        model = gplie.models.LieGP(times, readings, likelihood, travelling(1.5), initial_path=guess)
    return model, times, truth


@every_sensor
def test_error_bars_are_calibrated(name):
    model, times, truth = scenario(name, 400, (40,))
    posterior = model.predict(times)
    assert nees(model.group.difference(posterior.mean, truth), posterior.covariance).mean() == pytest.approx(
        1, abs=0.12
    )


@every_sensor
def test_gradients_match_finite_differences(name, schedule):
    check_gradients(scenario(name, 80)[0], 0.02)


def test_a_gyroscope_under_the_decoupled_prior():
    times = torch.arange(400) * 0.02
    truth, velocities = simulate(SE3.decoupled, travelling(1.5), times, (20,))
    body = (SE3.from_decoupled(truth) @ velocities.unsqueeze(-1)).squeeze(-1)
    model = lie_gp(
        SE3, times[::40], observe(SE3, truth[:, ::40], 0.03), travelling(1.5), 9e-4, prior_group=SE3.decoupled
    )
    model.add_sensor(
        times, body + 0.05 * torch.randn_like(body), with_noise(lk.VelocityLikelihood(SE3), 0.05**2)
    )
    posterior = model.predict(times)
    assert nees(SE3.difference(posterior.mean, truth), posterior.covariance).mean() == pytest.approx(
        1, abs=0.15
    )
    assert nees(body - posterior.velocity, posterior.velocity_covariance).mean() == pytest.approx(1, abs=0.1)


def test_positions_alone_give_a_vehicle_its_heading():
    times = torch.arange(300) * 0.1
    kernel = travelling(1.5, 3.0, torch.tensor([1.0, 1e-6, 0.05]), (3,))
    truth = simulate(SE2, kernel, times, mean_velocity=torch.tensor([8.0, 0, 0]))[0]
    fixes = SE2.act(truth, torch.tensor([1.0, 0.5])) + 0.1 * torch.randn(300, 2)
    likelihood = with_noise(lk.PointLikelihood(SE2, [1.0, 0.5]), 0.01)
    model = gplie.models.LieGP(
        times, fixes, likelihood, kernel, [8.0, 0, 0], initial_path=observe(SE2, truth, 0.2)
    )
    assert SE2.difference(model.predict(times).mean, truth)[:, 2].abs().mean() < 0.03


def site_density(likelihood, pose, observed):
    site = likelihood.site(pose, None, observed)
    law = torch.distributions.MultivariateNormal(torch.zeros_like(site.value), site.noise)
    return (law.log_prob(site.value) + site.log_scale).detach()


def test_sites_have_the_densities_of_scipy():
    plane, point = gplie.Euclidean(2), torch.randn(5, 2)
    expected = stats.multivariate_t(shape=0.3 * np.eye(2), df=4).logpdf(point)
    assert_close(
        site_density(with_noise(lk.StudentTLikelihood(plane), 0.3), 0 * point, point), torch.tensor(expected)
    )
    angle = torch.randn(5, 1)
    expected = stats.vonmises(10.0).logpdf(angle[:, 0])
    assert_close(site_density(lk.VonMisesLikelihood(CIRCLE), 0 * angle, angle), torch.tensor(expected))
    counts = torch.randint(4, (5, 12)).double()
    expected = stats.poisson(0.1 * Tuning()(angle).detach()).logpmf(counts).sum(-1)
    assert_close(
        site_density(lk.PoissonLikelihood(CIRCLE, Tuning(), 0.1), angle, counts), torch.tensor(expected)
    )
    for group, size in ((SO3, 3), (SE2, 2)):
        unit, axis = torch.nn.functional.normalize(torch.randn(5, size)), np.eye(size)[0]
        likelihood = with_noise(lk.DirectionLikelihood(group, axis), 0.7)
        expected = stats.vonmises_fisher(axis, 1 / 0.7).logpdf(unit)
        assert_close(site_density(likelihood, group.identity(5), unit), torch.tensor(expected))


def test_two_sensors_of_poses_equal_one():
    times = torch.arange(30) * 0.1
    poses = observe(SE3, simulate(SE3, travelling(), times)[0], 0.02)
    one, two = lie_gp(SE3, times, poses), lie_gp(SE3, times[1::2], poses[1::2])
    two.add_sensor(times[::2], poses[::2], lk.KnownCovarianceLikelihood(SE3, 1e-4 * torch.eye(6)))
    assert_close(evidence(two), evidence(one), atol=1e-4, rtol=0)
    assert_close(
        SE3.difference(two.predict(times).mean, one.predict(times).mean),
        torch.zeros(30, 6),
        atol=1e-6,
        rtol=0,
    )


def test_heavy_tails_ignore_wild_poses():
    times = torch.arange(600) * 0.05
    truth = simulate(SE3, travelling(1.5), times)[0]
    clean = observe(SE3, truth, 0.02)
    wild = torch.where(torch.rand(600, 1) < 0.03, observe(SE3, truth, 2.0), clean)
    robust = gplie.models.LieGP(times, wild, with_noise(lk.StudentTLikelihood(SE3), 4e-4), travelling(1.5))
    models = gplie.fitting.train(robust), lie_gp(SE3, times, clean, travelling(1.5), 4e-4)
    errors = [SE3.difference(model.predict(times).mean, truth).square().mean().sqrt() for model in models]
    assert errors[0] < 1.2 * errors[1]


def test_covariances_from_ros_and_gtsam():
    pose, root = SE3.exp(torch.randn(6)), 1e-3 * torch.randn(6, 6)
    errors = torch.randn(50_000, 6) @ root.T
    # ROS perturbs the position and the orientation about the world's axes.
    turned = torch.tensor((Rotation.from_rotvec(errors[:, 3:]) * Rotation.from_quat(pose[3:])).as_quat())
    expected = SE3.difference(pose, torch.cat([pose[:3] + errors[:, :3], turned], -1)).T.cov()
    actual = lk.KnownCovarianceLikelihood.from_ros(
        SE3, pose[None], (root @ root.T).flatten()[None]
    ).covariance[0]
    assert_close(actual, expected, atol=0.02 * expected.max(), rtol=0)
    from_gtsam = lk.KnownCovarianceLikelihood.from_gtsam(SE3, torch.arange(1.0, 7).diag())
    assert from_gtsam.covariance[0].diag().tolist() == [4, 5, 6, 1, 2, 3]


def test_bad_arguments_are_named():
    times, angles = torch.arange(4.0), torch.zeros(4, 1)
    with pytest.raises(ValueError, match="covariance must be positive definite"):
        lk.KnownCovarianceLikelihood(CIRCLE, -torch.ones(4, 1, 1))
    with pytest.raises(ValueError, match="3 rows, and there are 4 times"):
        gplie.models.LieGP(
            times, angles, lk.KnownCovarianceLikelihood(CIRCLE, torch.ones(3, 1, 1)), travelling()
        )
    with pytest.raises(ValueError, match="Row 0 has counts that are negative"):
        gplie.models.LieGP(times, -torch.ones(4, 12), lk.PoissonLikelihood(CIRCLE, Tuning()), travelling())
    with pytest.raises(ValueError, match="initial_path"):
        gplie.models.LieGP(
            times, torch.ones(4, 12), lk.PoissonLikelihood(CIRCLE, Tuning()), travelling()
        ).predict(times)
    with pytest.raises(ValueError, match="needs a kernel whose paths have one"):
        gplie.models.LieGP(times, angles, lk.GyroscopeLikelihood(CIRCLE), BrownianKernel()).predict(times)


def test_training_from_default_values_finds_a_gyroscopes_bias():
    times = torch.arange(2000) * 0.005
    truth, rates = simulate(SO3, travelling(2.5, 0.4, 16.0), times)
    model = lie_gp(SO3, times[::100], observe(SO3, truth[::100], 0.005), travelling(2.5, 0.7, 0.7), 1e-2)
    gyroscope = lk.GyroscopeLikelihood(SO3)
    model.add_sensor(times, rates + 0.05 + 0.03 * torch.randn_like(rates), gyroscope)
    assert SO3.difference(gplie.fitting.train(model).predict(times).mean, truth).abs().max() < 0.02
    assert_close(gyroscope.bias.data, torch.full((3,), 0.05), atol=0.005, rtol=0)


def test_a_row_with_a_nan_is_missing_whatever_its_quaternion():
    poses = torch.tensor([[1.0, 2, 3, 0, 0, 0, 1.01], [math.nan, math.nan, math.nan, 0, 0, 0, 0]])
    cleaned = lk.WrappedGaussianLikelihood(SE3).clean(poses)
    assert_close(cleaned, torch.tensor([[1.0, 2, 3, 0, 0, 0, 1], [math.nan] * 7]), equal_nan=True)
