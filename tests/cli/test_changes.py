"""What the commands say of held rows, packets and how far poses moved."""

import json

import numpy as np
import pandas as pd
import pytest

from .test_commands import heading, run

TIMES = np.arange(200) / 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def readings(seed=0):
    return heading(TIMES) + np.random.default_rng(seed).normal(0, 0.002, 200)


def test_packets_are_written_at_their_even_times_with_their_columns():
    angles, stamps = readings(), 100 + TIMES[3::4].repeat(4) + np.tile(2e-5 * np.arange(4), 50)
    angles[101:120] = angles[100]
    pd.DataFrame({"t": stamps, "yaw_rad": angles, "note": np.arange(200) % 7}).to_csv("in.csv", index=False)
    text = run("fit in.csv -o rig.gplie").stdout
    assert "held      poses 102 to 120\n" in text and "stamps    came in packets of 4" in text
    report = json.loads(run("smooth in.csv -o out.csv --velocity --json --model rig.gplie").stdout)["files"][
        0
    ]
    table = pd.read_csv("out.csv")
    np.testing.assert_allclose(table.t, 100 + TIMES, atol=1e-4)
    np.testing.assert_allclose(table.vel_yaw, 0.8 + 0.5 * np.cos(TIMES), rtol=0.15)
    assert (table.note == np.arange(200) % 7).all()
    moved = np.abs(np.angle(np.exp(1j * (table.yaw_rad - angles))))
    assert report["moved"]["angle"] == pytest.approx(
        {"median": np.median(moved), "most": moved.max()}, rel=0.01
    )

    pd.read_csv("in.csv")[:160].to_csv("short.csv", index=False)
    files = json.loads(run("smooth short.csv in.csv -o out --json --model rig.gplie").stdout)["files"]
    for file in files:
        assert file["held"] == list(range(101, 120)) and file["restamped"]["rate"] == pytest.approx(20)


def test_each_body_has_its_own_report():
    frozen = readings(1)
    frozen[51:70] = frozen[50]
    pd.DataFrame({"t": TIMES, "arm.yaw_rad": readings(), "leg.yaw_rad": frozen}).to_csv("in.csv", index=False)
    assert "held      19 of leg\n" in run("fit in.csv -o rig.gplie").stdout
    arm, leg = json.loads(run("smooth in.csv -o out.csv --json --model rig.gplie").stdout)["files"][0][
        "series"
    ]
    assert (arm["name"], arm["held"], leg["name"], leg["held"]) == ("arm", [], "leg", list(range(51, 70)))
    assert arm["moved"]["angle"]["most"] < 0.01
    assert leg["moved"]["angle"]["most"] == pytest.approx(heading(TIMES[69]) - heading(TIMES[50]), abs=0.02)
