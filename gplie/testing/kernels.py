"""A kernel's SDE against its formula, SciPy's matrix exponential and a dense Gaussian."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy

import torch
from scipy.linalg import expm
from torch import Tensor

from ..groups import Euclidean
from ..kernels import StateSpaceKernel
from ..likelihoods import WrappedGaussianLikelihood
from ..models import LieGP
from .close import require_close
from .evidence import check_gradients

_NOISE, _OFFSET = 0.1, 1e7


def check_kernel(
    kernel: StateSpaceKernel, formula: Callable[[Tensor, Tensor], Tensor], tolerance: float = 1e-7
) -> None:
    """For a kernel with no batch axes. `formula` gives the covariances of times (N, 1) with times (N,), in 0 to 5 s."""
    kernel = deepcopy(kernel).double()
    times = 5 * torch.rand(12, generator=torch.Generator().manual_seed(0), dtype=torch.float64).sort().values
    with torch.no_grad():
        space, dense = kernel.state_space(), formula(times[:, None], times).double()
        require_close("The kernel and its formula", kernel(times).to_dense(), dense, tolerance)
        if torch.linalg.eigvals(space.drift).abs().max() > 1.01 * space.rate + 1e-4:
            raise AssertionError("rate must bound the size of the drift's eigenvalues.")
        transition = space.discretise(times[-1:])[0][0]
        require_close(
            "A step and the matrix exponential",
            transition,
            expm((times[-1] * space.drift).numpy()),
            tolerance,
        )
        if kernel.is_stationary:
            flip = space.drift.new_tensor([role.parity for role in space.roles])
            onward = transition @ space.initial
            require_close("The roles' parities", flip[:, None] * onward * flip, onward.mT, tolerance)
    likelihood, values = WrappedGaussianLikelihood(Euclidean(1)).double(), times.sin()
    likelihood.noise = _NOISE
    model = LieGP(times, values, likelihood, kernel)
    if kernel.is_stationary:
        # On a line the model is the ordinary GP plus an unknown constant.
        dense = dense + _OFFSET
        expected = dense @ torch.linalg.solve(dense + _NOISE * torch.eye(len(times)).double(), values)
        require_close(
            "A path's posterior mean", model.predict(times).mean[:, 0], expected, max(tolerance, 1e-5)
        )
    check_gradients(model, 1e-4)
