"""The evidence against dense Gaussians from SciPy, and the cases in which it must be withheld."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from scipy.spatial.transform import Rotation

import gplie
from gplie.comparison import by_series, evidence_profile
from gplie.comparison.euclidean import euclidean
from gplie.comparison.evidence import Incomparable, log_evidence, measure
from gplie.comparison.split import Split
from gplie.kernels import BrownianKernel, IntegratedKernel, ScaleKernel
from gplie.models import Intensity

from ..paths import lie_gp, matern, observe, simulate, travelling
from .test_compare import CHARTS, CIRCLE, SO3, recording

LINE = gplie.Euclidean(1)


def dense_evidence(times, values, lengthscale=1.0, variance=1.0, noise=1e-4):
    """The density of the values' steps under a Matérn 3/2 GP, which is their density given the first."""
    times, values = np.asarray(times), np.asarray(values).reshape(len(times), -1)
    r = math.sqrt(3) * np.abs(times[:, None] - times) / lengthscale
    covariance = variance * (1 + r) * np.exp(-r) + noise * np.eye(len(times))
    steps = np.diff(np.diff(covariance, axis=0), axis=1)
    return stats.multivariate_normal(cov=steps).logpdf(np.diff(values, axis=0).T).sum()


def swinging(group=LINE, count=60, batch=()):
    times = torch.arange(count) / 10
    return times, observe(group, simulate(group, matern(), times, batch)[0], 0.05)


def test_the_column_is_a_dense_gps_evidence_of_the_seen_poses():
    times, poses = swinging()
    extra = {"known": lambda times, poses, group: lie_gp(group, times, poses, matern(), 0.01)}
    table = gplie.compare(times, poses, LINE, priors=["geodesic"], extra=extra)
    is_seen = Split.of(LINE, times, poses, None, None, 10).is_seen
    row = by_series(table).loc[0, "known"]
    expected = dense_evidence(times[is_seen], poses[is_seen], noise=0.01)
    assert row["log_evidence"] * row["poses"] == pytest.approx(expected, abs=1e-5)
    assert table.loc["known", "log_evidence"] == row["log_evidence"]
    assert np.isnan(table.loc["geodesic", "log_evidence"]) and list(table.attrs["no_evidence"]) == [
        "geodesic"
    ]


@pytest.mark.parametrize(
    ("name", "rotation"),
    [("rotation vector", Rotation.from_rotvec), ("Euler angles", lambda v: Rotation.from_euler("ZYX", v))],
)
def test_a_charts_volume_is_that_of_scipys_rotations(name, rotation):
    points = 3 * np.random.default_rng(0).normal(size=(20, 3))
    slopes = [
        (rotation(points).inv() * rotation(points + 1e-7 * step)).as_rotvec() / 1e-7 for step in np.eye(3)
    ]
    volume = CHARTS[name][0].log_volume(torch.tensor(points)).exp()
    np.testing.assert_allclose(volume, np.abs(np.linalg.det(np.stack(slopes, -1))), atol=1e-5)


def test_a_charts_evidence_is_carried_to_the_group():
    times, poses = recording(count=80)
    split, models = Split.of(SO3, times, poses, None, None, 10), []

    def fit(times, values, group):
        models.append(lie_gp(group, times, values, matern(), 0.01))
        return models[-1]

    found = euclidean("rotation vector", split, poses, fit)[1]()
    vectors = models[0].train_targets[split.is_seen].numpy()
    angles = np.linalg.norm(vectors[1:], axis=1)
    volume = np.log(2 * (1 - np.cos(angles)) / angles**2).sum()
    expected = dense_evidence(times[split.is_seen], vectors, noise=0.01) - volume
    assert volume < -0.1 and found * len(angles) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(Incomparable, match="more coordinates"):
        euclidean("quaternion", split, poses, fit)[1]()


@pytest.mark.parametrize(("group", "volume"), [(CIRCLE, math.tau), (SO3, 8 * math.pi**2)])
def test_the_pose_after_a_lost_gap_is_uniform(group, volume):
    (times, first), (_, second) = recording(group, 40), recording(group, 40)
    whole = lie_gp(group, torch.cat([times, times + 1e3]), torch.cat([first, second]))
    apart = sum(lie_gp(group, times, half).log_evidence()[0].item() for half in (first, second))
    assert measure(whole).value == pytest.approx(apart - math.log(volume))


def test_evidence_of_other_poses_or_under_an_improper_prior_is_withheld():
    group = gplie.SE2()
    times, poses = recording(group, 80)
    split = Split.of(group, times, poses, None, None, 10)
    fewer = split.poses.index_fill(0, torch.tensor([1]), torch.nan)
    with pytest.raises(Incomparable, match="and was given"):
        log_evidence(lie_gp(group, times, fewer), split)
    with pytest.raises(Incomparable, match="first velocity"):
        log_evidence(lie_gp(group, times, split.poses, IntegratedKernel(BrownianKernel())), split)
    with pytest.raises(Incomparable, match="starts afresh"):
        log_evidence(lie_gp(group, times + 1e3 * (times > 2), split.poses), split)


def test_fitted_bursts_do_not_flatter_the_evidence():
    times, poses = swinging(count=100)
    split = Split.of(LINE, times, poses, None, None, 10)
    steady = gplie.fit(times, split.poses, LINE, kernel=matern())
    bursty = deepcopy(steady)
    bursty.intensity = Intensity(times[::5], 2 * torch.randn(20, 1))
    assert abs(measure(bursty).value - measure(steady).value) > 1
    assert log_evidence(bursty, split) == pytest.approx(log_evidence(steady, split), abs=2e-3)
    assert bursty.intensity is not None


def test_the_held_profile_of_a_batch_is_the_sum_of_dense_evidences_on_the_chosen_axes():
    group = gplie.Euclidean(2)
    times, poses = swinging(group, batch=(2,))
    model = lie_gp(group, times, poses, matern(batch=(2,)), 0.01)
    profile = evidence_profile(model, [3.0, 0.3, 1.0], refit=False, axes=[1])
    expected = [
        dense_evidence(times, poses[..., 0].T, noise=0.01)
        + dense_evidence(times, poses[..., 1].T, own, noise=0.01)
        for own in (0.3, 1.0, 3.0)
    ]
    np.testing.assert_allclose(profile, expected, atol=1e-4)


def test_the_refitted_profile_is_scipys_maximum_and_the_model_is_unchanged():
    times, poses = swinging()
    model = gplie.fit(times, poses, LINE, kernel=matern())
    before = deepcopy((model.state_dict(), model.fit_report))
    for lengthscale, found in evidence_profile(model, [0.3, 1.0, 4.0]).items():
        best = optimize.minimize(
            lambda logs, own=lengthscale: -dense_evidence(times, poses, own, *np.exp(logs)),
            [0.0, -5.0],
            method="Nelder-Mead",
        )
        assert found == pytest.approx(-best.fun, abs=0.1)
    assert all(value.equal(before[0][key]) for key, value in model.state_dict().items())
    assert model.fit_report == before[1] and not model.training
    assert all(raw.requires_grad for raw in model.covar_module.parameters())


def test_a_float32_model_is_refitted_in_float64():
    times, poses = swinging()
    single, double = (lie_gp(LINE, times, own, matern(), 0.01) for own in (poses.float(), poses))
    np.testing.assert_allclose(evidence_profile(single, [2.0]), evidence_profile(double, [2.0]), atol=0.01)


def test_the_profile_is_empty_where_a_position_starts_afresh():
    group = gplie.SE2()
    times, poses = recording(group, 40)
    model = lie_gp(group, times + 20 * (times > 1), poses, travelling(lengthscale=0.1))
    assert evidence_profile(model, [0.1, 10.0], refit=False).isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (lambda: ScaleKernel(BrownianKernel()), {}, "no lengthscale"),
        (matern, {"name": "noise"}, "Choose from: covar_module.base_kernel.lengthscale"),
        (matern, {"lengthscales": [1.0, -1.0]}, "above 0"),
        (matern, {"axes": [3]}, "tangent axes 0 to 2"),
        (matern, {"axes": [0]}, "All axes share"),
    ],
)
def test_bad_profiles(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        evidence_profile(lie_gp(SO3, *recording(count=10), kernel()), **options)
