"""A rigid body tumbles freely, a poor sensor watches it, and the model recovers the motion."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation, Slerp

import gplie

from ..io.objects import as_array
from ..plotting import plot_series
from ..plotting.paths import draw_sphere, face
from .batches import find_device
from .pictures import check_picture, save_picture
from .shell import Report

INERTIA = np.array([1.0, 2.0, 2.6])
# Mostly about the middle axis, which is unstable: the body flips over again and again.
FIRST_SPIN = np.array([0.35, 1.8, 0.2])
_DURATION, _RATE, _NOISE = 20.0, 20.0, np.radians(3.0)
_GAPS = ((4.0, 5.5), (10.0, 12.0), (15.5, 17.0))
# The sphere shows one gap and these seconds on either side. The whole path would wind over itself.
_SHOWN_GAP, _AROUND = _GAPS[0], 0.35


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

    slerp = Slerp(times[~in_gap], noisy[~in_gap])
    joined = slerp(times)
    plain_error = (joined.inv() * truth).as_rotvec()
    plain_spin = (joined[:-2].inv() * joined[2:]).as_rotvec() * _RATE / 2
    errors = {
        "observed": ("rotation where observed (°)", plain_error[~in_gap], error[~in_gap]),
        "gaps": ("rotation in the gaps (°)", plain_error[in_gap], error[in_gap]),
        "velocity": ("angular velocity (°/s)", plain_spin - spin[1:-1], as_array(posterior.velocity) - spin),
    }
    rms = {key: {"slerp": _rms(plain), "gplie": _rms(ours)} for key, (_, plain, ours) in errors.items()}
    coverage = float(posterior.contains(truth.as_quat()).double().mean())

    title = f"A tumbling body: {(~in_gap).sum()} rotations with {np.degrees(_NOISE):g}° of noise on each axis"
    figure = _draw(model, times, poses, truth, slerp, {"SLERP": plain_error, "gplie": error})
    save_picture(figure, title, plot)
    lines = [
        f"{title}, and {len(_GAPS)} gaps.\n",
        f"{'RMS error':<30}{'SLERP':>8}{'gplie':>8}",
        *(f"{errors[key][0]:<30}{row['slerp']:>8.2f}{row['gplie']:>8.2f}" for key, row in rms.items()),
        f"\nThe truth is inside the 95% region {coverage:.0%} of the time.",
        f"Saved {plot}.",
    ]
    return Report({"rms_error_degrees": rms, "coverage_95": coverage, "plot": str(plot)}, "\n".join(lines))


def _draw(
    model: Any, times: np.ndarray, poses: np.ndarray, truth: Rotation, slerp: Slerp, errors: dict[str, Any]
) -> Any:
    figure = plt.figure(figsize=(14, 8), layout="constrained")
    cells = figure.add_gridspec(1, 2, width_ratios=(3, 2))
    left, right = figure.add_subfigure(cells[0]), figure.add_subfigure(cells[1])
    *series, below = left.subplots(4, sharex=True)
    fine = np.linspace(0, _DURATION, 2000)
    curve, true = model.predict(fine), (times, truth.as_quat())
    plot_series(gplie.SO3(), fine, curve.mean, curve.covariance, (times, poses), truth=true, axes=series)
    _draw_gap(right.add_subplot(projection="3d"), model, times, poses, truth, slerp)
    for (label, vectors), colour in zip(errors.items(), ("0.45", "C0"), strict=True):
        below.semilogy(times, np.degrees(np.linalg.norm(vectors, axis=1)), color=colour, label=label)
    below.set(xlabel=series[-1].get_xlabel(), ylabel="error (°)")
    below.legend(ncols=2, frameon=False, loc="upper left")
    series[-1].set_xlabel("")
    return figure


def _draw_gap(
    ax: Any, model: Any, times: np.ndarray, poses: np.ndarray, truth: Rotation, slerp: Slerp
) -> None:
    """The ways across one gap that the tip of the body's z axis takes."""
    start, end = _SHOWN_GAP
    is_shown = (start - _AROUND <= times) & (times <= end + _AROUND)
    fine = np.linspace(start - _AROUND, end + _AROUND, 200)
    mean = Rotation.from_quat(as_array(model.predict(fine).mean))
    observed = Rotation.from_quat(poses[is_shown & ~np.isnan(poses).any(1)])

    def tips(rotations: Rotation) -> np.ndarray:
        return rotations.apply([0.0, 0.0, 1.0])

    draw_sphere(ax)
    ax.plot(*tips(observed).T, ".", color="0.45", markersize=6, label="observed")
    ax.plot(*tips(slerp(np.linspace(start, end, 50))).T, color="0.45", label="SLERP")
    ax.plot(*tips(mean).T, color="C0", linewidth=2.2, label="gplie")
    ax.plot(*tips(truth[is_shown]).T, "--", color="C1", linewidth=1.4, label="truth")
    face(ax, tips(mean))
    ax.set_title(f"Across the gap from {start:g} to {end:g} s:\nthe tip of the body's z axis")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, frameon=False)


def _rms(vectors: np.ndarray) -> float:
    return float(np.degrees(np.sqrt((vectors**2).sum(1).mean())))
