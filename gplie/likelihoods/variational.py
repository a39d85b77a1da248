"""Poses as the observations of a variational GPyTorch model."""

from __future__ import annotations

from functools import reduce
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import operators
from torch import Tensor

from .. import checks
from ..compiled.algebra import symmetric
from ..distributions import WrappedNormal
from ..distributions.displacement import NoisyDisplacement
from .pose import PoseLikelihood

# The logarithm of a mean is biased, so a marginal density takes more draws than an expectation.
_LEAST_MARGINAL_DRAWS = 128


class VariationalPoseLikelihood(PoseLikelihood):
    """y = base · Exp(f · dt) · Exp(ε), for a model with `group.dim` outputs f and Gaussian ε.

    Every method takes `base` (..., N, width), by default the identity, and `dt` (..., N) or one number.
    Without `dt`, f is the increment itself. A row with a NaN in y or in `base` scores zero.
    """

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> WrappedNormal:
        """The law of y given f (..., N, dim)."""
        f = checks.shaped(
            "function_samples", function_samples, "N", self.group.dim, device=function_samples.device
        )
        base, dt = self._read_keywords(f, *args, **kwargs)
        loc = self.group.retract(base, f * dt[..., None]).to(f.dtype)
        return WrappedNormal(self.group, loc, self.typical_covariance().unsqueeze(-3).to(f.dtype))

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> NoisyDisplacement:
        """The law of y at each input by itself. For joint paths, `develop` samples of f · dt."""
        mean, covariance = self._each_input(function_dist)
        base, dt = self._read_keywords(mean, *args, **kwargs)
        return NoisyDisplacement(
            self.group,
            base,
            mean * dt[..., None],
            covariance * dt[..., None, None].square(),
            self.typical_covariance().unsqueeze(-3),
            max(gpytorch.settings.num_likelihood_samples.value(), _LEAST_MARGINAL_DRAWS),
            mean.dtype,
        )

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """An unbiased estimate (..., N) of E log p(y | f), which is exact on a Euclidean group."""
        law = self.marginal(function_dist, *args, **kwargs)
        draws = gpytorch.settings.num_likelihood_samples.value()
        poses = self._read_observations(observations, law, function_dist.mean.device)
        return law.expected_log_prob(poses, draws)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """log E p(y | f) (..., N), by importance sampling."""
        law = self.marginal(function_dist, *args, **kwargs)
        poses = self._read_observations(observations, law, function_dist.mean.device)
        return law.log_prob(poses).to(function_dist.mean.dtype)

    def _each_input(self, function_dist: MultivariateNormal) -> tuple[Tensor, Tensor]:
        """The mean (..., N, dim) and the covariance (..., N, dim, dim) between the outputs at each input."""
        mean, dim = function_dist.mean, self.group.dim
        is_multitask = isinstance(function_dist, MultitaskMultivariateNormal)
        if (outputs := mean.shape[-1] if is_multitask else 1) != dim:
            raise ValueError(
                f"On {self.group} the model must have {dim} outputs, and it has {outputs}. Wrap its strategy in "
                f"IndependentMultitaskVariationalStrategy or LMCVariationalStrategy with num_tasks={dim}."
            )
        covariance = function_dist.lazy_covariance_matrix
        if not is_multitask:
            return mean.unsqueeze(-1), covariance.diagonal(dim1=-2, dim2=-1)[..., None, None]
        return mean, symmetric(_output_blocks(covariance, dim, function_dist._interleaved))

    def _read_keywords(
        self, f: Tensor, *args: Any, base: Any = None, dt: Any = None, **unknown: Any
    ) -> tuple[Tensor, Tensor]:
        if args or unknown:
            found = ", ".join(f"{name}=" for name in unknown) or "a positional argument"
            raise TypeError(f"{type(self).__name__} takes only the keywords base= and dt=, got {found}.")
        if base is None:
            base = self.group.identity(dtype=torch.float64, device=f.device)
        base = self._read_poses("base", base, f.device, f.shape[-2], 1)
        dt = checks.finite(
            "dt", torch.as_tensor(1.0 if dt is None else dt, dtype=torch.float64, device=f.device)
        )
        # A column of steps would broadcast into a batch of N.
        if dt.numel() > 1 and dt.shape[-1] != f.shape[-2]:
            raise ValueError(
                f"dt must be one number or have shape (..., {f.shape[-2]}), got {tuple(dt.shape)}."
            )
        if (dt < 0).any():
            raise ValueError("dt must not be negative.")
        checks.broadcast(function=f.shape[:-1], base=base.shape[:-1], dt=dt.shape)
        return base, dt

    def _read_observations(self, observations: Any, law: NoisyDisplacement, device: Any) -> Tensor:
        poses = self._read_poses("observations", observations, device, law.batch_shape[-1])
        checks.broadcast(function=law.batch_shape, observations=poses.shape[:-1])
        return poses

    def _read_poses(self, name: str, poses: Any, device: Any, *lengths: int) -> Tensor:
        poses = torch.as_tensor(poses, dtype=torch.float64, device=device)
        if self.width == 1 and poses.shape[-1:] != (1,):
            poses = poses.unsqueeze(-1)
        poses = torch.atleast_2d(poses)
        if poses.shape[-1] != self.width or poses.shape[-2] not in lengths:
            raise ValueError(
                f"{name} must have shape (..., {lengths[0]}, {self.width}), got {tuple(poses.shape)}."
            )
        return checks.elements(name, self.group, self.clean(poses), device=device)


def _output_blocks(covariance: Any, dim: int, interleaved: bool) -> Tensor:
    """The blocks (..., N, dim, dim) of a multitask covariance that belong to one input each.

    Indexing a lazy kernel costs N² an entry and drops its gradient. So the operators that GPyTorch's
    strategies build are taken apart, and only diagonals are read.
    """

    def by_input(values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, dim)) if interleaved else values.unflatten(-1, (dim, -1)).mT

    by_output = operators.BlockInterleavedLinearOperator if interleaved else operators.BlockDiagLinearOperator
    if isinstance(covariance, operators.DiagLinearOperator) or (
        isinstance(covariance, by_output) and covariance.num_blocks == dim
    ):
        return torch.diag_embed(by_input(covariance.diagonal(dim1=-2, dim2=-1)))
    if isinstance(covariance, operators.SumLinearOperator):
        return reduce(torch.add, (_output_blocks(term, dim, interleaved) for term in covariance.linear_ops))
    if isinstance(covariance, operators.SumBatchLinearOperator):
        return _output_blocks(covariance.base_linear_op, dim, interleaved).sum(-4)
    if isinstance(covariance, operators.KroneckerProductLinearOperator) and interleaved:
        inputs, *outputs = covariance.linear_ops
        if [factor.shape[-1] for factor in outputs] == [dim]:
            return inputs.diagonal(dim1=-2, dim2=-1)[..., None, None] * outputs[0].to_dense().unsqueeze(-3)
    index = by_input(torch.arange(covariance.shape[-1], device=covariance.device))
    rows, columns = torch.broadcast_tensors(index[:, :, None], index[:, None, :])
    return covariance.evaluate_kernel()[..., rows.flatten(), columns.flatten()].unflatten(-1, rows.shape)
