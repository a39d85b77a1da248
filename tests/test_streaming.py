import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.inference import linearise, stream

from .paths import evidence, lie_gp, observe, simulate, travelling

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
    lengths, observe_sites = [], linearise.observe
    monkeypatch.setattr(
        linearise, "observe", lambda *given: lengths.append(given[1].shape[1]) or observe_sites(*given)
    )
    for k in range(1001, 1100):
        live.update(times[k], poses[k])
        assert SE3.difference(live.predict(times[k]).mean, poses[k]).abs().max() < 0.05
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
