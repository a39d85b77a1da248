"""How loss and gradients scale with length, batch and threads on SO(3), and how smoothing scales on SE(3).

python benchmarks/scaling.py
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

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


def smoothing(length, clips):
    times, poses = swaying_poses(gplie.SE3(), length, clips)
    return lambda: build(gplie.SE3(), times, poses).predict(times).covariance.shape


def measure(task, length, clips, threads):
    torch.set_num_threads(threads)
    seconds = best_time(task(length, clips), 2 if length > 100_000 else 6)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    print("| task | clips × poses | threads | seconds | peak memory (GiB) |\n|---|---|---|---|---|")
    cases = [(task, length, (), 2) for task in (smoothing, training_step) for length in (100_000, 1_000_000)]
    cases += [(training_step, length, (1000,), threads) for length in (100, 1000) for threads in (1, 2)]
    for task, length, clips, threads in cases:
        # A process for each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(measure, task, length, clips, threads).result()
        size = f"{clips[0] if clips else 1:,} × {length:,}"
        print(f"| {task.__name__} | {size} | {threads} | {seconds:.3f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
