"""Noise that wanders, or whose level changes."""

from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.likelihoods import ContaminatedLikelihood, KnownCovarianceLikelihood, WrappedGaussianLikelihood
from gplie.models import Intensity, LieGP

from ..paths import matern, observe, travelling
from ..signals import SO3, cover, rms, swaying

TIMES = torch.arange(900, dtype=torch.float64) / 30


def correlated(count, correlation):
    """A stationary AR(1) process of unit variance on three axes."""
    errors = torch.randn(count, 3)
    for k in range(1, count):
        errors[k] = correlation * errors[k - 1] + (1 - correlation**2) ** 0.5 * errors[k]
    return errors


@pytest.mark.parametrize("correlation", [0.5, 0.8])
def test_correlated_noise_is_not_taken_for_motion_s07(correlation):
    truth = swaying(TIMES)
    poses = SO3.retract(truth, 0.01 * correlated(900, correlation))
    model = gplie.fit(TIMES, poses, SO3)
    posterior = model.predict(TIMES)
    assert cover(posterior, truth) >= 0.85
    assert rms(SO3, posterior.mean, truth) < 0.8 * rms(SO3, poses, truth)
    assert "wanders" in str(model.summary())


def test_white_noise_gets_no_wander_and_one_level():
    model = gplie.fit(TIMES, observe(SO3, swaying(TIMES), 0.01), SO3)
    assert model.likelihood.wander is None and model.noise_intensity is None


@pytest.mark.parametrize("group", [SO3, gplie.Euclidean(3)], ids=repr)
@pytest.mark.parametrize("factor", [10, 100])
def test_a_burst_of_noise_widens_its_own_error_bars_s08(group, factor):
    truth, is_loud = swaying(TIMES) if group == SO3 else SO3.log(swaying(TIMES)), (TIMES > 10) & (TIMES < 15)
    poses = observe(group, truth, 5e-3 * torch.where(is_loud, factor, 1)[:, None])
    posterior = gplie.fit(TIMES, poses, group).predict(TIMES)
    assert min(cover(posterior, truth, is_loud), cover(posterior, truth, ~is_loud)) >= 0.85
    assert rms(group, posterior.mean, truth, ~is_loud) < 5e-3


def test_a_level_of_noise_equals_known_covariances(schedule):
    times, ends = TIMES[:40], torch.tensor([[-1.0, 0.0, 2.0], [2.0, 1.0, -2.0]])
    poses, likelihood = observe(SO3, swaying(times), 0.02), WrappedGaussianLikelihood(SO3)
    likelihood.noise = 4e-4
    model = LieGP(times, poses, likelihood, travelling())
    model.noise_intensity = Intensity(times[[0, -1]], ends)
    variances = 4e-4 * torch.lerp(*ends, (times / times[-1])[:, None]).exp()
    known = LieGP(times, poses, KnownCovarianceLikelihood(SO3, variances.diag_embed()), travelling())
    ours, theirs = model.predict(times), known.predict(times)
    assert_close((ours.mean, ours.covariance), (theirs.mean, theirs.covariance), rtol=1e-3, atol=1e-7)
    added = model.predict(times, observation_noise=True).covariance - ours.covariance
    assert_close(added, variances.diag_embed(), rtol=1e-3, atol=1e-9)


def test_wild_poses_beside_wander_are_as_if_missing(schedule):
    times = TIMES[:120]
    poses = SO3.retract(swaying(times), 0.01 * correlated(120, 0.8))
    is_wild = torch.arange(120) % 37 == 30
    poses[is_wild] = observe(SO3, poses[is_wild], 1.0)

    def model(kind, rows):
        likelihood = kind(SO3, wander=matern(0.5, 0.15, 1e-4))
        likelihood.noise = 1e-5
        return LieGP(times[rows], poses[rows], likelihood, travelling(1.5)).eval()

    expected = model(WrappedGaussianLikelihood, ~is_wild).predict(times)
    whole, streamed = (model(ContaminatedLikelihood, slice(count)) for count in (120, 20))
    for time, pose in zip(times[20:], poses[20:], strict=True):
        streamed.update(time, pose)
    assert SO3.difference(streamed.predict(times[-1]).mean, expected.mean[-1]).norm() < 1e-3
    for each in (whole, streamed):
        assert SO3.difference(each.predict(times).mean, expected.mean).abs().max() < 1e-3


def test_a_tracker_is_smoothed_better_than_by_a_tuned_filter(recordings, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    accuracy = import_module("accuracy")
    monkeypatch.setattr(accuracy, "TRACKERS", dict([next(iter(accuracy.TRACKERS.items()))]))
    scores = accuracy.trackers(SimpleNamespace()).iloc[0]
    assert scores["position"] < 1 and scores["rotation"] <= 1.03


def test_a_wind_direction_keeps_its_gusts(recordings):
    table = pd.read_csv(recordings / "wind" / "midc_raw_20181018.txt")
    circle, angles = gplie.Circle(), torch.tensor(table.filter(like="Wind Direction").to_numpy()).deg2rad()
    times = 60.0 * torch.arange(len(angles))
    path = gplie.fit(times, angles, circle).predict(times).mean
    kept, raw = (circle.difference(own[:-5], own[5:]).abs().median() for own in (path, angles))
    assert kept > 0.7 * raw


@pytest.mark.parametrize(
    "file", ["euroc/V102_groundtruth.csv", "uzh_fpv/indoor_45_14_snapdragon_with_gt.txt"]
)
def test_regions_hold_on_a_raw_recording(recordings, file):
    track = gplie.io.read_trajectory(recordings / file)
    times, stride = track.times - track.times[0], round(0.05 / float(track.times.diff().median()))
    is_gap = times % 5 >= 4.5
    is_seen = (torch.arange(len(times)) % stride == 0) & ~is_gap
    model = gplie.fit(times[is_seen], track.poses[is_seen], track.group)
    is_inside = model.predict(times, observation_noise=True).contains(track.poses).double()
    assert min(is_inside[is_gap].mean(), is_inside[~is_gap & ~is_seen].mean()) >= 0.9
    assert "heavy tails" in str(model.summary())
