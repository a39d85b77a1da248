"""Held rows, rounding and faulty stamps, on signals whose truth is known in closed form."""

import json

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import gplie
from gplie.fitting.inspection import inspect_rows
from gplie.likelihoods import WrappedGaussianLikelihood
from gplie.models.clock import Clock
from gplie.models.inputs import read_sensor

from ..signals import SO3, cover, rms, swaying

CIRCLE, R3, DEGREE = gplie.Circle(), gplie.Euclidean(3), np.pi / 180


def ticks(count, rate):
    return torch.arange(count) / rate


def read(times, noise=0.005):
    return SO3.retract(swaying(times), noise * torch.randn(len(times), 3))


def spin(times):
    return SO3.difference(swaying(times - 1e-5), swaying(times + 1e-5)) / 2e-5


def walking(times):
    return torch.stack([0.1 * (0.3 * times).sin(), 0.5 * (0.4 * times).cos(), 0.004 * times], -1)


def rounded(values, step):
    return (values / step).round() * step


def in_packets(times, size, apart=2e-5):
    packets = times.view(-1, size)
    return (packets[:, -1:] + apart * torch.arange(size)).flatten()


def inspect(times, poses, group=SO3):
    return inspect_rows(
        read_sensor(times, poses, WrappedGaussianLikelihood(group), Clock(0, None)), poses.dtype
    )


def is_untouched(times, poses, group=SO3):
    found = inspect(times, poses, group)
    is_same = torch.equal(found.sensor.times, times) and torch.allclose(
        found.sensor.readings, poses, atol=1e-14
    )
    return is_same and found.least_noise is None and not found.report["notes"]


def relative_error(estimate, truth):
    return ((estimate - truth).norm() / truth.norm()).item()


def test_readings_logged_three_times_fit_as_if_logged_once():
    times = ticks(900, 100)
    poses = read(times[::3])
    model = gplie.fit(times, poses.repeat_interleave(3, 0), SO3)
    posterior, once = model.predict(times), gplie.fit(times[::3], poses, SO3).predict(times)
    assert model.fit_report["held"] == [row for row in range(900) if row % 3]
    assert cover(posterior, swaying(times)) > 0.85
    assert relative_error(posterior.velocity, spin(times)) < 1.2 * relative_error(once.velocity, spin(times))


def test_a_freeze_is_a_gap():
    times, frozen = ticks(900, 30), slice(401, 461)
    poses = read(times)
    poses[frozen] = poses[400]
    model = gplie.fit(times, poses, SO3)
    posterior = model.predict(times)
    assert model.fit_report["held"] == list(range(401, 461)) and model.fit_report["outliers"] == []
    assert cover(posterior, swaying(times)) > 0.85
    poses[frozen] = torch.nan
    with_a_gap = gplie.fit(times, poses, SO3).predict(times)
    torch.testing.assert_close(posterior.mean, with_a_gap.mean)
    torch.testing.assert_close(posterior.covariance, with_a_gap.covariance)


@pytest.mark.parametrize("sensor_rate", [2, 30, 70])
def test_a_logger_that_outruns_its_sensor_keeps_one_row_a_reading(sensor_rate):
    times = ticks(3000, 100)
    newest = (times * sensor_rate + 1e-9).long()
    found = inspect(times, read(ticks(30 * sensor_rate, sensor_rate))[newest])
    assert found.report["held"] == (newest.diff() == 0).nonzero()[:, 0].add(1).tolist()


def test_repeats_of_a_fast_encoder_are_held():
    times = ticks(900, 100)
    angles = rounded(3 * (2 * times[::3]).sin(), DEGREE).repeat_interleave(3)
    found = inspect(times, angles[:, None], CIRCLE)
    assert len(found.report["held"]) > 500 and all(row % 3 for row in found.report["held"])
    assert found.report["rounding"] == pytest.approx([DEGREE])


@pytest.mark.parametrize("length", [1, 2, 5, 20])
def test_brief_freezes_are_found(length):
    times = ticks(300, 30)
    poses = read(times, 0.001)
    poses[101 : 101 + length] = poses[100]
    assert inspect(times, poses).report["held"] == list(range(101, 101 + length))


@pytest.mark.parametrize("start", ["smooth", "sudden", "after a dropout", "after a wild pose"])
def test_a_rest_is_no_freeze(start):
    times = ticks(600, 30)
    moving = (times - 10).clamp(min=0)
    poses = swaying(times.clamp(max=5) + (moving**2 / (1 + moving) if start == "smooth" else moving))
    if start == "after a wild pose":
        poses[200] = SO3.exp(torch.ones(3))
    is_kept = (times < 9) | (times > 12) | (start != "after a dropout")
    assert is_untouched(times[is_kept], poses[is_kept])


@pytest.mark.parametrize("noise", [0.0, 0.1, 0.5, 2.0])
def test_a_rounded_encoder_is_no_freeze(noise):
    times = ticks(3000, 100)
    angles = rounded(0.3 * (0.2 * times).sin() + noise * DEGREE * torch.randn(3000), DEGREE)
    found = inspect(times, angles.round(decimals=5)[:, None], CIRCLE)
    assert found.report["held"] == [] and found.report["restamped"] is None
    assert found.least_noise.item() == pytest.approx(DEGREE**2 / 12, rel=0.01)


def test_a_slow_encoder_gives_its_velocity():
    times = ticks(6000, 100)
    truth = 0.3 * (0.2 * times[:, None]).sin()
    model = gplie.fit(times, rounded(truth, DEGREE), CIRCLE)
    posterior = model.predict(times)
    assert relative_error(posterior.velocity[:, 0], 0.06 * (0.2 * times).cos()) < 0.25
    assert cover(posterior, truth) > 0.85
    assert 0.99 < model.likelihood.noise.item() / (DEGREE**2 / 12) < 4


@pytest.mark.parametrize("noise", [0.0, 0.001])
def test_positions_rounded_to_a_centimetre_give_their_velocity(noise):
    times = ticks(3000, 100)
    posterior = gplie.fit(times, rounded(walking(times) + noise * torch.randn(3000, 3), 0.01), R3).predict(
        times
    )
    velocity = (walking(times + 1e-5) - walking(times - 1e-5)) / 2e-5
    assert all(relative_error(posterior.velocity[:, k], velocity[:, k]) < 0.25 for k in range(3))
    assert cover(posterior, walking(times)) > 0.85


def test_rotations_from_rounded_euler_angles_dwell():
    times = ticks(3000, 100)
    degrees = (40 * walking(times)).round().numpy()
    found = inspect(times, torch.tensor(Rotation.from_euler("zyx", degrees, degrees=True).as_quat()))
    assert found.report["held"] == [] and found.report["rounding"] == pytest.approx([DEGREE] * 3)
    assert found.sensor.is_present.sum() < 500


def test_rounding_along_the_world_is_turned_into_the_body():
    times = ticks(300, 10)
    positions = walking(times)
    positions[:, 0] = rounded(positions[:, 0], 0.01)
    poses = torch.cat([positions, torch.full((300, 1), np.pi / 2)], 1)[:, [0, 1, 3]]
    assert inspect(times, poses, gplie.SE2()).least_noise.tolist() == pytest.approx([0, 1e-4 / 12, 0])


@pytest.mark.parametrize("path", [lambda t: 0.1 * t, lambda t: t**2, lambda t: (t - 10).abs(), torch.sin])
def test_exact_motion_is_not_rounded(path):
    times = ticks(200, 10)
    for own in (times, times[torch.rand(200) > 0.3]):
        assert is_untouched(own, path(own)[:, None], gplie.Euclidean(1))


def test_utm_positions_in_float32_count_their_rounding():
    times = ticks(900, 10)
    truth = 40 * walking(times / 4) + torch.tensor([4.5e5, 5.4e6, 300.0])
    posterior = gplie.fit(times, (truth + 0.02 * torch.randn(900, 3)).float(), R3).predict(times)
    assert cover(posterior, truth) > 0.85
    assert rms(R3, posterior.mean, truth) < 0.5 / 12**0.5 / 2


def test_float32_that_resolves_the_motion_stays_float32():
    times = ticks(300, 30)
    found = inspect(times, walking(times).float(), R3)
    assert found.dtype == torch.float32 and not found.report["notes"]


def test_packets_give_the_speed_at_their_own_stamps():
    times = ticks(900, 100)
    stamps = in_packets(times, 4)
    model = gplie.fit(stamps, read(times), SO3)
    posterior = model.predict(stamps)
    assert relative_error(posterior.velocity, spin(stamps)) < 0.15
    assert cover(posterior, swaying(stamps)) > 0.85
    assert "packets of 4" in str(model.summary())


@pytest.mark.parametrize("size, apart, jitter", [(2, 2e-5, 0), (4, 0, 0), (5, 1e-4, 1e-3), (20, 1e-6, 3e-3)])
@pytest.mark.parametrize("lost", [0.0, 0.1])
def test_packets_are_spread_over_their_time(size, apart, jitter, lost):
    count = 2000 // size
    times = ticks(2000, 100).view(count, size)[torch.rand(count) >= lost].flatten()
    stamps = in_packets(times, size, apart) + jitter * torch.randn(len(times) // size).repeat_interleave(size)
    errors = inspect(stamps, read(times)).sensor.times - times
    assert errors.std() < 1e-3 and errors.mean().abs() < 1e-3


@pytest.mark.parametrize("size", [4, 50])
def test_packets_that_are_cut_short_keep_their_times(size):
    times, rows = ticks(2000, 100), torch.arange(2000)
    is_kept = (rows > 0) & ((rows < 902) | (rows > 1101)) & (rows < 1997)
    found = inspect(in_packets(times, size, 1e-6)[is_kept], read(times)[is_kept])
    assert (found.sensor.times - times[is_kept]).abs().max() < 1e-3


def test_rows_that_are_polled_come_in_packets_of_any_size():
    times = ticks(2000, 100)
    stamps = (times * 27).ceil() / 27 + 1e-8 * torch.arange(2000)
    assert (inspect(stamps, read(times)).sensor.times - times).std() < 1e-3


@pytest.mark.parametrize("jitter, lost", [(0.1, 0.0), (0.1, 0.1), (0.3, 0.0), (0.2, 0.01)])
def test_jitter_about_a_drifting_clock_is_taken_out(jitter, lost):
    times = ticks(1500, 30)
    times = (times + 0.02 * (times / 20).sin() + 3.21 * (times > 30))[torch.rand(1500) >= lost]
    errors = inspect(times + jitter / 30 * torch.randn(len(times)), read(times, 0.002)).sensor.times - times
    assert errors.diff().std() < jitter / 30 / 3 and errors.std() < jitter / 30 / 2


@pytest.mark.parametrize("noise", [0.0, 0.005, 0.1])
@pytest.mark.parametrize("kind", ["random", "jittered", "dropped", "together", "bursts", "two rates"])
def test_true_stamps_stay(kind, noise):
    even = ticks(900, 30)
    times = {
        "random": (30 * torch.rand(900)).sort().values,
        "jittered": even + 0.02 * torch.rand(900),
        "dropped": even[torch.rand(900) > 0.3],
        "together": even[::3].repeat_interleave(3),
        "bursts": even + 5 * (torch.arange(900) // 10),
        "two rates": torch.cat([even, 30 + even / 3]),
    }[kind]
    assert is_untouched(times, read(times, noise + 1e-9))


def test_the_true_stamps_of_a_rough_path_stay():
    times = ticks(3000, 30) + 0.02 * torch.rand(3000)
    path = (times.diff(prepend=times[:1]).sqrt()[:, None] * torch.randn(3000, 3)).cumsum(0)
    assert is_untouched(times, path, R3)


def test_a_comparison_scores_only_true_readings_at_their_even_times():
    times = ticks(400, 100)
    poses = read(times, 0.001)
    poses[101:200] = poses[100]
    table = gplie.compare(in_packets(times, 4), poses, SO3, priors=["geodesic"])
    expected = gplie.compare(
        times, poses.index_fill(0, torch.arange(101, 200), torch.nan), SO3, priors=["geodesic"]
    )
    for column in ("interpolation_rotation_error", "gap_rotation_error"):
        assert table[column].item() == pytest.approx(expected[column].item(), rel=1e-3)


def test_a_clock_that_steps_back_is_refused_by_row():
    times = ticks(900, 30)
    stamps = times - 2 * (torch.arange(900) >= 500)
    with pytest.raises(ValueError, match=r"Row 500: the clock steps back by 1\.96"):
        gplie.fit(stamps, read(times), SO3)
    with pytest.raises(ValueError, match="Row 500 of series 1: the clock steps back"):
        gplie.fit(torch.stack([times, stamps]), read(times), SO3)


def test_shuffled_rows_are_judged_in_the_order_of_their_stamps():
    times, order = ticks(400, 100), torch.randperm(400)
    poses = read(times)
    assert is_untouched(times[order], poses[order])
    poses[101:150] = poses[100]
    found = inspect(in_packets(times, 4)[order], poses[order])
    assert sorted(order[found.report["held"]].tolist()) == list(range(101, 150))
    assert (found.sensor.times - times[order])[found.sensor.is_present].abs().max() < 3e-3


def test_each_series_of_a_ragged_batch_is_judged_alone():
    times = [ticks(count, 100) for count in (400, 240, 120)]
    poses = [read(own) for own in times]
    poses[2][51:80] = poses[2][50]
    found = inspect(*gplie.pad([times[0], in_packets(times[1], 4), times[2]], poses))
    assert found.report["held"] == [[], [], list(range(51, 80))]
    assert [own and round(own["rate"]) for own in found.report["restamped"]] == [None, 100, None]
    assert found.sensor.is_present.sum(1).tolist() == [400, 240, 91]
    assert json.loads(json.dumps(found.report)) == found.report


@pytest.mark.parametrize(
    "name",
    [
        "cmu_mocap/10_03.bvh",
        "euroc/V102.txt",
        "tum_rgbd/fr2_desk_groundtruth.txt",
        "tum_rgbd/freiburg1_xyz-rgbdslam.txt",
        "tum_vi/dataset-room1_512_16.csv",
    ],
)
def test_sound_recordings_keep_their_rows_and_stamps(recordings, name):
    track = gplie.io.read_trajectory(recordings / name)
    found = inspect(track.times, track.poses, track.group)
    assert found.sensor.is_present.all() and (found.sensor.times == track.times).all()
