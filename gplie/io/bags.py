"""ROS 1 and ROS 2 bags, through the `rosbags` package."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..groups import SE3
from .encoding import Encoding
from .stamps import SURELY_NANOSECONDS, Stamps
from .table import refuse
from .trajectory import Source, Trajectory

_TYPES = (
    "geometry_msgs/msg/PoseStamped",
    "geometry_msgs/msg/PoseWithCovarianceStamped",
    "geometry_msgs/msg/TransformStamped",
    "nav_msgs/msg/Odometry",
    "tf2_msgs/msg/TFMessage",
    "tf/msg/tfMessage",
)


def is_bag(path: Path) -> bool:
    return path.suffix in (".bag", ".db3", ".mcap") or (path / "metadata.yaml").is_file()


def read_bag(path: Path, topic: str | None) -> Trajectory:
    streams = _streams(path, topic)
    wanted = [name for name in streams if topic is None or _slashless(topic) in _spellings(name)]
    if len(wanted) != 1:
        found = ", ".join(_streams(path, None) if topic else streams) or "none"
        raise ValueError(f"{path}: choose one source of poses with --topic. The bag has: {found}.")
    counts, rows, covariances = zip(*streams[wanted[0]], strict=True)

    def where(k: int) -> str:
        return f"{path}, {wanted[0]}, message {k + 1}"

    values = np.array(rows)
    refuse(np.isinf(values).any(1), where, lambda k: "a value is infinite.")
    poses = Encoding(3, "quaternion").decode(values, where)
    stamps = Stamps.from_nanoseconds(np.array(counts))
    return Trajectory(
        torch.tensor(stamps.seconds),
        torch.from_numpy(poses),
        SE3(),
        covariance=None if covariances[0] is None else _in_body_frame(np.array(covariances), poses),
        stamps=stamps,
        source=Source("bag", (path, *(path.iterdir() if path.is_dir() else ())), stamps),
    )


def _slashless(name: str) -> str:
    return ":".join(part.lstrip("/") for part in name.split(":"))


def _spellings(name: str) -> tuple[str, str]:
    """A stream answers to its full name and to its topic's."""
    return _slashless(name), _slashless(name).partition(":")[0]


def _streams(path: Path, topic: str | None) -> dict[str, list[tuple[int, list[float], Any]]]:
    """The stamp, pose and covariance of each message, by topic and, for TF, by pair of frames."""
    try:
        from rosbags.highlevel import AnyReader, AnyReaderError
        from rosbags.rosbag1 import ReaderError as Ros1Error
        from rosbags.rosbag2 import ReaderError as Ros2Error
        from rosbags.serde import SerdeError
        from rosbags.typesys import Stores, get_typestore
    except ImportError:
        raise ValueError(f"{path}: reading a bag needs rosbags. Run: pip install 'gplie[ros]'") from None
    streams = defaultdict(list)
    try:
        # Older ROS 2 bags do not carry their message definitions.
        with AnyReader([path], default_typestore=get_typestore(Stores.LATEST)) as reader:
            links = [link for link in reader.connections if link.msgtype in _TYPES]
            links = [link for link in links if not topic or _spellings(topic)[1] == _slashless(link.topic)]
            # An empty list of connections would mean all of them.
            for link, received, raw in reader.messages(links) if links else ():
                message: Any = reader.deserialize(raw, link.msgtype)
                for item in getattr(message, "transforms", [message]):
                    frames = "" if item is message else f":{item.header.frame_id}:{item.child_frame_id}"
                    streams[link.topic + frames].append(_record(item, received))
    except (AnyReaderError, Ros1Error, Ros2Error, SerdeError, sqlite3.DatabaseError) as error:
        raise ValueError(f"{path}: not a readable bag. {error}") from None
    return streams


def _record(message: Any, received: int) -> tuple[int, list[float], Any]:
    covariance = None
    if hasattr(message, "transform"):
        p, q = message.transform.translation, message.transform.rotation
    else:
        covariance = getattr(message.pose, "covariance", None)
        pose = getattr(message.pose, "pose", message.pose)
        p, q = pose.position, pose.orientation
    # A publisher that leaves its header unstamped has only the recorder's clock. In simulated time, 0 is a stamp.
    stamp = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
    if not stamp and received >= SURELY_NANOSECONDS:
        stamp = received
    return stamp, [p.x, p.y, p.z, q.x, q.y, q.z, q.w], covariance


def _in_body_frame(covariances: np.ndarray, poses: np.ndarray) -> torch.Tensor | None:
    """ROS gives covariances about the parent frame's fixed axes, and zeros or −1 when it knows none."""
    covariances = covariances.reshape(-1, 6, 6)
    if not (covariances[:, 0, 0] > 0).any():
        return None
    to_body = SE3().from_world(torch.from_numpy(poses))
    return to_body @ torch.from_numpy(covariances) @ to_body.mT
