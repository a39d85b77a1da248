"""Two bodies whose poses are known in closed form."""

import numpy as np
from scipy.spatial.transform import Rotation


def poses_at(times, body=0):
    t = np.asarray(times, dtype=float)[:, None]
    places = np.sin(t * [0.9, 0.5, 0.3] + 1) + 2 * body
    return np.c_[places, Rotation.from_rotvec(0.6 * np.cos(t * [0.4, 0.7, 1.1] + body)).as_quat()]


def rows_of(*columns, separator=",", end=""):
    """Lines from columns of text or numbers, and from blocks of numbers."""
    blocks = [np.asarray(column).reshape(len(column), -1).tolist() for column in columns]
    return "".join(separator.join(map(str, sum(row, []))) + end + "\n" for row in zip(*blocks, strict=True))


def assert_poses(actual, expected, tolerance=1e-9):
    """Up to the sign of the quaternion, which comes last."""
    actual, expected = np.asarray(actual).copy(), np.asarray(expected)
    assert actual.shape == expected.shape
    actual[..., -4:] *= np.sign((actual * expected)[..., -4:].sum(-1, keepdims=True))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_times(track, expected, tolerance=1e-9):
    np.testing.assert_allclose(track.times, expected, rtol=0, atol=tolerance)
