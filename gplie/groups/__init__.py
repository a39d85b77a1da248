"""Lie groups on plain tensors."""

from .base import Group
from .flat import Circle, Euclidean, Torus
from .product import Product
from .rotation import S3, SO3
from .se2 import SE2
from .se3 import SE3
from .sim3 import Sim3

__all__ = ["S3", "SE2", "SE3", "SO3", "Circle", "Euclidean", "Group", "Product", "Sim3", "Torus"]
