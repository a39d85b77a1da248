"""What `fit` chooses by itself: the prior, the outliers and the bursts. And what `summary` says of them."""

import json
import math
from copy import deepcopy
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from torch.testing import assert_close

import gplie
from gplie.cli.demo import tumble
from gplie.kernels import OscillatorKernel, ScaleKernel
from gplie.likelihoods import ContaminatedLikelihood, Site, StudentTLikelihood, WrappedGaussianLikelihood

from ..paths import lie_gp, matern, nees, observe, simulate, travelling

SO3, SE2, PLANE, LINE = gplie.SO3(), gplie.SE2(), gplie.Euclidean(2), gplie.Euclidean(1)


def recording(group, kernel=None, count=400, noise=0.02, **options):
    times = torch.arange(count) * 0.05
    truth = simulate(group, kernel or travelling(1.5), times, **options)[0]
    return times, observe(group, truth, noise), truth


def error(model, times, truth):
    return model.group.difference(model.predict(times).mean, truth).square().mean().sqrt()


def test_finds_an_oscillation_and_its_period():
    swing = ScaleKernel(OscillatorKernel())
    swing.outputscale, swing.base_kernel.period_length, swing.base_kernel.quality_factor = 0.04, 0.7, 15.0
    times, poses, _ = recording(PLANE, swing + travelling(0.5, 2.0, 0.3), 1000)
    table = gplie.fit(times, poses, PLANE).summary().table
    assert table[table.quantity == "period"].value.to_numpy()[:2] == pytest.approx(0.7, rel=0.05)


def test_finds_a_kernel_on_the_path_and_a_mean_velocity():
    times, poses, _ = recording(PLANE, matern(1.5, 0.4, 0.05), 1000, mean_velocity=torch.tensor([2.0, -1.0]))
    model = gplie.fit(times, poses, PLANE)
    assert_close(model.mean_velocity, torch.tensor([2.0, -1.0]), atol=0.05, rtol=0)
    assert model.summary().prior.startswith("Matern")
    assert model.intensity is None


@pytest.mark.parametrize("own", [SE2, SE2.decoupled], ids=repr)
def test_finds_the_group_that_made_the_path(own):
    times, poses, _ = recording(own, travelling(1.5, 2.0, 2.0))
    assert gplie.fit(times, poses, SE2, kernel=travelling(1.5)).prior_group == own


def test_like_axes_share_values_only_if_they_agree():
    space, kernel = gplie.Euclidean(3), travelling(0.5, batch=(3,))
    speeds = {}
    for name, variances in (("same", [1.0, 1, 1]), ("apart", [0.03, 1, 30])):
        kernel.base_kernel.outputscale = torch.tensor(variances)
        times, poses, _ = recording(space, kernel, 600, noise=0.002)
        table = gplie.fit(times, poses, space).summary().table
        speeds[name] = table[table.quantity == "speed"].value.to_numpy()
    assert speeds["same"].max() / speeds["same"].min() < 1.1
    assert speeds["apart"] == pytest.approx(np.sqrt([0.03, 1, 30]), rel=0.4)


def test_error_bars_in_gaps_follow_bursts_and_rests():
    times = torch.arange(2400) * 0.05
    is_burst = (times + 1.2) % 30 < 10
    _, velocity = simulate(SO3, travelling(0.5, 0.3), times)
    truth = SO3.develop(0.05 * (velocity * torch.where(is_burst, 2.0, 0.1)[:, None])[1:])
    in_gap = (times % 2 > 1.62) & (times < 118)
    model = gplie.fit(times[~in_gap], observe(SO3, truth[~in_gap], 0.002), SO3)
    posterior = model.predict(times)
    scores = nees(SO3.difference(posterior.mean, truth), posterior.covariance)
    # One scale for both would give about 3 and 0.01.
    assert 0.5 < scores[in_gap & is_burst].mean() < 2
    assert 0.4 < scores[in_gap & ~is_burst].mean() < 2


def test_units_only_rescale_the_result():
    times, poses, _ = recording(SE2, count=200)
    lengths = torch.tensor([1000.0, 1000.0, 1.0])
    first, second = gplie.fit(times, poses, SE2), gplie.fit(times * 60, poses * lengths, SE2)
    assert first.summary().prior == second.summary().prior
    first, second = first.predict(times + 0.02), second.predict((times + 0.02) * 60)
    assert_close(second.mean / lengths, first.mean, atol=1e-4, rtol=0)
    assert_close(second.stddev / lengths, first.stddev, atol=0, rtol=1e-2)


def test_the_same_input_gives_the_same_model():
    times, poses, _ = recording(SO3, count=100)
    state = torch.get_rng_state()
    first, second = (gplie.fit(times, poses, SO3).state_dict() for _ in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("options", [{}, {"covariance": 4e-4 * np.eye(3)}], ids=["learned", "known"])
def test_wild_poses_are_found_and_cost_little(options):
    times, poses, truth = recording(SO3, count=600)
    rows = sorted({0, 300, 301, 599, *torch.randperm(600)[:14].tolist()})
    spoiled = poses.index_put((torch.tensor(rows),), SO3.normalize(torch.randn(len(rows), 4)))
    clean, robust = (gplie.fit(times, own, SO3, **options) for own in (poses, spoiled))
    assert clean.summary().outliers == [] and not isinstance(clean.likelihood, ContaminatedLikelihood)
    assert robust.summary().outliers == rows
    assert error(robust, times, truth) < 1.1 * error(clean, times, truth)
    assert json.loads(json.dumps(robust.fit_report, allow_nan=False)) == robust.fit_report
    if not options:
        # With no first guess from the fit, the likelihood finds the same poses by itself.
        again = gplie.models.LieGP(times, spoiled, deepcopy(robust.likelihood), deepcopy(robust.covar_module))
        again.intensity, again.mean_velocity = robust.intensity, robust.mean_velocity
        assert error(again, times, robust.predict(times).mean) < 1e-4


@pytest.mark.parametrize("seed", [14, 27, 37, 41])
def test_simulations_that_once_went_wrong(seed, monkeypatch):
    """Among them a fine sensor beside a gap, where a smooth prior is too sure of itself."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    result = import_module("accuracy").simulation(seed)
    assert result["least noise found over true"] > 0.3 and result["error over noise"] < 1.2
    assert result["outliers"] == 0


def test_a_given_likelihood_is_kept():
    times, poses, truth = recording(SO3, count=200)
    poses[[40, 120]] = SO3.normalize(torch.randn(2, 4))
    model = gplie.fit(times, poses, SO3, kernel=travelling(1.5), likelihood=StudentTLikelihood(SO3))
    assert isinstance(model.likelihood, StudentTLikelihood) and error(model, times, truth) < 0.015


def test_the_contaminated_site_has_the_mixtures_value_and_slope():
    likelihood = ContaminatedLikelihood(PLANE)
    likelihood.noise, likelihood.outlier_noise, likelihood.outlier_rate = torch.tensor([0.01, 0.04]), 2.0, 0.1

    def density(miss):
        good, wild = (multivariate_normal(cov=np.diag(v)).pdf(miss) for v in ([0.01, 0.04], [2.01, 2.04]))
        return math.log(0.9 * good + 0.1 * wild)

    for miss in ([0.05, 0.1], [0.3, 0.4], [2.0, -1.0]):
        site = Site(
            *(part[0].detach() for part in likelihood.site(torch.zeros(1, 2), None, torch.tensor([miss])))
        )
        assert multivariate_normal(cov=site.noise).logpdf(site.value) + site.log_scale == pytest.approx(
            density(miss)
        )
        slope = [(density(miss - step) - density(miss + step)) / 2e-6 for step in 1e-6 * np.eye(2)]
        assert torch.linalg.solve(site.noise, site.value).tolist() == pytest.approx(slope, rel=1e-5)


def test_finds_the_optical_jumps(recordings):
    track = gplie.io.read_trajectory(recordings / "repoimu/TStick_Test06_Trial1.csv")
    times, poses = track.times[-2000:], track.poses[-2000:]
    summary = gplie.fit(times, poses, SO3).summary()
    assert times[summary.jumps].tolist() == pytest.approx([87.69, 89.46], abs=0.015)
    assert len(summary.outliers) < 20


@pytest.mark.parametrize("share", [False, True])
def test_a_ragged_batch_with_a_body_at_rest_in_float32(share):
    clips = [
        recording(SO3, count=count, noise=noise) for count, noise in ((250, 0.02), (40, 0.02), (120, 0.005))
    ]
    clips[0][1][77] = SO3.retract(clips[0][1][77], torch.tensor([2.0, 1, 0]))
    clips += [] if share else [(clips[1][0], *(SO3.exp(torch.ones(40, 3)),) * 2)]
    times, poses = gplie.pad([clip[0] for clip in clips], [clip[1].float() for clip in clips])
    model = gplie.fit(times, poses, SO3, share=share)
    mean, noise = model.predict(times).mean, model.likelihood.noise.sqrt()
    assert mean.dtype == torch.float32 and noise.shape == ((3,) if share else (4, 3))
    for own, (stamps, _, truth) in zip(mean, clips, strict=True):
        assert SO3.difference(own[: len(stamps)].double(), truth).square().mean().sqrt() < 0.015
    if not share:
        assert_close(noise[:3].mean(1), torch.tensor([0.02, 0.02, 0.005]).float(), rtol=0.25, atol=0)
        assert model.summary().outliers == [[77], [], [], []] and "Medians of 4 series" in str(
            model.summary()
        )


@pytest.mark.parametrize("count, noise", [(3, 1e-3), (5, 0.3), (8, 1e-6), (30, 0.3)])
def test_a_few_poses_keep_some_noise(count, noise):
    times, poses, _ = recording(SO3, count=count, noise=noise)
    model = gplie.fit(times, poses, SO3)
    assert model.likelihood.noise.sqrt().min() > 0.2 * noise
    assert model.predict(times + 1).covariance.isfinite().all() and "Prior" in str(model.summary())


def test_standard_errors_match_the_scatter_of_repeats():
    times = torch.arange(500) * 0.05
    poses = observe(LINE, simulate(LINE, travelling(0.5, 0.4, 4.0), times, batch=(150,))[0], 0.02)
    summary = gplie.fit(times, poses, LINE, kernel=travelling()).summary()
    truths = {"speed": (2.0, "m/s"), "lengthscale": (0.4, "s"), "noise": (0.02, "m")}
    for quantity, rows in summary.table.groupby("quantity"):
        assert rows.value.median() == pytest.approx(truths[quantity][0], rel=0.06)
        assert rows.error.median() == pytest.approx(rows.value.std(), rel=0.25)
        assert set(rows.unit) == {truths[quantity][1]} and rows.is_determined.all()
    assert summary.calibration == pytest.approx({"nees": 1, "coverage": 0.95}, abs=0.02)


def test_summary_says_when_a_lengthscale_is_undetermined():
    times, poses, _ = recording(LINE, travelling(0.5, 1000.0, 100.0), 100)
    assert "cannot determine the lengthscale" in str(
        gplie.fit(times, poses, LINE, kernel=travelling()).summary()
    )


def test_summary_of_a_model_built_by_hand_shows_its_overconfidence():
    times, poses, _ = recording(SO3)
    summary = lie_gp(SO3, times, poses, travelling(1.5), noise=1e-4).summary()
    assert summary.calibration["nees"] == pytest.approx(4, rel=0.2) and (summary.table.error > 0).all()


def test_a_fixed_noise_stays_fixed():
    times, poses, _ = recording(SO3, count=100)
    likelihood = WrappedGaussianLikelihood(SO3).requires_grad_(False)
    likelihood.noise = 3e-4
    assert_close(gplie.fit(times, poses, SO3, likelihood=likelihood).likelihood.noise, likelihood.noise)


def test_slow_rhythms_are_found_across_many_fast_gaps():
    group, times = gplie.SO3(), torch.arange(800) / 20
    truth = torch.tensor(tumble(3 * times.numpy())[0].as_quat())
    poses = observe(group, truth, 0.02).masked_fill((times % 5 > 4)[:, None], torch.nan)
    model = gplie.fit(times, poses, group, progress=False)
    # The body turns by about 300° in the last second, which is forecast.
    assert group.difference(model.predict(times[-1:]).mean, truth[-1:]).norm().rad2deg() < 30
