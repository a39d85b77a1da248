"""What a prior's paths look like."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import matplotlib.pyplot as plt
import numpy as np
import torch

from .. import distributions
from ..groups import S3, SO3, Circle, Group
from ..kernels import IntegratedKernel, MaternKernel, StateSpaceKernel
from .paths import draw_sphere


def matern_velocity(lengthscale: float) -> StateSpaceKernel:
    """A Matérn 3/2 kernel of unit variance on the velocity."""
    velocity = MaternKernel(nu=1.5).double()
    velocity.lengthscale = lengthscale
    return IntegratedKernel(velocity)


def plot_prior_samples(
    group: Group,
    lengthscales: Sequence[float] = (0.1, 1.0, 10.0),
    kernel: Callable[[float], StateSpaceKernel] = matern_velocity,
    duration: float = 5.0,
    samples: int = 4,
) -> np.ndarray:
    """Draws paths from `kernel(lengthscale)`, one panel for each lengthscale, and returns the panels.

    On `Circle()` time runs outwards from the centre. On `SO3()` and `S3()` a path is that of the tip of
    the body's z axis on the sphere.
    """
    if group not in (Circle(), SO3(), S3()):
        raise ValueError(f"Prior samples are drawn on Circle(), SO3() or S3(), got {group}. Use plot_path.")
    on_circle, count = group == Circle(), len(lengthscales)
    look = {"projection": "polar" if on_circle else "3d"}
    axes = plt.subplots(1, count, figsize=(4 * count, 4.8), subplot_kw=look, layout="constrained")[1]
    times = torch.linspace(0, duration, 1000, dtype=torch.float64)
    for ax, lengthscale in zip(np.ravel(axes), lengthscales, strict=True):
        paths = distributions.LieProcess(group, kernel(lengthscale), times).sample(torch.Size([samples]))
        if on_circle:
            ax.plot(np.unwrap(paths[..., 0].numpy()).T, times.numpy())
            ax.set_rlabel_position(200)
            ax.yaxis.set_major_formatter("{x:g} s")
        else:
            draw_sphere(ax)
            for tips in group.act(paths, times.new_tensor([0.0, 0.0, 1.0])).numpy():
                ax.plot(*tips.T)
            ax.plot(0, 0, 1, "k.")
        ax.set_title(f"lengthscale {lengthscale:g} s", y=1.07)
    return np.ravel(axes)
