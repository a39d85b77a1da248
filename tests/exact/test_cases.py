"""Faults that users of other libraries have reported. The expected values come from 60-digit solves."""

import copy
import io
import math
import pickle

import gpytorch
import pytest
import torch
from linear_operator.utils.warnings import NumericalWarning
from torch.testing import assert_close

from gplie import kernels

from .models import GP, matern, objective

pytestmark = pytest.mark.usefixtures("schedule")
TIMES, VALUES = (0, 0.5, 1.25, 1.5, 2.75), (0.2, 0.7, -0.1, -0.6, 0.3)
MEAN, VARIANCE, EVIDENCE = 0.3074844565, 0.06151138373, -4.3359341875


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def build(times=TIMES, values=VALUES, variance=1.0, noise=0.01, **options):
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    kernel = matern(kernels, **options)
    kernel.outputscale, kernel.base_kernel.lengthscale, likelihood.noise = variance, 1.0, tensor(noise)
    return GP(tensor(times), tensor(values), kernel, likelihood, gpytorch.means.ZeroMean())


def check(model, times, mean, variance=None, evidence=None, rtol=1e-8, atol=0.0):
    if evidence is not None:
        total = objective(model) * model.train_targets.shape[-1]
        assert_close(total, tensor(evidence), rtol=rtol, atol=atol)
        assert all(g.isfinite().all() for g in torch.autograd.grad(total, list(model.parameters())))
    posterior = (model.eval() if model.training else model)(tensor(times))
    assert_close(posterior.mean, tensor(mean), rtol=rtol, atol=atol)
    if variance is not None:
        assert_close(posterior.variance, tensor(variance), rtol=rtol, atol=atol)
    return posterior


def test_c01_close_times_and_tiny_noise():
    model = build((0, 1e-9, 1, 1 + 1e-9, 2), (0.5, 0.5, -0.2, -0.2, 0.1), noise=1e-10, nu=2.5)
    check(model, [0.5], [0.12806105], [0.09036633], 17.7324695, rtol=1e-5)


def test_c02_no_absolute_floor():
    model = build(values=1e-5 * tensor(VALUES), variance=1e-10, noise=1e-12)
    # MultivariateNormal.variance has a floor of its own.
    with gpytorch.settings.min_variance(double_value=0.0):
        check(model, [1], [3.074844565e-6], [6.151138373e-12], 53.228693137)


def test_c14_epoch_times():
    model = build(1.7e9 + tensor(TIMES))
    check(model, [1.7e9 + 1], [MEAN], [VARIANCE], EVIDENCE)
    with pytest.warns(NumericalWarning, match="precision .* torch.float32"):
        objective(model.float())


def test_c18_missing_targets():
    model = build(values=(math.nan, 0.7, math.nan, -0.6, 0.3))
    check(model, [1.25], [-0.3551622379], [0.09932582038], -3.5856499577)


def test_c19_half_of_a_row_is_missing():
    model = build(values=[VALUES, (0.2, 0.7, math.nan, -0.6, 0.3)], batch_shape=torch.Size([2]))
    assert objective(model)[0].item() * 5 == pytest.approx(EVIDENCE, rel=1e-8)
    check(model, [1], [[MEAN], [0.1054851407]], [[VARIANCE], [0.159863004]])


def test_c20_unsorted():
    order = [3, 0, 4, 2, 1]
    model = build(tensor(TIMES)[order], tensor(VALUES)[order])
    check(model, [2, 0.25, 1], [-0.4877767045, 0.4867483793, MEAN], evidence=EVIDENCE)


def test_c21_repeated_time():
    check(build((0, 1, 1, 2), (0.2, 0.9, 0.5, -0.3)), [1], [0.6938016961], [0.004958234757], -5.9973666368)


def test_c22_long_gaps():
    model = build((0, 0.5, 1e6, 1e6 + 0.5), VALUES[:4])
    queries = tensor([1e6 + 0.25, 5e5, -1e7]).requires_grad_()
    posterior = check(model, queries, [-0.3624564083, 0, 0], [0.0375398628, 1, 1], -3.5058890039, atol=1e-12)
    gradients = torch.autograd.grad(
        (posterior.mean + posterior.variance).sum(), [queries, *model.parameters()]
    )
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("by_state_dict", [False, True])
def test_c24_changed_hyperparameter(by_state_dict):
    model, other = build(), build()
    check(model, [1], [MEAN], [VARIANCE])
    (other if by_state_dict else model).covar_module.base_kernel.lengthscale = 2.0
    if by_state_dict:
        model.load_state_dict(other.state_dict())
    check(model, [1], [0.2210192738], [0.01639013677])


def test_c25_copies():
    model, file, loaded = build(), io.BytesIO(), build(variance=3.0)
    check(model, [1], [MEAN], [VARIANCE])
    torch.save(model, file)
    loaded.load_state_dict(model.state_dict())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (pickle.loads(pickle.dumps(model)), saved, copy.deepcopy(model), loaded):
        check(other, [1], [MEAN], [VARIANCE])
        other.covar_module.base_kernel.lengthscale = 2.0
        check(other, [1], [0.2210192738], [0.01639013677])
        check(model, [1], [MEAN], [VARIANCE])


def test_c26_batches():
    model = build(batch_shape=torch.Size([3]))
    model.covar_module.base_kernel.lengthscale = tensor([0.5, 1, 2]).view(3, 1, 1)
    check(model, torch.ones(4, 3, 1, 1), tensor([[0.2712895369], [MEAN], [0.2210192738]]).expand(4, 3, 1))
