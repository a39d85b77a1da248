import sys

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from gplie.io import read_trajectory, write_trajectory

# A quarter turn about z: the body's x axis is the parent's y axis.
QUARTER = [0, 0, 0.5**0.5, 0.5**0.5]
VARIANCES = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]


@pytest.fixture(params=["ros1", "sqlite3", "mcap"])
def bag(request, tmp_path):
    is_ros1 = request.param == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    store.register(
        get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage")
    )

    def make(name, *fields, package="geometry_msgs"):
        return store.types[f"{package}/msg/{name}"](*fields)

    def messages(k):
        stamp = make("Time", 1_700_000_000 + k, 123_456_789, package="builtin_interfaces")
        header = make("Header", *[0] * is_ros1, stamp, "odom", package="std_msgs")
        turn, zero = make("Quaternion", *QUARTER), make("Vector3", 0, 0, 0)
        pose = make("Pose", make("Point", k, 2, 3), turn)
        uncertain = make("PoseWithCovariance", pose, np.diag(VARIANCES).ravel())
        twist = make("TwistWithCovariance", make("Twist", zero, zero), np.zeros(36))
        links = [
            make("TransformStamped", header, child, make("Transform", make("Vector3", k, y, 3), turn))
            for child, y in (("base", 2), ("wheel", 9))
        ]
        return {
            "/pose": make("PoseStamped", header, pose),
            "/odom": make("Odometry", header, "base", uncertain, twist, package="nav_msgs"),
            "/tf": make("TFMessage", links, package="tf2_msgs"),
            "/other": zero,
        }

    path = tmp_path / ("run.bag" if is_ros1 else "run")
    if is_ros1:
        writer = rosbag1.Writer(path)
    else:
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[request.param.upper()])
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    with writer:
        links = {
            name: writer.add_connection(name, m.__msgtype__, typestore=store)
            for name, m in messages(0).items()
        }
        for k in range(3):
            for name, message in messages(k).items():
                writer.write(
                    links[name], (1_700_000_050 + k) * 10**9, serialize(message, message.__msgtype__)
                )
    return path


def test_poses_odometry_and_tf(bag, tmp_path):
    for topic in ("/pose", "odom", "/tf:odom:base"):
        track = read_trajectory(bag, topic=topic)
        np.testing.assert_allclose(track.poses, [[k, 2, 3, *QUARTER] for k in range(3)])
        assert (track.covariance is not None) == (topic == "odom")
    np.testing.assert_allclose(
        read_trajectory(bag, topic="/odom").covariance[1], np.diag([2, 1, 3, 5, 4, 6]), atol=1e-12
    )
    write_trajectory(tmp_path / "out.txt", track)
    assert (tmp_path / "out.txt").read_text().splitlines()[2].startswith("1700000001.123456789 1 2 3 ")


@pytest.mark.parametrize("topic", [None, "/tf", "/other", "/nothing"])
def test_the_choices_are_listed(bag, topic):
    with pytest.raises(ValueError, match="--topic") as error:
        read_trajectory(bag, topic=topic)
    assert all(name in str(error.value) for name in ("/pose", "/odom", "/tf:odom:base", "/tf:odom:wheel"))


def test_a_cut_bag_is_refused(bag):
    file = bag if bag.is_file() else next(file for file in bag.iterdir() if file.suffix != ".yaml")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(ValueError, match="not a readable bag"):
        read_trajectory(bag, topic="/pose")


def test_without_rosbags_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rosbags.highlevel", None)
    (tmp_path / "run.bag").touch()
    with pytest.raises(ValueError, match=r"gplie\[ros\]"):
        read_trajectory(tmp_path / "run.bag")
