"""One property suite for every group. A new group earns it with an entry in GROUPS."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from gplie.groups import S3, SE2, SE3, SO3, Circle, Euclidean, Product, Sim3, Torus
from gplie.testing import check_group

GROUPS = [
    Euclidean(2),
    Circle(),
    Torus(2),
    S3(),
    SO3(),
    SE2(),
    SE3(),
    Sim3(),
    Product(SO3(), Euclidean(1), SE2()),
]
AXIS = torch.tensor([2.0, 3.0, 6.0], dtype=torch.float64) / 7

every_group = pytest.mark.parametrize("group", GROUPS, ids=repr)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def close(actual, expected, tolerance=1e-12):
    assert_close(actual, torch.as_tensor(expected).to(actual), atol=tolerance, rtol=tolerance)


@every_group
def test_the_checks_that_ship(group):
    check_group(group)


@every_group
def test_batch_axes_broadcast(group):
    g, h = group.exp(torch.randn(2, 1, group.dim)), group.exp(torch.randn(3, group.dim))
    product = group.compose(g, h)
    assert product.shape == (2, 3, group.width)
    close(product[1, 2], group.compose(g[1, 0], h[2]))
    close(torch.vmap(group.log)(h), group.log(h))
    assert group.exp(torch.zeros(0, group.dim)).shape == (0, group.width)


@every_group
def test_groups_are_values(group):
    assert [other for other in [*GROUPS, Euclidean(1)] if other == group] == [group]
    with pytest.raises(ValueError, match=f"last axis of {group.dim}"):
        group.exp(torch.zeros(group.dim + 1))


def test_rotations_match_scipy():
    rotation, points = Rotation.random(50, rng=1), np.random.default_rng(1).normal(size=(50, 3))
    q = torch.tensor(rotation.as_quat())
    close(SO3().log(q), rotation.as_rotvec())
    close(SO3().to_matrix(q), rotation.as_matrix())
    close(SO3().act(q, points), rotation.apply(points))


def test_s3_tells_q_from_minus_q():
    for angle in (4.0, 2 * math.pi - 1e-3):
        close(S3().log(S3().exp(angle * AXIS)), angle * AXIS, 1e-10)
    antipode = torch.tensor([0.0, 0.0, 0.0, -1.0])
    close(S3().exp(S3().log(antipode)), antipode)


def test_twist_order_c06():
    v = torch.tensor([2, 0, 1, 0, 0, math.pi / 2])
    close(SE3().exp(v), [1.273239544735, 1.273239544735, 1, 0, 0, 0.707106781187, 0.707106781187])
    close(SE3().log(SE3().exp(v)), v)


def test_log_at_half_a_turn_c07():
    half_turn = SO3().from_matrix(2 * AXIS.outer(AXIS) - torch.eye(3))
    for q in (torch.cat([AXIS, torch.zeros(1)]), half_turn):
        v = SO3().log(q)
        close(v * v[0].sign(), [0.897597901026, 1.346396851538, 2.692793703077])
    close(SO3().log(SO3().exp((math.pi - 1e-7) * AXIS)), (math.pi - 1e-7) * AXIS)


def test_tiny_rotations_are_kept_c08():
    for group, v, expected in [
        (SE3(), [1, 0, 0, 0, 0, 2e-8], [1, 1e-8, 0, 0, 0, 1e-8, 1]),
        (SE2(), [1, 0, 2e-8], [1, 1e-8, 2e-8]),
    ]:
        g = group.exp(torch.tensor(v))
        assert_close(g, torch.tensor(expected), rtol=1e-8, atol=0)
        assert group.log(g)[-1].item() == pytest.approx(2e-8, rel=1e-8)


@every_dtype
def test_exp_gradient_at_zero_c09(dtype):
    close(jacobian(SO3().exp, torch.zeros(3, dtype=dtype)), torch.eye(4, 3) / 2)


def test_gradients_at_half_a_turn_c10():
    assert jacobian(lambda q: SO3().log(q).sum(), torch.cat([AXIS, torch.zeros(1)])).isfinite().all()
    close(jacobian(lambda v: SO3().log(SO3().exp(v)), (math.pi - 1e-6) * AXIS), torch.eye(3), 1e-6)


def test_rounded_matrices_are_normalised_and_others_refused():
    matrix = torch.tensor([[0.5902, -0.7447, -0.3117], [0.6065, 0.6639, -0.4375], [0.5328, 0.0692, 0.8434]])
    close(SO3().from_matrix(matrix), [0.143961, -0.239915, 0.383854, 0.879984], 1e-4)
    with pytest.raises(ValueError, match="reflection"):
        SO3().from_matrix(matrix * torch.tensor([1, 1, -1]))
    with pytest.raises(ValueError, match="scaled"):
        SO3().from_matrix(2 * matrix)


@every_group
@pytest.mark.parametrize("length", [0, 1, 12])
def test_develop_applies_increments_in_order(group, length):
    increments, start = torch.randn(3, length, group.dim), group.exp(torch.randn(2, 1, group.dim))
    expected = [start.expand(2, 3, -1)]
    for increment in increments.unbind(-2):
        expected.append(group.retract(expected[-1], increment))
    close(group.develop(increments, start), torch.stack(expected, -2))
    close(group.develop(increments)[:, 0], group.identity(3))
