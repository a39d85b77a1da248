"""How loss and gradients scale with length, batch and threads on SO(3), and what a streaming update costs.

python benchmarks/scaling.py
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from peers import best_time, swaying_poses

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel


def build(group, times, poses):
    likelihood = gplie.likelihoods.WrappedGaussianLikelihood(group)
    likelihood.noise = 0.02**2
    return gplie.models.LieGP(times, poses, likelihood, IntegratedKernel(ScaleKernel(MaternKernel(nu=0.5))))


def training_step(length, clips=(), device="cpu"):
    """One step of an ordinary training loop. Adam moves the values, so the path has to be solved again."""
    times, poses = (part.to(device) for part in swaying_poses(gplie.SO3(), length, clips))
    model = build(gplie.SO3(), times, poses)
    mll = gplie.mlls.LieMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

    def step():
        optimiser.zero_grad()
        loss = -mll(model(times), poses).mean()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def measure(length, clips, threads):
    torch.set_num_threads(threads)
    seconds = best_time(training_step(length, clips), 3 if length > 100_000 else 6)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def streaming(past):
    times, poses = swaying_poses(gplie.SE3(), past + 1345)
    model = build(gplie.SE3(), times[:past], poses[:past])
    for k in range(past, past + 65):
        model.update(times[k], poses[k])
    model.predict(times[past + 64])
    for rows, reads in ((range(past + 65, past + 705), False), (range(past + 705, len(times)), True)):
        seconds = []
        for k in rows:
            start = time.perf_counter()
            model.update(times[k], poses[k])
            if reads:
                newest = model.predict(times[k]).mean
            seconds.append(1e3 * (time.perf_counter() - start))
        task = "update and read the newest pose" if reads else "update"
        print(
            f"{task}, after {past:,}: mean {np.mean(seconds):.2f} ms, "
            f"99th percentile {np.percentile(seconds, 99):.2f} ms"
        )
    full = build(gplie.SE3(), times, poses).predict(times[-1])
    off = (gplie.SE3().difference(full.mean, newest) / full.stddev).abs().max()
    print(f"  the newest pose is {off:.1g} standard deviations from the full smoother's")


def main():
    print("| clips × poses | threads | loss and gradients (s) | peak memory (GiB) |\n|---|---|---|---|")
    cases = [
        (100_000, (), 2),
        (1_000_000, (), 2),
        (100_000, (), 1),
        (100, (1000,), 1),
        (100, (1000,), 2),
        (1000, (1000,), 1),
        (1000, (1000,), 2),
    ]
    for length, clips, threads in cases:
        # A process for each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(measure, length, clips, threads).result()
        print(
            f"| {clips[0] if clips else 1:,} × {length:,} | {threads} | {seconds:.3f} | {peak:.2f} |",
            flush=True,
        )
    for past in (100, 100_000):
        streaming(past)


if __name__ == "__main__":
    main()
