"""Reading tables: the cases from user reports, the ways that people save a file, and damage."""

import math
import random

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.transform import Rotation

import gplie
from gplie.io import read_stamps, read_trajectory

EUROC_HEADER = (
    "#timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], q_RS_z []\n"
)
KITTI_ROW = "0.5902 -0.7447 -0.3117 1 0.6065 0.6639 -0.4375 2 0.5328 0.0692 0.8434 3"
CLEAN = "t,x,y,z,qx,qy,qz,qw\n5.0,1.5,-2,3,0,0.6,0,0.8\n5.5,2.25,-2,3,0.28,0,0,0.96\n"
POSES = [[1.5, -2, 3, 0, 0.6, 0, 0.8], [2.25, -2, 3, 0.28, 0, 0, 0.96]]
HEAD, ROWS = CLEAN.split("\n", 1)
TURN = Rotation.from_euler("ZYX", [100, -20, 30], degrees=True)


def close(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance)


def test_c05_euroc_has_w_first(read):
    track = read("1700000000000000000,1,2,3,0.8,0,0.6,0" + ",0" * 9)
    close(track.poses, [[1, 2, 3, 0, 0.6, 0, 0.8]])
    close(gplie.SO3().act(track.poses[0, 3:], torch.tensor([1.0, 0, 0])), [0.28, 0, -0.96])


def test_c11_untidy_tum(read):
    track = read("\ufeff# run 4\n1.0e+01 1 2 3 0 0 0 1 \n\n10.5\t2  2 3 0 0 0 1")
    assert track.times.tolist() == [10, 10.5] and track.poses[:, 0].tolist() == [1, 2]
    assert track.group == gplie.SE3() and track.times.dtype == torch.float64


def test_c12_columns_are_matched_by_name(read):
    track = read("idx,t,x,y,z,qx,qy,qz,qw\n0,5.0,1,2,3,0,0,0,1\n1,5.5,2,2,3,0,0,0,1")
    assert track.times.tolist() == [5, 5.5] and track.poses[:, 0].tolist() == [1, 2]


def test_c13_a_short_row_is_named(read):
    with pytest.raises(ValueError, match=r"poses\.txt, line 3: 7 columns, where 8 are expected"):
        read("# run 5\n0 1 2 3 0 0 0 1\n1 1 2 0 0 0 1")


def test_c15_nanosecond_stamps(read):
    rows = "1700000000000000000,1,2,3,1,0,0,0\n1700000000005000000,1,2,3,1,0,0,0\n"
    tum = rows.replace(",", " ")
    for track in (
        read(EUROC_HEADER + rows),
        read(rows),
        read("# t tx ty tz qx qy qz qw\n" + tum),
        read(tum, time_unit="ns"),
    ):
        assert track.times[0] == 1.7e9
        close(track.times.diff(), [0.005], 3e-7)
    with pytest.raises(ValueError, match="nanoseconds"):
        read(tum)


def test_c16_rounded_matrices_pass_and_reflections_do_not(read):
    close(read(KITTI_ROW, input_rate=10).poses, [[1, 2, 3, 0.143961, -0.239915, 0.383854, 0.879984]], 1e-4)
    mirrored = " ".join(str(-float(v) if k in (2, 6, 10) else v) for k, v in enumerate(KITTI_ROW.split()))
    with pytest.raises(ValueError, match="line 3: .*reflection"):
        read("\n".join([KITTI_ROW, KITTI_ROW, mirrored, KITTI_ROW]), input_rate=10)
    with pytest.raises(ValueError, match="line 1: .*scaled"):
        read("2 0 0 0 0 2 0 0 0 0 2 0", input_rate=10)


def test_c17_quaternion_lengths(read):
    close(
        read("0 0 0 0 0.1 0.2 0.3 0.93").poses[0, 3:],
        [0.0997558967, 0.1995117934, 0.2992676901, 0.9277298394],
        1e-9,
    )
    with pytest.raises(ValueError, match="line 2: a zero quaternion"):
        read("0 0 0 0 0.1 0.2 0.3 0.93\n0 0 0 0 0 0 0 0")
    with pytest.raises(ValueError, match="line 1: the quaternion has length 2"):
        read("0 0 0 0 0 0 0 2")


SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "blanks and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "padded": CLEAN.replace(",", " ,  ").replace("\n", " \n "),
    "quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "title": "Flight 7, 14 March 2024\n\n" + CLEAN,
    "title from a spreadsheet": "Run 4,,,,,,,\nRate,100,,,,,,\n" + CLEAN,
    "odd names": HEAD + ",from,1\n" + ROWS.replace("\n", ",map,7\n"),
    "row of units": HEAD + "\nms,m,m,m,-,-,-,-\n" + ROWS.replace("5.0", "5000").replace("5.5", "5500"),
    "two rows of names": "Time (s),Position,,,Orientation,,,\n,X,Y,Z,X,Y,Z,W\n" + ROWS,
    "comment between rows": CLEAN.replace("\n5.5", "\n# lost, then found\n5.5"),
    "sentence above tum": "# time and x y z in seconds and metres\n" + ROWS.replace(",", " "),
    "label before the names": "# format: t x y z qx qy qz qw\n" + ROWS.replace(",", " "),
    "long names": "Timestamp [s],PosX,pos_y,Position Z (m),quat.x,quat.y,quat.z,quat.w\n" + ROWS,
    "rostopic": "%time,field.header.stamp,"
    + ",".join(
        [*(f"field.pose.position.{a}" for a in "xyz"), *(f"field.pose.orientation.{a}" for a in "xyzw")]
    )
    + "\n"
    + ROWS.replace("5.0,", "7,5.0,").replace("5.5,", "8,5.5,"),
    "sec and nanosec": HEAD.replace("t", "sec,nanosec")
    + "\n"
    + ROWS.replace("5.0", "5,0").replace("5.5", "5,500000000"),
    "milliseconds": HEAD.replace("t", "time_ms") + "\n" + ROWS.replace("5.0", "5000").replace("5.5", "5500"),
    "microseconds": HEAD.replace("t", "t [µs]")
    + "\n"
    + ROWS.replace("5.0", "5000000").replace("5.5", "5.5e6"),
    "clock": CLEAN.replace("5.0", "00:00:05").replace("5.5", "00:00:05.5"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_other_ways_to_save_give_the_same_poses(read, tmp_path, text):
    track = read(text)
    gplie.io.write_trajectory(tmp_path / "again.txt", track)
    for result in (track, read_trajectory(tmp_path / "again.txt")):
        assert result.times.tolist() == [5, 5.5]
        close(result.poses, POSES)


@pytest.mark.parametrize(
    "first, second",
    [
        ("2024-03-14 12:30:00", "2024-03-14 12:30:00.5"),
        ("2024-03-14T13:30:00+01:00", "2024-03-14T12:30:00.500Z"),
        ("2024/03/14 12:30:00", "2024/03/14 12:30:00.5"),
        ("14.03.2024 12:30:00", "14.03.2024 12:30:00,5"),
        ("3/14/2024 12:30:00.0", "3/14/2024 12:30:00.5"),
        ("14 Mar 2024 12:30:00", "14 Mar 2024 12:30:00.5"),
    ],
)
def test_dates(read, first, second):
    start = pd.Timestamp("2024-03-14 12:30", tz="UTC").timestamp()
    assert read(f"time;heading\n{first};1\n{second};2").times.tolist() == [start, start + 0.5]


def test_date_and_time_in_two_columns(read):
    assert read("Date,Time,yaw\n1970-01-02,23:59:59,1\n1970-01-03,00:00:01,2").times.tolist() == [
        172799,
        172801,
    ]


@pytest.mark.parametrize(
    "names, values, hints",
    [
        ("qw,qx,qy,qz", TURN.as_quat()[[3, 0, 1, 2]], {}),
        ("w,x,y,z", TURN.as_quat()[[3, 0, 1, 2]], {}),
        ("rx,ry,rz,rw", TURN.as_quat(), {}),
        ("q0,q1,q2,q3", TURN.as_quat()[[3, 0, 1, 2]], {"quaternion": "wxyz"}),
        ("q1,q2,q3,q4", TURN.as_quat(), {"quaternion": "xyzw"}),
        ("a,b,c,d", TURN.as_quat(), {"columns": "t,qx,qy,qz,qw"}),
        ("a,b,c,d", TURN.as_quat()[::-1], {"columns": {"qw": "A", "qz": 3, "qy": "c", "qx": 5}}),
        (",".join(f"R{i}{j}" for i in "012" for j in "012"), TURN.as_matrix().ravel(), {}),
        ("Roll (deg),Pitch (deg),Yaw (deg)", [30, -20, 100], {}),
        ("yaw,pitch,roll", np.radians([100, -20, 30]), {}),
        ("roll,pitch,yaw", TURN.as_euler("XYZ", degrees=True), {"euler": "XYZ", "angle_unit": "deg"}),
        ("e1,e2,e3", TURN.as_euler("zxz"), {"euler": "zxz"}),
        ("rx,ry,rz", TURN.as_rotvec(), {"euler": "rotvec"}),
    ],
)
def test_spellings_of_a_rotation(read, tmp_path, names, values, hints):
    track = read(f"t,{names}\n0," + ",".join(map(str, values)), **hints)
    assert track.group == gplie.SO3()
    assert (Rotation.from_quat(track.poses[0]).inv() * TURN).magnitude() < 1e-12
    gplie.io.write_trajectory(tmp_path / "again.txt", track)
    close(np.loadtxt(tmp_path / "again.txt", delimiter=",", skiprows=1)[1:], values, 1e-9)


@pytest.mark.parametrize(
    "text, group, pose",
    [
        ("t,x,y,θ\n0,1,2,3", gplie.SE2(), [1, 2, 3]),
        ("t,heading_deg,y,x\n0,90,2,1", gplie.SE2(), [1, 2, math.pi / 2]),
        ("t,Wind direction [°]\n0,180", gplie.Circle(), [math.pi]),
        ("t,x,y,z,vel_x,std_x\n0,1,2,3,4,5", gplie.Euclidean(3), [1, 2, 3]),
        ("t,x,y,z,yaw\n0,1,2,3,1", gplie.Product(gplie.Euclidean(3), gplie.Circle()), [1, 2, 3, 1]),
    ],
)
def test_the_columns_choose_the_group(read, text, group, pose):
    track = read(text)
    assert track.group == group
    close(track.poses, [pose])


def test_missing_values_make_the_whole_pose_missing(read):
    track = read("t,x,y,yaw\n0,,,\n1,1,2,NaN\n2,#N/A,2,3\n3,1,-7999,3\n4,1,2,3", missing=-7999)
    assert track.times.tolist() == [0, 1, 2, 3, 4]
    assert track.poses[:4].isnan().all() and track.poses[4].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "text, message",
    [
        (ROWS, "order cannot be told"),
        ("# quaternions are w x y z\n" + ROWS.replace(",", " "), "order cannot be told"),
        ("t,q0,q1,q2,q3\n0,1,0,0,0", "order cannot be told"),
        ("t,rx,ry,rz\n0,1,0,0", "--euler"),
        ("t,heading\n0,1\n1,350", "line 3: .*degrees"),
        ("t,roll [deg],pitch [rad],yaw [deg]\n0,1,1,1", "not all in degrees"),
        ("t,yaw\n1700000000000,1", "line 2: .*--time-unit"),
        ("time (min),yaw\n1,1", "unit of 'time"),
        ("time,yaw\n01/02/2024 10:00,1\n02/02/2024 10:00,1", "day or the month"),
        ("date,yaw\n45352,1\n45353,1", "count of days"),
        ("time,yaw\n45365.5208333333,1\n45365.5215277778,1", "count of days"),
        ("time,yaw\n23:59:59,1\n00:00:01,1", "line 3: .*midnight"),
        ("time,yaw\n2024-03-14 10:00:00Z,1\n2024-03-14 10:00:01,1", "line 3: .*time zone"),
        ("time,timestamp,yaw\n0,1,2", "could each be t"),
        ("idx,x,y\n0,1,2", "no time column"),
        ("t,x,y,z,qx,qy,qz\n0,1,2,3,0,0,0", "not qw"),
        ("t,speed\n0,1", "none of the columns"),
        ("t,x,y\n1,0.0,5,6\n2,0.1,5,6", "4 columns, but the header names 3"),
        (CLEAN + "6,1,2,3,0,0,0,1,9\n", "line 4: 9 columns, where 8"),
        (CLEAN + "6,1,2,3,0,0\n", "line 4: 6 columns, where 8"),
        (CLEAN + "6,inf,2,3,0,0,0,1\n", "line 4: .*infinite"),
        (CLEAN + ",1,2,3,0,0,0,1\n", "line 4: the time is missing"),
        (CLEAN + "\n# note\n6,1,two,3,0,0,0,1\n", "line 6: 'two' is not a number"),
        (HEAD + "\n4.5,lost,lost,lost,lost,lost,lost,lost\n" + ROWS, "line 2: 'lost'"),
        (HEAD + "\n4.5,no signal,none at all\n" + ROWS, "line 2: "),
        ("0 1 2\n1 1 2 3 0 0 0 1\n2 1 2 3 0 0 0 1", "line 1: 3 columns"),
        ('t,yaw,note\n0,1,"two\nlines"\n1,x,\n', "line 4: 'x'"),
        ('t,yaw,note\n0,1,a\n1,1,"open\n2,1,b\n', "line 3: .*never closed"),
        ("t;yaw\n0,5;1,25\n1,5;1.250", "line 3: '1.250' is not a number"),
        (CLEAN.replace("2.25", "2.2\0005"), "line 3: a NUL"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (HEAD, "no rows"),
    ],
)
def test_doubt_and_damage_get_a_message(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_options_settle_doubt(read):
    close(read(ROWS, quaternion="xyzw").poses, POSES)
    close(read(ROWS, input_format="tum").poses, POSES)
    close(read(ROWS, quaternion="wxyz").poses[0, 3:], [0.6, 0, 0.8, 0])
    assert read("t,yaw\n1700000000500,1", time_unit="ms").times.item() == 1700000000.5
    assert read("t,yaw\n02/01/1970,1", date_format="%d/%m/%Y").times.item() == 86400
    assert read("MST,yaw\n59,1\n100,1", columns="t=MST", time_unit="hhmm").times.tolist() == [3540, 3600]
    for hints in (
        {"time_unit": "min"},
        {"euler": "ZZX"},
        {"columns": "t,foo"},
        {"columns": "x=nope"},
        {"input_rate": 5},
    ):
        with pytest.raises(ValueError):
            read(CLEAN, **hints)


def test_kitti_times(read, tmp_path):
    text = f"{KITTI_ROW}\n{KITTI_ROW}\n"
    with pytest.raises(ValueError, match="--times FILE or --input-rate"):
        read(text)
    assert read(text, input_rate=4).times.tolist() == [0, 0.25]
    (tmp_path / "times.txt").write_text("0.0\n1.037e-01\n")
    assert read(text).times.tolist() == [0, 0.1037]
    (tmp_path / "other.txt").write_text("1\n2\n3\n")
    with pytest.raises(ValueError, match="2 poses, but .* 3 times"):
        read(text, times=tmp_path / "other.txt")


@pytest.mark.parametrize(
    "text",
    [
        "# color images\n# timestamp filename\n1700000000.25 rgb/1.png\n1700000000.5 rgb/2.png\n",
        "#timestamp [ns],filename\n1700000000250000000,1.png\n1700000000500000000,2.png\n",
        "frame,time_ms\n1,1700000000250\n2,1700000000500\n",
        "1700000000.25\n1700000000.5\n",
        "1700000000,25\n1700000000,5\n".replace("\n", ";a\n"),
    ],
)
def test_a_cameras_stamps(tmp_path, text):
    (tmp_path / "camera.txt").write_text(text)
    assert read_stamps(tmp_path / "camera.txt").seconds.tolist() == [1700000000.25, 1700000000.5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["tum", "csv", "euroc", "kitti", "dates", "bvh"])
def test_damaged_files_give_poses_or_an_error_that_names_the_file(read, tmp_path, name):
    from .test_bvh import SKELETON

    text = {
        "tum": "# poses\n" + ROWS.replace(",", " ") * 3,
        "csv": (CLEAN + ROWS * 2).replace(",", ";"),
        "euroc": EUROC_HEADER + "1700000000000000000,1,2,3,0.8,0,0.6,0\n" * 5,
        "kitti": (KITTI_ROW + "\n") * 4,
        "dates": "time,yaw,note\n" + "14/03/2024 12:30:00.5,1.5,fine\n" * 4,
        "bvh": SKELETON,
    }[name]
    pieces = [*',; \t\n"#-.e09x\0:', "nan", "inf", "1e999", "1e300", "−", "", "\n\n", "9" * 30, "1_0"]
    rng, refused = random.Random(0), 0
    for _ in range(200):
        damaged = text
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged) + 1)
            damaged = damaged[:at] + rng.choice(pieces) + damaged[at + rng.choice([0, 1, 1, 5, 40, 9999]) :]
        try:
            track = read(damaged, **({"input_rate": 10} if name == "kitti" else {}))
        except ValueError as error:
            assert str(error).startswith(str(tmp_path / "poses.txt")), damaged
            refused += 1
        else:
            assert track.times.isfinite().all() and not track.poses.isinf().any(), damaged
            close(track.group.normalize(track.poses), track.poses)
    assert 50 < refused < 200


@pytest.mark.parametrize(
    "name, hints, group, count, duration",
    [
        ("broad/07_optical.csv", {}, gplie.SO3(), 17143, 60.00),
        ("tum_rgbd/freiburg1_xyz-groundtruth.txt", {}, gplie.SE3(), 3000, 30.09),
        ("tum_rgbd/freiburg1_xyz-rgbdslam.txt", {}, gplie.SE3(), 788, 26.56),
        ("tum_rgbd/fr2_desk_groundtruth.txt", {}, gplie.SE3(), 20957, 99.36),
        ("kitti/KITTI_00_gt.txt", {}, gplie.SE3(), 4541, 470.58),
        ("kitti/KITTI_00_ORB.txt", {"input_rate": 10}, gplie.SE3(), 4541, 454.0),
        ("euroc/V102_groundtruth.csv", {}, gplie.SE3(), 16702, 83.50),
        ("euroc/V102.txt", {}, gplie.SE3(), 807, 80.20),
        ("tum_vi/dataset-room1_512_16.csv", {}, gplie.SE3(), 16541, 141.02),
        ("uzh_fpv/indoor_45_14_snapdragon_with_gt.txt", {}, gplie.SE3(), 18500, 37.00),
        ("repoimu/TStick_Test06_Trial1.csv", {}, gplie.SO3(), 8732, 87.31),
        ("cmu_mocap/10_03.bvh", {}, gplie.SO3(), 363, 3.02),
        ("plaza/Plaza2_GT.csv", {}, gplie.SE2(), 4091, 409.52),
        (
            "wind/midc_raw_20181018.txt",
            {"columns": "t=MST", "time_unit": "hhmm"},
            gplie.Circle(),
            1440,
            86340,
        ),
    ],
)
def test_recordings_match_their_published_sizes(recordings, name, hints, group, count, duration):
    track = read_trajectory(recordings / name, **hints)
    assert (track.group, track.poses.shape[-2]) == (group, count)
    close(track.times[-1] - track.times[0], duration, 0.006)
