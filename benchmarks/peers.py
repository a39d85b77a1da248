"""What the benchmarks share: a timer, a test motion, and GTSAM's continuous-time prior."""

import time

import numpy as np
import torch
from scipy.spatial.transform import Rotation


def best_time(work, repeats=5):
    """The shortest of several runs in seconds, after one run that is not timed."""
    work()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def swaying_poses(group, count, batch=(), rate=20.0, noise=0.02, seed=0):
    """Irregular times and noisy poses of a body whose velocity is a sum of sines, so from no library's prior."""
    generator = torch.Generator().manual_seed(seed)
    options = {"generator": generator, "dtype": torch.float64}
    steps = (0.5 + torch.rand(*batch, count, **options)) / rate
    times = steps.cumsum(-1)
    waves = torch.rand(2, 3, *batch, 1, group.dim, **options)
    velocity = sum(
        0.6 * (times[..., None] * (0.3 + 3 * f) + 6 * p).sin() for f, p in zip(*waves, strict=True)
    )
    truth = group.develop((velocity * steps[..., None])[..., 1:, :])
    return times, group.retract(truth, noise * torch.randn(*batch, count, group.dim, **options))


def gtsam_graph(times, poses, noise_sd, qc):
    """The factor graph, starting values and states for SE(3) poses (N, 7), as arrays.

    `noise_sd` and `qc` (the acceleration's spectral density) are numbers, or six in GTSAM's order:
    rotation, then translation.
    """
    import gtsam
    from gtsam.symbol_shorthand import V, X

    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = Rotation.from_quat(poses[:, 3:]).as_matrix(), poses[:, :3]
    noise = gtsam.noiseModel.Diagonal.Sigmas(np.full(6, noise_sd, dtype=float))
    density, at_rest = np.full(6, qc, dtype=float), np.zeros(6)
    graph, values, states = gtsam.NonlinearFactorGraph(), gtsam.Values(), []
    for k, (stamp, matrix) in enumerate(zip(times.tolist(), matrices, strict=True)):
        pose = gtsam.Pose3(matrix)
        states.append(gtsam.StateData(X(k), V(k), stamp))
        graph.add(gtsam.PriorFactorPose3(X(k), pose, noise))
        if k:
            graph.add(gtsam.WnoaMotionFactorPose3(states[-2], states[-1], density))
        values.insert(X(k), pose)
        values.insert(V(k), at_rest)
    return graph, values, states


def gtsam_smooth(times, poses, noise_sd, qc):
    """The graph, the smoothed values and the states."""
    import gtsam

    graph, values, states = gtsam_graph(times, poses, noise_sd, qc)
    return graph, gtsam.GaussNewtonOptimizer(graph, values).optimize(), states
