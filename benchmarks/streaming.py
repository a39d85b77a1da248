"""Streams SE(3) poses beside iSAM2, and de-skews a scan beside SciPy: python benchmarks/streaming.py"""

import time

import gtsam
import numpy as np
from gtsam.symbol_shorthand import V, X
from peers import best_time, swaying_poses
from scipy.spatial.transform import Rotation, Slerp
from smoothing import DENSITY, GROUP, NOISE, build

STREAMED, AHEAD, POINTS_IN_A_SCAN = 3000, 0.02, 131_072


def time_each(step, times, poses):
    """The seconds of each call."""
    seconds = []
    for stamp, pose in zip(times.tolist(), poses, strict=True):
        start = time.perf_counter()
        step(stamp, pose)
        seconds.append(time.perf_counter() - start)
    return np.array(seconds)


def ours(times, poses, past, with_covariance):
    model = build(times[:past], poses[:past])

    def step(stamp, pose):
        model.update(stamp, pose)
        posterior = model.predict(stamp + AHEAD * with_covariance)
        return posterior.mean, posterior.covariance if with_covariance else None

    # The first update smooths the past.
    return time_each(step, times[past:], poses[past:])[1:]


def isam2(times, poses, with_covariance):
    """It gives the covariance of the newest state, and is not charged for carrying that ahead."""
    solver, states = gtsam.ISAM2(), []
    noise, density = gtsam.noiseModel.Isotropic.Sigma(6, NOISE), np.full(6, DENSITY)

    def step(stamp, row):
        k, graph, values = len(states), gtsam.NonlinearFactorGraph(), gtsam.Values()
        pose = gtsam.Pose3(gtsam.Rot3.Quaternion(row[6], *row[3:6]), row[:3])
        states.append(gtsam.StateData(X(k), V(k), stamp))
        graph.add(gtsam.PriorFactorPose3(X(k), pose, noise))
        if k:
            graph.add(gtsam.WnoaMotionFactorPose3(*states[-2:], density))
        else:
            graph.add(gtsam.PriorFactorVector(V(0), np.zeros(6), gtsam.noiseModel.Isotropic.Sigma(6, 10.0)))
        values.insert(X(k), pose)
        values.insert(V(k), np.zeros(6))
        solver.update(graph, values)
        return solver.calculateEstimatePose3(X(k)), solver.marginalCovariance(
            X(k)
        ) if with_covariance else None

    return time_each(step, times, poses)[1:]


def compare_streams(past, with_covariance):
    times, poses = (part.numpy() for part in swaying_poses(GROUP, past + STREAMED))
    own = min((ours(times, poses, past, with_covariance) for _ in range(3)), key=np.mean)
    peer = min((isam2(times[past:], poses[past:], with_covariance) for _ in range(3)), key=np.mean)
    task = "a covariance 20 ms ahead" if with_covariance else "the newest pose"
    print(
        f"update and {task}, after {past:,} poses: {1e6 * own.mean():.0f} µs "
        f"(99th percentile {1e6 * np.percentile(own, 99):.0f}), iSAM2 {1e6 * peer.mean():.0f} µs, "
        f"{peer.mean() / own.mean():.1f}x"
    )


def compare_deskewing():
    times, poses = (part.numpy() for part in swaying_poses(GROUP, 1000))
    scan, model = np.linspace(times[500], times[500] + 0.1, POINTS_IN_A_SCAN), build(times, poses)
    slerp = Slerp(times, Rotation.from_quat(poses[:, 3:]))
    own = best_time(lambda: model.predict(scan).mean)
    peer = best_time(lambda: (slerp(scan).as_quat(), [np.interp(scan, times, axis) for axis in poses.T[:3]]))
    print(
        f"{POINTS_IN_A_SCAN:,} poses in 0.1 s: {1e3 * own:.1f} ms, SciPy {1e3 * peer:.1f} ms, {peer / own:.1f}x"
    )


if __name__ == "__main__":
    for past in (100, 100_000):
        for with_covariance in (False, True):
            compare_streams(past, with_covariance)
    compare_deskewing()
