"""Times `gplie.fit` against GTSAM inside a Nelder-Mead search over four parameters: python benchmarks/fitting.py"""

import time

import torch
from accuracy import tune_gtsam
from peers import best_time, swaying_poses

import gplie
from gplie.kernels import BrownianKernel, IntegratedKernel, ScaleKernel

SE3, SO3 = gplie.SE3(), gplie.SO3()


def main():
    torch.set_default_dtype(torch.float64)
    times, poses = swaying_poses(SE3, 10_000)
    start = time.perf_counter()
    tune_gtsam(times.numpy(), poses.numpy())
    peer = time.perf_counter() - start
    print(f"{'GTSAM in Nelder-Mead, 10,000 SE(3) poses':48}{peer:7.2f} s")

    # GTSAM's prior, white noise on acceleration, with a density for each axis.
    given = {
        "kernel": IntegratedKernel(ScaleKernel(BrownianKernel(), batch_shape=torch.Size([6]))),
        "prior_group": SE3,
    }
    for label, options in (("the same prior, given", given), ("automatic", {})):
        seconds = best_time(lambda own=options: gplie.fit(times, poses, SE3, progress=False, **own), 2)
        print(f"{'fit, ' + label:48}{seconds:7.2f} s {peer / seconds:6.1f}x")

    for label, group, count, batch in (
        ("1,000 SE(3) poses", SE3, 1000, ()),
        ("one clip of 50 rotations", SO3, 50, ()),
        ("1,000 clips of 50 rotations", SO3, 50, (1000,)),
    ):
        data = (*swaying_poses(group, count, batch), group)
        print(
            f"{'fit, automatic, ' + label:48}{best_time(lambda own=data: gplie.fit(*own, progress=False), 2):7.2f} s"
        )


if __name__ == "__main__":
    main()
