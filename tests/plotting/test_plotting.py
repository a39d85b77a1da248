import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import gplie
from gplie.plotting import (
    plot_batch,
    plot_comparison,
    plot_evidence,
    plot_fit,
    plot_path,
    plot_prior_samples,
    plot_series,
)

from ..paths import lie_gp

TIMES = np.linspace(0, 10, 201)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def drawn(ax, label):
    return next(artist for artist in (*ax.lines, *ax.collections) if artist.get_label().startswith(label))


def half_width(ax, time):
    corners = drawn(ax, "±2σ").get_paths()[0].vertices
    return np.ptp(corners[corners[:, 0] == time, 1]) / 2


def test_angles_run_on_past_half_a_turn():
    wrapped = np.angle(np.exp(2j * TIMES))[:, None]
    (ax,) = plot_series(gplie.Circle(), TIMES[::-1], wrapped[::-1], observed=(TIMES, wrapped + 0.1))
    np.testing.assert_allclose(drawn(ax, "mean").get_ydata(), np.degrees(2 * TIMES), atol=1e-9)
    np.testing.assert_allclose(drawn(ax, "observed").get_ydata(), np.degrees(2 * TIMES + 0.1), atol=1e-9)


@pytest.mark.parametrize("axis", "xyz")
def test_a_spin_about_any_axis_is_one_straight_line(axis):
    poses = Rotation.from_euler(axis, 2 * TIMES[:, None]).as_quat() * (-1) ** np.arange(201)[:, None]
    curves = [drawn(ax, "mean").get_ydata() for ax in plot_series(gplie.SO3(), TIMES, poses)]
    np.testing.assert_allclose(
        sorted(curves, key=np.ptp), [0 * TIMES, 0 * TIMES, np.degrees(2 * TIMES)], atol=1e-9
    )


def test_bands_and_ellipses_are_in_the_world_frame():
    # The body faces along y, so its forward uncertainty lies along y.
    poses = np.c_[0 * TIMES, TIMES, np.full(201, np.pi / 2)]
    covariance = np.broadcast_to(np.diag([0.3, 0.1, 0.05]) ** 2, (201, 3, 3))
    widths = [half_width(ax, 5.0) for ax in plot_series(gplie.SE2(), TIMES, poses, covariance)]
    np.testing.assert_allclose(widths, [0.2, 0.6, np.degrees(0.1)], rtol=1e-4)
    for scale, label in ((1, "2σ"), (1e-4, "2σ, drawn 100 times as large")):
        rings = drawn(plot_path(gplie.SE2(), poses, scale * covariance), "2σ")
        assert rings.get_label() == label
        np.testing.assert_allclose(np.abs(rings.get_xydata()[:49]).max(0), [0.2, 0.6], rtol=1e-4)


def test_paths_in_space_have_equal_scales_and_rotations_lie_on_the_sphere():
    poses = gplie.SE3().exp(torch.tensor(TIMES[:, None] * [3, 0, 0.1, 0, 0, 1]))
    ax = plot_path(gplie.SE3(), poses)
    np.testing.assert_allclose(np.transpose(ax.lines[0].get_data_3d()), poses[:, :3])
    assert np.ptp(np.ptp([ax.get_xlim(), ax.get_ylim(), ax.get_zlim()], axis=1) / ax.get_box_aspect()) < 1e-9
    turns = Rotation.from_euler("x", TIMES[:, None])
    line = plot_path(gplie.SO3(), turns.as_quat()).lines[0].get_data_3d()
    np.testing.assert_allclose(line, [0 * TIMES, -np.sin(TIMES), np.cos(TIMES)], atol=1e-12)
    with pytest.raises(ValueError, match="plot_series"):
        plot_path(gplie.Circle(), TIMES[:, None])


def test_a_fit_shows_its_gap_and_its_outlier():
    angles = (np.sin(TIMES) + np.random.default_rng(0).normal(0, 0.02, 201))[:, None]
    angles[41:80], angles[150] = np.nan, angles[150] + 0.4
    (ax,) = plot_fit(gplie.fit(TIMES, angles, gplie.Circle()), TIMES, angles, gplie.Circle())["series"]
    assert drawn(ax, "outlier").get_xdata().tolist() == [7.5]
    (gap,) = drawn(ax, "gap").get_paths()
    np.testing.assert_allclose([gap.vertices[:, 0].min(), gap.vertices[:, 0].max()], [2, 4])
    assert half_width(ax, 3.0) > 1.5 * half_width(ax, 6.0)


@pytest.mark.parametrize("unit, ticks", [("ms", 10**3), ("ns", 10**9), (None, 10**9)])
def test_a_fit_is_drawn_in_seconds_whatever_its_stamps(unit, ticks):
    stamps = 1_700_000_000 * ticks + np.rint(TIMES * ticks).astype(np.int64)
    stamps = stamps if unit else stamps.astype("datetime64[ns]")
    turns = Rotation.from_euler("z", 0.1 * TIMES[:, None])
    model = lie_gp(gplie.SO3(), stamps, turns.as_quat(), time_unit=unit)
    yaw, _, roll = plot_fit(model, stamps, turns, gplie.SO3())["series"]
    seconds, degrees = drawn(yaw, "mean").get_data()
    assert roll.get_xlabel() == "seconds since 1700000000.000" and seconds[-1] == 10
    np.testing.assert_allclose(degrees, np.degrees(0.1 * seconds), atol=0.1)


def test_thinning_keeps_the_band_in_a_gap():
    dense = np.linspace(0, 4, 50_001)
    times, variances = np.r_[dense, 5.0, 6 + dense], np.full((100_003, 1, 1), 1e-4)
    variances[len(dense)] = 1.0
    (ax,) = plot_series(gplie.Euclidean(1), times, 0 * times[:, None], variances)
    assert half_width(ax, 5.0) == pytest.approx(2) and len(drawn(ax, "mean").get_xdata()) < 40_000


@pytest.mark.parametrize("group", [gplie.Circle(), gplie.SO3()])
def test_prior_samples_are_smoother_at_longer_lengthscales(group):
    def roughness(ax):
        points = [line.get_data_3d() if group.dim == 3 else line.get_data() for line in ax.lines[:4]]
        return np.abs(np.diff(points, 2)).mean()

    short, long = plot_prior_samples(group, (0.05, 5.0))
    assert roughness(short) > 3 * roughness(long)


def test_outliers_come_from_the_fits_report_in_both_panels():
    group, poses = gplie.Euclidean(2), np.c_[np.sin(TIMES), TIMES]
    model = lie_gp(group, TIMES, np.stack([poses, poses]))
    model.fit_report = {"outliers": [[], [20, 100]]}
    clean, marked = plot_batch(model, TIMES, model.train_targets, group)
    assert "outlier" not in [line.get_label() for line in clean["series"][0].lines]
    assert drawn(marked["series"][0], "outlier").get_xdata().tolist() == [1.0, 5.0]
    np.testing.assert_allclose(drawn(marked["path"], "outlier").get_xydata(), poses[[20, 100]])


def test_the_evidence_curve_passes_through_the_models_own_and_says_what_was_held():
    model = lie_gp(gplie.Circle(), TIMES, np.sin(TIMES))
    ax = plot_evidence(model, refit=False, label="$5 gyro $^")
    lengthscales, evidence = drawn(ax, "$5 gyro $^ (other hyperparameters held)").get_data()
    assert (lengthscales[0], lengthscales[8], lengthscales[-1]) == pytest.approx((0.1, 1.0, 10.0))
    assert evidence[8] == pytest.approx(model.log_evidence()[0].item())
    refitted = drawn(plot_evidence(model, [1.0], ax=ax), "other hyperparameters refitted")
    assert refitted.get_ydata()[0] > evidence[8] + 1
    ax.figure.canvas.draw()


def test_the_comparison_chart_shows_the_table():
    angles = np.sin(TIMES) + np.random.default_rng(0).normal(0, 0.02, 201)
    table = gplie.compare(TIMES, angles, gplie.Circle(), priors=["AR(3)", "geodesic"])
    axes = plot_comparison(table)
    assert axes.shape == (3, 3) and [label.get_text() for label in axes[1, 0].get_yticklabels()] == list(
        table.index
    )
    bars, marks = axes[1, 0].collections
    np.testing.assert_allclose(marks.get_offsets()[:, 0], np.degrees(table["gap_rotation_error"]))
    np.testing.assert_allclose(
        np.ptp(bars.get_segments(), axis=1)[:, 0], 2 * np.degrees(table["gap_rotation_error_se"])
    )
