"""Instruments' exports, written here as their makers describe them."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import RigidTransform, Rotation

from gplie.io import read_trajectory, write_trajectory

from .motion import assert_poses, assert_times, poses_at, rows_of

FRAMES = np.r_[0:12, 15:27]
TIMES = FRAMES / 25
BOTH = np.stack([poses_at(TIMES, body) for body in (0, 1)])
POSES, PLACES, QUATERNIONS = BOTH[0], BOTH[0, :, :3], BOTH[0, :, 3:]
TURNS, W_FIRST = Rotation.from_quat(QUATERNIONS), QUATERNIONS[:, [3, 0, 1, 2]]
EMPTY = [""] * len(TIMES)


def motive(rotation="Quaternion", bodies=("wand", "cap", "unseen")):
    axes = list("XYZW" if rotation == "Quaternion" else rotation)
    kinds = ["Rotation"] * len(axes) + ["Position"] * 3 + ["Mean Marker Error"]
    columns = [
        ("Rigid Body", b, "7F", k, a) for b in bodies for k, a in zip(kinds, [*axes, *"XYZ", ""], strict=True)
    ]
    columns += [("Rigid Body Marker", "wand:Marker1", "7F", "Position", axis) for axis in "XYZ"]
    starts = (",Type", ",Name", ",ID", ",", "Frame,Time (Seconds)")
    head = "".join(",".join(row) + "\n" for row in zip(starts, *columns, strict=True))
    blocks = []
    for poses in BOTH[: len(bodies)]:
        turns = Rotation.from_quat(poses[:, 3:])
        blocks += [
            poses[:, 3:] if len(axes) == 4 else turns.as_euler(rotation, True),
            poses[:, :3],
            TIMES / 100,
        ]
    blocks += [EMPTY] * len(kinds) * len(bodies[2:])
    return (
        "Format Version,1.23,Take Name,Take 3,Capture Frame Rate,100.000000,Export Frame Rate,25.000000,"
        f"Total Exported Frames,{len(TIMES)},Rotation Type,{rotation},Length Units,Meters\n\n"
        + head
        + rows_of(FRAMES, TIMES, *blocks, PLACES + 1)
    )


DEVICES = (
    "Devices\n1000\n,,Plate - Force,,\nFrame,Sub Frame,Fx,Fy,Fz\n,,N,N,N\n" + "1,0,-1.5,2,3\n" * 1500 + "\n"
)
MARKERS = "Trajectories\n25\n,,Ann:toe,,,Ann:heel,,,\nFrame,Sub Frame,X,Y,Z,X,Y,Z\n,,mm,mm,mm,mm,mm,mm\n"
MARKERS += rows_of(FRAMES + 1, 0 * FRAMES, *BOTH[..., :3])
NEXUS = "Segments\n25\n,,Ann:foot,,,,,,Ann:shin,,,,,,\nFrame,Sub Frame" + ",RX,RY,RZ,TX,TY,TZ" * 2
NEXUS += "\n," + ",deg,deg,deg,mm,mm,mm" * 2 + "\n"
NEXUS += rows_of(
    FRAMES + 1, 0 * FRAMES, *(np.c_[Rotation.from_quat(p[:, 3:]).as_rotvec(True), p[:, :3]] for p in BOTH)
)
TRACKER = "Objects\n25\n,,Global Angle (Quaternion) rig:rig,,,,,,,\n"
TRACKER += "Frame,Sub Frame,RX,RY,RZ,RW,TX,TY,TZ\n,,,,,,mm,mm,mm\n"
TRACKER += rows_of(FRAMES + 1, 0 * FRAMES, QUATERNIONS, PLACES)


def xsens(names, values, fine=EMPTY, head="// Start Time: Unknown\n// Update Rate: 25.0Hz\n", mark="\t"):
    packets = [f"{count:05}" for count in (65_530 + FRAMES) % 2**16]
    header = mark.join(["PacketCounter", "SampleTimeFine", "Second", "Acc_X", "Acc_Y", "Acc_Z", *names])
    return f"{head}{header}\n" + rows_of(packets, fine, EMPTY, PLACES, values, separator=mark)


def opensim():
    cells = [[",".join(map(str, q)) for q in poses[:, [6, 3, 4, 5]]] for poses in BOTH]
    head = f"DataRate=25.000000\nDataType=Quaternion\nversion=3\nnRows={len(TIMES)}\nendheader\n"
    return head + "time\tpelvis_imu\ttibia_imu\n" + rows_of(TIMES, *cells, separator="\t")


def colmap(names, poses=POSES, points="12.5 3.5 -1 7.25 1e+03 4"):
    back = RigidTransform.from_components(poses[:, :3], Rotation.from_quat(poses[:, 3:])).inv()
    rows = rows_of(
        back.rotation.as_quat(scalar_first=True), back.translation, [1] * len(names), names, separator=" "
    )
    shuffled = np.random.default_rng(0).permutation(rows.splitlines())
    return (
        "# Image list with two lines of data per image:\n"
        "#   IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME\n#   POINTS2D[] as (X, Y, POINT3D_ID)\n"
    ) + "".join(f"{k + 1} {row}\n{points * (k % 3 > 0)}\n" for k, row in enumerate(shuffled))


MICROSECONDS = 9_000_000 + 40_000 * FRAMES
BY_COLUMNS = [f"Mat[{i}][{j}]" for j in "123" for i in "123"]
ROLL_FIRST = TURNS.as_euler("xyz", degrees=True)
ODOMETRY = "rosbagTimestamp,header,seq,stamp,secs,nsecs,frame_id,child_frame_id,pose,pose,position,x,y,z,"
ODOMETRY += "orientation,x,y,z,w,covariance,twist,twist,linear,x,y,z\n"
ODOMETRY += rows_of(
    *(1000 * MICROSECONDS + 7, EMPTY, FRAMES, EMPTY, 9 + FRAMES // 25, FRAMES % 25 * 40_000_000),
    *([['"""odom"""', '"""base"""', "", "", ""]] * len(TIMES), PLACES, EMPTY, QUATERNIONS),
    *([['"[0.0, 0.0]"', "", "", ""]] * len(TIMES), -PLACES),
)
# The text, the first time and the poses.
EXPORTS = {
    "motive.csv": (motive(), 0, BOTH),
    "motive_euler.csv": (motive("YXZ", ["wand"]), 0, POSES),
    "nexus.csv": (DEVICES + NEXUS + "\n" + MARKERS, 0, BOTH),
    "tracker.csv": (TRACKER, 0, POSES),
    "xsens_matrix.txt": (xsens(BY_COLUMNS, TURNS.inv().as_matrix()), 0, QUATERNIONS),
    "xsens_euler.txt": (xsens(["Roll", "Pitch", "Yaw"], ROLL_FIRST), 0, QUATERNIONS),
    "xsens_fine.txt": (
        xsens([f"Quat_q{k}" for k in range(4)], W_FIRST, MICROSECONDS // 100, "// Coordinate system: ENU\n"),
        9,
        QUATERNIONS,
    ),
    "xsens_dot.csv": (
        xsens(["Euler_X", "Euler_Y", "Euler_Z"], ROLL_FIRST, MICROSECONDS, "OutputRate:,25Hz\n\n", ","),
        9,
        QUATERNIONS,
    ),
    "px4.csv": (
        "timestamp,timestamp_sample,position[0],position[1],position[2],q[0],q[1],q[2],q[3],velocity[0]\n"
        + rows_of(MICROSECONDS, MICROSECONDS - 5, PLACES, W_FIRST, TIMES),
        9,
        POSES,
    ),
    "opensim.sto": (opensim(), 0, BOTH[..., 3:]),
    "odometry.csv": (ODOMETRY, 9, POSES),
    "vins.csv": (rows_of(17 * 10**17 + 40_000_000 * FRAMES, PLACES, W_FIRST, PLACES, end=","), 1.7e9, POSES),
}


def words(text):
    return re.findall(r"[A-Za-z]{2,}", text)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_is_read_with_no_options_and_written_back(read, tmp_path, name):
    (text, start, poses), out = EXPORTS[name], tmp_path / f"out_{name}"
    track = read(text, name)
    write_trajectory(out, track)
    for result in (track, read_trajectory(out)):
        assert_times(result, start + TIMES, 3e-7)
        assert_poses(result.poses, poses)
    numbers = [re.findall(r"-?\d[-+.\de]*", own) for own in (text, out.read_text())]
    np.testing.assert_allclose(*(np.array(own, float) for own in numbers), atol=1e-9)
    assert words(out.read_text()) == words(text)


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize(
    "times", [np.arange(40) / 60, np.array([0.3, 0.11, 0.5, 0.52])], ids=["even", "uneven"]
)
def test_an_export_at_new_times(read, tmp_path, name, times):
    (text, start, old), out = EXPORTS[name], tmp_path / f"out_{name}"
    poses = np.stack([poses_at(times, body) for body in (0, 1)])[slice(None) if old.ndim > 2 else 0]
    track, poses = read(text, name), poses[..., -old.shape[-1] :]
    write_trajectory(out, replace(track, times=torch.tensor(start + times), poses=torch.tensor(poses)))
    again = read_trajectory(out)
    assert_times(again, start + times, 3e-7)
    assert_poses(again.poses, poses)
    assert again.names == track.names
    if len(times) == 40:
        assert again.source.format == track.source.format
        assert not re.search(r"(Rate\W+|^(Segments|Objects)\n)25|(Frames,|nRows=)24", out.read_text(), re.M)


@pytest.mark.parametrize("name", [name for name in EXPORTS if name.endswith(".csv") and name != "vins.csv"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "\ufeff" + text.replace(",", "\t").replace("\n", "\r\n"),
        lambda text: "Session 4\n\n" + text.replace("\n", ",,\n"),
        lambda text: text.replace("\n", "\n\n"),
        str.upper,
    ],
    ids=["semicolons", "tabs", "title and padding", "empty rows", "upper case"],
)
def test_an_export_that_was_saved_again(read, name, save):
    text, start, poses = EXPORTS[name]
    track = read(save(text))
    assert_times(track, start + TIMES)
    assert_poses(track.poses, poses)


@pytest.mark.parametrize("name", ["motive.csv", "nexus.csv", "px4.csv", "xsens_euler.txt"])
def test_extra_columns_leave_an_export_readable(read, tmp_path, name):
    track = read(EXPORTS[name][0], name)
    write_trajectory(tmp_path / f"out_{name}", track, extra={"std_x": track.poses[..., 0]})
    assert_poses(read_trajectory(tmp_path / f"out_{name}").poses, track.poses)
    assert (tmp_path / f"out_{name}").read_text().count("std_x") == max(1, len(track.names))


def test_exports_with_a_header_that_was_edited(read):
    assert_poses(read(motive().split("\n", 2)[2]).poses, BOTH)
    text = EXPORTS["xsens_euler.txt"][0].replace("PacketCounter", "Packet Counter")
    assert_times(read(text.replace("Yaw\n", "Yaw\n-\t-\ts\tm/s^2\n")), TIMES)


def test_bodies_have_their_names(read):
    assert read(motive()).names == ("wand", "cap")
    assert read(opensim()).names == ("pelvis_imu", "tibia_imu")
    assert read(NEXUS).names == ("Ann:foot", "Ann:shin")
    assert_poses(read(NEXUS, body="shin").poses, BOTH[1])
    markers = read(MARKERS)
    assert markers.names == ("Ann:toe", "Ann:heel")
    np.testing.assert_allclose(markers.poses, BOTH[..., :3])


def test_occluded_frames_stay_rows(read):
    track = read(re.sub(r"(?m)^([123],0),.*", r"\1", TRACKER))
    assert_poses(track.poses, np.where(FRAMES[:, None] < 3, np.nan, POSES))
    track = read(re.sub(r"(?m)^([0-8],[\d.]+)(,[^,\n]*){8}", r"\1,,,,,,,,", motive()))
    assert_poses(track.poses, [np.where(FRAMES[:, None] < 9, np.nan, POSES), BOTH[1]])


def test_a_body_that_was_only_glimpsed_is_copied(read, tmp_path):
    lines = motive().splitlines()
    lines[9:] = [re.sub(r"^(\d+,[\d.]+)(,[^,]*){8}", r"\1,,,,,,,,", line) for line in lines[9:]]
    track = read("\n".join(lines))
    assert_poses(track.poses, BOTH[1])
    write_trajectory(tmp_path / "out.txt", track)
    assert_poses(read_trajectory(tmp_path / "out.txt", body="wand").poses[:2], POSES[:2])


def test_opensim_has_no_room_for_more_columns(read, tmp_path):
    track, extra = read(opensim(), "in.sto"), {"std": np.ones((2, len(TIMES)))}
    with pytest.raises(ValueError, match="no room.*Name a .csv"):
        write_trajectory(tmp_path / "out.sto", track, extra=extra)
    write_trajectory(tmp_path / "out.csv", track, extra=extra)
    assert_poses(read_trajectory(tmp_path / "out.csv").poses, track.poses)


def test_numbered_quaternions_of_other_loggers_are_not_taken_for_px4s(read):
    with pytest.raises(ValueError, match="order cannot be told"):
        read("timestamp,q[0],q[1],q[2],q[3]\n" + rows_of(TIMES, QUATERNIONS))


@pytest.mark.parametrize(
    "names, hints, times",
    [
        ([f"{k:05}.png" for k in FRAMES], {"input_rate": 25}, TIMES),
        ([f"take 2/frame{k + 1}.jpg" for k in FRAMES], {"input_rate": 25}, TIMES),
        (
            [f"IMG_20240301_10{k // 60:02}{k % 60:02}.jpg" for k in 50 + np.arange(24)],
            {"input_rate": 1},
            np.arange(24),
        ),
        ([f"rgb/{1.3e9 + t:.6f}.png" for t in TIMES], {}, 1.3e9 + TIMES),
        ([f"{14 * 10**17 + 40_000_000 * k}.png" for k in FRAMES], {}, 1.4e9 + TIMES),
    ],
)
def test_colmap(read, tmp_path, names, hints, times):
    text = colmap(names)
    if hints:
        with pytest.raises(ValueError, match="--input-rate"):
            read(text)
    track = read(text, **hints)
    assert_times(track, times, 3e-7)
    assert_poses(track.poses, POSES)
    write_trajectory(tmp_path / "out.txt", replace(track, poses=torch.tensor(BOTH[1])))
    assert_poses(read_trajectory(tmp_path / "out.txt", **hints).poses, BOTH[1])
    assert (tmp_path / "out.txt").read_text().splitlines()[4::2] == text.splitlines()[4::2]
    write_trajectory(tmp_path / "out.txt", replace(track, times=track.times + 0.01))
    assert_poses(np.loadtxt(tmp_path / "out.txt")[:, 1:], POSES)


def test_colmap_with_two_cameras(read):
    text = colmap([f"{side}/{k}.png" for side in ("left", "right") for k in FRAMES], np.concatenate(BOTH))
    assert read(text, input_rate=25).names == ("left", "right")
    track = read(text, input_rate=25, body="right")
    assert_times(track, TIMES)
    assert_poses(track.poses, BOTH[1])


# The hint that a refusal names, and the poses that are missing, from 1.
CASES = {
    "control.txt": ({}, []),
    "px4_attitude.csv": ({}, []),
    "motive.csv": ({}, [21]),
    "vicon_two_tables.csv": ({}, []),
    "xsens_matrix.txt": ({}, []),
    "opensense.sto": ({}, []),
    "rosbag_to_csv.csv": ({}, []),
    "vins_no_loop.csv": ({}, []),
    "colmap_images.txt": ({"input_rate": 20}, []),
    "groups_above_date.csv": ({}, []),
    "occluded_zeros.txt": ({}, list(range(26, 32))),
    "all_stamps_zero.txt": ({"input_rate": 20}, []),
}


@pytest.mark.parametrize("name", CASES)
def test_reported_cases(recordings, name):
    folder, (hints, missing) = recordings.parent / "cases", CASES[name]
    if hints:
        with pytest.raises(ValueError, match="--input-rate"):
            read_trajectory(folder / name)
    track, truth = read_trajectory(folder / name, **hints), np.loadtxt(folder / "truth" / f"{name}.tum")
    poses = track.poses.reshape(-1, *track.poses.shape[-2:])[0].numpy()
    assert_times(track, truth[:, 0], 3e-7)
    is_known = ~np.isnan(poses).any(1)
    assert (np.flatnonzero(~is_known) + 1).tolist() == missing
    assert_poses(poses[is_known], truth[is_known, -poses.shape[1] :], 0.01)


def test_the_reported_clock_that_restarts(recordings):
    with pytest.raises(ValueError, match="line 31: the clock steps back"):
        read_trajectory(recordings.parent / "cases/clock_restarts.txt")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name",
    ["motive.csv", "tracker.csv", "xsens_fine.txt", "opensim.sto", "odometry.csv", "px4.csv", "images.txt"],
)
def test_a_damaged_export_gives_poses_or_an_error_that_names_the_file(read, tmp_path, name):
    text = EXPORTS[name][0] if name in EXPORTS else colmap([f"{k}.png" for k in FRAMES])
    text, hints = "\n".join(text.split("\n")[:12]), {} if name in EXPORTS else {"input_rate": 25}
    pieces, rng = [*',;\t\n"#-.e0x ', "", "nan", "1e999", "9" * 30], random.Random(0)
    for _ in range(40):
        at = int(len(text) * rng.random() ** 2)
        damaged = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 1, 5, 40, 9999]) :]
        try:
            track = read(damaged, **hints)
        except ValueError as error:
            assert str(error).startswith(str(tmp_path / "poses.txt")), damaged
        else:
            assert track.times.isfinite().all() and not track.poses.isinf().any(), damaged
            write_trajectory(tmp_path / "out.txt", track)
