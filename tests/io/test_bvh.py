from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import gplie
from gplie.io import read_trajectory, write_trajectory

HIERARCHY = """HIERARCHY
ROOT hip
{
  OFFSET 0 0 0
  CHANNELS 6 Xposition Yposition Zposition Zrotation Yrotation Xrotation
  JOINT left arm
  {
    OFFSET 0 1.5 0
    CHANNELS 3 Zrotation Xrotation Yrotation
    JOINT elbow
    {
      OFFSET 1 0 0
      CHANNELS 1 Yrotation
      End Site
      {
        OFFSET 1 0 0
      }
    }
  }
}
"""
# Angles beyond 180°, and middle angles beyond 90°, are not those that a rotation gives back by itself.
FRAMES = np.array([[1, 2, 3, 10, 20, 30, 90, 90, 0, 120], [1, 2, 4, 200, 100, 31, 41, -51, 61, -15]])
SKELETON = (
    HIERARCHY + "MOTION\nFrames: 2\nFrame Time: 0.5\n" + "".join(" ".join(map(str, f)) + "\n" for f in FRAMES)
)


@pytest.fixture
def track(tmp_path):
    (tmp_path / "in.bvh").write_text(SKELETON)
    return read_trajectory(tmp_path / "in.bvh")


def test_joints_are_one_batch(track):
    assert track.group == gplie.SO3() and track.poses.shape == (3, 2, 4)
    assert track.names == ("hip", "left arm", "elbow") and track.times.tolist() == [0, 0.5]
    assert track.translations.poses.tolist() == [[[1, 2, 3], [1, 2, 4]]]
    # Rz(90°) Rx(90°), multiplied out by hand.
    arm = Rotation.from_quat(track.poses[1, 0]).as_matrix()
    np.testing.assert_allclose(arm, [[0, 0, 1], [1, 0, 0], [0, 1, 0]], atol=1e-12)
    np.testing.assert_allclose(track.group.log(track.poses[2, 0]), [0, np.radians(120), 0], atol=1e-12)


def test_the_file_comes_back_with_its_own_angles(track, tmp_path):
    write_trajectory(tmp_path / "out.bvh", track)
    head, frames = (tmp_path / "out.bvh").read_text().split("Frame Time: 0.5\n")
    assert head == HIERARCHY + "MOTION\nFrames: 2\n"
    np.testing.assert_allclose(np.loadtxt(frames.splitlines()), FRAMES, atol=1e-5)


def test_a_joint_without_channels_keeps_its_name_to_itself(read):
    text = SKELETON.replace("  JOINT left arm", "  JOINT collar\n  {\n  OFFSET 0 1 0\n  JOINT left arm")
    assert read(text.replace("MOTION", "}\nMOTION")).names == ("hip", "left arm", "elbow")


def test_new_frames_must_be_even(track, tmp_path):
    def at(*times):
        moved = replace(track.translations, poses=track.translations.poses[:, [0, 0, 1]])
        return replace(track, times=torch.tensor(times), poses=track.poses[:, [0, 0, 1]], translations=moved)

    write_trajectory(tmp_path / "out.bvh", at(0, 0.25, 0.5))
    assert "Frames: 3\nFrame Time: 0.25\n" in (tmp_path / "out.bvh").read_text()
    with pytest.raises(ValueError, match="evenly spaced"):
        write_trajectory(tmp_path / "out.bvh", at(0, 0.1, 0.5))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("Frames: 2", "Frames: 3", "says 3, and there are 2"),
        (" -15", "", "line 25: 9 columns, where 10"),
        ("Time: 0.5", "Time: 0", "line 23: the frame time"),
        ("1 Yrotation", "1 Yscale", "line 13: expected 1 channels"),
        ("MOTION", "", "no MOTION"),
    ],
)
def test_damage_is_named(tmp_path, old, new, message):
    (tmp_path / "in.bvh").write_text(SKELETON.replace(old, new))
    with pytest.raises(ValueError, match=message):
        read_trajectory(tmp_path / "in.bvh")
