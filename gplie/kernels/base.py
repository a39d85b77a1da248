"""What all state-space kernels share, and their sums and products."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from itertools import product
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
from ..operators.inputs import join_times
from ..operators.strategy import install_strategy
from ..operators.structured import Formula
from ..statespace import Arma, StateSpace
from .terms import Factor, NoStateSpace, Term, active_columns, combined_formula, multiply

#: How far a kernel that is a series may be from its formula, at unit variance, by default.
SERIES_TOLERANCE = 1e-8


class StateSpaceKernel(gpytorch.kernels.Kernel):
    """A kernel over one input, time. A subclass writes `state_space` and inherits all inference."""

    #: Whether it was built as one of GPyTorch's wrappers. It then still does what that would where it is no chain.
    is_adopted = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An inherited formula would describe the parent's process.
        if {"state_space", "started"} & vars(cls).keys() and "formula" not in vars(cls):
            cls.formula = StateSpaceKernel.formula  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.ard_num_dims not in (None, 1):
            raise _too_many_dimensions(f"ard_num_dims={self.ard_num_dims}")

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        """The kernel's SDE in float64, with the state's covariance at the time `start`.

        With no `start`, every part that is not stationary begins there, whatever its `origin`.
        """
        raise NotImplementedError

    def formula(self) -> Formula | None:
        """The covariance of times (..., M) and (..., N) in closed form, if there is one: it writes matrices faster."""
        return None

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

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
        if diag:
            return self.write_out(x1, x2, diag, **params)
        install_strategy()
        try:
            operator = reduce(
                PriorOperator.plus, (term.operator(x1, x2) for term in self._terms_at(x1, x2, **params))
            )
        except NoStateSpace:
            if not self.has_adopted_part():
                raise
            return super().forward(x1, x2, **params)
        batch = broadcast_shapes(self.batch_shape, x1.shape[:-2], x2.shape[:-2])
        return operator if operator.batch_shape == batch else operator._expand_batch(batch)

    def write_out(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        """The dense matrix, or its diagonal, of inputs to which `active_dims` have been applied."""
        try:
            result = reduce(add, (term.write_out(x1, x2, diag) for term in self._terms_at(x1, x2, **params)))
        except NoStateSpace:
            if not self.has_adopted_part():
                raise
            result = super().forward(x1, x2, diag=diag, **params).to_dense()
        batch = broadcast_shapes(self.batch_shape, x1.shape[:-2], x2.shape[:-2])
        return result.expand(*batch, *result.shape[-1 if diag else -2 :]).contiguous()

    def has_sites(self, inputs: Tensor) -> bool:
        """Whether the size of the state depends on the inputs."""
        return any(term.has_sites for term in self._terms_if_any(inputs))

    def has_adopted_part(self) -> bool:
        return any(getattr(part, "is_adopted", False) for part in self.modules())

    def times_outputs(
        self, own: LazyKernelOperator, other: LazyEvaluatedKernelTensor
    ) -> LazyKernelOperator | None:
        """The product of this kernel's result and that of a kernel over other inputs, such as task numbers."""
        reads_time = (
            own.x1.shape[-2] != other.x1.shape[-2]
            or (own.x1[..., None] == other.x1[..., None, :]).all(-3).any()
        )
        if (
            reads_time
            or not self._terms_if_any(own.x1)
            or own.shape[-2:] != other.shape[-2:]
            or other.params
            or other.last_dim_is_batch
        ):
            return None
        x1 = join_times(own.x1, other.x1)
        x2 = x1 if own.x2 is own.x1 and other.x2 is other.x1 else join_times(own.x2, other.x2)
        return LazyKernelOperator(x1, x2, _SideBySide(self, other.kernel, own.x1.shape[-1]))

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
        joined = kind(*(part for k in (self, other) for part in (k.kernels if isinstance(k, kind) else [k])))
        if self.is_adopted or other.is_adopted:
            joined.is_adopted = True
        return joined

    def _parts(self) -> Iterator[Any]:
        """The kernels that this one is directly made of."""
        if "base_kernel" in self._modules:
            yield self.base_kernel

    def _terms_if_any(self, inputs: Tensor) -> list[Term]:
        try:
            return self._terms(list(range(inputs.shape[-1])))
        except NoStateSpace:
            return []

    def _terms_at(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool = False, **_: Any) -> list[Term]:
        if last_dim_is_batch:
            raise ValueError(
                "last_dim_is_batch is not supported. Move that axis into the inputs' batch axes."
            )
        require_values(x1, x2, *self.parameters())
        return self._terms(list(range(x1.shape[-1])))

    def _terms(self, columns: list[int]) -> list[Term]:
        """The kernel as a sum, given the columns of the input that its `active_dims` left."""
        for part in self._parts():
            terms = require_terms(part)._terms(columns)
            if not are_plain(terms):
                raise ValueError(
                    f"A {type(self).__name__} takes a kernel over time alone. Multiply by the others outside it."
                )
            columns = [terms[0].column]
        if len(columns) != 1:
            raise _too_many_dimensions(f"inputs with {len(columns)}")
        return [Term(columns[0], (self,))]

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


def terms_of(part: gpytorch.kernels.Kernel, columns: list[int]) -> list[Term]:
    """Those of a part that applies its own `active_dims`."""
    return require_terms(part)._terms(active_columns(part, columns))


def sum_of_terms(parts: Iterable[gpytorch.kernels.Kernel], columns: list[int]) -> list[Term]:
    terms = [term for part in parts for term in terms_of(part, columns)]
    if len(found := {term.column for term in terms}) > 1:
        raise _too_many_dimensions(f"parts that read the columns {sorted(found)}")
    return terms


def are_plain(terms: list[Term]) -> bool:
    return all(term.is_plain for term in terms)


def require_terms(part: gpytorch.kernels.Kernel) -> StateSpaceKernel:
    if not isinstance(part, StateSpaceKernel):
        raise NoStateSpace(
            f"A {type(part).__name__} of GPyTorch's reads the time, and has no state-space form."
        )
    return part


def check_tolerance(tolerance: float) -> float:
    if not 1e-10 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 1e-10 and below 1, got {tolerance}.")
    return tolerance


def series_formula(tolerance: float, function: Any, *hyperparameters: Tensor) -> Formula | None:
    """A coarse series is a kernel of its own, and the formula would disagree with what is inferred under it."""
    return partial(function, *hyperparameters) if tolerance <= SERIES_TOLERANCE else None


class _Combination(StateSpaceKernel):
    """Several kernels, each of which applies its own `active_dims`."""

    def __init__(self, *kernels: gpytorch.kernels.Kernel) -> None:
        if not kernels:
            raise ValueError(f"{type(self).__name__} needs at least one kernel.")
        super().__init__(*kernels)

    def _parts(self) -> Iterator[Any]:
        return iter(self.kernels)

    def _whole(self, terms: list[Term]) -> list[Term]:
        return [Term(terms[0].column, (self,))] if are_plain(terms) else terms


class AdditiveKernel(_Combination, gpytorch.kernels.AdditiveKernel):
    """The sum of independent processes, as `a + b` makes it. The numbers of states add."""

    def __init__(self, *kernels: StateSpaceKernel) -> None:
        super().__init__(*map(require_state_space, kernels))

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return reduce(add, (require_state_space(kernel).state_space(start) for kernel in self.kernels))

    def formula(self) -> Formula | None:
        return combined_formula(add, self.kernels)

    def _terms(self, columns: list[int]) -> list[Term]:
        return self._whole(sum_of_terms(self.kernels, columns))


class ProductKernel(_Combination, gpytorch.kernels.ProductKernel):
    """The product of kernels, as `a * b` makes it. The numbers of states multiply.

    Time is the column that its first kernel of gplie's reads. Any kernel over other columns is one over sites.
    """

    def __init__(self, *kernels: gpytorch.kernels.Kernel) -> None:
        super().__init__(*kernels)
        require_state_space(next((k for k in kernels if isinstance(k, StateSpaceKernel)), kernels[0]))

    def state_space(self, start: Tensor | None = None) -> StateSpace:
        return multiply(list(map(require_state_space, self.kernels)), start)

    def formula(self) -> Formula | None:
        return combined_formula(mul, self.kernels)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return max(kernel.num_outputs_per_input(x1, x2) for kernel in self.kernels)

    def _terms(self, columns: list[int]) -> list[Term]:
        first = next((k for k in self.kernels if isinstance(k, StateSpaceKernel)), self.kernels[0])
        leading = terms_of(first, columns)
        time, each = leading[0].column, []
        for part in self.kernels:
            if part is first:
                each.append(leading)
            elif time in (factor := Factor(part, columns)).reads():
                each.append(sum_of_terms([first, part], columns)[len(leading) :])
            else:
                each.append([Term(time, (), (factor,))])
        return self._whole([reduce(Term.times, parts) for parts in product(*each)])


class _SideBySide(StateSpaceKernel):
    """The product of two kernels' results: the first had the leading `width` columns, and the second the rest."""

    def __init__(self, first: StateSpaceKernel, second: gpytorch.kernels.Kernel, width: int) -> None:
        super().__init__()
        self.first, self.second, self.width = first, second, width

    def _parts(self) -> Iterator[Any]:
        return self.children()

    def _terms(self, columns: list[int]) -> list[Term]:
        # The second's columns have been picked already. They go back where its `active_dims` will look for them.
        picked, wanted = columns[self.width :], self.second.active_dims
        places = dict(
            zip(range(len(picked)) if wanted is None else wanted.flatten().tolist(), picked, strict=True)
        )
        factor = Factor(self.second, [places.get(i, picked[0]) for i in range(max(places) + 1)])
        return [
            term.times(Term(term.column, (), (factor,))) for term in self.first._terms(columns[: self.width])
        ]


def _too_many_dimensions(found: str) -> ValueError:
    return NoStateSpace(
        f"A state-space kernel takes one input dimension, got {found}. Pick the time column with "
        "active_dims=[i], or use the kernel of the same name in gpytorch.kernels for several dimensions."
    )
