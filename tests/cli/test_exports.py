"""The commands on files with several bodies, and the hints that their refusals give."""

import json
from pathlib import Path

import numpy as np
import pytest

import gplie

from ..io.motion import poses_at, rows_of
from ..io.test_exports import motive
from .test_commands import rms, run

TIMES, NOISE = np.arange(100) / 25, 0.01
TRUTH = np.stack([poses_at(TIMES, body)[:, :3] for body in (0, 1)])
SEEN = TRUTH + np.random.default_rng(0).normal(0, NOISE, TRUTH.shape)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_body_of_an_export_is_smoothed_in_place():
    head = "Trajectories\n25\n,,A:toe,,,A:heel,,\nFrame,Sub Frame,X,Y,Z,X,Y,Z\n,,mm,mm,mm,mm,mm,mm\n"
    Path("in.csv").write_text(head + rows_of(np.arange(100) + 1, [0] * 100, *SEEN))
    assert "bodies    A:toe, A:heel" in run("smooth in.csv -o out.csv --rate 50 --std --plot fit.png").stdout
    track = gplie.io.read_trajectory("out.csv")
    assert Path("out.csv").read_text().startswith("Trajectories\n50\n") and track.poses.shape == (2, 199, 3)
    assert rms(track.poses[:, ::2].numpy() - TRUTH) < NOISE / 2


def test_rows_that_take_turns_between_bodies():
    rows = rows_of(TIMES.repeat(2), ["a", "b"] * 100, SEEN.transpose(1, 0, 2).reshape(200, 3))
    Path("in.csv").write_text("t,marker,x,y,z\n" + rows)
    assert json.loads(run("smooth in.csv -o out.csv --std --json").stdout)["files"][0]["missing"] == 0
    table = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=(2, 3, 4, 5)).reshape(100, 2, 4)
    assert rms(table[..., :3].transpose(1, 0, 2) - TRUTH) < NOISE / 2 and table[..., 3].max() < NOISE


@pytest.mark.parametrize(
    "line, hint, message",
    [
        ("smooth take.csv -o out.tum", "--body cap", "--body NAME"),
        ("fit tracks.csv", "--body a", "b has too few poses"),
        ("smooth take.csv -o out.csv --at ticks.txt", "--at-unit ms", "--at-unit s, ms"),
    ],
)
def test_a_hint_gets_as_far_as_the_fit(line, hint, message, monkeypatch):
    def fit(*_, **__):
        raise ValueError("reached the fit")

    monkeypatch.setattr(gplie, "fit", fit)
    Path("take.csv").write_text(motive())
    Path("tracks.csv").write_text("t,id,x\n" + rows_of(TIMES, ["a"] * 100, TIMES) + "0.5,b,9\n")
    Path("ticks.txt").write_text("100\n200\n300\n")
    assert message in run(line, 2).stderr
    assert "reached the fit" in run(f"{line} {hint}", 2).stderr
