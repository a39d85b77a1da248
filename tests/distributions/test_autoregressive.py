"""The autoregressive prior against SciPy's rotations and Gaussian laws."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from gplie import settings
from gplie.distributions import LieAutoregressive
from gplie.groups import SE2, SE3, SO3, Circle, Euclidean, Torus

from .test_wrapped_normal import random_covariance


def scipy_log_density(path, coefficients, covariance):
    rotations = Rotation.from_quat(path)
    displacements, total = rotations[:-1].inv() * rotations[1:], 0.0
    for t in range(len(displacements)):
        predicted = Rotation.identity()
        for lag, coefficient in enumerate(coefficients[:t], 1):
            predicted = predicted * Rotation.from_rotvec(coefficient * displacements[t - lag].as_rotvec())
        v = (predicted.inv() * displacements[t]).as_rotvec()
        angles = np.linalg.norm(v) + math.tau * np.arange(-6, 7)
        gaussian = stats.multivariate_normal(cov=covariance).pdf(np.outer(angles, v / np.linalg.norm(v)))
        total += np.log(np.sum(gaussian * angles**2 / (2 - 2 * np.cos(angles))))
    return total


@pytest.mark.parametrize("shape", [(0,), (1,), (3,), (2, 3), (15,)])
def test_density_matches_scipy_at_large_steps(shape):
    path = Rotation.random(12, rng=0).as_quat()
    coefficients, covariance = torch.randn(shape), random_covariance(3, 1.5)
    density = LieAutoregressive(SO3(), coefficients, covariance, 12).log_prob(path)
    assert density.item() == pytest.approx(
        scipy_log_density(path, coefficients.numpy(), covariance), abs=1e-9
    )


def test_euclidean_paths_are_gaussian(schedule):
    coefficients, covariance = torch.tensor([[0.9, -0.5], [-0.3, 0.2]]), random_covariance(2)
    law = LieAutoregressive(Euclidean(2), coefficients, covariance, 6)
    whiten = torch.eye(10) - sum(torch.ones(5 - j).diag(-j).kron(coefficients[j - 1].diag()) for j in (1, 2))
    spread = torch.ones(5, 5).tril().kron(torch.eye(2)) @ whiten.inverse()
    joint = spread @ torch.eye(5).kron(covariance) @ spread.T
    paths = law.sample((40_000,))
    expected = stats.multivariate_normal(cov=joint).logpdf(paths[:5, 1:].flatten(1))
    assert_close(law.log_prob(paths[:5] + 7.0), torch.tensor(expected))
    assert_close(paths[:, 1:].flatten(1).T.cov(), joint, atol=0.03 * joint.max().item(), rtol=0)


def test_principal_and_given_leave_out_windings_and_first_steps():
    path = torch.tensor([[0.0], [1.0], [3.0], [2.5]])
    law = LieAutoregressive(Circle(), [0.5], [[4.0]], 4, given=2, principal=True)
    assert law.log_prob(path).item() == pytest.approx(stats.norm(scale=2).logpdf([1.5, -1.5]).sum())


def test_samples_on_a_circle_follow_the_density():
    law = LieAutoregressive(Circle(), [0.7], [[3.0]], 3)
    grid = (torch.arange(200) + 0.5) * math.tau / 200 - math.pi
    paths = torch.nn.functional.pad(torch.cartesian_prod(grid, grid), (1, 0))[..., None]
    mass = law.log_prob(paths).exp() * (math.tau / 200) ** 2
    assert mass.sum().item() == pytest.approx(1, abs=1e-9)
    counts = np.histogram2d(*law.sample((50_000,))[:, 1:, 0].T.numpy(), 5, [[-math.pi, math.pi]] * 2)[0]
    assert_close(torch.tensor(counts) / 50_000, mass.view(5, 40, 5, 40).sum((1, 3)), atol=4e-3, rtol=0)


@pytest.mark.parametrize("group", [Euclidean(2), Torus(2), SE3()], ids=repr)
@pytest.mark.parametrize("scale", [0.1, 2.0])
@pytest.mark.parametrize("length", [1, 2, 12])
def test_schedules_draw_the_same_batched_paths(group, scale, length):
    coefficients, covariance = 0.3 * torch.randn(2, 1, 3, group.dim), random_covariance(group.dim, scale)
    startup = 0.3 * torch.randn(3, 3, 1), torch.stack([covariance * k for k in (4, 3, 2)])
    start = group.exp(torch.randn(4, group.dim))
    law = LieAutoregressive(group, coefficients, covariance, length, start, startup=startup)
    torch.manual_seed(1)
    swept = law.sample((5,))
    torch.manual_seed(1)
    with settings.schedule("scan"), torch.device("meta"):
        scanned = law.sample((5,))
        assert law.log_prob(scanned).shape == (5, 2, 4)
    assert_close(swept, scanned)
    assert_close(swept[0, 0, :, 0], start)


@pytest.mark.parametrize("group", [Euclidean(1), SO3()], ids=repr)
def test_gradients_match_finite_differences(group):
    def law(coefficients, root):
        torch.manual_seed(0)
        return LieAutoregressive(group, coefficients, root @ root.T, 6)

    path = group.exp(torch.randn(6, group.dim)).requires_grad_()
    parameters = [t.requires_grad_() for t in (torch.randn(2), torch.eye(group.dim))]
    assert torch.autograd.gradcheck(lambda g, *p: law(*p).log_prob(g), [path, *parameters], fast_mode=True)
    assert torch.autograd.gradcheck(lambda *p: law(*p).rsample(), parameters, fast_mode=True)


@pytest.mark.parametrize(
    "group, coefficients, scale",
    [
        (SO3(), [[0.9, 0.5, 0.1], [-0.4, 0.2, 0.3]], 0.6),
        (SE2(), [1.9, -0.95], 1e-3),
        (Circle(), [0.6], 1.4),
        (SO3(), [], 1.2),
    ],
    ids=str,
)
def test_fit_recovers_the_parameters(group, coefficients, scale):
    coefficients, covariance = torch.tensor(coefficients), scale**2 * (0.8 * torch.eye(group.dim) + 0.2)
    paths = LieAutoregressive(group, coefficients, covariance, 260).sample((40,))[:, 60:]
    paths[0, 150:] = math.nan
    fitted = LieAutoregressive.fit(group, paths.numpy(), len(coefficients), per_axis=coefficients.ndim == 2)
    assert_close(fitted.coefficients, coefficients, atol=0.04, rtol=0)
    assert_close(fitted.covariance, covariance, atol=0.07 * scale**2, rtol=0)
    at_rest = LieAutoregressive(group, coefficients, covariance, 200)
    assert fitted.log_prob(paths[1:]).mean() > at_rest.log_prob(paths[1:]).mean() - 0.05


def test_bad_arguments_are_named():
    eye, path = torch.eye(3), SO3().identity(5)
    for call, message in [
        (lambda: LieAutoregressive(SO3(), [0.5], 0 * eye, 5), "covariance must be positive definite"),
        (lambda: LieAutoregressive(SO3(), torch.ones(2, 2), eye, 5), "coefficients must have a last axis"),
        (lambda: LieAutoregressive(SO3(), [math.nan], eye, 5), "coefficients must be finite"),
        (lambda: LieAutoregressive(SO3(), [0.5], eye, 0), "length must be"),
        (lambda: LieAutoregressive(SO3(), [0.5], eye, 5, start=eye), "start must have shape"),
        (lambda: LieAutoregressive(SO3(), [0.5], eye, 6).log_prob(path), r"value must .* \(\.\.\., 6, 4\)"),
        (lambda: LieAutoregressive(SO3(), [0.5], eye, 5).log_prob(path * math.nan), "value has missing"),
        (lambda: LieAutoregressive.fit(SO3(), path, 3), "order=3 needs"),
        (lambda: LieAutoregressive.fit(SO3(), path, 0), "paths are too short, or too regular"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_steady_spin_has_no_covariance_to_fit():
    group = SO3()
    path = group.exp(torch.arange(60.0)[:, None] * torch.tensor([0.1, -0.2, 0.05]))
    path[[20, 41]] = torch.nan
    with pytest.raises(ValueError, match="too regular"):
        LieAutoregressive.fit(group, path, 3)


def test_a_first_step_that_is_fixed_along_one_axis_can_be_sampled():
    startup = torch.zeros(1, 1, 1), torch.tensor([[[4.0, 0.0], [0.0, 0.0]]])
    first = LieAutoregressive(Euclidean(2), [0.5], torch.eye(2), 3, startup=startup).sample((20_000,))[:, 1]
    assert_close(first.var(0), torch.tensor([4.0, 0.0]), rtol=0.05, atol=0)
