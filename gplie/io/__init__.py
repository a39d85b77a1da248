"""Trajectories to and from files and other libraries' objects."""

from .hints import Hints
from .read import read_trajectory
from .stamps import Stamps
from .tabular import read_stamps
from .trajectory import Trajectory

__all__ = ["Hints", "Stamps", "Trajectory", "read_stamps", "read_trajectory"]
