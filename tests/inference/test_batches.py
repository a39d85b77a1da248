"""Ragged batches, the two schedules, bounded memory, and devices."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gplie
from gplie import settings
from gplie.chain import scan
from gplie.inference import ConvergenceError, chunks, lay_out, passes, search

from ..paths import GROUPS, evidence, lie_gp, observe, simulate, travelling

SO3, SE3 = gplie.SO3(), gplie.SE3()
every_group = pytest.mark.parametrize("group", GROUPS, ids=repr)


def clips(group):
    """Of unequal length: plain, a single pose, with knots added in a gap, and split at a long one."""
    times = [(0.2 * torch.rand(length)).cumsum(0) for length in (23, 1, 30, 12)]
    times[2][15:] += 2.0
    times[3][6:] += 50.0
    return times, [
        observe(group, simulate(group, travelling(), t)[0] if len(t) > 1 else group.identity(1), 0.02)
        for t in times
    ]


def results(model, queries):
    value = evidence(model)
    posterior, relative = model.predict(queries), model.relative(queries, queries.flip(0))
    gradients = torch.autograd.grad(value.sum(), list(model.parameters()))
    moments = posterior.mean, posterior.covariance, posterior.velocity, posterior.velocity_covariance
    return [value, *moments, relative.loc, relative.covariance], gradients


def queries():
    return torch.tensor([0.7, -0.3, 2.5, 1.01, 4.0, 6.0])


@every_group
def test_a_ragged_batch_equals_its_members(group, schedule):
    times, poses = clips(group)
    values, gradients = results(lie_gp(group, *gplie.pad(times, poses), noise=4e-4), queries())
    alone = [results(lie_gp(group, *clip, noise=4e-4), queries()) for clip in zip(times, poses, strict=True)]
    assert_close(
        values, [torch.stack(part) for part in zip(*(a[0] for a in alone), strict=True)], atol=1e-7, rtol=1e-6
    )
    assert_close(
        list(gradients),
        [sum(part) for part in zip(*(a[1] for a in alone), strict=True)],
        atol=1e-7,
        rtol=1e-6,
    )


@every_group
def test_scan_equals_sweep_even_in_small_chunks(group, monkeypatch):
    data = gplie.pad(*clips(group))
    expected = results(lie_gp(group, *data, mean_velocity=True), queries())
    monkeypatch.setitem(scan.WINDOW_NUMBERS, "cpu", 1)
    monkeypatch.setitem(chunks.CHUNK_NUMBERS, "cpu", 1)
    with settings.schedule("scan"):
        assert_close(
            results(lie_gp(group, *data, mean_velocity=True), queries()), expected, atol=1e-6, rtol=1e-6
        )


def test_hyperparameters_shared_along_some_axes():
    times = torch.arange(20) * 0.1
    poses = simulate(SO3, travelling(), times, (3, 2))[0]
    lengthscales = torch.rand(2, 3, 1, 1) + 0.5
    model = lie_gp(SO3, times, poses, travelling(lengthscale=lengthscales, batch=(2, 3)))
    asked = torch.rand(4, 1, 2, 5)
    posterior = model.predict(asked)
    assert evidence(model).shape == (3, 2)
    assert posterior.rsample(torch.Size([7])).shape == (7, 4, 3, 2, 5, 4)
    alone = lie_gp(SO3, times, poses[2, 1], travelling(lengthscale=lengthscales[1], batch=(3,)))
    assert_close(evidence(model)[2, 1], evidence(alone))
    assert_close(posterior.covariance[3, 2, 1], alone.predict(asked[3, 0, 1]).covariance)


def test_a_slow_clip_costs_the_others_nothing_and_a_bad_one_is_named(monkeypatch):
    times = torch.arange(30) * 0.1
    poses = observe(SE3, simulate(SE3, travelling(), times, (50,))[0], 0.01)
    poses[17] = observe(SE3, poses[17], 0.3)
    sizes, run = [], passes.CompiledPasses.run

    def counted(self, moving=None):
        sizes.append(len(self.means) if moving is None else moving.sum())
        return run(self, moving)

    monkeypatch.setattr(passes.CompiledPasses, "run", counted)
    evidence(lie_gp(SE3, times, poses))
    assert len(sizes) > 7
    assert sum(sizes) < 7 * 50
    monkeypatch.setattr(search, "_MOST_PASSES", 3)
    monkeypatch.setitem(chunks.CHUNK_NUMBERS, "cpu", 30 * 144 * 10)
    with pytest.raises(ConvergenceError, match="of series 17 did not converge"):
        evidence(lie_gp(SE3, times, poses))
    poses[23, 4, 0] = torch.inf
    with pytest.raises(ValueError, match="Row 4 of series 23"):
        lie_gp(SE3, times, poses)


@pytest.mark.parametrize("group", [gplie.Circle(), gplie.SE2(), SE3], ids=repr)
def test_no_tensor_is_made_on_the_default_device(group):
    data, asked = gplie.pad(*clips(group)), torch.tensor([0.7, -0.3, 30.0, 400.0])
    options = {"mean_velocity": True, "prior_group": group.decoupled}
    model, expected = lie_gp(group, *data, **options), results(lie_gp(group, *data, **options), asked)
    with torch.device("meta"), settings.schedule("scan"):
        actual = results(model, asked)
        assert model.predict(asked, observation_noise=True).rsample(torch.Size([2])).isfinite().all()
        model.eval()(asked[:2]).mean.sum().backward()
        model.update(asked.new_full((4,), 60.0), data[1][:, 0])
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)


class Counter(TorchDispatchMode):
    """Counts operations, and those whose result the host has to wait for."""

    WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "_linalg_check_errors")
    #: These read a device's numbers with no operation that a mode sees on the CPU.
    READS = ("tolist", "numpy", "cpu", "__array__")
    operations = waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations += 1
        is_masked = function.overloadpacket.__name__ == "index" and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        self.waits += function.overloadpacket.__name__ in self.WAITS or is_masked
        return function(*args, **(kwargs or {}))

    def watch_reads(self, patch):
        for name in self.READS:

            def read(*given, method=getattr(torch.Tensor, name), **options):  # noqa: B008
                self.waits += 1
                return method(*given, **options)

            patch.setattr(torch.Tensor, name, read)


def test_a_scan_pass_has_logarithmic_depth_and_one_wait(monkeypatch):
    def count(length):
        times = torch.arange(length) * 0.05
        problem = lie_gp(
            SO3, times, observe(SO3, SO3.exp(times[:, None].sin().expand(4, -1, 3)), 0.01)
        ).problem()
        start, runs, run = lay_out(problem)[1], [], passes.Passes.run
        with monkeypatch.context() as patch, settings.schedule("scan"), Counter() as counter:
            counter.watch_reads(patch)
            patch.setattr(passes.Passes, "run", lambda *given: runs.append(1) or run(*given))
            search.search(problem, start)
        assert counter.waits == len(runs) > 1
        return counter.operations / len(runs)

    assert count(2048) < 2 * count(32)


@pytest.mark.parametrize(
    "wait", [torch.Tensor.item, bool, lambda t: t.tolist(), lambda t: t.cpu(), lambda t: t[t > 0]]
)
def test_the_count_of_waits_sees_each_way_to_wait(wait, monkeypatch):
    with Counter() as counter:
        counter.watch_reads(monkeypatch)
        wait(torch.ones(1))
    assert counter.waits == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_group
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cuda_equals_cpu(group, dtype):
    times, poses = gplie.pad(*clips(group))
    model = lie_gp(group, times, poses.to(dtype))
    # Inside the first clip: the forecasts' seeded draws differ from one kind of device to another.
    asked = torch.tensor([0.7, 1.01])
    expected = results(model, asked)
    actual = results(model.cuda(), asked.cuda())
    assert all(part.is_cuda and part.dtype == dtype for part in actual[0])
    first = [[part[0] for part in result[0]] for result in (actual, expected)]
    assert_close((first[0], actual[1]), (first[1], expected[1]), atol=1e-4, rtol=1e-4, check_device=False)
    assert model.predict(queries()).rsample(torch.Size([2])).is_cuda


def test_threads_change_nothing(monkeypatch):
    monkeypatch.setattr(chunks, "_KNOTS_WORTH_A_THREAD", 1)
    data, allowed, found = gplie.pad(*clips(SO3)), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(results(lie_gp(SO3, *data), queries()))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(allowed)
    assert_close(*found)
