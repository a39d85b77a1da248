"""GTSAM's marginals, against perturbations made in its convention with plain matrices."""

import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.likelihoods import KnownCovarianceLikelihood

SE2, SE3, SIM3 = gplie.SE2(), gplie.SE3(), gplie.Sim3()


def gtsam_generator(tangent):
    """Pose2 has (u, ω), Pose3 (ω, u) and Similarity3 (ω, u, λ). Each perturbs on the right."""
    if len(tangent) == 3:
        u, v, w = tangent
        return torch.tensor([[0, -w, u], [w, 0, v], [0, 0, 0]])
    x, y, z, u, v, w, growth = [*tangent, 0.0][:7]
    return torch.tensor([[growth, -z, y, u], [z, growth, -x, v], [-y, x, growth, w], [0, 0, 0, 0]])


@pytest.mark.parametrize("is_decoupled", [False, True])
@pytest.mark.parametrize("coupled", [SE2, SE3, SIM3], ids=repr)
def test_marginals_are_those_of_the_same_errors(coupled, is_decoupled):
    group = coupled.decoupled if is_decoupled else coupled
    pose, errors = coupled.exp(torch.randn(group.dim)), 1e-6 * torch.randn(20, group.dim)
    steps = torch.stack([gtsam_generator(error) for error in errors.tolist()]).matrix_exp()
    ours = group.difference(pose, coupled.from_matrix(coupled.to_matrix(pose) @ steps))
    poses = pose[None] if is_decoupled else None
    likelihood = KnownCovarianceLikelihood.from_gtsam(group, errors.T @ errors, poses)
    assert_close(1e12 * likelihood.covariance[0], 1e12 * ours.T @ ours, atol=1e-2, rtol=0)


def test_each_factor_of_a_product_is_reordered():
    group = gplie.Product(gplie.Circle(), SE3)
    likelihood = KnownCovarianceLikelihood.from_gtsam(group, torch.arange(1.0, 8).diag())
    assert likelihood.covariance[0].diag().tolist() == [1, 5, 6, 7, 2, 3, 4]


def test_a_decoupled_group_needs_the_poses():
    with pytest.raises(ValueError, match="Pass the poses"):
        KnownCovarianceLikelihood.from_gtsam(SE3.decoupled, torch.eye(6))
