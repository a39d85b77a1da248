"""Factors that are solved apart give what one chain of them all does."""

import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie import likelihoods
from gplie.inference import linearise
from gplie.inference.geometry import block_width

from ..paths import observe, simulate, travelling

SO3, R3 = gplie.SO3(), gplie.Euclidean(3)
CASES = [
    (gplie.Torus(4), likelihoods.VonMisesLikelihood),
    (gplie.Torus(4), likelihoods.ContaminatedLikelihood),
    (gplie.Product(SO3, R3), likelihoods.WrappedGaussianLikelihood),
    (gplie.Product(SO3, R3), likelihoods.StudentTLikelihood),
]


@pytest.mark.parametrize("group, likelihood", CASES, ids=lambda case: getattr(case, "__name__", repr(case)))
def test_blocks_equal_one_chain(group, likelihood, monkeypatch):
    times, queries = 0.1 * torch.arange(40), torch.tensor([-0.3, 0.1, 1.234, 4.5])
    kernel = travelling(0.5, 1 + torch.rand(group.dim, 1, 1), 1 + torch.rand(group.dim), (group.dim,))
    poses = observe(group, simulate(group, kernel, times, (2,))[0], 0.1)
    poses[1, 10:14] = torch.nan

    def results(is_apart):
        model = gplie.models.LieGP(times, poses, likelihood(group), kernel)
        assert (linearise.blocks_of(model.problem()).count > 1) == is_apart
        evidence = model.log_evidence()[0]
        found = [evidence, *torch.autograd.grad(evidence.sum(), list(model.parameters()))]
        found += [model.predict(times).covariance, model.predict(queries).covariance]
        found += [model.relative(0.55, 3.0).covariance, torch.tensor(model.summary().calibration["nees"])]
        model.update(4.0, poses[:, -1])
        return [*found, model.predict(4.0).mean, model.predict(4.0).covariance]

    apart = results(True)
    monkeypatch.setattr(linearise, "_FEWEST_AXES_APART", 100)
    assert_close(apart, results(False), rtol=1e-5, atol=1e-7)


def test_a_subclass_may_correlate_its_axes():
    class Correlated(likelihoods.WrappedGaussianLikelihood):
        def typical_covariance(self):
            return super().typical_covariance() + 0.01

    group = gplie.Torus(4)
    model = gplie.models.LieGP([0.0], torch.zeros(1, 4), Correlated(group), travelling())
    assert_close(model.predict(0.0).covariance[0], 0.01 * (torch.eye(4) + 1))


def test_no_block_cuts_through_a_factor():
    assert block_width(gplie.Euclidean(7)) == 1
    assert block_width(gplie.Product(R3, SO3, gplie.SE2())) == 3
    assert block_width(gplie.Product(gplie.Circle(), SO3, gplie.Torus(2))) == 6
    assert block_width(gplie.Product(gplie.SE3(), SO3, SO3)) == 6
