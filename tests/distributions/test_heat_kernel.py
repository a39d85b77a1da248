"""The heat kernel against its character series in mpmath, quadrature and its own samples."""

import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from gplie.distributions import HeatKernel
from gplie.groups import S3, SE3, SO3, Circle, Euclidean, Product, Torus

from .test_wrapped_normal import about_an_axis, assert_normalised_and_sampled

rotations = pytest.mark.parametrize("group", [SO3(), S3()], ids=repr)


@mpmath.workdps(250)
def log_series(group, angle, variance):
    half, t = mpmath.mpf(angle) / 2 + mpmath.mpf("1e-60"), mpmath.mpf(variance)
    sizes = range(1, 400, 2 if group == SO3() else 1)
    total = sum(n * mpmath.exp(-(n * n - 1) * t / 8) * mpmath.sin(n * half) for n in sizes)
    return float(mpmath.log(total / mpmath.sin(half) / (4 * math.pi * group.period)))


def test_the_published_figure():
    density = HeatKernel(SO3(), SO3().identity(), 0.5).log_prob(SO3().exp(torch.tensor([0.0, 1.0, 0.0])))
    assert 8 * math.pi**2 * density.exp().item() == pytest.approx(5.791121625, abs=1e-9)


@rotations
@pytest.mark.parametrize("variance", [0.05, 1.0, 3.999, 4.0, 50.0])
def test_rotations_match_the_character_series(group, variance):
    angles = torch.tensor([0, 1e-9, 1e-6, 1e-3, 1, math.pi, 4, math.tau - 1e-6, math.tau])
    expected = torch.tensor([log_series(group, angle, variance) for angle in angles.tolist()])
    values = about_an_axis(group, angles)[0]
    assert_close(HeatKernel(group, group.identity(), variance).log_prob(values), expected, atol=1e-11, rtol=0)


@rotations
@pytest.mark.parametrize("variance", [0.01, 1.0, 3.9, 4.1, 1e6])
def test_rotations_integrate_to_one_and_match_their_samples(group, variance):
    assert_normalised_and_sampled(HeatKernel(group, group.identity(), variance))


@pytest.mark.parametrize("variance", [0.3, 5.0, 200.0])
def test_a_torus_matches_the_fourier_series_and_its_samples(variance):
    law, values = HeatKernel(Torus(2), torch.tensor([1.0, -2.0]), variance), torch.rand(9, 2) * 2
    n = torch.arange(-40.0, 41)
    series = ((-variance * n**2 / 2).exp() * (n * (values - law.loc)[..., None]).cos()).sum(-1) / math.tau
    assert_close(law.log_prob(values), series.log().sum(-1), atol=1e-6, rtol=0)
    moment = (law.sample((40_000,)) - law.loc).cos().mean()
    assert moment.item() == pytest.approx(math.exp(-variance / 2), abs=0.01)


def test_variances_add_under_composition():
    group = SO3()
    first, second, both = (HeatKernel(group, group.identity(), t).sample((20_000,)) for t in (1.0, 2.0, 3.0))
    assert stats.ks_2samp(group.compose(first, second)[:, 3].abs(), both[:, 3].abs()).pvalue > 1e-3


@pytest.mark.parametrize("t", [1e-12, 0.7, 6.0])
def test_samples_carry_the_gradient_of_an_expectation(t):
    variance = torch.tensor(t, requires_grad=True)
    HeatKernel(S3(), S3().identity(), variance).rsample((40_000,))[:, 3].mean().backward()
    assert variance.grad.item() == pytest.approx(-3 / 8 * np.exp(-3 * t / 8), rel=0.02)


def test_gradients_batches_and_devices():
    group = Product(SO3(), Circle(), S3(), Euclidean(1))
    loc = group.exp(torch.randn(4, 1, group.dim))
    values = torch.cat([loc[:1], group.exp(2 * torch.randn(3, 1, group.dim))])
    arguments = [t.requires_grad_() for t in (loc, torch.tensor([0.1, 3.0, 9.0]), values)]
    assert torch.autograd.gradcheck(
        lambda *a: HeatKernel(group, *a[:2]).log_prob(a[2]), arguments, fast_mode=True
    )
    with torch.device("meta"):
        law = HeatKernel(group, loc.float(), arguments[1].float())
        density = law.log_prob(law.rsample((2,)))
    assert density.shape == (2, 4, 3) and density.dtype == torch.float32 and density.isfinite().all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="variance must be positive"):
        HeatKernel(SO3(), SO3().identity(), 0.0)
    with pytest.raises(ValueError, match="SE3"):
        HeatKernel(SE3(), SE3().identity(), 1.0)
