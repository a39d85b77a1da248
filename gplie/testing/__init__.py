"""The checks that a new group, kernel or likelihood should pass. Each raises an AssertionError that names the fault."""

from .evidence import check_gradients
from .groups import check_group
from .kernels import check_kernel
from .likelihoods import check_likelihood

__all__ = ["check_gradients", "check_group", "check_kernel", "check_likelihood"]
