"""The commands, on motions whose truth is known in closed form."""

import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

import gplie
from gplie.cli import app, demo, options, shell
from gplie.inference import ConvergenceError

from ..io.test_bags import bag  # noqa: F401
from ..io.test_bvh import HIERARCHY
from ..paths import lie_gp, travelling

START, NOISE = 1.7e9, 0.02
TIMES = np.arange(200) / 20


def motion(t):
    """Positions and rotations of a body that sways and turns through ±π."""
    return np.c_[np.sin(t), np.cos(0.7 * t), 0.1 * t], Rotation.from_euler("z", (0.8 * t)[:, None])


def heading(t):
    return 0.8 * t + 0.5 * np.sin(t)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def run(line, code=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.stderr
    return result


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, (positions, rotations) = np.random.default_rng(0), motion(TIMES)
    turns = (rotations * Rotation.from_rotvec(rng.normal(0, NOISE, (200, 3)))).as_quat()
    np.savetxt("in.txt", np.c_[START + TIMES, positions + rng.normal(0, NOISE, (200, 3)), turns], "%.6f")
    for name, count, noise in (("a.csv", 200, NOISE), ("b.csv", 150, 5 * NOISE)):
        angles = np.degrees(heading(TIMES) + rng.normal(0, noise, 200)) % 360
        pd.DataFrame({"t": TIMES, "heading_deg": angles, "note": "ok"})[:count].to_csv(name, index=False)


def heading_errors(path):
    table = pd.read_csv(path)
    return np.angle(np.exp(1j * (np.radians(table.heading_deg) - heading(table.t))))


def test_smooth_halves_the_noise_and_keeps_the_stamps():
    report = json.loads(run("smooth in.txt -o out.txt --json --plot out.png").stdout)["files"][0]
    table, (positions, rotations) = np.loadtxt("out.txt"), motion(TIMES)
    assert rms(table[:, 1:4] - positions) < NOISE / 2
    assert rms((Rotation.from_quat(table[:, 4:]).inv() * rotations).as_rotvec()) < NOISE / 2
    stamps = [np.loadtxt(name, str, usecols=0).tolist() for name in ("in.txt", "out.txt")]
    assert stamps[0] == stamps[1]
    assert (report["format"], report["poses"], report["outputs"]) == ("tum", 200, ["out.txt"])
    np.testing.assert_allclose(list(report["noise_std"].values()), NOISE, rtol=0.25)
    assert matplotlib.image.imread("out.png").std() > 0


def test_a_rate_with_velocities_and_deviations():
    assert "left out  note" in run("smooth a.csv -o out.csv --rate 50 --velocity --std").stdout
    table = pd.read_csv("out.csv")
    assert list(table) == ["t", "heading_deg", "std_yaw", "vel_yaw", "std_vel_yaw"]
    np.testing.assert_allclose(table.t, np.arange(498) / 50, atol=1e-9)
    assert table.heading_deg.between(0, 360).all()
    slip = table.vel_yaw - (0.8 + 0.5 * np.cos(table.t))
    assert rms(slip) < 0.04
    assert (
        0.4 < rms(heading_errors("out.csv") / table.std_yaw) < 1.6
        and 0.3 < rms(slip / table.std_vel_yaw) < 1.6
    )


def test_at_a_cameras_stamps_in_their_order():
    Path("camera.csv").write_text(
        "#timestamp [ns],filename\n1700000005123456789,b.png\n1700000002000000001,a.png\n"
    )
    run("smooth in.txt -o out.txt --at camera.csv")
    table = np.loadtxt("out.txt", str)
    assert table[:, 0].tolist() == ["1700000005.123456789", "1700000002.000000001"]
    np.testing.assert_allclose(table[:, 1:4].astype(float), motion(np.array([5.123456789, 2]))[0], atol=NOISE)


def test_many_files_are_one_batch_and_each_has_its_own_noise():
    report = json.loads(run("smooth a.csv b.csv -o out --json --plot fit.png").stdout)
    assert [model["inputs"] for model in report["models"]] == [["a.csv", "b.csv"]]
    for name, count, noise, file in zip("ab", (200, 150), (NOISE, 5 * NOISE), report["files"], strict=True):
        errors = heading_errors(f"out/{name}.csv")
        assert len(errors) == count and rms(errors) < noise / 2 and Path(f"fit_{name}.png").exists()
        assert file["noise_std"]["yaw"] == pytest.approx(noise, rel=0.25) and file["copied_columns"] == [
            "note"
        ]


BVH_NOISE = np.array([NOISE] * 3 + [1.0] * 7)


def frames(t):
    return np.sin(t[:, None] * np.linspace(0.5, 1.4, 10)) * [1, 1, 1, 200, *[40] * 6]


def write_skeleton(name, times, seed=0):
    rows = frames(times) + BVH_NOISE * np.random.default_rng(seed).normal(size=(len(times), 10))
    np.savetxt(name, rows, header=f"{HIERARCHY}MOTION\nFrames: {len(times)}\nFrame Time: 0.05", comments="")


def read_frames(name):
    return np.loadtxt(Path(name).read_text().split("Frame Time:")[1].splitlines()[1:])


def test_a_skeleton():
    write_skeleton("in.bvh", TIMES)
    run("smooth in.bvh -o out.bvh --rate 40")
    assert Path("out.bvh").read_text().startswith(HIERARCHY + "MOTION\nFrames: 399\nFrame Time: 0.025\n")
    assert rms((read_frames("out.bvh") - frames(np.arange(399) / 40)) / BVH_NOISE) < 0.55


def test_a_skeletons_model_is_saved_and_reused(monkeypatch):
    write_skeleton("in.bvh", TIMES)
    write_skeleton("later.bvh", 3 + TIMES[:150], seed=1)
    run("fit in.bvh -o actor.gplie")
    run("smooth in.bvh -o fitted.bvh")
    monkeypatch.setattr(gplie, "fit", None)
    run("smooth in.bvh later.bvh -o out --model actor.gplie")
    assert rms((read_frames("out/in.bvh") - read_frames("fitted.bvh")) / BVH_NOISE) < 1e-3
    errors = (read_frames("out/later.bvh") - frames(3 + TIMES[:150])) / BVH_NOISE
    assert rms(errors[:, :3]) < 0.55 and rms(errors[:, 3:]) < 0.55
    assert gplie.load("actor.gplie", companion="translations").fit_report["joints"] == ["hip"]
    Path("other.bvh").write_text(Path("in.bvh").read_text().replace("elbow", "knee"))
    assert (
        "other joints: hip, left arm, elbow" in run("smooth other.bvh -o x.bvh --model actor.gplie", 2).stderr
    )


@pytest.mark.parametrize("bag", ["ros1"], indirect=True)
def test_a_bag_with_its_own_noise(bag):  # noqa: F811
    report = json.loads(run(f"fit {bag.name} --topic /odom --known-noise --json").stdout)
    np.testing.assert_allclose(list(report["files"][0]["noise_std"].values()), np.sqrt([2, 1, 3, 5, 4, 6]))


def test_fit_prints_the_model():
    model = json.loads(run("fit a.csv --json").stdout)["models"][0]
    assert model["hyperparameters"]["likelihood.noise"] == pytest.approx(NOISE**2, rel=0.4)
    assert "lengthscale" in run("fit a.csv").stdout


def test_a_saved_model_is_reused_without_a_fit(monkeypatch):
    table = pd.read_csv("a.csv")
    table.loc[60, "heading_deg"] = (table.heading_deg[60] + 90) % 360
    table.to_csv("wild.csv", index=False)
    table.assign(t=table.t + 1000)[:120].to_csv("later.csv", index=False)
    assert "outliers  pose 61\n" in run("fit wild.csv -o rig.gplie").stdout
    run("smooth wild.csv -o fitted.csv --std")
    monkeypatch.setattr(gplie, "fit", None)
    run("smooth wild.csv -o reused.csv --std --model rig.gplie")
    pd.testing.assert_frame_equal(pd.read_csv("fitted.csv"), pd.read_csv("reused.csv"), atol=1e-3)
    files = json.loads(run("smooth a.csv later.csv -o out --model rig.gplie --json --plot p.png").stdout)[
        "files"
    ]
    assert files[0]["noise_std"] == files[1]["noise_std"] and rms(heading_errors("out/a.csv")) < NOISE / 2
    later = pd.read_csv("out/later.csv")
    assert rms(np.sin(np.radians(later.heading_deg) - heading(later.t - 1000))) < NOISE / 2
    run("sample a.csv -o path.csv --model rig.gplie")
    assert rms(heading_errors("path.csv")) < NOISE
    for line, message in (
        ("in.txt -o out.txt --model rig.gplie", "not a model of poses in SE3"),
        ("a.csv -o x.csv --model b.csv", "b.csv is not a gplie model"),
        ("a.csv -o x.csv --model none", "none: No such file"),
        ("a.csv -o rig.gplie --format csv --model rig.gplie", "is an input"),
    ):
        assert message in run(f"smooth {line}", 2).stderr


@pytest.mark.parametrize("old_outlier", [0, 15])
def test_a_reused_model_sets_new_outliers_aside(old_outlier):
    table = pd.read_csv("a.csv")
    for name, rows, jumps in (("old.csv", [100], old_outlier), ("new.csv", [60, 140], [170, 12])):
        wild = table.copy()
        wild.loc[rows, "heading_deg"] += jumps
        wild.to_csv(name, index=False)
    run("fit old.csv -o rig.gplie")
    report = json.loads(run("smooth new.csv -o out.csv --model rig.gplie --json --plot p.png").stdout)
    assert np.abs(heading_errors("out.csv")[5:-5]).max() < NOISE
    assert report["files"][0]["outliers"] == [60, 140]


def test_bursts_carry_over_to_another_file_as_their_mean_power():
    track, other = (gplie.io.read_trajectory(name) for name in ("b.csv", "a.csv"))
    model = lie_gp(track.group, track.times, track.poses)
    model.intensity = gplie.models.Intensity(track.times[[0, -1]], torch.tensor([[1.0], [9.0]]).log())
    gplie.save(model, "rig.gplie")
    run("smooth a.csv -o out.csv --std --model rig.gplie")
    expected = lie_gp(other.group, other.times, other.poses, travelling(variance=5.0)).predict(other.times)
    np.testing.assert_allclose(pd.read_csv("out.csv").std_yaw[20:], expected.stddev[20:, 0], rtol=1e-4)


def test_compare_prints_saves_and_draws_the_table():
    line = "compare a.csv --prior geodesic --prior AR(2) --horizon 0.3"
    report = json.loads(run(f"{line} -o scores.csv --plot scores.png --json").stdout)
    track = gplie.io.read_trajectory("a.csv")
    expected = gplie.compare(track.times, track.poses, track.group, priors=["geodesic", "AR(2)"], horizon=0.3)
    for table in (pd.DataFrame(report["priors"]), pd.read_csv("scores.csv")):
        np.testing.assert_allclose(table.filter(like="gap_"), expected.filter(like="gap_"))
    assert matplotlib.image.imread("scores.png").std() > 0
    text = run(line).stdout
    assert (
        "0.3 s ahead" in text and f"{np.degrees(expected['forecast_rotation_error'].iloc[0]):.4g} ±" in text
    )
    for line, message in (
        ("compare a.csv -o a.csv", "already an input"),
        ("compare a.csv --gap 9", "a.csv: 9.95 s of poses"),
        ("fit a.csv -o a.csv", "already an input"),
        ("fit a.csv b.csv -o m", "one trajectory"),
    ):
        assert message in run(line, 2).stderr


def test_compare_takes_several_files():
    Path("=b.csv").write_text(Path("b.csv").read_text())
    line = "compare a.csv =b.csv --prior geodesic"
    report = json.loads(run(f"{line} --by-series each.csv --plot both.png --json").stdout)
    each = pd.read_csv("each.csv", index_col="series")["gap_rotation_error"]
    track = gplie.io.read_trajectory("a.csv")
    alone = gplie.compare(track.times, track.poses, track.group, priors="geodesic", gap=report["gap"])
    assert each["a.csv"] == pytest.approx(alone["gap_rotation_error"].item())
    assert report["priors"][0]["gap_rotation_error"] == pytest.approx(each.mean())
    assert [row["series"] for row in report["series"]] == report["inputs"] == ["a.csv", "=b.csv"]
    assert each.index.tolist() == ["a.csv", "'=b.csv"]
    assert "standard error over 2 series" in run(line).stdout
    for line, message in (
        ("compare a.csv in.txt --prior geodesic", "One table takes one group"),
        ("compare a.csv b.csv --gap 0.6", "Series b.csv: 7.45 s of poses"),
        ("compare a.csv -o x.csv --by-series x.csv", "x.csv"),
    ):
        assert message in run(line, 2).stderr


def test_samples_spread_as_the_deviations_say_and_follow_the_seed():
    run("smooth b.csv -o mean.csv --std")
    run("sample b.csv -o path.csv -n 40 --seed 1")
    draws = np.array([heading_errors(f"path_{k + 1:02}.csv") for k in range(40)])
    assert rms(
        (draws - heading_errors("mean.csv")) / pd.read_csv("mean.csv").std_yaw.to_numpy()
    ) == pytest.approx(1, abs=0.15)
    run("sample b.csv -o again.csv -n 40 --seed 1")
    assert Path("again_07.csv").read_text() == Path("path_07.csv").read_text()


@pytest.mark.parametrize(
    "line, message",
    [
        ("smooth none.txt -o out.txt", "none.txt: No such file"),
        ("smooth in.txt -o in.txt", "--overwrite"),
        ("smooth in.txt -o .", "--overwrite"),
        ("smooth in.txt -o a.csv --at a.csv", "share a clock"),
        ("smooth a.csv -o b.csv --at b.csv", "--overwrite"),
        ("smooth in.txt -o no/out.txt", "does not exist"),
        ("smooth in.txt -o out.txt --rate 1e9", "limit is 10,000,000"),
        ("smooth in.txt -o out.txt --rate 0", "positive"),
        ("smooth in.txt -o out.txt --rate nan", "positive"),
        ("smooth in.txt -o out.txt --rate 5 --at a.csv", "not both"),
        ("smooth in.txt -o out.kitti --std", "no room"),
        ("smooth a.csv -o out.txt --format tum", "hold poses in SE3"),
        ("smooth in.txt -o out.txt --format xml", "one of tum"),
        ("smooth in.txt -o out.txt --plot in.txt", "ends in one of"),
        ("smooth in.txt -o out.txt --device gpu", "--device gpu"),
        ("smooth in.txt -o out.txt --known-noise", "no covariances"),
        ("smooth a.csv b.csv -o out.csv", "names a folder"),
        ("smooth a.csv a.csv -o out", "Several inputs"),
        ("sample in.txt -o out.txt -n 10000 --rate 1000", "limit"),
        ("fit a.csv --columns t=note", "line 2: 'ok' is not a time"),
    ],
)
def test_bad_requests_are_refused_before_the_fit(line, message, monkeypatch):
    monkeypatch.setattr(gplie, "fit", None)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    result = run(line + " --json", shell.BAD_INPUT)
    assert message in result.stderr and message in json.loads(result.stdout)["error"]
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_a_fit_that_does_not_converge_writes_nothing(monkeypatch):
    def fail(*_, **__):
        raise ConvergenceError("did not settle", [0], 1)

    monkeypatch.setattr(gplie, "fit", fail)
    message = run("smooth in.txt -o out.txt", shell.NOT_CONVERGED).stderr
    assert message.startswith("gplie: in.txt: ") and "did not settle" in message
    assert not Path("out.txt").exists()


@pytest.mark.parametrize("command", ["", "smooth", "fit", "compare", "sample", "demo"])
def test_help_has_examples_and_loads_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "gplie", *command.split(), "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Examples:" in result.stdout and f"gplie {command}" in result.stdout
    assert not {"torch", "numpy", "pandas"} & set(result.stderr.split())


def test_every_hint_is_an_option():
    assert {field.name for field in fields(options.Reading)} == {
        field.name for field in fields(gplie.io.Hints)
    }


def test_the_demos_body_keeps_its_angular_momentum_and_tumbles():
    attitude, spin = demo.tumble(np.linspace(0, 20, 100))
    np.testing.assert_allclose(
        attitude.apply(demo.INERTIA * spin) - demo.INERTIA * demo.FIRST_SPIN, 0, atol=1e-7
    )
    assert spin[:, 1].min() < -1.5


def test_the_demo_beats_slerp():
    report = json.loads(run("demo --json").stdout)
    assert all(row["gplie"] < row["slerp"] / 2 for row in report["rms_error_degrees"].values())
    assert report["coverage_95"] > 0.85 and matplotlib.image.imread("demo.png").std() > 0


@pytest.mark.parametrize(
    "name", ["euroc/V102.txt", "kitti/KITTI_00_gt.txt", "plaza/Plaza2_GT.csv", "cmu_mocap/10_03.bvh"]
)
def test_recordings_come_back_close_to_themselves(recordings, name):
    run(f"smooth {recordings / name} -o out/")
    before, after = (
        gplie.io.read_trajectory(path) for path in (recordings / name, Path("out", Path(name).name))
    )
    assert before.times.equal(after.times) and before.source.format == after.source.format
    assert 0 < before.group.difference(before.poses, after.poses).norm(dim=-1).mean() < 0.02
