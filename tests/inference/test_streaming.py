import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.inference import stream

from ..paths import evidence, lie_gp, observe, simulate, travelling

SE3 = gplie.SE3()


def assert_agree(live, full, times):
    ours, theirs = live.predict(times), full.predict(times)
    assert (live.group.difference(ours.mean, theirs.mean) / theirs.stddev).abs().max() < 5e-3
    assert_close(ours.stddev, theirs.stddev, rtol=5e-3, atol=0)
    assert_close(ours.velocity, theirs.velocity, rtol=0, atol=2e-3)


@pytest.mark.parametrize("group", [gplie.Circle(), SE3], ids=repr)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_updates_agree_with_the_full_smoother(group, batch, schedule):
    times = torch.arange(130) * 0.05
    times[70:] += 1.5
    poses = observe(group, simulate(group, travelling(), times, batch)[0], 0.02)
    poses[..., 1:, :][torch.rand(*batch, 129) < 0.1] = torch.nan
    live = lie_gp(group, times[:1], poses[..., :1, :], noise=4e-4)
    for k in range(1, 130):
        live.update(times[k], poses[..., k, :])
        if k in (1, 33, 64, 70, 129):
            full = lie_gp(group, times[: k + 1], poses[..., : k + 1, :], noise=4e-4)
            assert_agree(live, full, times[k] + torch.tensor([0.0, -0.03, 0.2]))
    assert_agree(live, full, times)
    assert_close(evidence(live), evidence(full))


def test_the_work_does_not_grow_with_the_past(monkeypatch):
    times = torch.arange(1100) * 0.05
    poses = observe(SE3, simulate(SE3, travelling(), times)[0], 0.01)
    live = lie_gp(SE3, times[:1000], poses[:1000])
    live.update(times[1000].item(), poses[1000].tolist())
    lengths, solve = [], stream.solve
    monkeypatch.setattr("gplie.models.record.solve", None)
    monkeypatch.setattr(
        stream, "solve", lambda problem: lengths.append(problem.knots.times.shape[1]) or solve(problem)
    )
    for k in range(1001, 1100):
        live.update(times[k], poses[k])
        assert SE3.difference(live.predict(times[k]).mean, poses[k]).abs().max() < 0.05
        assert live.predict(times[k] - 0.3).stddev.max() < 0.05
    assert max(lengths) <= 2 * stream.LAG + 1


def test_late_poses_bad_poses_and_new_hyperparameters():
    times = torch.arange(100) * 0.05
    poses = observe(SE3, simulate(SE3, travelling(), times)[0], 0.01)
    on_time = [k for k in range(98) if k not in (3, 90)]
    live = lie_gp(SE3, times[on_time], poses[on_time])
    for k in (98, 90, 3):
        live.update(times[k], poses[k])
    with pytest.raises(ValueError, match="zero quaternion"):
        live.update(6.0, torch.zeros(7))
    live.update(times[99], poses[99])
    assert_agree(live, lie_gp(SE3, times, poses), times[85:])
    live.likelihood.noise = 1e-2
    assert_agree(live, lie_gp(SE3, times, poses, noise=1e-2), times[85:])


def test_a_fit_with_outliers_carries_on():
    times = torch.arange(260) * 0.05
    truth = simulate(gplie.SO3(), travelling(1.5), times)[0]
    poses = observe(gplie.SO3(), truth, 0.01)
    poses[[40, 120, 230]] = observe(gplie.SO3(), truth[[40, 120, 230]], 1.0)
    live = gplie.fit(times[:200], poses[:200], gplie.SO3(), kernel=travelling(1.5))
    assert live.summary().outliers == [40, 120]
    for k in range(200, 260):
        live.update(times[k], poses[k])
    for asked in (slice(229, None), slice(None)):
        assert gplie.SO3().difference(live.predict(times[asked]).mean, truth[asked]).abs().max() < 0.05


@pytest.mark.parametrize("prior_group", [SE3, SE3.decoupled], ids=["coupled", "decoupled"])
def test_the_newest_pose_and_a_moment_ahead_need_no_search(prior_group, monkeypatch):
    times = (0.01 + 0.01 * torch.rand(200)).cumsum(0)
    poses = observe(SE3, simulate(SE3, travelling(), times)[0], 0.01)
    live = lie_gp(SE3, times[:50], poses[:50], prior_group=prior_group)
    live.update(times[50], poses[50])
    with monkeypatch.context() as patch:
        patch.setattr(stream, "solve", None)
        for time, pose in zip(times[51:].tolist(), poses[51:].numpy(), strict=True):
            live.update(time, pose)
        early = [live.predict(time + ahead) for ahead in (0.0, 0.02)]
        found = [(own.mean, own.covariance) for own in early]
    full = lie_gp(SE3, times, poses, prior_group=prior_group).predict(time + torch.tensor([0.0, 0.02]))
    mean, covariance = map(torch.cat, zip(*found, strict=True))
    assert (SE3.difference(mean, full.mean) / full.stddev).abs().max() < 5e-3
    assert_close(covariance.diagonal(dim1=1, dim2=2).sqrt(), full.stddev, rtol=5e-3, atol=0)
    # What is read late is still as of the time that it was asked for.
    live.update(time + 0.01, observe(SE3, poses[-1], 0.05))
    assert_close(early[1].velocity, full.velocity[1:], rtol=0, atol=2e-3)


@pytest.mark.parametrize("second", ["poses", "gyroscope"])
def test_several_sensors_stream(second):
    times = torch.arange(90) * 0.02
    truth, velocities = simulate(SE3, travelling(), times)
    readings = [observe(SE3, truth, 0.01), observe(SE3, truth, 0.1)]
    if second == "gyroscope":
        readings[1] = velocities[:, 3:] + 0.1 * torch.randn(90, 3)

    def build(count):
        model = lie_gp(SE3, times[:count:3], readings[0][:count:3])
        kind = (
            gplie.likelihoods.WrappedGaussianLikelihood
            if second == "poses"
            else gplie.likelihoods.GyroscopeLikelihood
        )
        rows = torch.arange(count) % 3 > 0
        model.add_sensor(times[:count][rows], readings[1][:count][rows], kind(SE3))
        return model

    live = build(40)
    for k in range(40, 90):
        live.update(times[k], readings[k % 3 > 0][k], sensor=int(k % 3 > 0))
    assert_agree(live, build(90), times[-1] + torch.tensor([0.0, -0.03, 0.2]))
    assert_close(evidence(live), evidence(build(90)))
