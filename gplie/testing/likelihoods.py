"""A likelihood on simulated paths: its site, its error bars and its gradients."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor

from ..distributions import LieProcess
from ..inference import BodyState
from ..kernels import IntegratedKernel, MaternKernel
from ..likelihoods import LieLikelihood, WrappedGaussianLikelihood
from ..models import LieGP
from .evidence import check_gradients

_PATHS, _ROWS, _STEP = 30, 150, 0.02
# Rates are taken from the path by differences over this time.
_INSTANT = 1e-3
_POSES_APART, _POSE_NOISE = 15, 0.03


def check_likelihood(
    likelihood: LieLikelihood, simulate: Callable[[BodyState], Tensor], seed: int = 0
) -> None:
    """For a likelihood with no batch axes. `simulate` draws readings (..., N, width) with the likelihood's own noise.

    The sensor observes random paths, beside slow and coarse poses. Its site must agree with its own density, the
    errors of the posterior and of readings left out with their error bars, and gradients with finite differences.
    """
    group, kernel = likelihood.group, IntegratedKernel(MaternKernel(2.5)).double()
    times = _STEP * torch.arange(_ROWS, dtype=torch.float64)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        around = (times[:, None] + _INSTANT * torch.arange(-1, 2)).flatten()
        early, truth, late = (
            LieProcess(group, kernel, around).sample([_PATHS]).unflatten(1, (-1, 3)).unbind(2)
        )
        into, onward = group.difference(early, truth) / _INSTANT, group.difference(truth, late) / _INSTANT
        rates = (into + onward) / 2, (onward - into) / _INSTANT
        readings = simulate(BodyState(truth, lambda order: rates[order - 1]))
        poses = group.retract(truth, _POSE_NOISE * torch.randn_like(into))[:, ::_POSES_APART]

    def model_of(members: int | slice) -> LieGP:
        coarse = WrappedGaussianLikelihood(group).double().requires_grad_(False)
        coarse.noise = _POSE_NOISE**2
        model = LieGP(times[::_POSES_APART], poses[members], coarse, kernel)
        model.add_sensor(times, readings[members], deepcopy(likelihood))
        return model

    model = model_of(slice(None))
    try:
        posterior = model.predict(times)
    except ValueError as error:
        raise AssertionError(str(error)) from error
    miss = group.difference(posterior.mean, truth)
    scores = {
        "true poses": float((miss * torch.linalg.solve(posterior.covariance, miss)).mean()),
        "readings left out": model.summary().sensors[1]["nees"],
    }
    for name, score in scores.items():
        if not 0.75 < score < 1.25:
            raise AssertionError(
                f"The squared errors of {name} are {score:.2f} times what their error bars say."
            )
    check_gradients(model_of(0), 0.02)
