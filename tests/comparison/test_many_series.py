"""A table of many series against each one's own table and SciPy's statistics."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.spatial.transform import Rotation

import gplie
from gplie.comparison import by_series, differences, ties

from ..paths import lie_gp, travelling
from .test_compare import SO3, recording

OPTIONS = {
    "priors": ["geodesic"],
    "extra": {
        "true": lambda times, poses, group: lie_gp(group, times, poses),
        "rough": lambda times, poses, group: lie_gp(group, times, poses, travelling(variance=30.0)),
    },
}


def clips(*counts):
    return map(list, zip(*(recording(count=count) for count in counts), strict=True))


def scores(table):
    return table.drop(columns=["kind", "seconds", "note", "poses"], errors="ignore")


def test_scores_errors_and_tests_run_over_the_series():
    times, poses = clips(70, 120, 90)
    table = gplie.compare(times, poses, SO3, names=["a", "b", "c"], **OPTIONS)
    assert table.attrs["gap"] == pytest.approx(0.1)
    alone = [gplie.compare(*clip, SO3, gap=0.1, **OPTIONS) for clip in zip(times, poses, strict=True)]
    for name, own in zip("abc", alone, strict=True):
        pd.testing.assert_frame_equal(scores(by_series(table).loc[name]), scores(own))
    for column in ("gap_rotation_error", "forecast_log_density", "log_evidence"):
        true, rough = ([own.loc[prior, column] for own in alone] for prior in OPTIONS["extra"])
        assert table.loc["true", column] == pytest.approx(np.mean(true))
        assert table.loc["true", f"{column}_se"] == pytest.approx(stats.sem(true))
        paired = differences(table, "true").loc["rough"]
        assert paired[column] / paired[f"{column}_se"] == pytest.approx(
            stats.ttest_rel(rough, true).statistic
        )
    assert ties(table)["log_evidence"].tolist() == [False, True, stats.ttest_rel(rough, true).pvalue > 0.05]
    assert by_series(table.loc[["true"], ["log_evidence"]]).shape == (3, 2)


def test_padded_clips_lists_of_objects_and_batches_agree():
    times, poses = clips(60, 80)
    expected = scores(gplie.compare(times, poses, SO3, priors="geodesic"))
    padded = gplie.pad(times, poses)
    dates = [pd.Timestamp("2020") + pd.to_timedelta(own.numpy(), "s") for own in times]
    for data in (
        padded,
        (padded[0][None], padded[1][None]),
        (dates, [Rotation.from_quat(own) for own in poses]),
    ):
        pd.testing.assert_frame_equal(scores(gplie.compare(*data, SO3, priors="geodesic")), expected)
    column = gplie.compare(times[0][:, None].tolist(), poses[0], SO3, priors="geodesic")
    assert len(by_series(column)) == 1


def test_a_row_that_fails_on_one_series_has_no_mean():
    times, poses = clips(200, 200)
    times[1] = torch.rand(200).cumsum(0) / 10
    table = gplie.compare(times, poses, SO3, priors=["AR(1)", "geodesic"], names=["even", "uneven"])
    assert (
        table.loc["AR(1)", "note"].startswith("Series uneven: ") and scores(table).loc["AR(1)"].isna().all()
    )
    assert by_series(table).loc[("even", "AR(1)"), "gap_rotation_error"] > 0


def test_bad_series_are_named():
    times, poses = clips(60, 30)
    for data, options, message in (
        ((times, poses), {}, "Series 1: Comparing needs"),
        ((times, poses[::-1]), {"names": ["a", "b"]}, "Series a: times must have"),
        ((times, poses[:1]), {}, "2 clips of times"),
        ((times, poses), {"names": ["a"]}, "2 series, and 1 names"),
        ((times, poses), {"names": ["a", "a"]}, "named 'a'"),
    ):
        with pytest.raises(ValueError, match=message):
            gplie.compare(*data, SO3, **options)
