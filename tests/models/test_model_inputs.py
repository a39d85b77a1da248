"""Awkward and bad input to the Lie model, and what it remembers between calls."""

import copy
import math
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.inference import ConvergenceError, search

from ..paths import evidence, lie_gp, matern, observe, simulate, travelling

SO3, SE3 = gplie.SO3(), gplie.SE3()


@pytest.fixture
def track():
    times = torch.arange(40) / 8
    return times, observe(SE3, simulate(SE3, travelling(), times)[0], 0.01)


def assert_same(model, other, times, other_times=None, tolerance=1e-8):
    ours, theirs = model.predict(times), other.predict(times if other_times is None else other_times)
    assert model.group.difference(ours.mean.double(), theirs.mean.double()).abs().max() < tolerance
    assert_close(
        ours.covariance, theirs.covariance, rtol=10 * tolerance, atol=1e-3 * tolerance, check_dtype=False
    )
    assert_close(evidence(model), evidence(other), rtol=tolerance, atol=0, check_dtype=False)


def test_quaternion_signs_change_nothing_c03():
    times = torch.arange(10.0)
    poses = SO3.exp(times[:, None] * torch.tensor([0.1, -0.2, 0.3]))
    flipped = poses.clone()
    flipped[[2, 3, 7]] *= -1
    grid = torch.arange(-10, 101) / 10
    assert_same(lie_gp(SO3, times, flipped), lie_gp(SO3, times, poses), grid)
    mean = lie_gp(SO3, times, flipped).predict(grid).mean
    assert ((mean[1:] * mean[:-1]).sum(-1) > 0).all()


@pytest.mark.parametrize("turns", [(0, 0), (1, 0), (0, 1)])
def test_angles_meet_across_the_cut_c04(turns):
    angles = np.array([3.0, -3.1]) + math.tau * np.array(turns)
    mean = lie_gp(gplie.Circle(), [0, 1], angles, noise=1e-6).predict([0.5]).mean
    assert mean.item() == pytest.approx(3.09159265, abs=0.01)


def test_forecasts_carry_on_from_both_ends_c23():
    times = torch.arange(51) / 10
    model = lie_gp(
        SO3, times, SO3.exp(times[:, None] * torch.tensor([0, 0, 0.3])), travelling(1.5, 5.0), 1e-8
    )
    posterior = model.predict([-0.1, 5.1, 6.0])
    assert_close(SO3.log(posterior.mean)[:2, 2], torch.tensor([-0.03, 1.53]), atol=0.005, rtol=0)
    assert_close(posterior.mean.norm(dim=-1), torch.ones(3))
    assert (posterior.stddev[2] > posterior.stddev[1]).all()


def test_order_and_missing_rows_change_nothing(track):
    times, poses = track
    order, hole = torch.randperm(42), poses[:2].clone()
    hole[0, 1], hole[1] = torch.nan, torch.nan
    messy = lie_gp(
        SE3, torch.cat([times, torch.tensor([-3.0, torch.nan])])[order], torch.cat([poses, hole])[order]
    )
    assert_same(messy, lie_gp(SE3, times, poses), torch.tensor([2.2, -1.0, 0.3]))


def test_two_readings_at_one_time_both_count(track):
    times, poses = track
    twice = lie_gp(SE3, times.repeat(2), poses.repeat(2, 1), noise=2e-4).predict(times + 0.01)
    once = lie_gp(SE3, times, poses, noise=1e-4).predict(times + 0.01)
    assert_close((twice.mean, twice.covariance), (once.mean, once.covariance), atol=1e-7, rtol=1e-5)


def test_the_world_frame_changes_nothing(track):
    times, poses = track
    world = torch.cat([torch.tensor([4.5e5, 5.4e6, 300.0]), SO3.exp(torch.randn(3))])
    near, far = lie_gp(SE3, times, poses), lie_gp(SE3, times, SE3.compose(world, poses))
    ours, theirs = near.predict(times + 0.3), far.predict(times + 0.3)
    assert SE3.difference(SE3.compose(world, ours.mean), theirs.mean).abs().max() < 1e-6
    assert_close(ours.covariance, theirs.covariance, atol=1e-9, rtol=1e-5)
    assert_close(evidence(near), evidence(far), atol=1e-4, rtol=0)


STAMPS = {
    "epoch seconds": (lambda t: t + 1.7e9, None),
    "integer nanoseconds": (lambda t: (t * 1e9).long() + 1_700_000_000_123_456_789, "ns"),
    "milliseconds": (lambda t: t.numpy() * 1e3 + 1.7e12, "ms"),
    "dates": (
        lambda t: np.datetime64("2024-03-01T10:00:00.000000007") + (t.numpy() * 1e9).astype("m8[ns]"),
        None,
    ),
    "zoned dates": (
        lambda t: pd.Timestamp("2024-03-01", tz="Asia/Tokyo") + pd.to_timedelta(t.numpy(), "s"),
        None,
    ),
    "column": (lambda t: t.unsqueeze(-1), None),
    "float32": (lambda t: t.float(), None),
}


@pytest.mark.parametrize("name", STAMPS)
def test_every_kind_of_stamp_gives_the_same_model(track, name):
    (times, poses), (stamp, unit) = track, STAMPS[name]
    queries = torch.tensor([1.0625, -0.5, 7.0])
    model = lie_gp(SE3, stamp(times), poses.numpy(), time_unit=unit)
    assert_same(model, lie_gp(SE3, times, poses), stamp(queries), queries)
    mll = gplie.mlls.LieMarginalLogLikelihood(model.likelihood, model)
    assert_close(
        40 * mll(model(*model.train_inputs), model.train_targets), evidence(model), rtol=1e-5, atol=0
    )


def test_float32_poses_give_float32_results_and_times_keep_their_digits(track):
    times, poses = track
    for model in (lie_gp(SE3, times + 1.7e9, poses.float()), lie_gp(SE3, times + 1.7e9, poses).float()):
        assert model.predict(times + 1.7e9).mean.dtype == model.likelihood.noise.dtype == torch.float32
        assert_same(model, lie_gp(SE3, times, poses), times + 1.7e9, times, 1e-4)


def test_many_turns():
    times = torch.arange(2000) * 0.05
    truth = SO3.exp(times[:, None] * torch.tensor([0, 18.0, 24.0]))
    posterior = lie_gp(SO3, times, observe(SO3, truth, 0.01), travelling(1.5, 1e3, 900.0)).predict(
        times[:-1] + 0.02
    )
    assert_close(posterior.velocity, torch.tensor([0, 18.0, 24.0]).expand(1999, 3), atol=0.3, rtol=0)


def test_one_pose_and_no_queries():
    model = lie_gp(SO3, [3.0], [[0, 0, 0, 1]])
    assert evidence(model).item() == pytest.approx(0, abs=1e-9)
    assert_close(model.predict(3.0).covariance, 1e-4 * torch.eye(3)[None])
    assert model.predict([]).mean.shape == (0, 4)


def damage(poses, row, columns, value):
    poses = poses.clone()
    poses[row, columns] = value
    return poses


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, p: (t, p[:, :6]), r"shape \(\.\.\., N, 7\)"),
        (lambda t, p: (t[1:], p), r"times must have shape \(\.\.\., 40\)"),
        (lambda t, p: (t.expand(2, -1), p.expand(3, -1, -1)), "do not broadcast"),
        (lambda t, p: (t, damage(p, 5, 0, torch.inf)), "Row 5 has an infinite value"),
        (lambda t, p: (t, damage(p, 6, slice(3, 7), 0)), "Row 6 has a zero quaternion"),
        (lambda t, p: (t, damage(p, 7, 6, 30)), "Row 7 has a quaternion far from unit length"),
        (
            lambda t, p: (t.index_fill(0, torch.tensor(8), torch.inf), p),
            "Row 8 has a time that is not finite",
        ),
        (lambda t, p: (t, p * torch.nan), "no valid pose"),
        (lambda t, p: (t[:0], p[:0]), "no valid pose"),
        (lambda t, p: ((t + 1.7e9).float(), p), "precision of times"),
        (lambda t, p: ((t + 1e6).float(), p), "precision of times"),
        (lambda t, p: (t * 1e9 + 1.7e18, p), "nanoseconds"),
        (lambda t, p: (t, p, travelling(batch=(5,))), "batch shape must end in 1 or 6"),
    ],
)
def test_bad_input_is_named(track, change, message):
    with pytest.raises(ValueError, match=message):
        lie_gp(SE3, *change(*track))


def test_bad_queries_are_named(track):
    model = lie_gp(SE3, track[0] + 1.7e9, track[1])
    with pytest.raises(ValueError, match="finite"):
        model.predict([math.nan])
    with pytest.raises(ValueError, match="precision of times"):
        model.predict(torch.tensor([1.7e9 + 1], dtype=torch.float32))


def test_a_search_that_does_not_converge_raises(track, monkeypatch):
    monkeypatch.setattr(search, "_MOST_PASSES", 0)
    with pytest.raises(ConvergenceError, match="did not converge"):
        lie_gp(SE3, *track).predict([1.0])


def test_nothing_stale_is_reused(track):
    model, changed = lie_gp(SE3, *track).eval(), lie_gp(SE3, *track, travelling(lengthscale=2.0))
    original = copy.deepcopy(model.state_dict())
    model.predict([1.1])
    model.covar_module.base_kernel.base_kernel.lengthscale = 2.0
    assert_same(model, changed, [1.1])
    model.load_state_dict(original)
    assert_same(model, lie_gp(SE3, *track), [1.1])


def test_copies_are_whole_and_apart(track):
    model = lie_gp(SE3, *track).eval()
    assert model([1.1]).covariance.requires_grad
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin, model, [1.1])
        twin.likelihood.noise = 0.5
    assert_same(model, lie_gp(SE3, *track), [1.1])


def test_stock_kernels_and_priors(track):
    prior = gpytorch.priors.GammaPrior(2.0, 1.0)
    stock = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(1.5, lengthscale_prior=prior))
    stock.outputscale, stock.base_kernel.lengthscale = torch.tensor(1.0), torch.tensor(1.0)
    model = lie_gp(SE3, *track, stock)
    expected = evidence(lie_gp(SE3, *track, matern())) + prior.log_prob(torch.tensor(1.0))
    mll = gplie.mlls.LieMarginalLogLikelihood(model.likelihood, model)
    assert_close(40 * mll(model(track[0]), track[1]), expected)
