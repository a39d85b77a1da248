"""Posteriors of what a model's state holds besides the function: one term of a sum, and the derivative."""

from __future__ import annotations

from functools import reduce

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ..operators import PosteriorOperator
from ..operators.gaussian import unwrap
from .base import AdditiveKernel, ProductKernel, StateSpaceKernel
from .scale import ScaleKernel


def term_posterior(model: gpytorch.Module, x: Tensor, term: StateSpaceKernel) -> MultivariateNormal:
    """The posterior at x of the part of the function that comes from `term`, a term of a sum in `covar_module`.

    It includes the scales and products that enclose the term, and leaves out the model's mean.
    """
    posterior = _posterior(model, x)
    if not any(part is term for part in model.covar_module.modules()):
        raise ValueError("term must be a part of model.covar_module, such as model.covar_module.kernels[0].")
    states = _states_of(term, model.covar_module).to(posterior.device)
    if len(states) != posterior.space.size:
        raise ValueError("The model's covariance must be that of its covar_module alone.")
    return _reading(posterior, posterior.readouts("row") * states)


def derivative_posterior(model: gpytorch.Module, x: Tensor) -> MultivariateNormal:
    """The posterior at x (..., M) of the function's derivative in x, through the model's mean and any warp."""
    x = x.unsqueeze(-1) if x.ndim == 1 else x
    if x.shape[-1] != 1:
        raise ValueError(
            f"derivative_posterior takes inputs with one column, got the shape {tuple(x.shape)}."
        )
    posterior = _posterior(model, x)
    space, readouts = posterior.space, posterior.readouts("row")
    if ((readouts @ space.diffusion) * readouts).any():
        raise ValueError(
            "The kernel's paths have no derivative. Use a Matérn order of 1.5 or more, and no BrownianKernel outside "
            "an IntegratedKernel."
        )
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x = x.expand(*posterior.batch_shape, -1, -1)
        x = x if x.requires_grad else x.clone().requires_grad_()
        prior = model.forward(x)
        trend, pace = (
            _slope(each, x, keeps_graph) for each in (prior.mean, unwrap(prior.lazy_covariance_matrix).rows)
        )
    return _reading(posterior, (readouts @ space.drift) * pace[..., None], trend)


def _slope(values: Tensor, x: Tensor, keeps_graph: bool) -> Tensor:
    """Each value depends on its own input alone."""
    if not values.requires_grad:
        return torch.zeros_like(x[..., 0])
    (slope,) = torch.autograd.grad(
        values.sum(), x, retain_graph=True, create_graph=keeps_graph, materialize_grads=True
    )
    return slope[..., 0]


def _posterior(model: gpytorch.Module, x: Tensor) -> PosteriorOperator:
    if model.training:
        raise ValueError("A posterior needs the model in eval mode. Call model.eval() first.")
    posterior = model(x).lazy_covariance_matrix
    if not isinstance(posterior, PosteriorOperator) or posterior.is_mixed:
        raise ValueError(
            "Expected an ExactGP or a MarkovGP with training data, gplie's kernels and one output."
        )
    return posterior


def _reading(
    posterior: PosteriorOperator, readouts: Tensor, mean: Tensor | float = 0.0
) -> MultivariateNormal:
    covariance = posterior.reading(readouts)
    return MultivariateNormal(covariance.mean() + mean, covariance)


def _states_of(term: StateSpaceKernel, kernel: StateSpaceKernel) -> Tensor:
    """One for each of the kernel's states through which the term reaches the function, and zero for the others."""
    if kernel is term or not any(part is term for part in kernel.modules()):
        return torch.full((kernel.state_space().size,), float(kernel is term))
    if isinstance(kernel, ScaleKernel):
        return _states_of(term, kernel.base_kernel)
    if isinstance(kernel, AdditiveKernel):
        return torch.cat([_states_of(term, part) for part in kernel.kernels])
    if isinstance(kernel, ProductKernel):
        factors = (_states_of(term, part) for part in kernel.kernels)
        return reduce(torch.kron, (own if own.any() else own + 1.0 for own in factors))
    raise ValueError(f"A term inside a {type(kernel).__name__} has no states of its own in the function.")
