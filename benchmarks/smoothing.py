"""Builds, smooths and gets every pose's covariance on SE(3), beside GTSAM. Both have 12 states.

python benchmarks/smoothing.py
"""

import argparse

import gtsam
import numpy as np
import torch
from gtsam.symbol_shorthand import V, X
from peers import best_time, gtsam_smooth, swaying_poses

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel

GROUP, NOISE, DENSITY, LENGTHSCALE = gplie.SE3(), 0.02, 1.0, 100.0


def build(times, poses):
    """With a long lengthscale, Matérn ½ velocity is GTSAM's white noise on acceleration."""
    velocity = ScaleKernel(MaternKernel(nu=0.5))
    velocity.base_kernel.lengthscale, velocity.outputscale = LENGTHSCALE, DENSITY * LENGTHSCALE / 2
    likelihood = gplie.likelihoods.WrappedGaussianLikelihood(GROUP)
    likelihood.noise = NOISE**2
    return gplie.models.LieGP(times, poses, likelihood, IntegratedKernel(velocity))


def ours(model, times):
    posterior = model.predict(times)
    return posterior.mean, posterior.covariance


def theirs(times, poses):
    graph, values, _ = gtsam_smooth(times, poses, NOISE, DENSITY)
    marginals = gtsam.Marginals(graph, values)
    return values, [marginals.marginalCovariance(X(k)) for k in range(len(times))]


def compare_smoothing(count):
    times, poses = (part.numpy() for part in swaying_poses(GROUP, count))
    (mean, covariance), (values, covariances) = ours(build(times, poses), times), theirs(times, poses)
    middle = count // 2
    assert np.allclose(mean[middle, :3], values.atPose3(X(middle)).translation(), atol=NOISE / 10)
    assert np.allclose(covariance[middle].diag().roll(3), np.diag(covariances[middle]), rtol=0.1)
    return best_time(lambda: ours(build(times, poses), times), 10), best_time(lambda: theirs(times, poses), 3)


def compare_queries(count):
    times, poses = (part.numpy() for part in swaying_poses(GROUP, count + 1))
    queries, model = (times[1:] + times[:-1]) / 2, build(times, poses)
    graph, values, states = gtsam_smooth(times, poses, NOISE, DENSITY)
    asked = {gtsam.StateData(X(2 * count + k), V(2 * count + k), t) for k, t in enumerate(queries.tolist())}

    def interpolate():
        gtsam.updateInterpValuesWithCovariancePose3(graph, values, set(states), asked, np.full(6, DENSITY))

    return best_time(lambda: ours(model, queries)), best_time(interpolate, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--poses", type=int, nargs="+", default=[100, 1000, 10_000, 100_000])
    parser.add_argument("--queries", type=int, nargs="*", default=[10_000])
    arguments = parser.parse_args()
    print(f"{torch.get_num_threads()} threads\n| task | gplie (ms) | GTSAM (ms) | ratio |\n|---|---|---|---|")
    tasks = [(f"smooth {n:,} poses", compare_smoothing, n) for n in arguments.poses]
    for name, compare, count in tasks + [(f"{n:,} queries", compare_queries, n) for n in arguments.queries]:
        own, peer = compare(count)
        print(f"| {name} | {1e3 * own:.1f} | {1e3 * peer:.1f} | {peer / own:.1f} |", flush=True)


if __name__ == "__main__":
    main()
