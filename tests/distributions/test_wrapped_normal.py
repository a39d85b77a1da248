"""The wrapped normal against sums written out, quadrature and its own samples."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp
from torch.testing import assert_close

from gplie.distributions import WrappedNormal, lattice
from gplie.groups import S3, SE2, SE3, SO3, Circle, Euclidean, Product, Sim3, Torus

GROUPS = [Euclidean(2), Circle(), Torus(2), S3(), SO3(), SE2(), SE3(), Product(SO3(), Euclidean(1), Circle())]
every_group = pytest.mark.parametrize("group", GROUPS, ids=repr)


def random_covariance(dim, scale=1.0):
    root = torch.randn(dim, dim + 2) * scale / math.sqrt(dim + 2)
    return root @ root.T


def branches(factor, g, turns):
    """Tangents that reach g. Exp is linear in the translation, which is solved for numerically."""
    v, angular = factor.log(g), torch.tensor(factor.angular)
    if not angular.any():
        return v[None]
    period = 4 * math.pi if factor == S3() else 2 * math.pi
    found = (v * angular) * (1 + torch.arange(-turns, turns + 1)[:, None] * period / v[angular].norm())
    if moving := int((~angular).sum()):
        linear = factor.exp(found[:, None] + torch.eye(factor.dim)[:moving])[..., :moving].mT
        found[:, :moving] = torch.linalg.solve(linear, g[:moving].expand(len(found), -1)[..., None])[..., 0]
    assert factor.difference(g, factor.exp(found)).abs().max() < 1e-8
    return found


def written_out(group, g, covariance, turns):
    parts = g.split([factor.width for factor in group.factors])
    each = [branches(factor, part, turns).numpy() for factor, part in zip(group.factors, parts, strict=True)]
    v = np.array([np.concatenate(choice) for choice in itertools.product(*each)])
    gaussian = stats.multivariate_normal(cov=covariance.numpy()).logpdf(v)
    return logsumexp(gaussian - group.right_jacobian(torch.tensor(v)).slogdet()[1].numpy())


def about_an_axis(group, angles):
    """Elements at these angles, and the Haar measure of a unit of angle there."""
    return group.exp(angles[:, None] * torch.tensor([2.0, 3.0, 6.0]) / 7), 8 * math.pi * (1 - angles.cos())


def assert_normalised_and_sampled(law):
    """For an isotropic law about the identity."""
    group = law.group
    edges = torch.linspace(0, group.period / 2, 2001)
    values, measure = about_an_axis(group, (edges[1:] + edges[:-1]) / 2)
    cumulative = (law.log_prob(values).exp() * measure * edges.diff()).cumsum(0)
    assert cumulative[-1].item() == pytest.approx(1, abs=1e-9)
    angles = group.log(law.sample((20_000,))).norm(dim=-1)
    assert stats.kstest(angles, lambda x: np.interp(x, edges, [0, *cumulative])).pvalue > 1e-3


def test_the_published_figure():
    law = WrappedNormal(SO3(), SO3().identity(), 0.5 * torch.eye(3))
    density = law.log_prob(SO3().exp(torch.tensor([0.0, 1.0, 0.0]))).exp()
    assert 8 * math.pi**2 * density.item() == pytest.approx(5.673722888, abs=1e-9)


@every_group
@pytest.mark.parametrize("scale", [1e-4, 0.3, 2.0, 25.0])
def test_density_is_the_sum_over_windings(group, scale):
    loc, covariance = group.exp(torch.randn(group.dim)), random_covariance(group.dim, scale)
    law = WrappedNormal(group, loc, covariance)
    values = torch.cat([law.sample((3,)), group.exp(2 * torch.randn(2, group.dim))])
    turns = 60 if scale > 2 else 8
    expected = [written_out(group, group.between(loc, g), covariance, turns) for g in values]
    assert_close(law.log_prob(values), torch.tensor(expected), rtol=1e-9, atol=1e-8)


@pytest.mark.parametrize("group", [SO3(), S3()], ids=repr)
@pytest.mark.parametrize("variance", [0.01, 1.0, 30.0, 1e8])
def test_rotations_integrate_to_one_and_match_their_samples(group, variance):
    assert_normalised_and_sampled(WrappedNormal(group, group.identity(), variance * torch.eye(3)))


@pytest.mark.parametrize(
    "covariance", [[[1.0, 0.9], [0.9, 1.0]], [[0.02, 0.1], [0.1, 1e6]], [[400.0, 399.9], [399.9, 400.0]]]
)
def test_a_correlated_torus_integrates_to_one_and_matches_its_samples(covariance):
    law = WrappedNormal(Torus(2), torch.tensor([3.0, -1.0]), torch.tensor(covariance))
    grid = (torch.arange(120) + 0.5) * math.tau / 120 - math.pi
    mass = law.log_prob(torch.cartesian_prod(grid, grid)).exp() * (math.tau / 120) ** 2
    assert mass.sum().item() == pytest.approx(1, abs=1e-9)
    counts = np.histogram2d(*law.sample((50_000,)).T.numpy(), 6, [[-math.pi, math.pi]] * 2)[0]
    assert_close(torch.tensor(counts) / 50_000, mass.view(6, 20, 6, 20).sum((1, 3)), atol=6e-3, rtol=0)


def test_a_nearly_singular_covariance_finds_its_windings():
    root = torch.randn(4, 2) * 2
    covariance = root @ root.T + 1e-8 * torch.eye(4)
    gaussian = torch.distributions.MultivariateNormal(torch.zeros(4), covariance)
    v = gaussian.sample((50,))
    assert_close(WrappedNormal(Torus(4), torch.zeros(4), covariance).log_prob(v), gaussian.log_prob(v))


def test_a_sum_of_too_many_terms_is_refused(monkeypatch):
    law, values = WrappedNormal(Torus(3), torch.zeros(3), 4 * torch.eye(3) + 1), torch.randn(9, 3)
    expected = law.log_prob(values)
    monkeypatch.setattr(lattice, "_MOST_TERMS", 400)
    assert_close(law.log_prob(values), expected)
    monkeypatch.setattr(lattice, "_MOST_TERMS", 20)
    with pytest.raises(ValueError, match="covariance couples 3 wide angles"):
        law.log_prob(values)


def test_many_independent_angles_factorise():
    variances, values = torch.logspace(-6, 6, 30), torch.randn(5, 30)
    each = WrappedNormal(Circle(), torch.zeros(1), variances[:, None, None]).log_prob(values[..., None])
    assert_close(WrappedNormal(Torus(30), torch.zeros(30), variances.diag()).log_prob(values), each.sum(-1))


@pytest.mark.parametrize("group", [Torus(2), SE3(), GROUPS[-1]], ids=repr)
@pytest.mark.parametrize("scale", [0.2, 2.0, 30.0])
@pytest.mark.parametrize("diagonal", [False, True])
def test_gradients_match_finite_differences(group, scale, diagonal):
    covariance = random_covariance(group.dim, scale)
    root = covariance.diag().sqrt().diag() if diagonal else torch.linalg.cholesky(covariance)
    arguments = [t.requires_grad_() for t in (*group.exp(torch.randn(2, group.dim)), root)]

    def density(loc, value, root):
        return WrappedNormal(group, loc, root @ root.T).log_prob(value)

    assert torch.autograd.gradcheck(density, arguments, fast_mode=True)


@every_group
@pytest.mark.parametrize("variance", [1e-20, 0.5, 100.0])
def test_the_centre_has_a_finite_density_and_gradient(group, variance):
    loc = group.exp(torch.randn(group.dim)).requires_grad_()
    density = WrappedNormal(group, loc, variance * torch.eye(group.dim)).log_prob(loc.detach())
    assert density.isfinite() and torch.autograd.grad(density, loc)[0].isfinite().all()
    if variance < 1:
        assert density.item() == pytest.approx(-0.5 * group.dim * math.log(math.tau * variance))


@every_group
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batches_dtypes_and_devices(group, dtype):
    loc = group.exp(torch.randn(2, 1, group.dim)).to(dtype)
    covariance = torch.stack([random_covariance(group.dim, scale) for scale in (0.1, 1, 20)]).to(dtype)
    with torch.device("meta"):
        law = WrappedNormal(group, loc, covariance)
        values = law.rsample((4,))
        density = law.log_prob(values)
    assert values.shape == (4, 2, 3, group.width) and values.dtype == density.dtype == dtype
    assert_close(density[3, 1, 2], WrappedNormal(group, loc[1, 0], covariance[2]).log_prob(values[3, 1, 2]))
    assert law.expand((5, 2, 3)).sample().shape == law.expand((5, 2, 3)).mean.shape == (5, 2, 3, group.width)


def test_a_singular_covariance_samples_but_has_no_density():
    loc = SE3().exp(torch.randn(6))
    law = WrappedNormal(SE3(), loc, torch.zeros(6, 6))
    assert_close(law.sample(), loc)
    with pytest.raises(ValueError, match="covariance must be positive definite"):
        law.log_prob(loc)


def test_bad_arguments_are_named():
    loc, eye = SO3().identity(), torch.eye(3)
    for arguments, message in [
        ((loc[:3], eye), "loc must have shape"),
        ((loc, eye[0]), "covariance must have shape"),
        ((loc, -eye), "covariance must be positive"),
        ((loc, eye + torch.ones(3, 3).triu(1)), "covariance must be symmetric"),
        ((loc, eye * math.nan), "covariance must be finite"),
        ((loc.expand(2, 4), eye.expand(3, 3, 3)), r"loc \(2,\), covariance \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            WrappedNormal(SO3(), *arguments)
    with pytest.raises(ValueError, match="value has a quaternion of length zero"):
        WrappedNormal(SO3(), loc, eye).log_prob(torch.zeros(4))


def test_a_scale_that_is_not_positive_is_refused():
    group = Sim3()
    value = group.identity().clone()
    value[group.scales[0]] = -1.0
    with pytest.raises(ValueError, match="value has a scale that is not positive"):
        WrappedNormal(group, group.identity(), torch.eye(group.dim)).log_prob(value)
