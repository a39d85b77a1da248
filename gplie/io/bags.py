"""ROS 1 and ROS 2 bags, through the `rosbags` package."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from ..groups import SE3
from .continuity import check_stamps
from .encoding import Encoding, without_placeholders
from .frames import compose_chain, find_chain
from .hints import Hints
from .ros_covariance import body_covariances
from .stamps import SURELY_NANOSECONDS, Stamps
from .table import refuse
from .trajectory import Source, Trajectory

_TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
_TYPES = (
    "geometry_msgs/msg/PoseStamped",
    "geometry_msgs/msg/PoseWithCovarianceStamped",
    "geometry_msgs/msg/TransformStamped",
    "nav_msgs/msg/Odometry",
    *_TF_TYPES,
)
_STATIC = "_static"


class _Stream(NamedTuple):
    """The messages of one topic about one pair of frames. Poses have no child frame."""

    topic: str
    parent: str
    child: str
    is_tf: bool

    def __str__(self) -> str:
        return f"/{self.topic}:{self.parent}:{self.child}".removesuffix(":")

    @property
    def is_static(self) -> bool:
        return self.is_tf and self.topic.endswith(_STATIC)


class _Message(NamedTuple):
    stamp: int
    received: int
    pose: list[float]
    covariance: Any


_Streams = Mapping[_Stream, list[_Message]]


def is_bag(path: Path) -> bool:
    return path.suffix in (".bag", ".db3", ".mcap") or (path / "metadata.yaml").is_file()


def read_bag(path: Path, hints: Hints) -> Trajectory:
    asked = [part.strip("/") for part in hints.topic.split(":")] if hints.topic else []
    streams = _streams(path, asked[0] if asked else None)
    wanted = [stream for stream in streams if list(stream[: len(asked)]) == asked and not stream.is_static]
    covariance = None
    if len(wanted) == 1:
        messages = streams[wanted[0]]
        counts, poses = _decode(path, wanted[0], messages, hints)
        if messages[0].covariance is not None:
            covariance = body_covariances(np.reshape([m.covariance for m in messages], (-1, 6, 6)), poses)
    else:
        counts, poses = _chained(path, streams, asked, hints)
    stamps = Stamps.from_nanoseconds(counts)
    return Trajectory(
        torch.tensor(stamps.seconds),
        torch.from_numpy(poses),
        SE3(),
        covariance=covariance,
        stamps=stamps,
        source=Source("bag", (path, *(path.iterdir() if path.is_dir() else ())), stamps),
    )


def _chained(path: Path, streams: _Streams, asked: list[str], hints: Hints) -> tuple[np.ndarray, np.ndarray]:
    """The transform between two frames that TF joins only through others."""
    links = {(stream.parent, stream.child): stream for stream in streams if stream.is_tf}
    chain = find_chain(links, *asked[1:]) if len(asked) == 3 else []
    if not chain:
        raise ValueError(f"{path}: choose one source of poses with --topic. {_choices(_streams(path, None))}")
    parts = []
    for link, is_backwards in chain:
        messages = streams[links[link]]
        parts.append(
            (
                *_decode(path, links[link], messages[-1:] if links[link].is_static else messages, hints),
                is_backwards,
            )
        )
    if all(len(counts) == 1 for counts, _, _ in parts):
        raise ValueError(
            f"{path}: {asked[2]} never moves in {asked[1]}, since every link between them is static."
        )
    counts, poses = compose_chain(parts)
    if not len(counts):
        raise ValueError(
            f"{path}: the links from {asked[1]} to {asked[2]} were never published at the same time."
        )
    return counts, poses


def _choices(streams: _Streams) -> str:
    topics = [stream.topic for stream in streams]
    moving = [stream for stream in streams if not stream.is_static]
    names = [str(s) if s.is_tf or topics.count(s.topic) > 1 else f"/{s.topic}" for s in moving]
    fixed = ", ".join(f"{stream.parent}:{stream.child}" for stream in streams if stream.is_static)
    text = f"The bag has: {', '.join(names) or 'none'}."
    if any(stream.is_tf for stream in moving):
        text += " On TF, any two frames that are joined will do." + f" Its static links are {fixed}." * bool(
            fixed
        )
    return text


def _decode(
    path: Path, stream: _Stream, messages: list[_Message], hints: Hints
) -> tuple[np.ndarray, np.ndarray]:
    """Nanoseconds and poses."""

    def where(k: int) -> str:
        return f"{path}, {stream}, message {k + 1}"

    values, encoding = np.array([message.pose for message in messages]), Encoding(3, "quaternion")
    refuse(np.isinf(values).any(1), where, lambda k: "a value is infinite.")
    poses = encoding.decode(without_placeholders(values, encoding, hints.missing), where)
    counts = _one_clock(*np.array([message[:2] for message in messages]).T)
    if hints.input_rate:
        counts = counts[0] + np.rint(np.arange(len(counts)) * 1e9 / hints.input_rate).astype(np.int64)
    check_stamps((counts - counts[0]) / 1e9, poses, SE3(), where)
    return counts, poses


def _one_clock(stamps: np.ndarray, received: np.ndarray) -> np.ndarray:
    """The headers' stamps, or the recorder's for a publisher that does not stamp its messages."""
    if not stamps.any() or (len(stamps) > 1 and not np.ptp(stamps)):
        return received
    # A simulator's clock starts at 0. Anywhere else, 0 is a header that was left empty.
    is_empty = (stamps == 0) & ((stamps.max() >= SURELY_NANOSECONDS) | (np.maximum.accumulate(stamps) > 0))
    stamped = np.flatnonzero(~is_empty)
    nearest = stamped[(np.searchsorted(stamped, np.arange(len(stamps)), "right") - 1).clip(0)]
    return stamps[nearest] + received - received[nearest]


def _streams(path: Path, topic: str | None) -> _Streams:
    """The messages of one topic, with its static transforms, or of all."""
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
        with (
            _as_rosbags_takes(path) as bag,
            AnyReader([bag], default_typestore=get_typestore(Stores.LATEST)) as reader,
        ):
            links = [link for link in reader.connections if link.msgtype in _TYPES]
            links = [link for link in links if not topic or link.topic.strip("/") in (topic, topic + _STATIC)]
            # An empty list of connections would mean all of them.
            for link, received, raw in reader.messages(links) if links else ():
                message: Any = reader.deserialize(raw, link.msgtype)
                for item in getattr(message, "transforms", [message]):
                    names = link.topic, item.header.frame_id, getattr(item, "child_frame_id", "")
                    own, parent, child = (name.strip("/") for name in names)
                    streams[_Stream(own, parent, child, link.msgtype in _TF_TYPES)].append(
                        _message(item, received)
                    )
    except (AnyReaderError, Ros1Error, Ros2Error, SerdeError, sqlite3.DatabaseError) as error:
        raise ValueError(f"{path}: not a readable bag. {error}") from None
    return streams


@contextmanager
def _as_rosbags_takes(path: Path) -> Iterator[Path]:
    """rosbags takes anything that ends in .bag for ROS 1, even a folder."""
    if not (path.is_dir() and path.suffix == ".bag"):
        yield path
        return
    with TemporaryDirectory() as folder:
        (link := Path(folder, "recording")).symlink_to(path.resolve(), target_is_directory=True)
        yield link


def _message(message: Any, received: int) -> _Message:
    covariance = None
    if hasattr(message, "transform"):
        p, q = message.transform.translation, message.transform.rotation
    else:
        covariance = getattr(message.pose, "covariance", None)
        pose = getattr(message.pose, "pose", message.pose)
        p, q = pose.position, pose.orientation
    stamp = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
    return _Message(stamp, received, [p.x, p.y, p.z, q.x, q.y, q.z, q.w], covariance)
