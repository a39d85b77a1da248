"""Every name that the manual lists, the bodies that names and labels tell apart, and missing poses."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.transform import Rotation

import gplie
from gplie.io import from_dataframe, read_trajectory, write_trajectory

from .motion import assert_poses, assert_times, poses_at, rows_of

TIMES = np.arange(20) / 8
POSES, OTHER = poses_at(TIMES), poses_at(TIMES, 1)
POSITIONS = [
    "{}",
    "t{}",
    "p{}",
    "p_{}",
    "pos_{}",
    "pose.position.{}",
    "transform.translation.{}",
    "P{} [mm]",
    "{}_px",
]
QUATERNIONS = ["q{}", "quat_{}", "pose.orientation.{}", "transform.rotation.{}", "r{}", "{}"]


@pytest.mark.parametrize("quaternion", QUATERNIONS)
@pytest.mark.parametrize("position", POSITIONS)
def test_names_of_a_pose(read, position, quaternion):
    names = ["t", *map(position.format, "xyz"), "speed", *map(quaternion.format, "wxyz")]
    values = np.c_[TIMES, POSES[:, :3], TIMES, POSES[:, [6, 3, 4, 5]]]
    assert_poses(read(",".join(names) + "\n" + rows_of(values)).poses, POSES)
    assert_poses(from_dataframe(pd.DataFrame(values, columns=names)).poses, POSES)


@pytest.mark.parametrize("time", ["t", "time", "timestamp", "stamp", "datetime", "field.header.stamp"])
@pytest.mark.parametrize(
    "yaw", ["yaw", "heading", "theta", "θ", "angle", "psi", "azimuth", "bearing", "wind direction"]
)
def test_names_of_the_time_and_a_heading(read, time, yaw):
    track = read(f"{yaw},{time}\n1.5,0.25\n")
    assert (track.group, track.times.tolist(), track.poses.tolist()) == (gplie.Circle(), [0.25], [[1.5]])


@pytest.mark.parametrize("name", ["frame", "frame_id", "packet_counter", "sample", "seq"])
def test_names_of_a_counter(read, name):
    assert_times(read(f"{name},yaw\n4,1\n5,1.1\n8,1.4\n", input_rate=2), [0, 0.5, 2])


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("spelling", ["r{}{}", "m{}{}", "Mat[{}][{}]"])
def test_names_of_a_matrix(read, spelling, first):
    names = [spelling.format(i + first, j + first) for i in range(3) for j in range(4)]
    matrices = np.concatenate([Rotation.from_quat(POSES[:, 3:]).as_matrix(), POSES[:, :3, None]], 2)
    assert_poses(read("t," + ",".join(names) + "\n" + rows_of(TIMES, matrices)).poses, POSES)


@pytest.mark.parametrize(
    "header",
    [
        "x,y,pos_x,pos_y,pos_z,qx,qy,qz,qw",
        "u,v,position[0],position[1],position[2],qx,qy,qz,qw",
        "u,v,head_x,head_y,head_z,head_qx,head_qy,head_qz,head_qw",
        "u,v,x,y,z,x,y,z,w",
    ],
)
def test_columns_that_are_spelled_alike_belong_together(read, header):
    assert_poses(read(f"t,{header}\n" + rows_of(TIMES, OTHER[:, :2], POSES)).poses, POSES)


@pytest.mark.parametrize(
    "header, lacks",
    [
        ("east,y,z,qx,qy,qz,qw", "x"),
        ("x,y,height,qx,qy,qz,qw", "z"),
        ("x,north,z,a,b,c,d", "y"),
        ("east,north,z,a,b,c,d", "x, y"),
        ("x,y,z,qx,qy,qz,scalar", "qw"),
        ("x,y,z,roll,b,yaw,d", "pitch"),
    ],
)
def test_part_of_a_position_or_rotation_is_refused(read, header, lacks):
    with pytest.raises(ValueError, match=f"but not {lacks}\\. .*--columns"):
        read(f"t,{header}\n" + rows_of(TIMES, POSES))


def test_axes_that_are_named_are_read(read):
    track = read("t,x,north,z\n" + rows_of(TIMES, POSES[:, :3]), columns="x=x,z=z")
    np.testing.assert_allclose(track.poses, POSES[:, [0, 2]])


def test_a_row_of_groups_above_whole_names(read):
    track = read("Details,Values,,\ndate,x,y,z\n1970-01-01 00:00:01.5,1,2,3\n")
    assert (track.times.tolist(), track.poses.tolist()) == ([1.5], [[1, 2, 3]])


AXES = ["x", "y", "z", "qx", "qy", "qz", "qw"]
WIDE = ",".join(["t", *(f"{body}_{axis}" for body in ("left", "right") for axis in AXES), "acc_x"]) + "\n"
WIDE += rows_of(TIMES, POSES, OTHER, TIMES)


def test_prefixes_name_bodies(read, tmp_path):
    track = read(WIDE)
    write_trajectory(tmp_path / "out.txt", track, extra={"speed": np.ones((2, 20))})
    write_trajectory(tmp_path / "plain.csv", replace(track, source=None))
    for result in (track, read_trajectory(tmp_path / "out.txt"), read_trajectory(tmp_path / "plain.csv")):
        assert result.names == ("left", "right")
        assert_poses(result.poses, [POSES, OTHER])
    assert (tmp_path / "out.txt").read_text().startswith(WIDE.split("\n")[0] + ",left.speed,right.speed\n")
    assert_poses(read(WIDE, body="right").poses, OTHER)
    with pytest.raises(ValueError, match="--body takes one of left, right"):
        read(WIDE, body="middle")
    with pytest.raises(ValueError, match="one body, not a batch.*--body"):
        write_trajectory(tmp_path / "out.tum", track)


@pytest.mark.parametrize("order", [np.arange(40), np.arange(40).reshape(2, 20).T.ravel()])
@pytest.mark.parametrize("lag", [0, 0.01])
def test_labels_name_bodies(read, tmp_path, order, lag):
    labels, poses = np.repeat(["cup", "lid"], 20)[order], np.r_[POSES, OTHER][order]
    text = f"t,object,{','.join(AXES)}\n" + rows_of(np.r_[TIMES, TIMES + lag][order], labels, poses)
    track = read(text)
    assert track.names == ("cup", "lid")
    for own, name, expected in zip(track.poses.numpy(), track.names, (POSES, OTHER), strict=True):
        assert_poses(own[labels == name], expected)
        assert np.isnan(own[labels != name]).all()
    write_trajectory(tmp_path / "out.txt", replace(track, poses=torch.nan_to_num(track.poses, 0.5)))
    assert_poses(pd.read_csv(tmp_path / "out.txt")[AXES], poses)
    assert_times(read(text, body="lid"), TIMES + lag)


@pytest.mark.parametrize("labels", [np.arange(20), np.arange(20) // 7, np.arange(20) % 2])
def test_labels_along_one_path_are_no_bodies(read, labels):
    assert_poses(read(f"t,id,{','.join(AXES)}\n" + rows_of(TIMES, labels, POSES)).poses, POSES)


@pytest.mark.parametrize("hints", [{}, {"missing": 0}])
def test_zeros_while_occluded(read, hints):
    poses = np.r_[[[0, 0, 0, 0, 0, 0, 1]], POSES[1:]]
    hidden = np.isin(np.arange(20), [5, 6, 7, 12])[:, None]
    track = read(rows_of(TIMES, np.where(hidden, 0, poses), separator=" "), **hints)
    assert_poses(track.poses, np.where(hidden, np.nan, poses))


@pytest.mark.parametrize("mark", [0, -1])
def test_a_placeholder_that_is_also_a_true_value(read, mark):
    values = np.array([[mark, 2, 1], [mark, mark, mark], [0.5, mark, 1.5], [-2, -1.5, mark], [1, 1, -3]])
    track = read("t,x,y,z\n" + rows_of(TIMES[:5], values), missing=mark)
    np.testing.assert_array_equal(track.poses, np.where([[0], [1], [0], [0], [0]], np.nan, values))


def test_a_placeholder_in_one_cell_within_the_columns_range(read):
    values = np.linspace(-9000, 9000, 20)
    track = read("t,x,y\n" + rows_of(TIMES, values, np.where(TIMES == 2, -7999, values)), missing=-7999)
    assert track.poses.isnan().any(-1).tolist() == (TIMES == 2).tolist()
