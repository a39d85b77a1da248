"""Wild poses, real bursts, jumps of the frame and flipped runs, told apart."""

import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.models import Jumps

from ..paths import evidence, lie_gp, observe, simulate, travelling
from ..signals import SO3, cover, swaying

TIMES = torch.arange(900, dtype=torch.float64) / 30
SE3, SPACE = gplie.SE3(), gplie.Euclidean(3)
ANGLES = {
    "flick": 0.7 * (-0.5 * ((TIMES - 15) / 0.04) ** 2).exp(),
    "start": 2 * (TIMES - 15).clamp(min=0),
    "stride": 0.3 * (-0.5 * ((TIMES % 1.13 - 0.5) / 0.03) ** 2).exp(),
}


def worst(group, posterior, truth):
    return group.difference(posterior.mean, truth).norm(dim=-1).max()


@pytest.mark.parametrize("name", ANGLES)
def test_quick_real_motion_is_kept_s16(name):
    truth = SO3.exp(ANGLES[name][:, None] * torch.tensor([0.6, 0.0, 0.8]))
    model = gplie.fit(TIMES, observe(SO3, truth, 1e-3), SO3)
    assert worst(SO3, model.predict(TIMES), truth) < 0.02
    assert not model.summary().outliers and not model.summary().jumps


@pytest.mark.parametrize(
    ("group", "size"), [(SO3, 0.3), (SPACE, 3.0), (SE3, 1.0), (gplie.Circle(), 2.0)], ids=repr
)
def test_a_jump_of_the_frame_is_kept_and_reported_s17(group, size, tmp_path):
    truth = group.exp(SO3.log(swaying(TIMES)).repeat(1, 2)[:, : group.dim])
    truth[450:] = group.compose(group.exp(torch.full((group.dim,), size / group.dim**0.5)), truth[450:])
    model = gplie.fit(TIMES, observe(group, truth, 5e-3), group)
    assert (model.summary().jumps, model.summary().outliers) == ([450], [])
    posterior = model.predict(TIMES)
    assert worst(group, posterior, truth) < 0.02 and cover(posterior, truth) >= 0.85
    # Within the step, the pose is in one frame or the other.
    between = model.predict(TIMES[449] + torch.tensor([1, 15, 29]) / 900)
    unmoved = group.exp(SO3.log(swaying(TIMES[449:450] + 1 / 60)).repeat(1, 2)[:, : group.dim])
    assert between.contains(unmoved, 0.999)[1] and between.stddev[1].norm() > size / 3
    assert group.difference(between.mean[::2], truth[449:451]).norm(dim=-1).max() < 0.03
    gplie.save(model, tmp_path / "model.gplie")
    assert_close(gplie.load(tmp_path / "model.gplie").predict(TIMES).mean, posterior.mean)


def test_each_series_has_its_own_jumps_and_wild_poses():
    truth = SO3.log(swaying(TIMES[:300])).repeat(3, 1, 1)
    truth[1, 100:] += 0.5
    truth[1, 250:] += 0.5
    poses = observe(SPACE, truth, 5e-3)
    poses[2, 50:52] += torch.randn(2, 3)
    poses[2, 200:] = torch.nan
    model = gplie.fit(TIMES[:300], poses, SPACE)
    assert (model.summary().jumps, model.summary().outliers) == ([[], [100, 250], []], [[], [], [50, 51]])
    assert (model.predict(TIMES[:200]).mean - truth[:, :200]).abs().max() < 0.02


@pytest.mark.parametrize("group", [SE3, SPACE], ids=repr)
def test_the_size_of_a_jump_changes_nothing_else(group, schedule):
    times = TIMES[:60]
    poses = observe(group, simulate(group, travelling(), times)[0], 0.01)
    shift = group.exp(torch.randn(group.dim))

    def moved(path):
        return torch.cat([path[:40], group.compose(shift, path[40:])])

    plain, shifted = (lie_gp(group, times, own) for own in (poses, moved(poses)))
    streamed = lie_gp(group, times[:45], moved(poses)[:45]).eval()
    plain.jumps = shifted.jumps = streamed.jumps = Jumps(times[40:41])
    assert_close(evidence(shifted), evidence(plain), rtol=1e-6, atol=0)
    expected = moved(plain.predict(times).mean)
    assert group.difference(shifted.predict(times).mean, expected).abs().max() < 1e-5
    for time, pose in zip(times[45:], moved(poses)[45:], strict=True):
        streamed.update(time, pose)
    assert group.difference(streamed.predict(times[35:]).mean, expected[35:]).abs().max() < 1e-3


@pytest.mark.parametrize("in_the_body", [True, False])
def test_a_flipped_run_is_set_aside_s18(in_the_body):
    truth, flip = swaying(TIMES), SO3.exp(torch.tensor([0, 0, torch.pi]))
    poses = observe(SO3, truth, 5e-3)
    poses[400:430] = SO3.compose(poses[400:430], flip) if in_the_body else SO3.compose(flip, poses[400:430])
    model = gplie.fit(TIMES, poses, SO3)
    assert model.summary().outliers == list(range(400, 430))
    assert worst(SO3, model.predict(TIMES), truth) < 0.03


def test_the_cases_of_a_reset_and_of_flipped_tags_s17_s19(recordings):
    reset, tags, control = (
        gplie.io.read_trajectory(recordings.parent / "cases" / f"{name}.txt")
        for name in ("reset_to_origin", "tag_flips", "control")
    )
    model = gplie.fit(reset.times, reset.poses, reset.group)
    assert (model.summary().jumps, model.summary().outliers) == ([30], [])
    assert worst(SE3, model.predict(reset.times), reset.poses) < 0.01
    model = gplie.fit(tags.times, tags.poses, tags.group)
    is_flipped = SE3.difference(tags.poses, control.poses).norm(dim=-1) > 0.5
    assert model.summary().outliers == is_flipped.nonzero()[:, 0].tolist()
    assert worst(SE3, model.predict(tags.times), control.poses) < torch.pi / 180
