"""Trajectories to and from files and other libraries' objects."""

from .hints import Hints
from .objects import from_dataframe, to_dataframe, to_poses, to_scipy
from .read import read_trajectory
from .stamps import Stamps
from .timing import read_stamps
from .trajectory import Trajectory
from .write import write_trajectory

__all__ = [
    "Hints",
    "Stamps",
    "Trajectory",
    "from_dataframe",
    "read_stamps",
    "read_trajectory",
    "to_dataframe",
    "to_poses",
    "to_scipy",
    "write_trajectory",
]
