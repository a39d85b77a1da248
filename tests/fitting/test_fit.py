import numpy as np
import pytest
import torch
from scipy.interpolate import make_smoothing_spline
from torch.testing import assert_close

import gplie
from gplie.kernels import BrownianKernel, IntegratedKernel, ScaleKernel

from ..paths import GROUPS, lie_gp, matern, nees, observe, simulate, travelling

SO3, SE3 = gplie.SO3(), gplie.SE3()


@pytest.mark.parametrize("group", GROUPS, ids=repr)
def test_recovers_the_hyperparameters(group):
    times = torch.arange(3000) * 0.05
    truth = simulate(group, travelling(0.5, 0.6, 1.5), times)[0]
    model = gplie.fit(times, observe(group, truth, 0.01), group, kernel=travelling(), prior_group=group)
    velocity = model.covar_module.base_kernel
    assert velocity.base_kernel.lengthscale.item() == pytest.approx(0.6, rel=0.25)
    assert velocity.outputscale.item() == pytest.approx(1.5, rel=0.25)
    assert_close(model.likelihood.noise.sqrt(), torch.full((group.dim,), 0.01), rtol=0.1, atol=0)
    posterior = model.predict(times)
    assert nees(group.difference(posterior.mean, truth), posterior.covariance).mean() == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("group", [gplie.Circle(), SO3, SE3], ids=repr)
@pytest.mark.parametrize("seed", range(3))
def test_winds_a_fast_spin_through_a_gap(group, seed):
    torch.manual_seed(seed)
    times, angular = torch.arange(400) * 0.025, torch.tensor(group.angular)
    twist = torch.randn(group.dim)
    twist[angular] *= 8 / twist[angular].norm()
    truth = simulate(group, travelling(1.5, 3.0, 0.02), times, mean_velocity=twist)[0]
    seen = (times < 4) | (times >= 6)
    mean = gplie.fit(times[seen], observe(group, truth[seen], 0.02), group).predict(times).mean
    assert group.difference(mean, truth)[:, angular].norm(dim=-1).max() < 0.3


@pytest.mark.parametrize(
    "kernel",
    [matern, lambda: IntegratedKernel(ScaleKernel(BrownianKernel())), lambda: matern(0.5) + travelling(1.5)],
)
def test_any_kernel_starts_from_the_data(kernel):
    # Milliradians over milliseconds, far from GPyTorch's starting values.
    times = torch.arange(500) * 1e-3
    truth = simulate(SO3, matern(2.5, 0.03, 1e-4), times)[0]
    model = gplie.fit(times, observe(SO3, truth, 5e-4), SO3, kernel=kernel())
    assert_close(model.likelihood.noise.sqrt(), torch.full((3,), 5e-4), rtol=0.25, atol=0)


def test_rows_written_twice_count_once():
    times = torch.arange(200) * 0.05
    poses = observe(SO3, simulate(SO3, travelling(), times)[0], 0.02)
    once, twice = gplie.fit(times, poses, SO3), gplie.fit(times.repeat(2), poses.repeat(2, 1), SO3)
    assert_close(twice.likelihood.noise, once.likelihood.noise)


@pytest.mark.parametrize("speed", [0.0, 1.0], ids=["at rest", "noise-free"])
def test_data_without_noise(speed):
    times = torch.arange(300) * 0.05
    truth = SE3.exp(speed * torch.sin(times[:, None] * torch.linspace(0.5, 1, 6)) + 0.3)
    assert (
        SE3.difference(gplie.fit(times[::2], truth[::2], SE3).predict(times[:-1]).mean, truth[:-1])
        .abs()
        .max()
        < 1e-3
    )


def test_train_takes_a_model_in_single_precision():
    times = torch.arange(200) / 20
    poses = observe(SO3, simulate(SO3, travelling(1.5), times)[0], 0.02)
    double, single = (
        gplie.fitting.train(lie_gp(SO3, times, poses.to(dtype), travelling(1.5)).to(dtype)).likelihood.noise
        for dtype in (torch.float64, torch.float32)
    )
    assert single.dtype == torch.float32
    assert torch.allclose(single.double(), double, rtol=0.02, atol=0)


def test_too_few_poses():
    poses = SO3.exp(torch.randn(5, 3))
    for times in (torch.zeros(5), torch.tensor([0.0, 0, 0, 1, 1])):
        with pytest.raises(ValueError, match="different times"):
            gplie.fit(times, poses, SO3)


def test_beats_a_smoothing_spline_on_a_drone_flight(recordings):
    track = gplie.io.read_trajectory(recordings / "euroc/V102_groundtruth.csv")
    times, truth = track.times - track.times[0], SE3.align_signs(track.poses)
    seen, held_out = slice(0, None, 10), slice(5, -10, 10)
    noisy = SE3.align_signs(observe(SE3, truth[seen], 0.02))
    spline = np.stack([make_smoothing_spline(times[seen], column)(times[held_out]) for column in noisy.T], -1)
    ours = gplie.fit(times[seen], noisy, SE3).predict(times[held_out]).mean
    errors = [
        SE3.decoupled.difference(truth[held_out], mean).view(-1, 2, 3).square().sum(-1).mean(0).sqrt()
        for mean in (ours, SE3.normalize(torch.tensor(spline)))
    ]
    print(errors)
    assert (errors[0] <= errors[1]).all()
