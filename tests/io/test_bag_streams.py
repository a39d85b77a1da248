"""Bags as robots record them: their clocks, frames, chains of transforms and covariances."""

import sys

import numpy as np
import pytest
import torch
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import RigidTransform, Rotation, Slerp

import gplie
from gplie.io import read_trajectory

from .motion import assert_poses, assert_times, poses_at

STORE = get_typestore(Stores.ROS2_HUMBLE)
TIMES, WALL = np.arange(40) / 10, 1_700_000_000
POSES = poses_at(TIMES)


def make(name, *fields, package="geometry_msgs"):
    return STORE.types[f"{package}/msg/{name}"](*fields)


def header(time, frame):
    stamp = make("Time", int(time), round(time % 1 * 1e6) * 1000, package="builtin_interfaces")
    return make("Header", stamp, frame, package="std_msgs")


def stamped(time, pose, frame="map", covariance=None):
    pose = make("Pose", make("Point", *pose[:3]), make("Quaternion", *pose[3:]))
    if covariance is None:
        return make("PoseStamped", header(time, frame), pose)
    uncertain = make("PoseWithCovariance", pose, np.ravel(covariance))
    return make("PoseWithCovarianceStamped", header(time, frame), uncertain)


def link(time, pose, parent, child):
    transform = make("Transform", make("Vector3", *pose[:3]), make("Quaternion", *pose[3:]))
    return make(
        "TFMessage", [make("TransformStamped", header(time, parent), child, transform)], package="tf2_msgs"
    )


@pytest.fixture
def record(tmp_path):
    """A bag of each topic's messages, received ten a second on the wall clock."""

    def record(name="run", **topics):
        with rosbag2.Writer(tmp_path / name, version=8) as writer:
            for topic, messages in topics.items():
                kind = messages[0].__msgtype__
                connection = writer.add_connection(f"/{topic}", kind, typestore=STORE)
                for k, message in enumerate(messages):
                    writer.write(
                        connection, (WALL + 5) * 10**9 + k * 10**8, STORE.serialize_cdr(message, kind)
                    )
        return tmp_path / name

    return record


@pytest.mark.parametrize(
    "stamps, expected",
    [
        (TIMES / 2, TIMES / 2),
        (0 * TIMES, WALL + 5 + TIMES),
        (0 * TIMES + 7, WALL + 5 + TIMES),
        (np.where(np.arange(40) % 9, WALL + TIMES, 0), WALL + TIMES),
    ],
    ids=["simulated", "unstamped", "stamped once", "some unstamped"],
)
def test_one_clock_serves_a_whole_topic(record, stamps, expected):
    assert_times(read_trajectory(record(pose=list(map(stamped, stamps, POSES)))), expected, 1e-6)


def test_a_simulator_that_was_reset(record):
    with pytest.raises(ValueError, match="message 21: the clock steps back"):
        read_trajectory(record(pose=list(map(stamped, 0.1 + TIMES % 2, POSES))))


def test_a_ros_2_folder_named_like_a_ros_1_file(record):
    assert_poses(read_trajectory(record("run.bag", pose=list(map(stamped, TIMES, POSES)))).poses, POSES)


def test_frames_on_one_topic_stay_apart(record):
    bag = record(pose=list(map(stamped, TIMES, POSES, ["map", "/odom"] * 20)))
    with pytest.raises(ValueError, match="--topic. The bag has: /pose:map, /pose:odom"):
        read_trajectory(bag, topic="/pose")
    assert_poses(read_trajectory(bag, topic="/pose:odom").poses, POSES[1::2])


def rigid(poses):
    return RigidTransform.from_components(poses[..., :3], Rotation.from_quat(poses[..., 3:]))


def test_chains_of_frames(record):
    slow = np.arange(0.25, 4, 0.5)
    drift, mount = poses_at(slow, 1), poses_at([3.0], 2)[0]
    moving = [link(t, pose, "odom", "base") for t, pose in zip(TIMES, POSES, strict=True)]
    moving += [link(t, pose, "/map", "odom") for t, pose in zip(slow, drift, strict=True)]
    bag = record(tf=moving, tf_static=[link(0, mount, "base", "camera"), link(0, mount, "dock", "plug")])

    inside = (slow[0] < TIMES) & (slow[-1] > TIMES)
    places = np.stack([np.interp(TIMES[inside], slow, axis) for axis in drift[:, :3].T], 1)
    to_map = RigidTransform.from_components(
        places, Slerp(slow, Rotation.from_quat(drift[:, 3:]))(TIMES[inside])
    )
    camera = to_map * rigid(POSES[inside]) * rigid(mount)
    for frames, expected in {"map:camera": camera, "camera:map": camera.inv()}.items():
        track = read_trajectory(bag, topic=f"/tf:{frames}")
        assert_times(track, TIMES[inside])
        assert_poses(track.poses, np.c_[expected.translation, expected.rotation.as_quat()])
    assert len(read_trajectory(bag, topic="/tf:odom:camera").times) == 40
    with pytest.raises(ValueError, match="/tf:odom:base, /tf:map:odom.*base:camera, dock:plug"):
        read_trajectory(bag, topic="/tf:map:plug")
    with pytest.raises(ValueError, match="never moves"):
        read_trajectory(bag, topic="/tf:base:camera")


PLANAR = [0, 1, 5]
BLOCK = 1e-4 * np.array([[4, 1, 0.5], [1, 3, 0], [0.5, 0, 1]])


@pytest.mark.parametrize("unused", [0.0, 1e9, sys.float_info.max])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_covariances_of_a_planar_robot(record, unused):
    covariances = np.tile(unused * np.eye(6), (40, 1, 1))
    covariances[np.ix_(range(40), PLANAR, PLANAR)] = BLOCK
    covariances[3], covariances[8] = 0, np.diag([-1, 0, 0, 0, 0, 0])
    truth = np.c_[np.sin(TIMES), np.cos(TIMES), 0.5 * TIMES]
    seen = truth + np.random.default_rng(0).multivariate_normal([0, 0, 0], BLOCK, 40)
    turns = Rotation.from_euler("z", seen[:, 2:])
    poses = np.c_[seen[:, :2], 0 * TIMES, turns.as_quat()]
    track = read_trajectory(record(amcl=list(map(stamped, TIMES, poses, ["map"] * 40, covariances))))

    to_world = np.stack([np.kron(np.eye(2), matrix) for matrix in turns.as_matrix()])
    world = (to_world @ track.covariance.numpy() @ to_world.transpose(0, 2, 1))[
        np.ix_(range(40), PLANAR, PLANAR)
    ]
    expected = np.where(np.isin(range(40), [3, 8])[:, None, None], BLOCK * np.eye(3), BLOCK)
    np.testing.assert_allclose(world, expected, atol=1e-12)
    mean = (
        gplie.fit(track.times, track.poses, track.group, covariance=track.covariance)
        .predict(track.times)
        .mean
    )
    assert np.std(mean[:, :2].numpy() - truth[:, :2]) < 0.7 * np.std(seen[:, :2] - truth[:, :2])
    assert mean[:, 2].abs().max() < 1e-3


def test_an_axis_with_no_variance_gets_its_own_scatter(record):
    poses = np.c_[POSES[:, :2], np.random.default_rng(0).normal(0, 0.1, 40), [[0, 0, 0, 1]] * 40]
    messages = [
        stamped(t, pose, covariance=np.diag([1e-4, 1e-4, 0, 0, 0, 0]))
        for t, pose in zip(TIMES, poses, strict=True)
    ]
    covariance = read_trajectory(record(pose=messages)).covariance
    assert (
        covariance[0, 2, 2].sqrt() == pytest.approx(0.1, rel=0.4)
        and torch.linalg.eigvalsh(covariance).min() > 0
    )


def test_covariances_that_are_all_unknown(record):
    messages = [stamped(t, pose, covariance=np.zeros(36)) for t, pose in zip(TIMES, POSES, strict=True)]
    assert read_trajectory(record(pose=messages)).covariance is None
