"""The comparison's densities against simulation, its predictors against closed forms, and its secrecy."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.spatial.transform import Rotation, Slerp

import gplie
from gplie.comparison import differences, ties
from gplie.comparison.charts import Embedding, Euler, Logarithm
from gplie.comparison.discrete import autoregressive
from gplie.comparison.predictions import predict
from gplie.comparison.split import Split
from gplie.distributions import LieAutoregressive, WrappedNormal
from gplie.models import Intensity

from ..paths import lie_gp, observe, simulate, travelling

SO3, S3, CIRCLE = gplie.SO3(), gplie.S3(), gplie.Circle()


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


#: Each chart, with a Gaussian wide enough to reach other signs and windings.
CHARTS = {
    "quaternion": (Embedding(SO3), double(0.2, -0.3, 0.1, 0.5), double(0.1, 0.3, 0.2, 0.4)),
    "quaternion on S3": (Embedding(S3), double(0.2, -0.3, 0.1, 0.5), double(0.1, 0.3, 0.2, 0.4)),
    "cosine and sine": (Embedding(CIRCLE), double(0.7, -0.4), double(0.1, 0.5)),
    "rotation vector": (Logarithm(SO3, double(0.5, 0.5, 0.5, 0.5)), double(9, 1, -2), double(1.0, 0.8, 1.5)),
    "unwrapped angle": (Logarithm(CIRCLE, double(0)), double(40), double(3)),
    "Euler angles": (Euler(SO3, "ZYX"), double(20, 1.2, -3), double(2.0, 0.5, 1.0)),
}


@pytest.mark.parametrize("name", CHARTS)
def test_densities_are_those_of_the_samples_against_haar_measure(name):
    """∫ f p dHaar, with f a bump, equals the mean of f over draws. f = 1 would not see a misplaced density."""
    chart, mean, variance = CHARTS[name]
    group, count = chart.group, 40_000
    draws = chart.element(mean + variance.sqrt() * torch.randn(count, len(mean)))
    if group == CIRCLE:
        uniform, volume = torch.rand(count, 1) * math.tau, math.tau
    else:
        uniform, volume = group.normalize(torch.randn(count, 4)), 8 * math.pi**2 * (1 + (group == S3))
    weights = volume * chart.log_density(uniform, mean.expand(count, -1), variance.expand(count, -1)).exp()
    for centre in (None, *draws[:3]):
        seen, expected = (
            torch.ones(count) if centre is None else (-group.difference(centre, g).square().sum(-1)).exp()
            for g in (draws, uniform)
        )
        error = (seen.var() + (weights * expected).var()).sqrt() / count**0.5
        assert abs(seen.mean() - (weights * expected).mean()) < 4 * error < 0.2 * seen.mean()


@pytest.mark.parametrize("name", CHARTS)
def test_narrow_regions_cover_and_far_poses_stay_finite(name):
    chart, mean, variance = CHARTS[name]
    mean, variance = mean.expand(5000, -1), variance.expand(5000, -1) * 1e-8
    draws = chart.element(mean + variance.sqrt() * torch.randn_like(mean))
    inside = chart.distance(draws, mean, variance) < stats.chi2.ppf(0.95, chart.group.dim)
    assert abs(inside.double().mean() - 0.95) < 0.012
    far = chart.group.exp(2 * torch.randn(50, chart.group.dim))
    assert chart.log_density(far, mean[:50], variance[:50]).isfinite().all()


@pytest.mark.parametrize("name", CHARTS)
def test_a_spin_unwraps_without_a_jump(name):
    chart = CHARTS[name][0]
    group, angles = chart.group, torch.arange(1, 400)[:, None] * 0.05
    path = group.retract(
        getattr(chart, "centre", group.identity()), angles * double(0.8, 0.36, 0.48)[: group.dim]
    )
    path = path * torch.randn(len(path), 1).sign() if group == SO3 else path
    coordinates = chart.unwrap(path)
    assert coordinates.diff(dim=0).norm(dim=-1).max() < 0.5
    assert group.difference(chart.element(coordinates), path).abs().max() < 1e-9
    assert torch.allclose(chart.nearest(path, coordinates + 0.01), coordinates)


def recording(group=SO3, count=300, noise=0.01):
    times = torch.arange(count) / 20
    return times, observe(group, simulate(group, travelling(), times)[0], noise)


def test_held_out_poses_and_their_copies_never_reach_a_fit():
    times, poses = recording()
    split, given = Split.of(SO3, times, poses, 0.3, 0.5, 10), []
    held = torch.cat([task.rows for task in split.tasks.values()])
    assert len(held.unique()) == len(held) and not split.is_seen[held].any()
    forecast = split.tasks["forecast"]
    assert torch.allclose(times[forecast.rows] - times[forecast.origins], double(0.5))

    def spy(times, poses, group):
        given.append(poses)
        return lie_gp(group, times, poses)

    order = torch.randperm(600) % 300
    gplie.compare(times[order], poses[order], SO3, priors=[], extra={"spy": spy}, gap=0.3, horizon=0.5)
    assert torch.equal(given[0].isnan().all(-1), ~split.is_seen.repeat_interleave(2))


def test_a_forecast_is_that_of_a_model_with_only_the_past():
    times, poses = recording()
    split = Split.of(SO3, times, poses, None, None, 10)
    model, task = lie_gp(SO3, times, split.poses), split.tasks["forecast"]
    model.intensity = Intensity(times[::10], torch.randn(30, 1))
    law = predict(model, split)["forecast"]
    for k in (0, len(task.rows) - 1):
        end = int(task.origins[k]) + 1
        alone = lie_gp(SO3, times[:end], split.poses[:end])
        # As `fit` ends a series: with the mean of the last level and the average one.
        levels = model.intensity.log_levels[: len(times[:end:10])].detach().exp()
        levels[-1] = (levels[-1] + levels.mean()) / 2
        alone.intensity = Intensity(times[:end:10], levels.log())
        expected = alone.predict(times[task.rows[k]], observation_noise=True)
        assert SO3.difference(law.mean[k], expected.mean[0]).abs().max() < 1e-5
        assert torch.allclose(law.covariance[k], expected.covariance[0], rtol=0.02, atol=1e-4)


def test_the_autoregression_matches_dense_conditioning():
    group, count = gplie.Euclidean(1), 200
    poses = LieAutoregressive(group, [1.2, -0.5], [[0.01]], count).sample()
    split = Split.of(group, torch.arange(count) / 10, poses, None, None, 10)
    law, found = LieAutoregressive.fit(group, split.poses, 2), autoregressive(2, split)
    taps = np.convolve([1, -1], [1, *-law.coefficients[:, 0].numpy()])
    rows = (
        sum(tap * np.eye(count - 3, count, 3 - lag) for lag, tap in enumerate(taps))
        / law.covariance.item() ** 0.5
    )
    for name, task in split.tasks.items():
        density = found[name].judge(poses[task.rows])[0]
        for k, row in enumerate(task.rows.tolist()):
            end = row + 1 if name == "forecast" else count
            own, is_seen = rows[: end - 3, :end], split.is_seen[:end].numpy()
            covariance = np.linalg.inv(own[:, ~is_seen].T @ own[:, ~is_seen])
            mean = -covariance @ own[:, ~is_seen].T @ own[:, is_seen] @ poses[:end, 0].numpy()[is_seen]
            at = (~is_seen[:row]).sum()
            expected = stats.norm.logpdf(poses[row, 0], mean[at], covariance[at, at] ** 0.5)
            assert density[k].item() == pytest.approx(expected, abs=1e-4)


def test_the_autoregression_is_calibrated_on_its_own_rotations():
    poses = LieAutoregressive(SO3, [1.2, -0.3], 1e-3 * torch.eye(3), 2000).sample()
    table = gplie.compare(torch.arange(2000) / 30, poses, SO3, priors=["AR(2)"], gap=0.2)
    assert (table.filter(regex="coverage$") - 0.95).abs().max().max() < 0.07


def test_scores_match_scipy_and_the_true_model():
    times, poses = recording(count=600)
    model = {"true": lambda times, poses, group: lie_gp(group, times, poses)}
    table = gplie.compare(times, Rotation.from_quat(poses), SO3, priors=["geodesic"], extra=model)
    split = Split.of(SO3, times, poses, None, None, 10)
    rows, folds, _ = split.tasks["gap"]
    joined = Slerp(times[split.is_seen], Rotation.from_quat(poses[split.is_seen]))(times[rows])
    squares = pd.Series((joined.inv() * Rotation.from_quat(poses[rows])).magnitude() ** 2)
    errors = squares.groupby(folds.numpy()).mean() ** 0.5
    assert table.loc["geodesic", "gap_rotation_error"] == pytest.approx(errors.mean())
    assert table.loc["geodesic", "gap_rotation_error_se"] == pytest.approx(stats.sem(errors))
    posterior = lie_gp(SO3, times, split.poses).predict(times[rows], observation_noise=True)
    density = pd.Series(WrappedNormal(SO3, posterior.mean, posterior.covariance).log_prob(poses[rows]))
    assert table.loc["true", "gap_log_density"] == pytest.approx(density.groupby(folds.numpy()).mean().mean())
    ours = table.attrs["folds"]["gap_rotation_error"]["true"]
    paired = differences(table, "true").loc["geodesic"]
    t = paired["gap_rotation_error"] / paired["gap_rotation_error_se"]
    assert t == pytest.approx(stats.ttest_rel(errors, ours).statistic)
    folds = {column: own for column, own in table.attrs["folds"].items() if column.endswith("error")}
    are_tied = {column: stats.ttest_rel(*own.values()).pvalue > 0.05 for column, own in folds.items()}
    assert ties(table)[list(folds)].all().to_dict() == are_tied and len(set(are_tied.values())) == 2


def test_a_spinning_body_gives_ties_between_samples_and_a_lie_win_in_forecasts():
    times = torch.arange(500) / 20
    poses = observe(SO3, simulate(SO3, travelling(0.5, 3.0, 0.1), times, (), double(3, 1, -2))[0], 0.01)
    poses[[40, 333]] = SO3.exp(torch.randn(2, 3))
    names = ["automatic", "Brownian motion", "quaternion", "Euler angles"]
    table = gplie.compare(times, poses, SO3, priors=names, gap=0.3, horizon=1.0)
    assert table["kind"].tolist() == ["Lie", "Lie", "Euclidean", "Euclidean"] and not table["note"].any()
    ours, theirs = table.loc["automatic"], table.loc["quaternion"]
    assert abs(ours["interpolation_log_density"] - theirs["interpolation_log_density"]) < 0.7
    assert ours["forecast_log_density"] > theirs["forecast_log_density"]
    assert table.loc["Brownian motion", "forecast_rotation_error"] > 3 * ours["forecast_rotation_error"]


def test_every_usual_row_and_your_own_are_scored():
    extra = {"kernel": travelling(1.5), "options": {"kernel": travelling(), "mean_velocity": True}}
    table = gplie.compare(*recording(CIRCLE, 150), CIRCLE, extra=extra)
    assert len(table) == 14 and not table["note"].any() and (table["seconds"] > 0).all()
    assert table.drop(index="geodesic", columns=["log_evidence", "log_evidence_se"]).notna().all().all()
    evidence = table["log_evidence"]
    assert evidence.index[evidence.isna()].tolist() == ["AR(3)", "geodesic", "cosine and sine"]
    assert evidence["unwrapped angle"] == pytest.approx(evidence["automatic"], abs=0.05)
    errors = table["forecast_rotation_error"]
    assert errors["Matern 1/2 velocity"] < errors["Brownian motion"]


def test_on_a_vector_space_the_two_kinds_agree():
    group = gplie.Euclidean(2)
    table = gplie.compare(*recording(group, 120), group, priors=["automatic", "coordinates"])
    scores = table.drop(columns=["kind", "log_evidence_se", "seconds", "note"])
    assert np.allclose(scores.iloc[0], scores.iloc[1])


def test_uneven_times_leave_a_note():
    times = torch.rand(100).cumsum(0)
    table = gplie.compare(times, recording(count=100)[1], SO3, priors=["AR(3)", "geodesic"])
    assert "evenly spaced" in table.loc["AR(3)", "note"] and np.isnan(
        table.loc["AR(3)", "gap_rotation_error"]
    )
    assert ties(table)["gap_rotation_error"].tolist() == [False, True]


def test_too_few_or_too_regular_poses_for_an_autoregression_leave_a_note():
    times = torch.arange(150) / 20
    for data in (recording(count=40), (times, SO3.exp(times[:, None] * double(1, 2, 3)))):
        notes = gplie.compare(*data, SO3, priors=["AR(3)", "geodesic"])["note"]
        assert notes["AR(3)"] and not notes["geodesic"]


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (30, {}, "40 or more different times"),
        (100, {"gap": 3.0}, "no room for 3 gaps"),
        (100, {"gap": 0.001}, "span a step"),
        (100, {"horizon": -1}, "positive number"),
        (100, {"folds": 1}, "folds"),
        (100, {"priors": ["spline"]}, "Choose from: automatic"),
        (100, {"extra": {"geodesic": {}}}, "built-in"),
        (100, {"priors": [], "extra": {"mine": 3}}, "must be a kernel"),
        (100, {"priors": [], "extra": {"mine": lambda *_: None}}, "must give one LieGP"),
    ],
)
def test_bad_requests(count, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gplie.compare(*recording(count=count), SO3, **options)
