"""Runs the ```python blocks of each page in order, in one namespace. A block fenced as ```py is only shown.

A page starts in a folder that holds `groundtruth.txt`, a TUM file of 400 SE(3) poses at 10 Hz, and `log.csv`, the
same poses under a header and with dates.
"""

import re
import textwrap

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from .manual import ROOT, run_apart

BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(text):
    """Each block behind as many empty lines as precede it, so that a traceback names the page's own line."""
    return [
        "\n" * text.count("\n", 0, found.start(2)) + textwrap.dedent(found[2])
        for found in BLOCK.finditer(text)
    ]


def run_page(page):
    names = {"__name__": "__main__"}
    for block in blocks(page.read_text(encoding="utf-8")):
        exec(compile(block, str(page), "exec"), names)


def write_recordings(folder):
    t, noise = 0.1 * np.arange(400), np.random.default_rng(0).normal
    positions = np.stack([3 * np.cos(0.4 * t), 2 * np.sin(0.7 * t), 0.3 * np.sin(1.3 * t)], 1)
    angles = np.stack([0.5 * t, 0.3 * np.sin(1.1 * t), 0.2 * np.cos(1.7 * t)], 1)
    rotations = Rotation.from_euler("ZYX", angles) * Rotation.from_rotvec(noise(0, 0.005, (len(t), 3)))
    poses = np.hstack([positions + noise(0, 0.01, positions.shape), rotations.as_quat()])
    np.savetxt(folder / "groundtruth.txt", np.column_stack([t, poses]), fmt="%.6f")
    dates = pd.date_range("2020-01-01", periods=len(t), freq="100ms", name="time")
    pd.DataFrame(poses, dates, ["x", "y", "z", "qx", "qy", "qz", "qw"]).to_csv(folder / "log.csv")


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page.read_text(encoding="utf-8"))], ids=lambda page: page.stem
)
def test_page(page, tmp_path):
    write_recordings(tmp_path)
    run_apart(tmp_path, run_page, page)


def test_a_failing_block_is_reported_by_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```py\nnot run\n```\n- item\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as failure:
        run_apart(tmp_path, run_page, page)
    assert 'page.md", line 9' in str(failure.value.__cause__)
