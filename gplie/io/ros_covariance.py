"""Makes covariances that can be used from those that ROS nodes publish."""

from __future__ import annotations

import numpy as np
import torch

from ..groups import SE3

# An axis with a larger variance is not measured at all: a kilometre, or any angle.
_LARGEST_VARIANCES = np.repeat([1e6, np.pi**2], 3)
_LEAST_EIGENVALUE = 1e-6


def body_covariances(covariances: np.ndarray, poses: np.ndarray) -> torch.Tensor | None:
    """Positive definite and in the body frame, from (N, 6, 6) about the parent frame's axes. None if unknown.

    Nodes write 0 or −1 for a variance that they do not know, and a huge number for an axis that they ignore.
    """
    variances = np.einsum("nii->ni", covariances)
    is_ignored = variances > _LARGEST_VARIANCES
    is_known = (variances > 0) & ~is_ignored & (variances[:, :1] >= 0)
    if not is_known.any():
        return None
    usual = np.ma.median(np.ma.array(variances, mask=~is_known), 0)
    usual = np.where(is_known.any(0), usual.data, np.maximum(_scatter(poses), usual.min()))
    deviations = np.sqrt(np.where(is_known, variances, np.where(is_ignored, _LARGEST_VARIANCES, usual)))
    scales = deviations[:, :, None] * deviations[:, None]
    is_kept = is_known[:, :, None] & is_known[:, None] & np.isfinite(covariances)
    correlations = (np.where(is_kept, covariances, scales * np.eye(6)) / scales).clip(-1, 1)
    # A particle filter that has collapsed onto a line gives a singular matrix.
    spectrum, axes = np.linalg.eigh((correlations + correlations.transpose(0, 2, 1)) / 2)
    correlations = (axes * spectrum.clip(_LEAST_EIGENVALUE)[:, None]) @ axes.transpose(0, 2, 1)
    to_body = SE3().from_world(torch.from_numpy(poses))
    return to_body @ torch.from_numpy(correlations * scales) @ to_body.mT


def _scatter(poses: np.ndarray) -> np.ndarray:
    """The variance of white noise along each of the world's axes, from second differences."""
    known = torch.from_numpy(poses[~np.isnan(poses).any(1)])
    if len(known) < 3:
        return np.zeros(6)
    group = SE3().decoupled
    return (
        group.log(group.compose(known[1:], group.inverse(known[:-1]))).diff(dim=0).square().mean(0).numpy()
        / 6
    )
