"""Kernels as linear stochastic differential equations, on plain tensors."""

from .arma import Arma, to_ar, to_arma
from .discretise import discretise
from .matern import matern
from .model import MOST_STATES, Role, StateSpace, brownian, constant
from .oscillators import oscillator, periodic
from .rbf import rbf
from .steps import SdeSteps

__all__ = [
    "MOST_STATES",
    "Arma",
    "Role",
    "SdeSteps",
    "StateSpace",
    "brownian",
    "constant",
    "discretise",
    "matern",
    "oscillator",
    "periodic",
    "rbf",
    "to_ar",
    "to_arma",
]
