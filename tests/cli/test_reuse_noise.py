"""A saved model's level of noise, on another recording."""

import torch
from torch.testing import assert_close

import gplie
from gplie.cli.reuse import reuse
from gplie.models import Intensity

from ..paths import lie_gp, observe
from ..signals import SO3, swaying


def test_a_known_noise_is_not_rescaled_by_the_saved_level(tmp_path):
    times, known = torch.arange(40) / 30, 1e-4 * torch.eye(3).expand(40, 3, 3)
    model, covariances = lie_gp(SO3, times, observe(SO3, swaying(times), 0.01)), []
    poses = observe(SO3, swaying(times), 0.01)
    for level in (None, Intensity(torch.zeros(1), torch.full((1, 3), -3.0))):
        model.noise_intensity = level
        gplie.save(model, tmp_path / "model.gplie")
        reused = reuse(tmp_path / "model.gplie", [], times, poses, SO3, known)
        covariances.append(reused.predict(times).covariance)
    assert_close(*covariances)
