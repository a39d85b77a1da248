"""Kernels as linear stochastic differential equations, on plain tensors."""

from .discretise import discretise
from .matern import matern
from .model import StateSpace, brownian
from .steps import SdeSteps

__all__ = ["SdeSteps", "StateSpace", "brownian", "discretise", "matern"]
