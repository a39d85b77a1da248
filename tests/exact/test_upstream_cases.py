"""The test cases that GPyTorch and linear_operator ship for subclasses."""

import unittest

import pytest
import torch
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from linear_operator.test import linear_operator_test_case as cases

from gplie import kernels, settings
from gplie.operators import PosteriorOperator, PriorOperator
from gplie.statespace import matern

pytestmark = pytest.mark.filterwarnings("ignore::linear_operator.utils.warnings.NumericalWarning")


class OneInput(BaseKernelTestCase):
    """The stock data have several columns. Here only the tests of `active_dims` get more than one."""

    @pytest.fixture(autouse=True)
    def no_compiling(self):
        with settings.schedule("scan"):
            yield

    def create_data_no_batch(self):
        return torch.rand(50, 1)

    def create_data_single_batch(self):
        return torch.rand(2, 3, 1)

    def create_data_double_batch(self):
        return torch.rand(3, 2, 12, 1)

    def test_active_dims_list(self, active_dims=(4,)):
        x = torch.rand(20, 10)
        actual = self.create_kernel_no_ard(active_dims=active_dims)(x).to_dense()
        self.assertAllClose(actual, self.create_kernel_no_ard()(x[:, 4]).to_dense())

    def test_active_dims_range(self):
        self.test_active_dims_list(range(4, 5))


def kernel_case(make):
    return type("Case", (OneInput, unittest.TestCase), {"create_kernel_no_ard": staticmethod(make)})


TestMatern = kernel_case(kernels.MaternKernel)
# The stock case needs a parameter, and a bare Brownian kernel has none.
TestBrownian = kernel_case(lambda **options: kernels.ScaleKernel(kernels.BrownianKernel(**options)))
TestConstant = kernel_case(kernels.ConstantKernel)
TestCosine = kernel_case(kernels.CosineKernel)
TestOscillator = kernel_case(kernels.OscillatorKernel)
TestPeriodic = kernel_case(kernels.PeriodicKernel)
TestRBF = kernel_case(kernels.RBFKernel)
TestScale = kernel_case(lambda **options: kernels.ScaleKernel(kernels.CosineKernel(**options)))
TestIntegrated = kernel_case(lambda **options: kernels.IntegratedKernel(kernels.CosineKernel(**options)))


def dense(operator, first, second):
    """The kernel by matrix exponentials, from a state that starts at the operator's start."""
    space, fields = operator.space, operator.fields
    size, first, second = space.size, first.double()[..., :, None], second.double()[..., None, :]
    drift, diffusion, initial = (
        m[..., None, None, :, :] for m in (space.drift, space.diffusion, space.initial)
    )
    drift, diffusion = torch.broadcast_tensors(drift, (diffusion + diffusion.mT) / 2)
    joint = torch.cat([torch.cat([drift, diffusion], -1), torch.cat([0 * drift, -drift.mT], -1)], -2)
    both = torch.matrix_exp(joint * (torch.minimum(first, second) - fields["start"])[..., None, None])
    moved = both[..., :size, :size]
    covariance = (moved @ (initial + initial.mT) / 2 + both[..., :size, size:]) @ moved.mT
    lagged = torch.matrix_exp(drift * (first - second).abs()[..., None, None]) @ covariance
    readout = space.readout[..., None, None, None, :]
    return (readout @ lagged @ readout.mT)[..., 0, 0]


class Operators:
    seed, batch = 0, ()
    should_test_sample = True
    should_call_cg = should_call_lanczos = False

    def create_linear_op(self):
        generator = torch.Generator().manual_seed(1)
        times = 3 * torch.rand(*self.batch, 12, generator=generator)
        space = matern(2, 0.8 + torch.rand(self.batch[-1:], generator=generator))
        return self.build(space, times, 0.2 + torch.rand(5, generator=generator))

    def build(self, space, times, noise):
        return PriorOperator.of(space, -0.5, times[..., :5], times[..., :5], noise=noise)

    def evaluate_linear_op(self, operator):
        rows, columns, fields = operator.rows, operator.columns, operator.fields
        matrix = dense(operator, rows, columns)
        if isinstance(operator, PosteriorOperator):
            train = fields["train_times"]
            inner = dense(operator, train, train) + fields["train_noise"][..., None] * torch.eye(
                train.shape[-1]
            )
            matrix = matrix - dense(operator, rows, train) @ inner.inverse() @ dense(operator, train, columns)
        return matrix if operator.noise is None else matrix + operator.noise.diag_embed()


class TestPrior(Operators, cases.LinearOperatorTestCase, unittest.TestCase):
    pass


class TestPriorBatch(TestPrior):
    batch = (3, 2)


class TestCross(Operators, cases.RectangularLinearOperatorTestCase, unittest.TestCase):
    batch = (2,)

    def build(self, space, times, noise):
        return PriorOperator.of(space, -0.5, times[..., :5], times[..., 5:])


class TestPosterior(TestPrior):
    def build(self, space, times, noise):
        rows, train = times[..., :5], times.reshape(-1, 12)[0, 5:]
        known = {"train_times": train, "train_values": train.sin(), "train_noise": noise[:1]}
        return PosteriorOperator.of(space, -0.5, rows, rows, noise=noise, **known)


class TestPosteriorBatch(TestPosterior):
    batch = (3, 2)
