"""A rigid body tumbles freely, a poor sensor watches it, and the model recovers the motion."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation, Slerp
from scipy.stats import chi2

import gplie

from ..io.objects import as_array
from ..plotting import plot_path, plot_series
from .batches import find_device
from .pictures import check_picture, save_picture
from .shell import Report

INERTIA = np.array([1.0, 2.0, 2.6])
# Mostly about the middle axis, which is unstable: the body flips over again and again.
FIRST_SPIN = np.array([0.35, 1.8, 0.2])
_DURATION, _RATE, _NOISE = 20.0, 20.0, np.radians(3.0)
_GAPS = ((4.0, 5.5), (10.0, 12.0), (15.5, 17.0))


def tumble(times: np.ndarray) -> tuple[Rotation, np.ndarray]:
    """Attitude and body rates from Euler's equations with no torque: I ω' = (I ω) × ω, q' = q ω / 2."""

    def rates(_: float, state: np.ndarray) -> np.ndarray:
        vector, w, spin = state[:3], state[3], state[4:]
        turn = np.append(w * spin + np.cross(vector, spin), -vector @ spin) / 2
        return np.append(turn, np.cross(INERTIA * spin, spin) / INERTIA)

    start = [0.0, 0.0, 0.0, 1.0, *FIRST_SPIN]
    states = solve_ivp(rates, times[[0, -1]], start, "DOP853", times, rtol=1e-10, atol=1e-12).y.T
    return Rotation.from_quat(states[:, :4]), states[:, 4:]


def run(plot: Path, seed: int, device: str) -> Report:
    check_picture(plot)
    times = np.arange(_DURATION * _RATE + 1) / _RATE
    truth, spin = tumble(times)
    noisy = truth * Rotation.from_rotvec(np.random.default_rng(seed).normal(0, _NOISE, (len(times), 3)))
    in_gap = np.any([(start < times) & (times < end) for start, end in _GAPS], 0)
    poses = np.where(in_gap[:, None], np.nan, noisy.as_quat())

    where = find_device(device)
    model = gplie.fit(torch.tensor(times, device=where), torch.tensor(poses, device=where), gplie.SO3())
    posterior = model.predict(times)
    error = (Rotation.from_quat(as_array(posterior.mean)).inv() * truth).as_rotvec()
    distance = np.einsum("ni,nij,nj->n", error, np.linalg.inv(as_array(posterior.covariance)), error)

    joined = Slerp(times[~in_gap], noisy[~in_gap])(times)
    plain_error = (joined.inv() * truth).as_rotvec()
    plain_spin = (joined[:-2].inv() * joined[2:]).as_rotvec() * _RATE / 2
    errors = {
        "observed": ("rotation where observed (°)", plain_error[~in_gap], error[~in_gap]),
        "gaps": ("rotation in the gaps (°)", plain_error[in_gap], error[in_gap]),
        "velocity": ("angular velocity (°/s)", plain_spin - spin[1:-1], as_array(posterior.velocity) - spin),
    }
    rms = {key: {"slerp": _rms(plain), "gplie": _rms(ours)} for key, (_, plain, ours) in errors.items()}
    coverage = float((distance < chi2.ppf(0.95, 3)).mean())

    title = f"A tumbling body: {(~in_gap).sum()} rotations with {np.degrees(_NOISE):g}° of noise on each axis"
    figure = _draw(model, times, poses, truth, {"SLERP": plain_error, "gplie": error})
    save_picture(figure, title, plot)
    lines = [
        f"{title}, and {len(_GAPS)} gaps.\n",
        f"{'RMS error':<30}{'SLERP':>8}{'gplie':>8}",
        *(f"{errors[key][0]:<30}{row['slerp']:>8.2f}{row['gplie']:>8.2f}" for key, row in rms.items()),
        f"\nThe truth is inside the 95% region {coverage:.0%} of the time.",
        f"Saved {plot}.",
    ]
    return Report({"rms_error_degrees": rms, "coverage_95": coverage, "plot": str(plot)}, "\n".join(lines))


def _draw(model: Any, times: np.ndarray, poses: np.ndarray, truth: Rotation, errors: dict[str, Any]) -> Any:
    figure = plt.figure(figsize=(14, 8), layout="constrained")
    cells = figure.add_gridspec(1, 2, width_ratios=(3, 2))
    left, right = figure.add_subfigure(cells[0]), figure.add_subfigure(cells[1])
    *series, below = left.subplots(4, sharex=True)
    fine = np.linspace(0, _DURATION, 2000)
    curve, true = model.predict(fine), (times, truth.as_quat())
    plot_series(gplie.SO3(), fine, curve.mean, curve.covariance, (times, poses), truth=true, axes=series)
    plot_path(gplie.SO3(), curve.mean, curve.covariance, poses, ax=right.add_subplot(projection="3d"))
    for (label, vectors), colour in zip(errors.items(), ("0.45", "C0"), strict=True):
        below.semilogy(times, np.degrees(np.linalg.norm(vectors, axis=1)), color=colour, label=label)
    below.set(xlabel=series[-1].get_xlabel(), ylabel="error (°)")
    below.legend(ncols=2, frameon=False, loc="upper left")
    series[-1].set_xlabel("")
    return figure


def _rms(vectors: np.ndarray) -> float:
    return float(np.degrees(np.sqrt((vectors**2).sum(1).mean())))
