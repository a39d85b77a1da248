"""Stamps are read rightly, or refused with their line and the cause."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.transform import Rotation

import gplie
from gplie.io import Trajectory, from_dataframe, read_trajectory, write_trajectory

from .motion import assert_poses, assert_times, poses_at, rows_of

FRAMES = np.r_[0:30, 36:66]
TIMES = FRAMES / 20
POSES = poses_at(TIMES)
NAMES = "x,y,z,qx,qy,qz,qw\n"


def tum(stamps, poses=POSES):
    return rows_of(stamps, poses, separator=" ")


@pytest.mark.parametrize(
    "start, ticks, unit",
    [(20_000_000, 50_000, "us"), (0, 50, "ms"), (1_500_000_000, 50_000, "us"), (3e9, 5e7, "ns")],
)
@pytest.mark.parametrize("header", ["", "time x y z qx qy qz qw\n"])
def test_ticks_since_boot_need_their_unit(read, header, start, ticks, unit):
    text = header + tum(start + ticks * FRAMES)
    with pytest.raises(ValueError, match=r"line \d: .*--time-unit") as error:
        read(text)
    assert "--input-rate" not in str(error.value)
    with pytest.raises(ValueError, match="has a time column"):
        read(text, input_rate=20)
    assert_times(read(text, time_unit=unit), start / (20 * ticks) + TIMES)


@pytest.mark.parametrize(
    "name, stamps",
    [
        ("timestamp", 1_700_000_000 + FRAMES),
        ("timestamp", 1_700_000_000 + 3600 * FRAMES),
        ("timestamp", 1_700_000_400 + 600 * FRAMES),
        ("t", FRAMES),
        ("stamp [s]", 10 * FRAMES),
    ],
)
def test_whole_numbers_that_can_only_be_seconds(read, name, stamps):
    assert_times(read(f"{name},{NAMES}" + rows_of(stamps, POSES)), stamps)


@pytest.mark.parametrize("rows", [3, 4])
def test_kitti_360_counts_frames(read, tmp_path, rows):
    matrices = gplie.SE3().to_matrix(torch.tensor(POSES))[:, :rows]
    text = rows_of(FRAMES + 1, matrices, separator=" ")
    with pytest.raises(ValueError, match="line 1: the stamps are whole numbers.*--input-rate"):
        read(text)
    track = read(text, input_rate=20)
    write_trajectory(tmp_path / "out.txt", track)
    for result in (track, read_trajectory(tmp_path / "out.txt", input_rate=20)):
        assert_times(result, TIMES)
        assert_poses(result.poses, POSES)
    write_trajectory(tmp_path / "out.txt", replace(track, times=track.times / 2))
    assert_times(read_trajectory(tmp_path / "out.txt"), TIMES / 2)


def test_key_frames_are_read_by_following_the_hint(read):
    text = tum(5 * FRAMES)
    with pytest.raises(ValueError, match="add --columns frame=1"):
        read(text, input_rate=100)
    assert_times(read(text, input_rate=100, columns="frame=1"), TIMES)


@pytest.mark.parametrize("form", ["tum", "kitti", "csv"])
@pytest.mark.parametrize("step", [1.0, 10.0])
def test_whole_seconds_that_we_write_are_read_back(tmp_path, form, step):
    write_trajectory(
        tmp_path / "a.txt", Trajectory(torch.tensor(step * FRAMES), torch.tensor(POSES), gplie.SE3()), form
    )
    assert_times(read_trajectory(tmp_path / "a.txt"), step * FRAMES)


def test_a_dataframes_floats_are_seconds_and_its_integers_are_checked():
    assert_times(from_dataframe(pd.DataFrame({"t": 50.0 * FRAMES, "x": TIMES})), 50 * FRAMES)
    with pytest.raises(ValueError, match="whole numbers"):
        from_dataframe(pd.DataFrame({"t": 50 * FRAMES, "x": TIMES}))


@pytest.mark.parametrize(
    "head, hints",
    [
        ("frame", {"input_rate": 20}),
        ("# Sample rate: 20 Hz\n# Baud rate: 9600\npacket_counter", {}),
        ("# Sample rate: 50 Hz\nseq", {"input_rate": 20}),
        ("n", {"input_rate": 20, "columns": "frame=n"}),
    ],
)
@pytest.mark.parametrize("first, period", [(7, 2**40), (250, 2**8), (65_520, 2**16), (65_503, 2**16)])
def test_a_counter_and_a_rate_are_the_time(read, head, hints, first, period):
    assert_times(read(f"{head},{NAMES}" + rows_of((first + FRAMES) % period, POSES), **hints), TIMES)


@pytest.mark.parametrize("offset", [0, 2**31])
def test_microseconds_that_overflow(read, offset):
    counts = 2**32 - 1_000_000 + 50_000 * FRAMES
    track = read("time_us," + NAMES + rows_of(counts % 2**32 - offset, POSES))
    assert_times(track, (counts - offset) / 1e6)


@pytest.mark.parametrize("joint, width", [(".", 9), (".", 6), ("", 9)])
@pytest.mark.parametrize("step", [0.013, 0.503])
def test_fractions_without_their_leading_zeros(read, joint, width, step):
    whole, part = np.divmod(
        1_700_000_000 * 10**width + 12_345 + round(step * 10**width) * 3 * np.arange(60), 10**width
    )
    stamps = [f"{a}{joint}{b}" for a, b in zip(whole, part, strict=True)]
    track = read("# t x y z qx qy qz qw\n" + tum(stamps))
    assert_times(track, whole + part / 10**width, 3e-7)


def test_fractions_without_their_trailing_zeros_are_left_alone(read):
    for stamps in ([0.5, 1.25, 2.125], 0.125 * np.arange(60), np.round(np.arange(60) / 3, 9)):
        assert_times(read(tum(stamps, poses_at(stamps))), stamps)


@pytest.mark.parametrize("marks", [",.", ".,", "\xa0,"])
def test_thousands_separators(read, marks):
    def column(values, digits):
        return [f"{value:,.{digits}f}".translate(str.maketrans(",.", marks)) for value in values]

    places = column(900 + 100 * TIMES, 2), column(TIMES, 2)
    for name, counts, hints in (("t [us]", 50_000 * FRAMES, {}), ("frame", 990 + FRAMES, {"input_rate": 20})):
        track = read(f"{name};x;y\n" + rows_of(column(counts, 0), *places, separator=";"), **hints)
        assert_times(track, TIMES)
        np.testing.assert_allclose(track.poses[:, 0], 900 + 100 * TIMES)


def test_seconds_and_microseconds_in_two_columns(read):
    assert_times(read("sec,usec," + NAMES + rows_of(FRAMES // 20, FRAMES % 20 * 50_000, POSES)), TIMES)


@pytest.mark.parametrize(
    "stamps",
    [
        np.where(FRAMES < 46, TIMES, TIMES - 1.987),
        np.where(FRAMES < 46, TIMES, TIMES - 0.51),
        np.where(FRAMES < 46, TIMES + 100, TIMES),
        np.where(FRAMES == 46, 0, TIMES + 1.7e9),
    ],
    ids=["restart", "small step", "no overlap", "one stamp"],
)
def test_a_clock_that_steps_back_is_named(read, stamps):
    noisy = POSES + np.random.default_rng(0).normal(0, 1e-3, POSES.shape)
    with pytest.raises(ValueError, match="line 41: the clock steps back"):
        read(tum(stamps, noisy))


def test_a_counter_that_restarts_is_no_overflow(read):
    frames = np.r_[200:240, 0:20]
    with pytest.raises(ValueError, match="line 42: the clock steps back"):
        read("frame," + NAMES + rows_of(frames, poses_at(np.arange(60) / 20)), input_rate=20)


ORDERS = {
    "shuffled": np.random.default_rng(0).permutation(60),
    "reversed": np.arange(60)[::-1],
    "halves swapped": np.r_[25:60, 0:25],
    "neighbours swapped": np.arange(60) ^ 1,
    "two loggers": np.r_[0:60:2, 1:60:2],
    "twice": np.r_[0:60, 0:60],
    "each row five times": np.arange(60).repeat(5),
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("noise", [0, 1e-3, 0.3])
def test_rows_of_one_path_may_come_in_any_order(read, order, noise):
    errors = np.random.default_rng(1).normal(0, noise, (len(order), 6))
    turns = Rotation.from_quat(POSES[order, 3:]) * Rotation.from_rotvec(errors[:, 3:])
    assert_times(
        read(tum(TIMES[order], np.c_[POSES[order, :3] + errors[:, :3], turns.as_quat()])), TIMES[order]
    )


@pytest.mark.parametrize(
    "stamps, message",
    [
        (["0.000000"] * 60, "line 2: every stamp is 0.000000"),
        (["1.7E+09"] * 60, "every stamp is 1.7E"),
        ([""] * 60, "the time column is empty"),
        (["NaN"] * 60, "the time column is empty"),
        (1_700_000_000 + np.arange(60) // 10, "line 3: about 10 poses share each stamp"),
    ],
)
def test_useless_stamps_give_way_to_a_rate(read, tmp_path, stamps, message):
    times = np.arange(60) / 10
    text = "t," + NAMES + rows_of(stamps, poses_at(times))
    with pytest.raises(ValueError, match=f"{message}.*--input-rate"):
        read(text)
    write_trajectory(tmp_path / "out.txt", read(text, input_rate=10))
    assert_times(read_trajectory(tmp_path / "out.txt"), times)


def test_the_date_formats_that_are_offered_work(read):
    text = "time,yaw\n01/02/2024 10:00:00,1\n01/02/2024 10:00:00.5,1\n"
    with pytest.raises(ValueError) as error:
        read(text)
    forms = str(error.value).split("'")[3::2]
    starts = {pd.Timestamp(read(text, date_format=form).times[1].item(), unit="s") for form in forms}
    assert starts == {pd.Timestamp(f"2024-{day} 10:00:00.5") for day in ("01-02", "02-01")}
