"""The guarded search, and paths that begin as dead reckoning."""

import pytest
import torch
from scipy.io import loadmat
from torch.testing import assert_close

import gplie
from gplie.inference import search
from gplie.inference.linearise import Linearisation, Reference
from gplie.likelihoods import RangeLikelihood, VelocityLikelihood

from ..paths import lie_gp, matern, observe, simulate, travelling

SE2 = gplie.SE2()


def dense_energy(group, times, poses, path, noise):
    """That of the model with a unit Matérn 3/2 on the path, from a dense covariance."""
    distance = 3**0.5 * (times[:, None] - times).abs()
    increments = ((1 + distance) * (-distance).exp()).diff(dim=0).diff(dim=1)
    moves, misses = group.difference(path[:-1], path[1:]), group.difference(path, poses)
    return ((moves * torch.linalg.solve(increments, moves)).sum() + misses.square().sum() / noise) / 2


def test_the_objective_is_the_dense_one_up_to_a_constant():
    times = 0.1 * torch.arange(30)
    poses = observe(SE2, simulate(SE2, matern(), times)[0], 0.1)
    problem, gaps = lie_gp(SE2, times, poses, matern(), 1e-2).problem(), []
    for path in (poses, observe(SE2, poses, 0.05), observe(SE2, poses, 0.2)):
        ours = Linearisation(problem, Reference(path[None])).objective(torch.full((1, 3), 1e-7))
        gaps.append(ours[0] - dense_energy(SE2, times, poses, path, 1e-2))
    assert_close(torch.stack(gaps), gaps[0].expand(3), rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_no_move_that_is_kept_raises_the_objective(seed, monkeypatch):
    """Far and fast under a narrow prior, with wild poses under Gaussian noise: whole steps overshoot."""
    torch.manual_seed(seed)
    times = 0.1 * torch.arange(120)
    poses = observe(SE2, SE2.exp(times[:, None] * torch.tensor([30.0, 0, 0.2])), 0.02)
    poses[::17, :2] += 20 * torch.randn(8, 2)
    energies, review = [], search._Descent.review

    def watched(descent):
        review(descent)
        energies.append(dense_energy(SE2, times, poses, descent.kept.poses[0], 1.0))

    monkeypatch.setattr(search._Descent, "review", watched)
    lie_gp(SE2, times, poses, matern(), 1.0).predict(times)
    energies = torch.stack(energies)
    assert len(energies) > 3
    assert (energies.diff() < 1e-3 * energies[1:]).all()


def with_ranges(times, velocities, noise, range_times, beacons, ranges, deviation, kernel):
    odometry, radio = VelocityLikelihood(SE2), RangeLikelihood(SE2, beacons)
    odometry.noise, radio.noise = noise**2, deviation**2
    model = gplie.models.LieGP(times, velocities, odometry, kernel)
    model.add_sensor(range_times, ranges, radio)
    return model


def test_dead_reckoning_finds_its_place_from_any_start():
    times, noise = 0.1 * torch.arange(600), torch.tensor([0.05, 0.02, 0.03])
    kernel = travelling(0.5, 3.0, torch.tensor([0.3, 1e-3, 0.1]), (3,))
    truth, velocities = simulate(SE2, kernel, times, (3,), torch.tensor([2.0, 0, 0]))
    truth = SE2.compose(torch.tensor([[40.0, -30, 3], [-60, 10, 1.5], [5, 80, -2]])[:, None], truth)
    beacons = torch.tensor([[0.0, 0], [70, 5], [-10, 60], [-50, -40]]).repeat(38, 1)[:150]
    ranges = (truth[:, ::4, :2] - beacons).norm(dim=-1, keepdim=True) + 0.3 * torch.randn(3, 150, 1)
    readings = velocities + noise * torch.randn_like(velocities)
    model = with_ranges(
        times,
        readings,
        noise,
        times[::4],
        beacons,
        ranges,
        0.3,
        travelling(0.5, 3.0, torch.tensor([4.0, 1e-3, 0.1]), (3,)),
    )
    assert (model.predict(times).mean - truth)[..., :2].norm(dim=-1).square().mean(1).sqrt().max() < 0.4


def test_odometry_and_ranges_on_plaza_s05(recordings):
    arrays = loadmat(recordings / "plaza/Plaza2_.mat")
    truth, moves, ranges, nodes = (
        torch.tensor(arrays[name], dtype=torch.float64) for name in ("GT", "DR", "TD", "TL")
    )
    steps = truth[:, 0].diff()
    velocities = torch.stack([moves[:, 1], 0 * steps, moves[:, 2]], -1) / steps[:, None]
    beacons = nodes[(ranges[:, 2, None] == nodes[:, 0]).byte().argmax(1), 1:]
    # The radios read 6.9% long.
    model = with_ranges(
        moves[:, 0] - steps / 2,
        velocities,
        torch.tensor([0.1, 0.02, 0.02]),
        ranges[:, 0],
        beacons,
        ranges[:, 3] / 1.069,
        0.55,
        travelling(0.5, 2.0, torch.tensor([1.0, 1e-3, 0.1]), (3,)),
    )
    assert (model.predict(truth[:, 0]).mean[:, :2] - truth[:, 1:3]).square().sum(-1).mean().sqrt() < 0.22
