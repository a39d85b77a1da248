"""Signals as real sensors give them, and scores of a posterior against their truth."""

import torch
from scipy.stats import chi2

import gplie

from .paths import nees

SO3 = gplie.SO3()


def swaying(times):
    """The rotations of a hand-held body, from no prior of gplie's."""
    times = times[:, None]
    slow, fast = torch.tensor([1, 1.7, 2.3]), torch.tensor([2.9, 0.6, 1.3])
    return SO3.exp(0.5 * (times * slow).sin() + 0.3 * (times * fast + 1).sin())


def five_sines(times, seed):
    """Rotation vectors that are sums of sines of 0.05 to 0.5 Hz."""
    frequency, phase, size = torch.rand(3, 5, 1, 3, generator=torch.Generator().manual_seed(seed))
    return SO3.exp(
        (0.4 * size * (torch.pi * 2 * ((0.05 + 0.45 * frequency) * times[:, None] + phase)).sin()).sum(0)
    )


def cover(posterior, truth, rows=slice(None)):
    """The share of true poses inside the 95% regions."""
    group = posterior.group
    distances = group.dim * nees(group.difference(posterior.mean, truth), posterior.covariance)
    return (distances[rows] < chi2.ppf(0.95, group.dim)).double().mean().item()


def rms(group, poses, truth, rows=slice(None)):
    return group.difference(poses, truth)[rows].square().sum(-1).mean().sqrt().item()
