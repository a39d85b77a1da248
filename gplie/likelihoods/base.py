"""The contract between a sensor and inference."""

from __future__ import annotations

from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from ..checks import broadcast, require_group
from ..constants import HasConstants
from ..groups import Group
from ..inference import BodyState, PoseNoise, Site


class Extent(NamedTuple):
    """The series that a likelihood has values for, and the number of rows, or 1 if its values serve any row."""

    batch: torch.Size
    rows: int = 1

    @classmethod
    def of(cls, *shapes: torch.Size) -> Extent:
        """From the shapes (*batch, N or 1) of its values."""
        *batch, rows = broadcast(**{f"values {i}": shape for i, shape in enumerate(shapes)})
        return cls(torch.Size(batch), rows)


class LieLikelihood(HasConstants, gpytorch.likelihoods.Likelihood):
    """A sensor on a path in `group`, whose observations are (..., N, width).

    A subclass writes `site`, or more simply is a `ResidualLikelihood`. It is called with the rows in the order and the
    batch shape that the user gave, and reads its own parameters. If those have batch axes, it sets `batch_shape`.
    """

    #: Whether an observation is an element of the group.
    reads_poses = False
    batch_shape = torch.Size()

    def __init__(self, group: Group, width: int) -> None:
        super().__init__()
        self.group, self.width = require_group(group), width

    def site(self, pose: Tensor, velocity: Tensor, observed: Tensor) -> Site:
        """The site of each observation (..., N, width) at the reference pose and body velocity, in float64."""
        raise NotImplementedError

    def linearise(self, state: BodyState, observed: Tensor) -> Site:
        """What inference calls."""
        return self.site(state.pose, state.velocity, observed, *self._site_arguments())

    def pose_noise(self) -> PoseNoise | None:
        """The law as plain tensors, if inference can compile it in place of calling `linearise`."""
        return None

    def extent(self, shape: torch.Size) -> Extent:
        """For observations of shape (*batch, N)."""
        return Extent.of(
            torch.Size([*self.batch_shape, 1]), *(own.shape[:-2] for own in self._site_arguments())
        )

    def is_missing(self, observed: Tensor) -> Tensor:
        """The rows (..., N) that say nothing. By default, those with a NaN."""
        return observed.isnan().any(-1)

    def freedom(self, observed: Tensor) -> Tensor | int | None:
        """How many independent numbers (..., N) each row's site has, if not as many as it has rows."""
        return None

    def clean(self, observed: Tensor) -> Tensor:
        """The observations as `site` takes them. Raises a ValueError for a row that cannot be one."""
        return observed

    def initial_path(self, times: Tensor, observed: Tensor) -> Tensor:
        """A first guess (B, N, group.width) at the path, from sorted observations with no row missing."""
        raise ValueError(f"{type(self).__name__} does not observe whole poses: give the model initial_path=.")

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} works with gplie.models.LieGP, not with other models.")

    def _site_arguments(self) -> tuple[Tensor, ...]:
        """A subclass may have `site` take further tensors (*batch, N or 1, rows, columns), from `site_arguments()`."""
        return tuple(own.double() for own in getattr(self, "site_arguments", tuple)())
