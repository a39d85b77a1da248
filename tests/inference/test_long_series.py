"""A long series is answered in pieces. That changes no answer."""

import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.inference import segment, smoother

from ..paths import lie_gp, observe, simulate, travelling

GROUPS = pytest.mark.parametrize("group", [gplie.SE2(), gplie.Torus(4)], ids=repr)
TIMES = 0.1 * torch.arange(37)


def recording(group):
    poses = observe(group, simulate(group, travelling(), TIMES, (2,))[0], 0.03)
    poses[1, -5:] = torch.nan
    return poses


def as_if_long(monkeypatch, group):
    """Pieces of three times."""
    for module in (segment, smoother):
        monkeypatch.setattr(module, "NUMBERS_AT_ONCE", 3 * 2 * (2 * group.dim) ** 2)


@GROUPS
def test_moments_equal_those_from_one_piece(group, monkeypatch):
    poses, queries = recording(group), torch.cat([5 * torch.rand(20) - 0.5, TIMES[[0, 9, -1]]])

    def answers():
        model = lie_gp(group, TIMES, poses, noise=1e-3)
        posterior, motion = model.predict(queries), model.relative(queries, queries.roll(1))
        return (
            posterior.covariance,
            posterior.velocity_covariance,
            model.predict(TIMES).covariance,
            motion.covariance,
        )

    expected = answers()
    as_if_long(monkeypatch, group)
    assert_close(answers(), expected, rtol=1e-7, atol=1e-12)


@GROUPS
def test_samples_stay_joint_across_pieces(group, monkeypatch):
    model = lie_gp(group, TIMES, recording(group), travelling(variance=30.0), 1e-5)
    queries = torch.cat([torch.linspace(1.01, 1.09, 8), torch.linspace(1.15, 2.3, 6)])
    expected = model.relative(queries[:-1], queries[1:])
    as_if_long(monkeypatch, group)
    paths = model.train().predict(queries).sample([4000])
    error = group.difference(expected.mean, group.between(paths[..., :-1, :], paths[..., 1:, :]))
    assert_close(error.square().mean(0), expected.covariance.diagonal(dim1=-2, dim2=-1), rtol=0.1, atol=0)
