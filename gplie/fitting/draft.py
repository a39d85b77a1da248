"""A prior and sensors that are being fitted. No model is made of them until the fit is done."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..inference import Problem, Sensor, Timeline
from ..models.assembly import Prior, assemble


@dataclass(frozen=True)
class Draft:
    """Poses a `Problem` at its modules' present values. An optimiser moves those, and all else stays as it is."""

    prior: Prior
    sensors: tuple[Sensor, ...]
    timeline: Timeline
    batch: torch.Size

    @classmethod
    def of(cls, prior: Prior, *sensors: Sensor) -> Draft:
        with torch.no_grad():
            problem = assemble(prior, sensors)
        return cls(prior, sensors, problem.timeline, problem.sensors[0].batch)

    @property
    def likelihood(self) -> Any:
        return self.sensors[0].likelihood

    @property
    def is_jump(self) -> Tensor:
        """The timeline's knots (B, K) at which the pose starts afresh."""
        return self.problem().process.jumps_before(self.timeline.knots.times)

    def problem(self) -> Problem:
        return assemble(self.prior, self.sensors, self.timeline)

    def with_prior(self, **changes: Any) -> Draft:
        return replace(self, prior=self.prior._replace(**changes))

    def with_sensor(self, **changes: Any) -> Draft:
        """With other rows or another likelihood for the first sensor."""
        return Draft.of(self.prior, replace(self.sensors[0], **changes), *self.sensors[1:])

    def with_likelihood(self, likelihood: Any) -> Draft:
        """With another for the first sensor, of the same kind and batch shape."""
        return replace(self, sensors=(replace(self.sensors[0], likelihood=likelihood), *self.sensors[1:]))

    def modules(self) -> gpytorch.Module:
        """Its modules, under the names that they have in a model."""
        root = gpytorch.Module()
        root.mean_velocity, root.likelihood = self.prior.mean_velocity, self.likelihood
        root.covar_module = self.prior.kernel
        root.other_likelihoods = torch.nn.ModuleList(sensor.likelihood for sensor in self.sensors[1:])
        root.intensity, root.noise_intensity = self.prior.intensity, self.prior.noise_intensity
        return root
