"""Sensors other than poses, on real recordings, scored on parts that were not fitted.

    GPLIE_DATA=folder python benchmarks/sensors.py

The folder holds `mouse_hd/run.npz` (Peyrache et al. 2015) and `broad/07_optical.csv` (Laidig et al. 2021).
"""

import argparse
import math
import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import gaussian_filter1d, uniform_filter1d

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel
from gplie.likelihoods import GyroscopeLikelihood, PoissonLikelihood, WrappedGaussianLikelihood

CIRCLE, SO3 = gplie.Circle(), gplie.SO3()
BIN, BINS_MERGED, CLIP_BINS, HARMONICS = 0.01, 4, 250, 5
GYROSCOPE_LAG = 0.004


def velocity_kernel(nu, lengthscale, variance):
    velocity = ScaleKernel(MaternKernel(nu=nu)).double()
    velocity.base_kernel.lengthscale, velocity.outputscale = lengthscale, variance
    return IntegratedKernel(velocity)


class Tuning(torch.nn.Module):
    """Each cell's log-rate as a Fourier series in the angle."""

    def __init__(self, angles, counts):
        super().__init__()
        self.weights = torch.nn.Parameter(
            torch.zeros(2 * HARMONICS + 1, counts.shape[-1], dtype=torch.float64)
        )
        features, counts = self.features(angles.reshape(-1, 1)), counts.flatten(0, -2)
        self.weights.data[0] = (counts.mean(0) / (BIN * BINS_MERGED)).log()
        # Newton's method for Poisson regression, with a standard normal prior on the weights.
        for _ in range(30):
            expected = (features @ self.weights.data).exp() * BIN * BINS_MERGED
            hessians = torch.stack([features.T @ (features * cell[:, None]) for cell in expected.T])
            gradients = (features.T @ (counts - expected) - self.weights.data).T
            steps = torch.linalg.solve(hessians + torch.eye(len(self.weights)), gradients).T
            self.weights.data += steps / steps.abs().amax(0).clamp(min=1)

    @staticmethod
    def features(angles):
        phases = angles * torch.arange(1, HARMONICS + 1)
        return torch.cat([torch.ones_like(angles), phases.cos(), phases.sin()], -1)

    def forward(self, angles):
        return (self.features(angles) @ self.weights).exp()


def decoder(times, counts, tuning, kernel):
    """Starts from the best angle on a grid, for the counts of a fifth of a second around each bin."""
    grid = torch.linspace(-math.pi, math.pi, 73, dtype=torch.float64)[:-1, None]
    with torch.no_grad():
        rates = tuning(grid) * BIN * BINS_MERGED
        scores = (
            gaussian_filter1d(counts.numpy(), 2.5, axis=-2) @ rates.log().T.numpy() - rates.sum(-1).numpy()
        )
    likelihood = PoissonLikelihood(CIRCLE, tuning.requires_grad_(False), BIN * BINS_MERGED)
    return gplie.models.LieGP(times, counts, likelihood, kernel, initial_path=grid[scores.argmax(-1)])


def degrees_off(estimate, truth):
    return CIRCLE.difference(estimate, truth).abs().rad2deg()


def head_direction(folder, halves=False):
    """Fits every other minute and scores the rest, or fits the first half and scores the second."""
    run = np.load(folder / "mouse_hd/run.npz")
    # The stamps are the tracker's, so they repeat. Bins are 10 ms apart, but for the tracker's dropouts.
    dropouts = np.diff(run["t"], prepend=run["t"][0])
    times = np.cumsum(np.where(dropouts > 0.065, dropouts, BIN))
    length = len(times) // (BINS_MERGED * CLIP_BINS) * BINS_MERGED * CLIP_BINS
    index = torch.arange(length // (BINS_MERGED * CLIP_BINS))
    fitted = index < len(index) // 2 if halves else index // 6 % 2 == 0

    def clips(rows):
        return torch.tensor(rows[:length].astype(float)).view(-1, CLIP_BINS, BINS_MERGED, *rows.shape[1:])

    fine_times, truth = clips(times).flatten(1), clips(run["angle"][:, None])
    times, counts = clips(times).mean(2), clips(run["counts"]).sum(2)
    angles, truth = truth[:, :, BINS_MERGED // 2], truth.flatten(1, 2)[~fitted]

    votes = run["counts"] @ np.exp(1j * run["pref_hd"])
    vectors = {width: np.angle(uniform_filter1d(votes, width)) for width in (10, 20, 30, 50, 80)}
    errors = {
        w: degrees_off(clips(v[:, None]).flatten(1, 2)[~fitted], truth).median() for w, v in vectors.items()
    }
    width = min(errors, key=errors.get)
    print(f"population vector, sliding {width * BIN:.1f} s: median error {errors[width]:.1f}°")

    def report(name, tuning, kernel, align=lambda angles: angles):
        posterior = decoder(times[~fitted], counts[~fitted], tuning, kernel).predict(fine_times[~fitted])
        off, spread = degrees_off(align(posterior.mean), truth), posterior.stddev.rad2deg()
        # The spikes tell the cells' own heading. The tracker's differs from it, as the fitted part shows.
        known = decoder(times[fitted], counts[fitted], tuning, kernel).predict(times[fitted])
        excess = (
            degrees_off(align(known.mean), angles[fitted]) / 1.645
        ).square() - known.stddev.rad2deg().square()
        mismatch = excess.quantile(0.9).clamp(min=0)
        inside = [100 * (off < 1.645 * (spread**2 + extra).sqrt()).double().mean() for extra in (0, mismatch)]
        print(
            f"{name}: median error {off.median():.1f}°, 90% interval covers {inside[0]:.0f}%, "
            f"or {inside[1]:.0f}% with a mismatch of {mismatch.sqrt():.0f}° added",
            flush=True,
        )

    def learn_prior(tuning):
        model = decoder(times[fitted][::4], counts[fitted][::4], tuning, velocity_kernel(0.5, 0.3, 4.0))
        return gplie.fitting.train(model).covar_module

    tuning = Tuning(angles[fitted], counts[fitted])
    report("tuning from angles", tuning, learn_prior(tuning))

    # With no angles, the ring starts as the angle in the plane of the activity's two main components.
    activity = torch.tensor(gaussian_filter1d(counts[fitted].numpy(), 4, axis=1)).sqrt()
    activity = (activity - activity.mean((0, 1))) / activity.std((0, 1))
    plane = activity @ torch.linalg.eigh(activity.flatten(0, 1).T.cov()).eigenvectors[:, -2:]
    latent, kernel = torch.atan2(plane[..., :1], plane[..., 1:]), velocity_kernel(0.5, 0.3, 4.0)
    for _ in range(6):
        model = decoder(times[fitted], counts[fitted], Tuning(latent, counts[fitted]), kernel)
        latent = model.predict(times[fitted]).rsample()
    tuning = Tuning(latent, counts[fitted])
    # Spikes fix the ring only up to a turn and a mirror image.
    turns = {sign: (1j * (angles[fitted] - sign * latent)).exp().mean() for sign in (1, -1)}
    sign = max(turns, key=lambda sign: turns[sign].abs())
    report("tuning from spikes alone", tuning, learn_prior(tuning), lambda a: sign * a + turns[sign].angle())


def gyroscope(folder):
    table = pd.read_csv(folder / "broad/07_optical.csv")
    times, truth = (
        torch.tensor(table["t"].to_numpy()),
        torch.tensor(table[["qx", "qy", "qz", "qw"]].to_numpy()),
    )
    rates = torch.tensor(table[["gyr_x", "gyr_y", "gyr_z"]].to_numpy())
    is_given = torch.arange(len(times)) % round(0.5 / times.diff().median().item()) == 0
    is_scored = ~is_given & (times < times[is_given][-1])

    def report(name, model):
        error = SO3.difference(model.predict(times[is_scored]).mean, truth[is_scored]).square().sum(-1)
        print(f"{name}: {error.mean().sqrt().rad2deg():.2f}° rms", flush=True)

    report("poses at 2 Hz", gplie.fit(times[is_given], truth[is_given], SO3, progress=False))
    kernel = velocity_kernel(1.5, 0.1, rates.var())
    fused = gplie.models.LieGP(times[is_given], truth[is_given], WrappedGaussianLikelihood(SO3), kernel)
    fused.add_sensor(times - GYROSCOPE_LAG, rates, GyroscopeLikelihood(SO3))
    report("poses at 2 Hz and the gyroscope", gplie.fitting.train(fused))


if __name__ == "__main__":
    tasks = {
        "minutes": head_direction,
        "halves": lambda folder: head_direction(folder, True),
        "gyroscope": gyroscope,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tasks)
    chosen = parser.parse_args().only
    if not os.environ.get("GPLIE_DATA"):
        parser.exit(0, "Skipped: GPLIE_DATA is not set.\n")
    torch.manual_seed(0)
    for task in [chosen] if chosen else tasks:
        print(f"# {task}")
        tasks[task](Path(os.environ["GPLIE_DATA"]))
