"""What all state-space kernels share, and their sums and products."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import add, mul
from typing import Any

import gpytorch
import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from torch import Tensor

from .. import statespace
from ..compiled.algebra import broadcast_shapes
from ..compiled.derivatives import require_values
from ..operators import LazyKernelOperator, PredictionStrategy, PriorOperator
from ..operators.inputs import check_precision, require_finite
from ..statespace import Arma, StateSpace

#: How far a kernel that is a series may be from its formula, at unit variance, by default.
SERIES_TOLERANCE = 1e-8


class StateSpaceKernel(gpytorch.kernels.Kernel):
    """A kernel over one input, time. A subclass writes `state_space` and inherits all inference."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.ard_num_dims not in (None, 1):
            raise _too_many_dimensions(f"ard_num_dims={self.ard_num_dims}")

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        """The kernel's SDE in float64, with the state's covariance at the time `start`.

        With no `start`, every part that is not stationary begins there, whatever its `origin`.
        """
        raise NotImplementedError

    def to_arma(self, dt: Tensor | float) -> Arma:
        """The exact ARMA recursion of the process sampled every `dt`, which broadcasts with the batch."""
        return self._with_batch(statespace.to_arma(self.state_space(), dt))

    def to_ar(self, dt: Tensor | float, order: int) -> Arma:
        """The best pure autoregression of this order (Yule-Walker) for the process sampled every `dt`."""
        if not self.is_stationary:
            raise ValueError(
                "The Yule-Walker equations need a stationary kernel. Call to_ar on the kernel of the "
                "velocity, or use to_arma, whose coefficients then have unit roots."
            )
        return self._with_batch(statespace.to_ar(self.state_space(), dt, order))

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor | PriorOperator:
        if last_dim_is_batch:
            raise ValueError(
                "last_dim_is_batch is not supported. Move that axis into the inputs' batch axes."
            )
        require_values(x1, x2, *self.parameters())
        column = self._time_column(list(range(x1.shape[-1])))
        batch = broadcast_shapes(self.batch_shape, x1.shape[:-2], x2.shape[:-2])
        rows = _times(x1, column)
        columns = rows if x2 is x1 else _times(x2, column)
        start = None if self.is_stationary else _earliest(rows, columns)
        space = self.state_space(start)
        check_precision(rows, space.rate)
        operator = PriorOperator.of(space, None if start is None else start.item(), rows, columns)
        if operator.batch_shape != batch:
            operator = operator._expand_batch(batch)
        return operator.diagonal() if diag else operator

    def __call__(self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any) -> Any:
        # Asked for a diagonal, GPyTorch would mistake a batch of N diagonals of length N for a matrix.
        result = super().__call__(x1, x2, **params)
        if type(result) is LazyEvaluatedKernelTensor:
            result.__class__ = LazyKernelOperator
        return result.diagonal() if diag else result

    def prediction_strategy(self, *args: Any, **kwargs: Any) -> PredictionStrategy:
        return PredictionStrategy(*args, **kwargs)

    @property
    def batch_shape(self) -> torch.Size:
        # The inherited property walks the whole tree once for every level of it.
        return broadcast_shapes(self._batch_shape, *(part.batch_shape for part in self._parts()))

    @batch_shape.setter
    def batch_shape(self, shape: torch.Size) -> None:
        self._batch_shape = shape

    def __add__(self, other: gpytorch.kernels.Kernel) -> gpytorch.kernels.Kernel:
        return self._join(other, AdditiveKernel) or super().__add__(other)

    def __mul__(self, other: gpytorch.kernels.Kernel) -> gpytorch.kernels.Kernel:
        return self._join(other, ProductKernel) or super().__mul__(other)

    def _join(self, other: gpytorch.kernels.Kernel, kind: type[_Combination]) -> _Combination | None:
        if not isinstance(other, StateSpaceKernel):
            return None
        return kind(*(part for k in (self, other) for part in (k.kernels if isinstance(k, kind) else [k])))

    def _parts(self) -> Iterator[StateSpaceKernel]:
        """The kernels that this one is directly made of."""
        if "base_kernel" in self._modules:
            yield self.base_kernel

    def _time_column(self, columns: list[int]) -> int:
        """Which of the input's columns is time, given those that this kernel's `active_dims` left."""
        for part in self._parts():
            return part._time_column(columns)
        if len(columns) != 1:
            raise _too_many_dimensions(f"inputs with {len(columns)}")
        return columns[0]

    def _with_batch(self, arma: Arma) -> Arma:
        batch = broadcast_shapes(self.batch_shape, arma.variance.shape)
        return Arma(arma.ar.expand(*batch, -1), arma.ma.expand(*batch, -1), arma.variance.expand(batch))

    def _assign(self, name: str, value: Any) -> None:
        """Sets a constrained hyperparameter. GPyTorch would pass a Python number through float32."""
        raw = getattr(self, f"raw_{name}")
        wanted = torch.as_tensor(value, dtype=torch.float64).to(raw)
        self.initialize(**{f"raw_{name}": getattr(self, f"raw_{name}_constraint").inverse_transform(wanted)})

    def _set_lengthscale(self, value: Any) -> None:
        if not self.has_lengthscale:
            raise RuntimeError(f"{type(self).__name__} has no lengthscale.")
        self._assign("lengthscale", value)


def require_state_space(kernel: Any) -> StateSpaceKernel:
    if not isinstance(kernel, StateSpaceKernel):
        raise TypeError(
            f"Expected a kernel from gplie.kernels, got {type(kernel).__module__}.{type(kernel).__name__}. "
            "gplie.kernels.convert makes one from a GPyTorch kernel."
        )
    return kernel


def check_tolerance(tolerance: float) -> float:
    if not 1e-10 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 1e-10 and below 1, got {tolerance}.")
    return tolerance


class _Combination(StateSpaceKernel):
    """Several kernels, each of which applies its own `active_dims`."""

    def __init__(self, *kernels: StateSpaceKernel) -> None:
        if not kernels:
            raise ValueError(f"{type(self).__name__} needs at least one kernel.")
        super().__init__(*map(require_state_space, kernels))

    def _parts(self) -> Iterator[StateSpaceKernel]:
        return iter(self.kernels)

    def _time_column(self, columns: list[int]) -> int:
        found = {
            part._time_column(columns if part.active_dims is None else _select(columns, part.active_dims))
            for part in self.kernels
        }
        if len(found) > 1:
            raise _too_many_dimensions(f"parts that read the columns {sorted(found)}")
        return found.pop()


class AdditiveKernel(_Combination, gpytorch.kernels.AdditiveKernel):
    """The sum of independent processes, as `a + b` makes it. The numbers of states add."""

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return reduce(add, (kernel.state_space(start) for kernel in self.kernels))


class ProductKernel(_Combination, gpytorch.kernels.ProductKernel):
    """The product of kernels, as `a * b` makes it. The numbers of states multiply."""

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        spaces = [kernel.state_space(start) for kernel in self.kernels]
        moving = [
            k for k, s in zip(self.kernels, spaces, strict=True) if not k.is_stationary or s.diffusion.any()
        ]
        if len(moving) > 1 and not self.is_stationary:
            raise ValueError(
                f"The product of {' and '.join(type(kernel).__name__ for kernel in moving)} has no "
                "state-space form. A kernel that is not stationary can be multiplied only by Constant, "
                "Cosine and Periodic kernels. Take the product inside the IntegratedKernel, or use a sum."
            )
        return reduce(mul, spaces)


def _times(inputs: Tensor, column: int) -> Tensor:
    times = inputs.squeeze(-1) if inputs.shape[-1] == 1 else inputs[..., column]
    return times if times.is_floating_point() else times.double()


def _earliest(rows: Tensor, columns: Tensor) -> Tensor | None:
    firsts = [times.detach().min().double() for times in (rows, columns) if times.numel()]
    if not firsts:
        return None
    start = torch.minimum(firsts[0], firsts[-1])
    require_finite(start)
    return start


def _select(columns: list[int], active_dims: Tensor) -> list[int]:
    wanted = active_dims.flatten().tolist()
    if max(wanted) >= len(columns):
        raise IndexError(f"active_dims={wanted} is out of range for inputs with {len(columns)} columns.")
    return [columns[i] for i in wanted]


def _too_many_dimensions(found: str) -> ValueError:
    return ValueError(
        f"A state-space kernel takes one input dimension, got {found}. Pick the time column with "
        "active_dims=[i], or use the kernel of the same name in gpytorch.kernels for several dimensions."
    )
