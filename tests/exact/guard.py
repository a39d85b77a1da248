"""Proves that a block of code stays linear: no dense matrix, no iterative solver, no large tensor."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import torch
from linear_operator.utils.warnings import NumericalWarning, PerformanceWarning
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gplie.operators import MarkovOperator


class NotLinear(Exception):
    """Not a RuntimeError, which `root_decomposition` would catch."""


class SmallTensors(TorchDispatchMode):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_dense = torch.is_tensor(tensor) and not tensor.is_sparse
            if is_dense and tensor.untyped_storage().nbytes() > 8 * self.limit:
                raise NotLinear(f"{function} made a tensor of shape {tuple(tensor.shape)}")
        return result


@contextmanager
def stays_linear(points, doubles_per_point=100):
    write_out = MarkovOperator.to_dense

    def to_dense(operator):
        if max(operator.matrix_shape) > 50:
            raise NotLinear(f"to_dense of shape {tuple(operator.shape)}")
        return write_out(operator)

    with (
        patch.object(MarkovOperator, "to_dense", to_dense),
        patch("linear_operator.utils.linear_cg", side_effect=NotLinear("CG")),
        patch("linear_operator.utils.lanczos.lanczos_tridiag", side_effect=NotLinear("Lanczos")),
        SmallTensors(points * doubles_per_point),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", NumericalWarning)
        warnings.simplefilter("error", PerformanceWarning)
        yield
