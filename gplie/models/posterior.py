"""The posterior as users see it: in their group, their dtype and their batch shape."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..compiled.algebra import square_root
from ..densities.checks import broadcast
from ..distributions import WrappedNormal
from ..groups import Group
from ..inference import PathPosterior
from ..inference.indexing import apply
from ..inference.linearise import change_group
from ..io import to_dataframe, to_scipy
from .objects import from_matrices
from .series import as_tensor


class Arrangement:
    """Lays times (*shape, M) out as one row for each of a model's series, and results back again."""

    def __init__(self, batch: torch.Size, times: torch.Size) -> None:
        self.shape = broadcast(model=batch, times=times[:-1]) + times[-1:]
        padded = (1,) * (len(self.shape) - len(batch) - 1) + tuple(batch) + (1,)
        # Axes along which the model varies come first. The others only add more times.
        self._order = sorted(range(len(padded)), key=lambda axis: padded[axis] == 1)
        self._rows = batch.numel()

    def flatten(self, times: Tensor) -> Tensor:
        return (
            times.expand(self.shape)
            .permute(self._order)
            .reshape(self._rows, self.shape.numel() // self._rows)
        )

    def restore(self, result: Tensor) -> Tensor:
        arranged = result.reshape(*(self.shape[axis] for axis in self._order), *result.shape[2:])
        return arranged.movedim(list(range(len(self._order))), self._order)


def _as_when_asked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Results are computed late, so each takes the gradient mode in which the posterior was asked for."""

    @wraps(method)
    def run(self: LiePosterior, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(self._keeps_graph):
            return method(self, *args, **kwargs)

    return run


def _labels(times: Any, shape: torch.Size) -> Any:
    """A copy of the times as the caller wrote them, for a table's index."""
    if isinstance(times, Tensor):
        return times.detach().clone().reshape(shape)
    return (
        pd.Index(times, copy=True)
        if isinstance(times, pd.Index | pd.Series)
        else np.array(times).reshape(shape)
    )


class LiePosterior:
    """The path at M times. Each result is computed when it is first read.

    The true pose is `mean` Exp(δ), with δ ~ N(0, `covariance`) in the body frame.
    """

    def __init__(
        self,
        path: PathPosterior,
        group: Group,
        times: Tensor,
        batch: torch.Size,
        dtype: torch.dtype,
        noise: Tensor | None = None,
        asked: Any = None,
    ) -> None:
        self.group, self._path, self._dtype = group, path, dtype
        self._asked = _labels(times if asked is None else asked, times.shape)
        self._keeps_graph = torch.is_grad_enabled()
        self._arrangement = Arrangement(batch, times.shape)
        self._times = self._arrangement.flatten(times)
        self._noise = (
            None if noise is None else noise.double().expand(*batch, -1, -1).reshape(-1, 1, *noise.shape[-2:])
        )

    @cached_property
    @_as_when_asked
    def mean(self) -> Tensor:
        """The most probable poses (..., M, width)."""
        return self._present(self._pose)

    @cached_property
    @_as_when_asked
    def covariance(self) -> Tensor:
        """(..., M, dim, dim)."""
        return self._present(self._covariance)

    @property
    @_as_when_asked
    def stddev(self) -> Tensor:
        """The standard deviation (..., M, dim) of each axis of δ."""
        return self.covariance.diagonal(dim1=-2, dim2=-1).sqrt()

    @cached_property
    @_as_when_asked
    def velocity(self) -> Tensor:
        """The derivative (..., M, dim) of `mean`, in the body frame."""
        return self._present(self._velocity[0])

    @cached_property
    @_as_when_asked
    def velocity_covariance(self) -> Tensor:
        """(..., M, dim, dim). An axis on which the kernel's paths have no derivative has infinite variance."""
        rows = self._velocity[1][..., self.group.dim :, :]
        covariance = rows @ self._query.covariance(with_velocity=True) @ rows.mT
        rough = self._path.prior.is_rough[:, None].to(rows.dtype)
        is_rough = apply(rows[..., self.group.dim :].square(), rough) > 0
        return self._present(covariance.masked_fill(torch.diag_embed(is_rough), torch.inf))

    @_as_when_asked
    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Paths (*sample_shape, ..., M, width), each drawn jointly over all the times."""
        shape = torch.Size(sample_shape)
        poses = self._query.sample(shape.numel())
        if self._noise is not None:
            white = torch.randn(*poses.shape[:-1], self.group.dim, dtype=poses.dtype, device=poses.device)
            poses = self.group.retract(poses, white @ square_root(self._noise).mT)
        poses = self._present(poses).movedim(-2, 0)
        return poses.reshape(*shape, *poses.shape[1:])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    @_as_when_asked
    def marginal_log_prob(self, poses: Any) -> Tensor:
        """The log-density (..., M) of each pose (..., M, width) on its own, against the Haar measure."""
        poses = from_matrices(as_tensor(poses, "poses", self.group), self.group).to(self._pose)
        if poses.ndim == 1 and self.group.width == 1:
            poses = poses.unsqueeze(-1)
        restore = self._arrangement.restore
        return (
            WrappedNormal(self.group, restore(self._pose), restore(self._covariance))
            .log_prob(poses)
            .to(self._dtype)
        )

    def to_dataframe(self, std: bool = True, velocity: bool = False) -> pd.DataFrame:
        """The mean, indexed by the times or dates that were asked for. Batch axes are outer levels.

        `std` adds columns such as `std_x`, and `velocity` such as `vel_x`, all in the body frame.
        """
        wanted = {"covariance": std, "velocity": velocity, "velocity_covariance": std and velocity}
        fields = {field: getattr(self, field) for field in wanted if wanted[field]}
        times = self._asked.cpu().numpy() if isinstance(self._asked, Tensor) else self._asked
        return to_dataframe(times, self.mean, self.group, **fields)

    def to_scipy(self) -> Any:
        """The mean as a `Rotation`, or on SE(3) a `RigidTransform`."""
        return to_scipy(self.mean, self.group)

    @_as_when_asked
    def to_matrix(self) -> Tensor:
        """The mean as matrices: (..., M, 3, 3) on SO(3) and SE(2), and (..., M, 4, 4) on SE(3)."""
        return self.group.to_matrix(self.mean)

    @cached_property
    def _query(self) -> Any:
        return self._path.at(self._times)

    @cached_property
    def _pose(self) -> Tensor:
        return self._query.pose()

    @cached_property
    def _covariance(self) -> Tensor:
        covariance = self._query.covariance()
        if self.group != self._path.group:
            change = self.group.from_decoupled(self._pose)
            covariance = change @ covariance @ change.mT
        return covariance if self._noise is None else covariance + self._noise

    @cached_property
    def _velocity(self) -> tuple[Tensor, Tensor]:
        return change_group(self.group, self._path.group, self._pose, self._query.velocity())

    def _present(self, result: Tensor) -> Tensor:
        return self._arrangement.restore(result).to(self._dtype)
