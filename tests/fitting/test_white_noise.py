"""Signals with white noise or none, on which a fit was once confidently wrong."""

import pytest
import torch
from scipy.spatial.transform import Rotation, RotationSpline

import gplie
from gplie.inference import passes

from ..paths import observe
from ..signals import SO3, cover, five_sines, rms, swaying


@pytest.fixture
def gaps():
    """30 s at 30 Hz, and the last half second of every five but the last."""
    times = torch.arange(900) / 30
    return times, (times % 5 >= 4.5) & (times < 29)


def test_precise_poses_beat_a_spline_in_gaps_s01(gaps):
    (times, is_gap), truth = gaps, swaying(gaps[0])
    poses = observe(SO3, truth, 1e-4)[~is_gap]
    posterior = gplie.fit(times[~is_gap], poses, SO3).predict(times)
    spline = torch.tensor(RotationSpline(times[~is_gap], Rotation.from_quat(poses))(times).as_quat())
    assert rms(SO3, posterior.mean, truth, is_gap) < rms(SO3, spline, truth, is_gap) / 4
    assert min(cover(posterior, truth, is_gap), cover(posterior, truth, ~is_gap)) >= 0.85


@pytest.mark.parametrize("seed", range(3))
def test_poses_with_no_noise_s02(gaps, seed):
    (times, is_gap), truth = gaps, five_sines(gaps[0], seed)
    posterior = gplie.fit(times[~is_gap], truth[~is_gap], SO3).predict(times)
    assert min(cover(posterior, truth, is_gap), cover(posterior, truth, ~is_gap)) >= 0.85
    assert rms(SO3, posterior.mean, truth, is_gap) < 1e-5


def test_long_gaps_cost_few_passes_s03(monkeypatch):
    times, runs, run = torch.arange(7000) / 100, [], passes.CompiledPasses.run
    truth, is_gap = five_sines(times, 1), times % 25 >= 20
    monkeypatch.setattr(passes.CompiledPasses, "run", lambda *given: runs.append(1) or run(*given))
    posterior = gplie.fit(times[~is_gap], truth[~is_gap], SO3).predict(times)
    assert len(runs) < 300
    assert cover(posterior, truth, ~is_gap) >= 0.85


@pytest.mark.parametrize("schedule", ["sweep"], indirect=True)
def test_wild_pairs_in_a_stream_leave_the_history_alone_s04(schedule):
    times = torch.arange(900) / 30
    truth = swaying(times)
    poses, wild = observe(SO3, truth, 5e-3), [100, 250, 400, 560, 561, 640, 641, 700, 702, 820, 821]
    poses[wild] = SO3.normalize(torch.randn(len(wild), 4))
    model = gplie.fit(times[:500], poses[:500], SO3)
    for k in range(500, 900):
        model.update(times[k], poses[k])
        assert rms(SO3, model.predict(times[k]).mean, truth[k]) < 0.03
    posterior = model.predict(times)
    assert SO3.difference(posterior.mean, truth).norm(dim=-1).max() < 0.011
    assert cover(posterior, truth) >= 0.85


def test_a_live_axis_beside_a_dead_one_stays_live_s06():
    times = torch.arange(90) / 30
    angles = torch.stack(
        [0.6 * (5 * times).sin() + 0.3 * (13 * times).sin(), 0.15 * (19 * times).sin(), 0 * times], -1
    )
    noisy = angles + torch.tensor([3e-3, 3e-3, 1e-4]) * torch.randn(90, 3)
    poses = torch.tensor(Rotation.from_euler("YXZ", noisy).as_quat())
    change = SO3.difference(gplie.fit(times, poses, SO3).predict(times).mean, poses)
    assert change.norm(dim=-1).median().rad2deg() < 1


def test_the_twist_of_a_forearm_s06(recordings):
    track = gplie.io.read_trajectory(recordings.parent / "cases/forearm_twist.bvh")
    change = SO3.difference(gplie.fit(track.times, track.poses, SO3).predict(track.times).mean, track.poses)
    assert change.norm(dim=-1).median(-1).values.rad2deg().max() < 1
