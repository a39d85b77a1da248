"""From modules and sensors to the `Problem` that inference solves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import broadcast
from ..groups import Group
from ..inference import Frame, PoseNoise, Problem, Process, Sensor, Timeline
from ..likelihoods.base import Extent
from .dispersion import Dispersion
from .intensity import Intensity
from .jumps import Jumps


class Prior(NamedTuple):
    """The law of the path, as modules."""

    group: Group
    kernel: Any
    mean_velocity: Tensor
    intensity: Intensity | None = None
    #: That of the first sensor's noise.
    noise_intensity: Intensity | None = None
    #: It acts on predictions alone.
    dispersion: Dispersion | None = None
    jumps: Jumps | None = None


def read_prior_group(group: Group, own: Group | None) -> Group:
    if own is None or own.factors == group.factors:
        return group
    if own.factors != group.decoupled.factors:
        raise ValueError(f"prior_group must be {group} or {group.decoupled}, got {own}.")
    return own


def assemble(prior: Prior, sensors: Sequence[Sensor], timeline: Timeline | None = None) -> Problem:
    """At the modules' present values. The `timeline` of an earlier problem with the same sensors saves merging them."""
    space, noises = prior.kernel.state_space(), [sensor.likelihood.pose_noise() for sensor in sensors]
    batch = batch_shape(prior, sensors, space.batch_shape, noises)
    flat = tuple(sensor.flat(batch, noise) for sensor, noise in zip(sensors, noises, strict=True))
    if timeline is None or len(timeline.guess) != batch.numel():
        timeline = Timeline.merge(prior.group, flat)
    if prior.noise_intensity is not None and not (noises[0] and noises[0].is_scalable):
        raise ValueError(
            f"noise_intensity needs poses with Gaussian noise, not a {type(sensors[0].likelihood).__name__}."
        )
    wanders = [noise and noise.wander for noise in noises]
    intensities = [
        None if own is None else own.flat(batch) for own in (prior.intensity, prior.noise_intensity)
    ]
    process = Process.build(space, prior.mean_velocity.double(), batch, timeline, wanders, *intensities)
    if prior.jumps is not None:
        process = replace(process, jumps=prior.jumps.flat(batch))
    return Problem(Frame(sensors[0].likelihood.group, prior.group), process, flat, timeline, timeline.knots)


def batch_shape(
    prior: Prior,
    sensors: Sequence[Sensor],
    axes: torch.Size,
    noises: Sequence[PoseNoise | None] | None = None,
) -> torch.Size:
    """That of all the parts together, given the kernel's. Refuses parts that do not fit."""
    group = sensors[0].likelihood.group
    if axes and axes[-1] not in (1, group.dim):
        raise ValueError(
            f"The kernel's batch shape must end in 1 or {group.dim}, the tangent axes of {group}; got {tuple(axes)}."
        )
    shapes = {"kernel": axes[:-1], "mean_velocity": prior.mean_velocity.shape[:-1]}
    for index, sensor in enumerate(sensors):
        suffix, (*batch, length), noise = (
            f" of sensor {index}" * bool(index),
            sensor.times.shape,
            noises and noises[index],
        )
        own = Extent.of(*noise.shapes()) if noise else sensor.likelihood.extent(sensor.times.shape)
        if own.rows not in (1, length):
            raise ValueError(
                f"The likelihood{suffix} has values for {own.rows} rows, and there are {length} times."
            )
        shapes |= {f"observations{suffix}": torch.Size(batch), f"likelihood{suffix}": own.batch}
    return broadcast(**shapes)
