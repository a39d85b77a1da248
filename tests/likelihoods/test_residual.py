"""Sensors that users write, and what every sensor gets from being a residual."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import gplie
from gplie import likelihoods as lk
from gplie.inference import chunks
from gplie.testing import check_gradients, check_likelihood

from ..paths import evidence, lie_gp, matern, nees, observe, simulate, travelling
from .test_likelihoods import Tuning, site_density, with_noise

SE2, SE3, CIRCLE = gplie.SE2(), gplie.SE3(), gplie.Circle()


class Accelerometer(lk.ResidualLikelihood):
    """The specific force in the body frame."""

    def residual(self, state, reading):
        velocity = state.velocity
        force = state.acceleration[..., :3] + velocity[..., 3:].cross(velocity[..., :3], -1)
        up = gplie.SO3().act(gplie.SO3().inverse(state.pose[..., 3:]), torch.tensor([0, 0, 9.81]))
        return reading - force - up


class Barometer(lk.LieLikelihood):
    def __init__(self, slope=1.0):
        super().__init__(SE3, 1)
        self.offset, self.slope = torch.nn.Parameter(torch.tensor(0.1)), slope

    def site(self, pose, velocity, observed):
        design = torch.nn.functional.pad(self.group.to_matrix(pose)[..., 2:3, :3], (0, 3))
        value = observed - pose[..., 2:3] - self.offset
        return lk.Site(self.slope * design, value, torch.full((1, 1), 1e-4), torch.zeros(()))


def track(batch=(), length=40, group=SE3, **options):
    times = 0.05 * torch.arange(length)
    truth = simulate(group, travelling(1.5), times, batch)[0]
    poses = observe(group, truth[..., ::8, :], 0.03)
    return lie_gp(group, times[::8], poses, travelling(1.5), 9e-4, **options), times, truth


def test_a_sensor_of_pose_velocity_and_acceleration():
    likelihood = with_noise(Accelerometer(SE3, 3), 0.2**2)
    check_likelihood(likelihood, lambda state: torch.normal(-likelihood.residual(state, 0.0), 0.2))


def test_an_accelerometer_under_the_decoupled_prior_is_the_linear_model():
    """With the rotations known, it reads the second derivative of three ordinary GPs."""
    times, kernel = 0.1 * torch.arange(30), matern(2.5)
    rotations = gplie.SO3().exp(torch.sin(times[:, None] * torch.tensor([1.0, 1.5, 0.7])))
    positions, forces = torch.randn(30, 3), torch.randn(30, 3)
    noise = torch.tensor([0.5] * 3 + [1e-10] * 3)
    model = lie_gp(
        SE3, times, torch.cat([positions, rotations], -1), kernel, noise, prior_group=SE3.decoupled
    )
    readings = gplie.SO3().act(gplie.SO3().inverse(rotations), forces + torch.tensor([0, 0, 9.81]))
    model.add_sensor(times, readings, with_noise(Accelerometer(SE3, 3), 0.3))
    r = 5**0.5 * (times[:, None] - times).abs()
    value, second = (1 + r + r**2 / 3) * (-r).exp() + 1e7, -5 / 3 * (1 + r - r**2) * (-r).exp()
    fourth = 25 / 3 * (3 - 5 * r + r**2) * (-r).exp()
    joint = torch.cat(
        [
            torch.cat([value + 0.5 * torch.eye(30), second], 1),
            torch.cat([second, fourth + 0.3 * torch.eye(30)], 1),
        ]
    )
    expected = torch.cat([value, second], 1) @ torch.linalg.solve(joint, torch.cat([positions, forces]))
    assert_close(model.predict(times).mean[:, :3], expected, rtol=0, atol=1e-4)


def test_a_site_that_disagrees_with_its_own_value_is_refused():
    for slope in (2.0, 0.5, -1.0):
        model, times, truth = track()
        model.add_sensor(times, truth[:, 2:3], Barometer(slope))
        with pytest.raises(ValueError, match="Barometer's site disagrees with itself"):
            model.predict(times)


def test_a_parameter_that_a_site_reads_gets_its_gradient_in_any_batch(monkeypatch):
    model, times, truth = track((6,))
    model.add_sensor(times, truth[..., 2:3], barometer := Barometer())
    monkeypatch.setitem(chunks.CHUNK_NUMBERS, "cpu", 1)
    model.requires_grad_(False)
    barometer.requires_grad_()
    check_gradients(model, 0.01)
    assert torch.autograd.grad(evidence(model).sum(), barometer.offset)[0] < -1


@pytest.mark.parametrize("sensor", ["poses", "gyroscope"])
def test_gradients_reach_a_sensors_times_and_readings(sensor):
    model, times, truth = track()
    times = (times + 0.013).requires_grad_()
    if sensor == "poses":
        readings, likelihood = observe(SE3, truth, 0.03), with_noise(lk.WrappedGaussianLikelihood(SE3), 9e-4)
    else:
        readings, likelihood = torch.randn(40, 3), with_noise(lk.GyroscopeLikelihood(SE3), 1.0)
    model.add_sensor(times, readings.requires_grad_(), likelihood)
    for leaf, gradient in zip(
        (times, readings), torch.autograd.grad(evidence(model), (times, readings)), strict=True
    ):
        direction, values = gradient / gradient.norm(), []
        # In place, as an optimiser would.
        for nudge in (1e-4, -2e-4):
            leaf.data += nudge * direction
            values.append(evidence(model).item())
        leaf.data += 1e-4 * direction
        assert (values[0] - values[1]) / 2e-4 == pytest.approx(gradient.norm().item(), rel=0.02)


def test_a_missing_neuron_is_only_that_neuron():
    times = 0.02 * torch.arange(300)
    truth = simulate(CIRCLE, travelling(1.5), times)[0]
    curves = Tuning()
    counts = torch.poisson(0.02 * curves(truth).detach())
    counts[:, -1] = torch.nan
    whole, rest = (
        gplie.models.LieGP(
            times, own, lk.PoissonLikelihood(CIRCLE, tuning, 0.02), travelling(1.5), initial_path=truth
        )
        for own, tuning in (
            (counts, Tuning()),
            (counts[:, :-1], lambda angle: curves(angle)[..., :-1]),
        )
    )
    assert_close(whole.predict(times).mean, rest.predict(times).mean)
    assert_close(evidence(whole), evidence(rest))
    assert torch.autograd.grad(evidence(whole), whole.likelihood.tuning.sharpness)[0].isfinite()


@pytest.mark.parametrize("deg_free", [None, 5.0])
def test_missing_channels_of_a_known_covariance_have_the_marginal_density(deg_free):
    root, readings = torch.randn(4, 3, 5), torch.randn(4, 3)
    readings[1, 0] = readings[2, 1:] = torch.nan
    likelihood = lk.PointLikelihood(SE3, [0, 0, 0], covariance=root @ root.mT, deg_free=deg_free)
    expected = []
    for reading, covariance in zip(readings.numpy(), (root @ root.mT).numpy(), strict=True):
        seen = ~np.isnan(reading)
        own = covariance[seen][:, seen]
        law = stats.multivariate_t(shape=own, df=deg_free) if deg_free else stats.multivariate_normal(cov=own)
        expected.append(law.logpdf(reading[seen]))
    assert_close(site_density(likelihood, SE3.identity(4), readings), torch.tensor(expected))


def test_a_fix_with_no_height_still_gives_a_position():
    model, times, truth = track((20,))
    fixes = truth[..., :3] + 0.005 * torch.randn(20, 40, 3)
    fixes[..., 2] = torch.nan
    model.add_sensor(times, fixes, with_noise(lk.PointLikelihood(SE3, [0, 0, 0]), 0.005**2))
    posterior = model.predict(times)
    assert (posterior.mean - truth)[..., :2].std() < 0.004
    assert nees(SE3.difference(posterior.mean, truth), posterior.covariance).mean() == pytest.approx(
        1, abs=0.2
    )
    assert model.summary().sensors[1] == pytest.approx({"nees": 1, "coverage": 0.95}, rel=0.1)


def test_heavy_tails_serve_any_sensor():
    errors = []
    for deg_free in (None, 3.0):
        torch.manual_seed(0)
        model, times, truth = track(length=100)
        fixes = truth[:, :3] + 0.01 * torch.randn(100, 3)
        fixes[5::13] += 3.0
        model.add_sensor(
            times, fixes, with_noise(lk.PointLikelihood(SE3, [0, 0, 0], deg_free=deg_free), 1e-4)
        )
        errors.append((model.predict(times).mean - truth)[:, :3].abs().max())
    assert errors[1] < 0.03 < errors[0]


def test_one_landmark_for_each_row():
    _, times, truth = track()
    landmarks, poses = 3 * torch.randn(2, 3), observe(SE3, truth[::8], 0.03)
    each = landmarks.repeat(20, 1)
    seen = SE3.act(SE3.inverse(truth), each) + 0.01 * torch.randn(40, 3)
    one, two = (lie_gp(SE3, times[::8], poses, travelling(1.5), 9e-4) for _ in range(2))
    one.add_sensor(times, seen, lk.PointLikelihood(SE3, each, "world"))
    for i, landmark in enumerate(landmarks):
        two.add_sensor(times[i::2], seen[i::2], lk.PointLikelihood(SE3, landmark, "world"))
    assert_close(one.predict(times).mean, two.predict(times).mean, rtol=0, atol=1e-6)
    with pytest.raises(ValueError, match="that many series and that many rows"):
        one.add_sensor(times[:2], seen[:4].view(2, 2, 3), lk.PointLikelihood(SE3, landmarks))


def test_a_kernel_with_no_acceleration_is_refused():
    model = lie_gp(SE3, [0.0, 1.0], SE3.identity(2))
    model.add_sensor([0.5], [[0.0, 0, 9.81]], Accelerometer(SE3, 3))
    with pytest.raises(ValueError, match="sensor of acceleration needs a kernel"):
        model.predict(0.5)


def test_options_are_saved(tmp_path):
    model, times, truth = track(group=SE2)
    covariance = 0.01 + torch.rand(40, 1, 1)
    model.add_sensor(
        times,
        5 + torch.rand(40),
        lk.RangeLikelihood(SE2, 5 * torch.randn(40, 2), covariance=covariance, deg_free=6.0),
    )
    gplie.save(model, tmp_path / "model.gplie")
    assert_close(evidence(gplie.load(tmp_path / "model.gplie")), evidence(model))
