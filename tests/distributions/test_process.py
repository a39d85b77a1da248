"""The continuous-time prior against Gaussian laws, the heat kernel, LieGP and the autoregression."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.linalg import solve_toeplitz
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import gplie
from gplie.distributions import HeatKernel, LieAutoregressive, LieProcess, simulation
from gplie.groups import SE2, SE3, SO3, Circle, Euclidean
from gplie.kernels import BrownianKernel, CosineKernel, IntegratedKernel, MaternKernel, ScaleKernel
from gplie.nn import PathPrior


def scaled(kernel, variance):
    variance = torch.as_tensor(variance)
    result = ScaleKernel(kernel, batch_shape=variance.shape)
    result.outputscale = variance
    return result


def matern(nu, lengthscale=0.7, variance=1.3):
    kernel = MaternKernel(nu)
    kernel.lengthscale = lengthscale
    return scaled(kernel, variance)


def matern_formula(s, t):
    lag = math.sqrt(3) * (s - t).abs() / 0.7
    return 1.3 * (1 + lag) * (-lag).exp()


def singer_formula(s, t):
    ends = (-s / 0.7).exp() + (-t / 0.7).exp() - (-(s - t).abs() / 0.7).exp() - 1
    return 1.3 * 0.7 * (2 * s.minimum(t) + 0.7 * ends)


def cubic_formula(s, t):
    return 2.0 * s * t + s.minimum(t) ** 2 * (3 * s.maximum(t) - s.minimum(t)) / 6


KERNELS = {
    "brownian": (BrownianKernel, torch.minimum),
    "matern": (lambda: matern(1.5), matern_formula),
    "integrated": (lambda: IntegratedKernel(matern(0.5)), singer_formula),
    "cubic": (lambda: IntegratedKernel(BrownianKernel(initial_variance=2.0)), cubic_formula),
}
every_kernel = pytest.mark.parametrize("name", KERNELS)
TIMES = torch.tensor([0.0, 0.1, 0.35, 0.4, 1.5, 1.7, 3.0], dtype=torch.float64)


def increment_covariance(name, times, noise=0.0):
    difference = torch.eye(len(times)).diff(dim=0)
    return (
        difference @ (KERNELS[name][1](times[:, None], times) + noise * torch.eye(len(times))) @ difference.T
    )


@every_kernel
@pytest.mark.parametrize("noise", [None, 0.05])
def test_euclidean_paths_are_gaussian(name, noise, schedule):
    drift = torch.tensor([0.5, -2.0])
    law = LieProcess(Euclidean(2), KERNELS[name][0](), TIMES + 100, noise, [4.0, 5.0], drift)
    paths, covariance = law.sample((30_000,)), increment_covariance(name, TIMES, noise or 0.0)
    increments = (paths.diff(dim=1) - TIMES.diff()[:, None] * drift).mT
    expected = stats.multivariate_normal(cov=covariance).logpdf(increments[:4]).sum(-1)
    assert_close(law.log_prob(paths[:4]), torch.tensor(expected))
    white = torch.linalg.solve_triangular(
        torch.linalg.cholesky(covariance), increments.flatten(0, 1).T, upper=False
    )
    assert_close(white @ white.T / white.shape[1], torch.eye(6), atol=0.025, rtol=0)
    assert_close(paths[:, 0].mean(0), torch.tensor([4.0, 5.0]), atol=0.01, rtol=0)


def test_rotations_pay_the_jacobian_of_their_increments():
    rotations = Rotation.random(7, rng=0)
    increments = (rotations[:-1].inv() * rotations[1:]).as_rotvec()
    angles = np.linalg.norm(increments, axis=1)
    gaussian = stats.multivariate_normal(cov=increment_covariance("matern", TIMES)).logpdf(increments.T).sum()
    density = LieProcess(SO3(), matern(1.5), TIMES).log_prob(-3 * rotations.as_quat())
    assert density.item() == pytest.approx(gaussian - np.log((2 - 2 * np.cos(angles)) / angles**2).sum())


def test_one_coarse_brownian_step_has_the_heat_kernels_law():
    group, count = SO3(), 20_000
    ends = LieProcess(group, BrownianKernel(), [0.0, 1.5]).sample((count,))[:, 1, 3].abs()
    assert (
        stats.ks_2samp(ends, HeatKernel(group, group.identity(), 1.5).sample((count,))[:, 3].abs()).pvalue
        > 1e-3
    )
    assert stats.ks_2samp(ends, group.exp(1.5**0.5 * torch.randn(count, 3))[:, 3].abs()).pvalue < 1e-6


@pytest.mark.parametrize(
    "group, make, span",
    [
        (SE2(), lambda: IntegratedKernel(matern(0.5, 0.5, 2.0)), 2.0),
        # This one only wiggles, and drifts by the area that it sweeps.
        (SO3(), lambda: matern(1.5, 0.1, 0.1), 4.0),
    ],
    ids=["travels", "wiggles"],
)
def test_the_law_does_not_depend_on_the_times(group, make, span):
    coarse = LieProcess(group, make(), [0.0, span]).sample((3000,))[:, -1]
    flat = LieProcess(Euclidean(3), make(), torch.linspace(0, span, 301)).sample((3000,))
    fine, single = group.develop(flat.diff(dim=1))[:, -1], group.exp(flat[:, -1])
    moments = [g[:, :2].square().mean().item() for g in (coarse, fine, single)]
    assert moments[0] == pytest.approx(moments[1], rel=0.08)
    if group == SO3():
        assert moments[0] != pytest.approx(moments[2], rel=0.08)
    assert stats.ks_2samp(coarse[:, 0], fine[:, 0]).pvalue > 1e-3


def test_blocks_carry_the_state_and_the_pose(monkeypatch):
    monkeypatch.setattr(simulation, "_NUMBERS_AT_ONCE", 1)
    increments = LieProcess(Euclidean(1), matern(1.5), TIMES).sample((30_000,))[..., 0].diff()
    assert_close(increments.T.cov(), increment_covariance("matern", TIMES), atol=0.05, rtol=0)


@pytest.mark.parametrize("noise", [None, 1e-3])
def test_missing_poses_are_integrated_out(noise):
    kernel, kept = IntegratedKernel(matern(0.5, variance=0.2)), [1, 2, 4, 5]
    paths = LieProcess(SO3(), kernel, TIMES, noise).sample((2,))
    paths[0, [0, 3, 6]] = math.nan
    density = LieProcess(SO3(), kernel, TIMES, noise).log_prob(paths.requires_grad_())
    assert_close(density[0], LieProcess(SO3(), kernel, TIMES[kept], noise).log_prob(paths[0, kept]))
    assert torch.autograd.grad(density.sum(), paths)[0].isfinite().all()


@pytest.mark.parametrize(
    "make", [lambda: matern(1.5, variance=0.1), lambda: IntegratedKernel(BrownianKernel())]
)
def test_noise_gives_the_models_evidence_and_vanishes_smoothly(make):
    times, likelihood = TIMES / 4, gplie.likelihoods.WrappedGaussianLikelihood(SO3())
    path = LieProcess(SO3(), make(), times).sample()
    evidence = gplie.models.LieGP(times, path, likelihood, make()).log_evidence()[0]
    assert_close(LieProcess(SO3(), make(), times, likelihood.noise).log_prob(path), evidence)
    quiet, exact = (LieProcess(SO3(), make(), times, noise).log_prob(path) for noise in (1e-13, None))
    assert_close(quiet, exact, atol=1e-3, rtol=0)


@pytest.mark.parametrize("noise, tolerance", [(None, 1e-6), (1e-4, 2e-3)])
@pytest.mark.parametrize("base", [lambda: MaternKernel(0.5), BrownianKernel], ids=["stationary", "free"])
def test_gradients_match_finite_differences(noise, tolerance, base):
    prior, times = PathPrior(SO3(), IntegratedKernel(scaled(base(), 1.0)), noise), TIMES / 4
    path = LieProcess(SO3(), prior.covar_module, times, noise).sample().requires_grad_()
    leaves = [path, *prior.parameters()]
    for leaf, gradient in zip(leaves, torch.autograd.grad(prior(times, path), leaves), strict=True):
        direction, losses = 1e-5 * torch.randn_like(leaf), []
        for step in (1, -2, 1):
            leaf.data += step * direction
            losses.append(prior(times, path).item())
        scale = (gradient.norm() * direction.norm()).item()
        assert (gradient * direction).sum().item() == pytest.approx(
            (losses[0] - losses[1]) / 2, abs=tolerance * scale
        )


def test_samples_carry_gradients_to_the_kernel():
    kernel = scaled(BrownianKernel(), 0.3)
    ends = LieProcess(SO3(), kernel, [0.0, 1.0]).rsample((4000,))[:, 1]
    (4 * ends[:, 3].square() - 1).mean().backward()
    expected = -3 * math.exp(-0.3) * kernel.raw_outputscale.sigmoid().item()
    assert kernel.raw_outputscale.grad.item() == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("noise", [None, 1e-4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batches_dtypes_and_devices(noise, dtype):
    group, variances = SE3(), 0.1 + torch.rand(2, 6, dtype=dtype)
    kernel = scaled(BrownianKernel(), variances).to(dtype)
    times = (TIMES * torch.tensor([0.1, 0.2, 0.3])[:, None, None]).to(dtype)
    with torch.device("meta"), gplie.settings.schedule("scan"):
        law = LieProcess(group, kernel, times, noise)
        paths = law.rsample((4,))
        density = law.log_prob(paths)
    assert paths.shape == (4, 3, 2, 7, 7) and paths.dtype == density.dtype == dtype
    alone = LieProcess(group, scaled(BrownianKernel(), variances[1]), times[2, 0], noise)
    assert_close(density[3, 2, 1], alone.log_prob(paths[3, 2, 1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("noise", [None, 0.1])
def test_a_single_pose_has_density_one(noise):
    law = LieProcess(SO3(), matern(1.5), [3.0], noise)
    assert_close(law.log_prob(law.sample((2,))), torch.zeros(2))


def test_hyperparameters_do_not_depend_on_the_sampling_rate():
    times, estimates = torch.arange(20_000) / 200, []
    path = LieProcess(SO3(), IntegratedKernel(matern(0.5, 0.5, 1.0)), times).sample()
    for stride in (1, 20):
        velocity = matern(0.5, 2.0, 0.3)
        law = LieProcess(SO3(), IntegratedKernel(velocity), times[::stride])
        optimiser = torch.optim.LBFGS(velocity.parameters(), max_iter=40, line_search_fn="strong_wolfe")

        def loss(law=law, optimiser=optimiser, poses=path[::stride]):
            optimiser.zero_grad()
            value = -law.log_prob(poses)
            value.backward()
            return value

        optimiser.step(loss)
        estimates.append([velocity.base_kernel.lengthscale.item(), velocity.outputscale.item()])
    assert estimates[0] == pytest.approx(estimates[1], rel=0.06)
    assert estimates[0] == pytest.approx([0.5, 1.0], rel=0.2)


def test_path_prior_smooths_a_networks_output():
    times, group = torch.linspace(0, 2, 60), SO3()
    prior = PathPrior(group, IntegratedKernel(matern(0.5)), 1e-5).requires_grad_(False)
    truth = LieProcess(group, prior.covar_module, times).sample()
    seen = group.retract(truth, 0.05 * torch.randn(60, 3))
    raw = (2 * seen).float().requires_grad_()
    optimiser = torch.optim.LBFGS([raw], max_iter=40, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = prior(times, raw) + group.difference(seen.float(), raw).square().sum() / (2 * 0.05**2)
        value.backward()
        return value

    assert optimiser.step(loss).dtype == torch.float32
    assert group.difference(truth, raw).norm() < 0.6 * group.difference(truth, seen).norm()


@pytest.mark.parametrize("name", ["brownian", "matern", "integrated"])
def test_from_kernel_solves_the_yule_walker_equations(name):
    autocovariance = increment_covariance(name, 0.2 * torch.arange(6.0))[0].numpy()
    expected = solve_toeplitz(autocovariance[:4], autocovariance[1:])
    law = LieAutoregressive.from_kernel(SO3(), KERNELS[name][0](), 0.2, 4, 50)
    assert_close(law.coefficients, torch.tensor(expected)[:, None].expand(4, 3))
    assert_close(law.covariance, (autocovariance[0] - expected @ autocovariance[1:]) * torch.eye(3))


@every_kernel
def test_from_kernel_of_full_order_is_the_process_on_a_line(name):
    kernel, times = KERNELS[name][0](), 0.2 * torch.arange(8.0)
    process, law = (
        LieProcess(Euclidean(2), kernel, times),
        LieAutoregressive.from_kernel(Euclidean(2), kernel, 0.2, 6, 8),
    )
    paths = law.sample((20_000,))
    densities = [d.log_prob(paths[:3]) for d in (law, process)]
    assert_close(*densities)
    covariance = increment_covariance(name, times)
    assert_close(paths[..., 0].diff().T.cov(), covariance, atol=0.04 * covariance.max().item(), rtol=0)
    if name in ("matern", "integrated"):
        assert_close(*(torch.autograd.grad(d.sum(), list(kernel.parameters())) for d in densities))


def test_from_kernel_converges_to_the_process_on_rotations():
    kernel, gaps = IntegratedKernel(matern(1.5, 0.5, 1.0)), []
    for dt, order in [(0.2, 1), (0.05, 3), (0.01, 8), (0.001, 16)]:
        process = LieProcess(SO3(), kernel, dt * torch.arange(40.0))
        paths = process.sample((20,))
        law = LieAutoregressive.from_kernel(SO3(), kernel, dt, order, 40)
        gaps.append((law.log_prob(paths) - process.log_prob(paths)).abs().mean().item())
    assert gaps == sorted(gaps, reverse=True) and gaps[-1] < 0.02 * gaps[0]


def test_from_kernel_does_not_charge_for_a_free_first_velocity():
    law = LieAutoregressive.from_kernel(Circle(), IntegratedKernel(BrownianKernel()), 0.01, 12, 30)
    paths = law.sample((3,))
    assert law.given == 2 and paths[:, 1].abs().max() < 0.01
    assert_close(
        law.log_prob(paths + 0.2 * torch.arange(30.0)[:, None]), law.log_prob(paths), atol=1e-2, rtol=0
    )


def test_from_kernel_takes_batches():
    variances, steps = torch.rand(2, 3) + 0.1, torch.tensor([[0.1], [0.2], [0.3], [0.4]])
    kernel = matern(1.5, variance=variances)
    with torch.device("meta"), gplie.settings.schedule("scan"):
        law = LieAutoregressive.from_kernel(SO3(), kernel, steps, 2, 9)
        paths = law.rsample()
    alone = LieAutoregressive.from_kernel(SO3(), matern(1.5, variance=variances[1]), 0.3, 2, 9)
    assert_close(law.log_prob(paths)[2, 1], alone.log_prob(paths[2, 1]))


def test_bad_arguments_are_named():
    kernel, path, free = BrownianKernel(), SO3().identity(3), IntegratedKernel(BrownianKernel())
    for call, message in [
        (lambda: LieProcess(SO3(), kernel, [0.0, 2.0, 1.0]), "times must be sorted"),
        (lambda: LieProcess(SO3(), kernel, [0.0, math.nan]), "times must be finite"),
        (lambda: LieProcess(SO3(), kernel, (1e6 + TIMES).float()), "rounds times"),
        (lambda: LieProcess(SO3(), kernel, [0.0, 1.0, 1.0]).log_prob(path), "times repeat"),
        (lambda: LieProcess(SO3(), kernel, TIMES).log_prob(path), "value must have shape"),
        (lambda: LieProcess(SO3(), kernel, TIMES, noise=-1.0), "noise must be positive"),
        (lambda: LieProcess(SO3(), kernel, TIMES, noise=[1.0, 1.0]), "noise must be one variance"),
        (lambda: LieProcess(SO3(), scaled(kernel, torch.ones(2)), TIMES), "last batch axis of kernel"),
        (lambda: LieProcess(SO3(), CosineKernel(), [0.0, 1.0, 2.0]).log_prob(path), "Give noise="),
        (lambda: LieProcess(SO3(), kernel, [0.0, 1e9]).sample(), "units of times"),
        (lambda: PathPrior(SO3(), kernel, 1e-3)(TIMES, path), r"poses must have shape \(\.\.\., 7, 4\)"),
        (lambda: LieAutoregressive.from_kernel(SO3(), kernel, 0.0, 1, 5), "dt must be positive"),
        (lambda: LieAutoregressive.from_kernel(SO3(), free, 0.1, 0, 5), "order must be at least 1"),
        (lambda: LieAutoregressive.from_kernel(SO3(), CosineKernel(), 0.1, 3, 5), "fix the next one"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
