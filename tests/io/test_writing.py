"""Writing files, and exchanging poses with evo, SciPy and pandas."""

import csv
import signal
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.transform import RigidTransform, Rotation

import gplie
from gplie import io
from gplie.io import Trajectory, read_trajectory, write_trajectory
from gplie.io.sheet import Sheet

SE3 = gplie.SE3()


@pytest.fixture
def track():
    poses = SE3.exp(torch.randn(30, 6)) + torch.tensor([5e5, 5e6, 0, 0, 0, 0, 0])
    return Trajectory(1.7e9 + torch.rand(30).cumsum(0), poses, SE3)


@pytest.fixture
def rewrite(tmp_path):
    """The lines of a file after reading it, changing its trajectory and writing it."""

    def rewrite(text, change=lambda track: track, name="out.csv", **options):
        (tmp_path / "in.csv").write_text(text)
        write_trajectory(tmp_path / name, change(read_trajectory(tmp_path / "in.csv")), **options)
        return (tmp_path / name).read_text().splitlines()

    return rewrite


def resampled(rate):
    def change(track):
        stamps = track.stamps.grid(rate)
        poses = track.poses[:1].expand(len(stamps.seconds), -1)
        return replace(track, times=torch.tensor(stamps.seconds), stamps=stamps, poses=poses)

    return change


def same_poses(actual, expected):
    np.testing.assert_allclose(SE3.to_matrix(actual), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("form", ["tum", "kitti", "euroc", "csv"])
def test_standard_formats_read_back(track, tmp_path, form):
    write_trajectory(tmp_path / "out.txt", track, form)
    again = read_trajectory(tmp_path / "out.txt")
    assert again.source.format == form
    np.testing.assert_allclose(again.times, track.times, rtol=0, atol=3e-7)
    same_poses(again.poses, SE3.to_matrix(track.poses))


def test_evo_reads_ours_and_we_read_its(track, tmp_path, monkeypatch):
    # evo keeps its settings in the home folder.
    monkeypatch.setenv("HOME", str(tmp_path))
    from evo.tools import file_interface as evo

    readers = {"tum": evo.read_tum_trajectory_file, "kitti": evo.read_kitti_poses_file}
    writers = {"tum": evo.write_tum_trajectory_file, "kitti": evo.write_kitti_poses_file}
    for form in readers:
        write_trajectory(tmp_path / "ours.txt", track, form)
        theirs = readers[form](tmp_path / "ours.txt")
        same_poses(track.poses, theirs.poses_se3)
        writers[form](tmp_path / "theirs.txt", theirs)
        back = read_trajectory(
            tmp_path / "theirs.txt", times=tmp_path / "ours_times.txt" if form == "kitti" else None
        )
        same_poses(back.poses, theirs.poses_se3)
        assert torch.equal(back.times, track.times)


def test_stamps_and_other_columns_come_back_as_written(rewrite):
    text = 'Run 4\nid;Time [ms];Yaw (deg);note\n007;1500,250;90,5;"a;b"\n008;1600,000;350;\n'
    assert rewrite(text) == text.splitlines()


def test_a_table_with_blanks_becomes_a_csv_with_all_its_columns(tmp_path):
    (tmp_path / "in.txt").write_text("time heading[deg] note\n0.50 0 a,b\n")
    write_trajectory(tmp_path / "out.csv", read_trajectory(tmp_path / "in.txt"))
    assert (tmp_path / "out.csv").read_text() == 't,yaw,note\n0.50,0,"a,b"\n'


def test_nanoseconds_stay_exact_in_every_unit(rewrite):
    text = "1403715524907143169,1,2,3,0.8,0,0.6,0\n1403715525907143169,1,2,3,0.8,0,0.6,0\n"
    assert rewrite(text) == text.splitlines()
    assert rewrite(text, name="out.txt")[1] == "1403715524.907143169 1 2 3 0 0.6 0 0.8"
    assert rewrite(text, resampled(4))[1] == "1403715525157143169,1,2,3,0.8,0,0.6,0"


@pytest.mark.parametrize(
    "rows, second",
    [
        ("2024-03-14 12:00:00,1,a\n2024-03-14 12:00:01,1,b", "2024-03-14T12:00:00.500,1"),
        ("2024-03-14T13:00:00+01:00,1,a\n2024-03-14T13:00:01+01:00,1,b", "2024-03-14T12:00:00.500Z,1"),
        ("12:00:00,1,a\n12:00:01,1,b", "12:00:00.500,1"),
    ],
)
def test_new_stamps_are_of_the_files_kind(rewrite, rows, second):
    header, _, middle, _ = rewrite("time,yaw,note\n" + rows, resampled(2))
    assert (header, middle) == ("time,yaw", second)


@pytest.mark.parametrize(
    "angles, expected", [((359, 180), (1, 182)), ((179, -90), (-179, -88)), ((719, 725), (721, 727))]
)
def test_angles_keep_the_files_range(rewrite, angles, expected):
    def turn(track):
        return replace(track, poses=track.group.retract(track.poses, torch.tensor([np.radians(2)])))

    lines = rewrite("t,yaw [deg]\n0,{}\n1,{}".format(*angles), turn)
    np.testing.assert_allclose(np.loadtxt(lines[1:], delimiter=",")[:, 1], expected)


def test_text_stays_text(rewrite):
    text = '=cmd(),x\nt,yaw,@note\n0,-1,=1+1\n1,1,"-A1, ""b"""\n2,1,-\n3,1,-2.5e-3\n'
    lines = rewrite(text, extra={"+a\nb,c": np.zeros(4), "yaw": np.ones(4)})
    rows = list(csv.reader(lines))
    assert rows[:2] == [["'=cmd()", "x"], ["t", "yaw", "'@note", "'+a b,c", "yaw_smoothed"]]
    assert [row[2] for row in rows[2:]] == ["'=1+1", '\'-A1, "b"', "-", "-2.5e-3"]


def test_an_input_is_replaced_only_when_asked(track, tmp_path):
    write_trajectory(tmp_path / "a.txt", track, "kitti")
    (tmp_path / "link.txt").symlink_to(tmp_path / "a.txt")
    read = read_trajectory(tmp_path / "a.txt")
    for name in ("a.txt", "link.txt", "a_times.txt", "a.kitti"):
        with pytest.raises(ValueError, match="is an input"):
            write_trajectory(tmp_path / name, read)
    write_trajectory(tmp_path / "a.txt", read, overwrite=True)


def test_a_failed_write_leaves_the_old_file(track, tmp_path, monkeypatch):
    def fail(_):
        yield "half"
        raise OSError("The disk is full.")

    (tmp_path / "out.txt").write_text("old")
    monkeypatch.setattr(Sheet, "chunks", fail)
    with pytest.raises(OSError, match="The disk is full.*out.txt"):
        write_trajectory(tmp_path / "out.txt", track)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.txt", "old")]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_request_to_end_leaves_no_draft(track, tmp_path, monkeypatch, ending):
    def interrupt(_):
        yield "half"
        assert callable(signal.getsignal(ending))
        signal.raise_signal(ending)

    monkeypatch.setattr(Sheet, "chunks", interrupt)
    before = signal.signal(ending, signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + ending)):
        write_trajectory(tmp_path / "out.txt", track, "kitti")
    assert signal.signal(ending, before) == signal.SIG_DFL and not list(tmp_path.iterdir())


def test_a_private_file_stays_private(track, tmp_path):
    (tmp_path / "out.txt").touch(0o600)
    write_trajectory(tmp_path / "out.txt", track)
    assert (tmp_path / "out.txt").stat().st_mode & 0o777 == 0o600


def test_formats_refuse_what_they_cannot_hold(track, tmp_path):
    with pytest.raises(ValueError, match="hold poses in SE3"):
        write_trajectory(tmp_path / "a.tum", Trajectory(track.times, track.poses[:, 3:], gplie.SO3()))
    with pytest.raises(ValueError, match="no room"):
        write_trajectory(tmp_path / "a.kitti", track, extra={"speed": track.times})
    with pytest.raises(ValueError, match="skeleton"):
        write_trajectory(tmp_path / "a.bvh", track)
    with pytest.raises(ValueError, match="needs one pose"):
        write_trajectory(tmp_path / "a.txt", replace(track, times=track.times[:5]))


def test_scipy_objects_and_matrices():
    transforms = RigidTransform.from_components(
        np.random.default_rng(0).normal(size=(4, 3)), Rotation.random(4, rng=0)
    )
    matrices, point = transforms.as_matrix(), np.array([1.0, 2, 3])
    for value in (transforms, matrices, matrices[:, :3], torch.tensor(matrices)):
        poses, group = io.to_poses(value)
        assert group == SE3
        np.testing.assert_allclose(group.act(poses, point), transforms.apply(point), atol=1e-12)
        np.testing.assert_allclose(io.to_scipy(poses, group).as_matrix(), matrices, atol=1e-12)
    for value in (transforms.rotation, matrices[:, :3, :3]):
        poses, group = io.to_poses(value)
        assert group == gplie.SO3() and io.to_scipy(poses, group).approx_equal(transforms.rotation).all()
    np.testing.assert_allclose(
        io.to_poses([[0, -1, 4], [1, 0, 5], [0, 0, 1]], gplie.SE2())[0], [4, 5, np.pi / 2]
    )
    with pytest.raises(ValueError, match=r"Matrix \[1, 0\].*reflection"):
        io.to_poses(np.stack([np.eye(3), -np.eye(3)])[:, None])
    with pytest.raises(ValueError, match="not of SE3"):
        io.to_poses(transforms.rotation, SE3)


@pytest.mark.parametrize("group", [gplie.SO3(), SE3], ids=repr)
def test_a_batch_goes_to_scipy_of_any_version(group):
    poses = group.exp(torch.randn(2, 3, 5, group.dim))
    np.testing.assert_allclose(
        io.to_scipy(poses, group)[1][2].as_matrix(), group.to_matrix(poses[1, 2]), atol=1e-12
    )


def test_dataframes():
    index = pd.date_range("2024-03-14 13:00", periods=3, freq="500ms", tz="Europe/Oslo")
    frame = pd.DataFrame({"Heading [deg]": [0, 90, None], "y": 2, "x": [1.0, 2, 3], "note": "a"}, index=index)
    track = io.from_dataframe(frame)
    assert track.group == gplie.SE2() and track.times.tolist() == [stamp.timestamp() for stamp in index]
    np.testing.assert_allclose(track.poses, [[1, 2, 0], [2, 2, np.pi / 2], [np.nan] * 3])
    variances = torch.diag(torch.tensor([1.0, 4, 9])).expand(3, 3, 3)
    out = io.to_dataframe(index, track.poses, track.group, variances, torch.ones(3, 3))
    assert out.index.equals(index)
    assert out.iloc[0].to_dict() == {
        "x": 1,
        "y": 2,
        "yaw": 0,
        "std_x": 1,
        "std_y": 2,
        "std_yaw": 3,
        "vel_x": 1,
        "vel_y": 1,
        "vel_yaw": 1,
    }
    for times in (index, track.times):
        again = io.from_dataframe(io.to_dataframe(times, track.poses, track.group))
        np.testing.assert_array_equal(again.poses, track.poses)
        assert torch.equal(again.times, track.times)
    with pytest.raises(ValueError, match="no time column"):
        io.from_dataframe(frame.reset_index(drop=True))


def test_a_batch_becomes_levels_of_the_index():
    angles = torch.rand(2, 3, 2)
    frame = io.to_dataframe([0.0, 0.5, 1.0], angles, gplie.Torus(2))
    assert frame.loc[(1, 0.5)].to_dict() == {"yaw_1": angles[1, 1, 0], "yaw_2": angles[1, 1, 1]}
