"""What a model keeps between calls, and with several threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie import likelihoods as lk
from gplie.kernels import MaternKernel

from ..paths import lie_gp, matern, observe, simulate, travelling

SO3 = gplie.SO3()


@pytest.fixture
def track():
    times = torch.arange(40) / 8
    return times, observe(SO3, simulate(SO3, travelling(), times)[0], 0.01)


@pytest.mark.parametrize("change", ["module", "attribute", "data"])
def test_another_order_with_equal_values_is_noticed(track, change):
    model = lie_gp(SO3, *track, matern(1.5, 2.0 if change == "data" else 1.0))
    before = model.predict(1.1).covariance
    expected = matern(1.5 if change == "data" else 2.5)
    if change == "module":
        model.covar_module = expected
    elif change == "attribute":
        model.covar_module.base_kernel.nu = 2.5
    else:
        model.covar_module.base_kernel.raw_lengthscale.data = expected.base_kernel.raw_lengthscale.data
    assert not torch.allclose(model.predict(1.1).covariance, before)
    assert_close(model.predict(1.1).covariance, lie_gp(SO3, *track, expected).predict(1.1).covariance)


def test_a_setter_on_a_large_frozen_parameter_is_noticed():
    line, count = gplie.Euclidean(1), 5000
    likelihood = lk.WrappedGaussianLikelihood(line, batch_shape=(count,)).requires_grad_(False)
    model = gplie.models.LieGP([0.0], torch.zeros(count, 1, 1), likelihood, MaternKernel(0.5))
    model.predict(0.0)
    likelihood.noise = 0.25
    assert_close(model.predict(0.0).stddev, torch.full((count, 1, 1), 0.5))


def test_data_are_no_buffers_but_move_and_load_as_buffers_do(track):
    """DistributedDataParallel sends the first process's buffers to all the others."""

    def build(scale):
        likelihood = lk.KnownCovarianceLikelihood(SO3, scale * torch.eye(3).expand(40, 3, 3))
        model = gplie.models.LieGP(*track, likelihood, travelling(), mean_velocity=[scale, 0, 0])
        model.add_sensor(track[0], track[1][:, :3], lk.PointLikelihood(SO3, scale * torch.ones(40, 3)))
        return model

    first, second = build(0.1), build(0.2)
    expected = second.predict(1.1).covariance
    for source, target in zip(first.buffers(), second.buffers(), strict=True):
        target.copy_(source)
    assert_close(second.predict(1.1).covariance, expected)
    first.load_state_dict(second.state_dict())
    assert_close(first.predict(1.1).covariance, expected)
    assert first.float().likelihood.covariance.dtype == torch.float32


def test_no_update_is_lost_while_another_thread_predicts():
    times = torch.arange(900) / 30
    poses = observe(SO3, SO3.exp(times[:, None].sin().expand(-1, 3)), 0.01)
    model, interval = lie_gp(SO3, times[:100], poses[:100]), sys.getswitchinterval()
    model.update(times[100], poses[100])
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(
                lambda: [model.update(*row) for row in zip(times[101:], poses[101:], strict=True)]
            )
            while not writer.done():
                assert model.predict(times[:3]).mean.isfinite().all()
                assert model.predict(model.train_inputs[0][-1]).mean.isfinite().all()
            writer.result()
    finally:
        sys.setswitchinterval(interval)
    assert_close(model.train_targets, poses)
    assert_close(model.predict(times).mean, lie_gp(SO3, times, poses).predict(times).mean)


def test_relative_saves_nothing_for_a_backward_pass_and_still_has_gradients(track):
    model, start, saved = lie_gp(SO3, *track).eval(), torch.tensor([0.3, 1.1], requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        motion = model.relative(start, 2.2)
    assert sum(saved) < 100

    def score(motion):
        return motion.mean[:, 0].sum() + 1e3 * motion.covariance.sum()

    leaves = start, model.likelihood.raw_noise
    for leaf, gradient in zip(leaves, torch.autograd.grad(score(motion), leaves), strict=True):
        leaf.data += 1e-4
        above = score(model.relative(start, 2.2))
        leaf.data -= 2e-4
        slope = (above - score(model.relative(start, 2.2))) / 2e-4
        leaf.data += 1e-4
        assert gradient.sum().item() == pytest.approx(slope.item(), rel=0.02)


def test_a_device_without_float64_is_named(track, monkeypatch):
    def empty(*shape, dtype=None, **options):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    model = lie_gp(SO3, *track)
    monkeypatch.setattr(torch, "empty", empty)
    for use in (model.cpu, lambda: lie_gp(SO3, *track), lambda: gplie.fit(*track, SO3)):
        with pytest.raises(ValueError, match="float64, which the device cpu lacks"):
            use()


def test_a_trained_model_has_the_errors_of_its_repeats():
    line, times = gplie.Euclidean(1), torch.arange(300) * 0.05
    poses = observe(line, simulate(line, travelling(0.5, 0.4, 4.0), times, batch=(100,))[0], 0.02)
    likelihood = lk.WrappedGaussianLikelihood(line, batch_shape=(100,))
    model = gplie.fitting.train(gplie.models.LieGP(times, poses, likelihood, travelling(batch=(100, 1))))
    values = [raw.clone() for raw in model.parameters()]
    for _, rows in model.summary().table.groupby("quantity"):
        assert rows.error.median() == pytest.approx(rows.value.std(), rel=0.25) and rows.is_determined.all()
    assert all(map(torch.equal, values, model.parameters()))
