"""The search for wild poses that needs no model."""

import pytest
import torch

import gplie
from gplie.likelihoods.screening import screen

SO3 = gplie.SO3()


def shaken(count, wild, seed):
    """A rotation that moves by up to half a radian a step, with these rows turned far off."""
    generator = torch.Generator().manual_seed(seed)
    times = torch.arange(count, dtype=torch.float64) / 30
    path = torch.sin(times[:, None] * torch.tensor([7.0, 9.0, 11.0]))
    poses = SO3.retract(SO3.exp(path), 0.02 * torch.randn(count, 3, generator=generator).double())
    axes = torch.randn(len(wild), 3, generator=generator).double()
    poses[wild] = SO3.retract(poses[wild], 2.5 * axes / axes.norm(dim=-1, keepdim=True))
    return times, poses


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "wild",
    [[], [100], [100, 101], [100, 102], [100, 103], [100, 104], [100, 105], list(range(80, 130, 4))],
    ids=str,
)
def test_wild_poses_are_told_from_the_good_ones_between_them(wild, seed):
    times, poses = shaken(300, wild, seed)
    found = screen(SO3, times[None], poses[None], torch.ones(1, 300, dtype=torch.bool))
    assert found[0].nonzero()[:, 0].tolist() == wild


def test_a_shorter_series_in_a_batch_is_screened_as_if_alone():
    times, poses = shaken(300, [50, 54, 250], 0)
    is_valid = torch.arange(300) < torch.tensor([[300], [200], [10]])
    found = screen(SO3, times.expand(3, -1), poses.expand(3, -1, -1), is_valid)
    assert [row.nonzero()[:, 0].tolist() for row in found] == [[50, 54, 250], [50, 54], []]
