"""The posterior as users see it: in their group, their dtype and their batch shape."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..checks import broadcast
from ..compiled.algebra import eye, square_root
from ..distributions import WrappedNormal
from ..inference import Frame, Solution
from ..inference.indexing import apply
from ..inference.query import Query
from ..inference.segment import Kinds
from ..io import to_dataframe, to_scipy
from .dispersion import Dispersion, region_limit, squared_distance
from .inputs import as_tensor
from .objects import from_matrices


class Arrangement:
    """Lays times (*shape, M) out as one row for each of a model's series, and results back again."""

    def __init__(self, batch: torch.Size, times: torch.Size) -> None:
        self.shape = broadcast(model=batch, times=times[:-1]) + times[-1:]
        padded = (1,) * (len(self.shape) - len(batch) - 1) + tuple(batch) + (1,)
        # Axes along which the model varies come first. The others only add more times.
        self._order = sorted(range(len(padded)), key=lambda axis: padded[axis] == 1)
        self._rows, self._is_in_order = batch.numel(), self._order == list(range(len(padded)))

    def flatten(self, times: Tensor) -> Tensor:
        return (
            times.expand(self.shape)
            .permute(self._order)
            .reshape(self._rows, self.shape.numel() // self._rows)
        )

    def restore(self, result: Tensor) -> Tensor:
        if self._is_in_order:
            return result.reshape(*self.shape, *result.shape[2:])
        arranged = result.reshape(*(self.shape[axis] for axis in self._order), *result.shape[2:])
        return arranged.movedim(list(range(len(self._order))), self._order)


def _as_when_asked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Results are computed late, so each takes the gradient mode in which the posterior was asked for."""

    @wraps(method)
    def run(self: LiePosterior, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(self._keeps_graph):
            return method(self, *args, **kwargs)

    return run


def _labels(times: Any) -> Any:
    """A copy of the times as the caller wrote them, for a table's index."""
    if isinstance(times, Tensor):
        return times.detach().clone()
    return pd.Index(times, copy=True) if isinstance(times, pd.Index | pd.Series) else np.array(times)


class LiePosterior:
    """The path at M times. Each result is computed when it is first read.

    The true pose is `mean` Exp(δ), where δ in the body frame has mean 0 and `covariance`. It is Gaussian, or
    Student's t if the model has a `dispersion`.
    """

    _noise: Tensor | None = None
    _keeps_graph = False
    _second: float
    #: The mean and the covariance (B, 1, ...) in the prior's group, if a stream had them at hand.
    _newest: tuple[np.ndarray, np.ndarray] | None = None

    def __init__(
        self,
        solution: Solution,
        dtype: torch.dtype,
        asked: Any,
        seconds: Tensor,
        noise: Tensor | None = None,
        dispersion: Dispersion | None = None,
    ) -> None:
        self._dispersion = dispersion
        self._frame, self._batch = solution.problem.frame, solution.problem.sensors[0].batch
        self.group, self._dtype, self._asked = self._frame.named, dtype, _labels(asked)
        is_column = seconds.ndim == len(self._batch) + 2 and seconds.shape[-1] == 1
        self._seconds, self._solve = seconds.squeeze(-1) if is_column else seconds, lambda: solution
        self._keeps_graph = torch.is_grad_enabled()
        _ = self._arrangement  # Refuses times that do not fit the batch.
        if noise is not None:
            noise = noise.double().expand(*self._batch, -1, -1).reshape(-1, 1, *noise.shape[-2:])
            self._noise = solution.problem.process.white_noise(
                noise, self._arrangement.flatten(self._seconds)
            )

    @classmethod
    def of_newest(
        cls,
        dtype: torch.dtype,
        dispersion: Dispersion | None,
        asked: Any,
        second: float,
        batch: torch.Size,
        frame: Frame,
        newest: tuple[np.ndarray, np.ndarray],
        solve: Callable[[], Solution],
    ) -> LiePosterior:
        """At one time, whose moments a stream has. Anything else comes from the solution of its window."""
        self = cls.__new__(cls)
        self._frame, self._batch, self.group, self._dtype = frame, batch, frame.named, dtype
        self._asked = asked if isinstance(asked, float) else _labels(asked)
        self._second, self._newest, self._solve, self._dispersion = second, newest, solve, dispersion
        return self

    @cached_property
    def mean(self) -> Tensor:
        """The most probable poses (..., M, width)."""
        if self._newest is not None:
            return self._present_newest(self._newest[0])
        with torch.set_grad_enabled(self._keeps_graph):
            return self._present(self._pose)

    @cached_property
    def covariance(self) -> Tensor:
        """(..., M, dim, dim)."""
        if self._newest is not None and self._frame.is_same:
            return self._inflated(self._present_newest(self._newest[1]))
        with torch.set_grad_enabled(self._keeps_graph):
            return self._inflated(self._present(self._covariance))

    @property
    @_as_when_asked
    def stddev(self) -> Tensor:
        """The standard deviation (..., M, dim) of each axis of δ."""
        return self.covariance.diagonal(dim1=-2, dim2=-1).sqrt()

    @cached_property
    @_as_when_asked
    def velocity(self) -> Tensor:
        """The derivative (..., M, dim) of `mean`, in the body frame."""
        return self._present(self._frame.rates(self._body, self._rates(1))[0])

    @cached_property
    @_as_when_asked
    def velocity_covariance(self) -> Tensor:
        """(..., M, dim, dim). An axis on which the kernel's paths have no derivative has infinite variance."""
        return self._rate_covariance(1)

    @cached_property
    @_as_when_asked
    def acceleration(self) -> Tensor:
        """The derivative (..., M, dim) of `velocity`."""
        return self._present(self._frame.rates(self._body, self._rates(2))[1])

    @cached_property
    @_as_when_asked
    def acceleration_covariance(self) -> Tensor:
        """(..., M, dim, dim). An axis on which the kernel's paths have no acceleration has infinite variance."""
        return self._rate_covariance(2)

    @_as_when_asked
    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Paths (*sample_shape, ..., M, width), each drawn jointly over all the times."""
        shape = torch.Size(sample_shape)
        spread = self._body.new_ones(self._batch.numel(), shape.numel())
        if self._dispersion is not None:
            spread = self._dispersion.draw(self._batch, shape.numel())
        poses = self._query.sample(spread, 0 if self._has_wander else None)
        if self._noise is not None:
            white = torch.randn(*poses.shape[:-1], self.group.dim, dtype=poses.dtype, device=poses.device)
            wander = poses[..., self.group.width :] if self._has_wander else 0.0
            poses = self.group.retract(
                poses[..., : self.group.width],
                wander + (white * spread[:, None, :, None]) @ square_root(self._noise).mT,
            )
        poses = self._present(poses).movedim(-2, 0)
        return poses.reshape(*shape, *poses.shape[1:])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    @_as_when_asked
    def marginal_log_prob(self, poses: Any) -> Tensor:
        """The log-density (..., M) of each pose (..., M, width) on its own, against the Haar measure."""
        mean, covariance, poses = self._against(poses)

        def gaussian(factor: Tensor) -> Tensor:
            return WrappedNormal(self.group, mean, covariance * factor[..., None, None]).log_prob(poses)

        if self._dispersion is None:
            return gaussian(mean.new_ones(())).to(self._dtype)
        distance = squared_distance(self.group, mean, covariance, poses)
        return self._dispersion.log_density(gaussian, distance, self.group.dim).to(self._dtype)

    @_as_when_asked
    def contains(self, poses: Any, level: float = 0.95) -> Tensor:
        """Whether (..., M) each pose (..., M, width) is in the central region that holds this share of its law."""
        limit = region_limit(self._dispersion, self.group.dim, level)
        return squared_distance(self.group, *self._against(poses)) < limit

    def to_dataframe(self, std: bool = True, velocity: bool = False) -> pd.DataFrame:
        """The mean, indexed by the times or dates that were asked for. Batch axes are outer levels.

        `std` adds columns such as `std_x`, and `velocity` such as `vel_x`, all in the body frame.
        """
        wanted = {"covariance": std, "velocity": velocity, "velocity_covariance": std and velocity}
        fields = {field: getattr(self, field) for field in wanted if wanted[field]}
        times = self._asked.cpu().numpy() if isinstance(self._asked, Tensor) else self._asked
        times = times if isinstance(times, pd.Index) else np.reshape(times, self._seconds.shape)
        return to_dataframe(times, self.mean, self.group, **fields)

    def to_scipy(self) -> Any:
        """The mean as a `Rotation`, or on SE(3) a `RigidTransform`."""
        return to_scipy(self.mean, self.group)

    @_as_when_asked
    def to_matrix(self) -> Tensor:
        """The mean as matrices: (..., M, 3, 3) on SO(3) and SE(2), and (..., M, 4, 4) on SE(3)."""
        return self.group.to_matrix(self.mean)

    @cached_property
    def _seconds(self) -> Tensor:
        return torch.tensor([self._second], dtype=torch.float64, device="cpu")

    @cached_property
    def _arrangement(self) -> Arrangement:
        return Arrangement(self._batch, self._seconds.shape)

    @cached_property
    def _solution(self) -> Solution:
        with torch.inference_mode(False), torch.no_grad():
            return self._solve()

    @cached_property
    def _query(self) -> Query:
        return self._solution.at(self._arrangement.flatten(self._seconds))

    @cached_property
    def _body(self) -> Tensor:
        return self._query.pose() if self._newest is None else torch.from_numpy(self._newest[0])

    @property
    def _has_wander(self) -> bool:
        """Whether the law is of a new reading, by a sensor with a process of its own."""
        return self._noise is not None and self._solution.problem.state.sensors[0] > 0

    @cached_property
    def _pose(self) -> Tensor:
        return self._query.sensed(self._frame, 0) if self._has_wander else self._body

    @cached_property
    def _covariance(self) -> Tensor:
        if self._noise is not None:
            return self._query.sensed_covariance(self._frame, 0) + self._noise
        covariance = self._query.covariance() if self._newest is None else torch.from_numpy(self._newest[1])
        return self._frame.covariance(self._body, covariance)

    def _rates(self, count: int) -> list[Tensor]:
        return [self._velocity, *([self._query.rate(2)] if count > 1 else [])]

    @cached_property
    def _velocity(self) -> Tensor:
        return self._query.rate(1)

    def _rate_covariance(self, order: int) -> Tensor:
        dim = self.group.dim
        rows = self._frame.convert(eye(self._body, (order + 1) * dim)[-dim:], self._body, self._rates(order))
        covariance = rows @ self._query.covariance(Kinds(order)) @ rows.mT
        rough = self._solution.problem.process.lacks_derivative(order)[:, None].to(rows.dtype)
        is_rough = apply(rows[..., -dim:].square(), rough) > 0
        return self._inflated(self._present(covariance.masked_fill(torch.diag_embed(is_rough), torch.inf)))

    def _against(self, poses: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the covariance and these poses, in float64."""
        mean, covariance = map(self._arrangement.restore, (self._pose, self._covariance))
        poses = from_matrices(as_tensor(poses, "poses", self.group), self.group).to(mean)
        if poses.ndim == 1 and self.group.width == 1:
            poses = poses.unsqueeze(-1)
        return mean, self._inflated(covariance), poses

    def _inflated(self, covariance: Tensor) -> Tensor:
        if self._dispersion is None:
            return covariance
        return covariance * self._dispersion.inflation.to(covariance)[..., None, None, None]

    def _present(self, result: Tensor) -> Tensor:
        return self._arrangement.restore(result).to(self._dtype)

    def _present_newest(self, result: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(result.reshape(self._batch + result.shape[1:]))
        return tensor if self._dtype is torch.float64 else tensor.to(self._dtype)
