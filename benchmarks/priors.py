"""Times the path priors on one long SO(3) path: the density, its gradients, and a sample.

    python benchmarks/priors.py [--poses 100000] [--repeats 5]

Gradients go to the poses and to the prior's parameters. The fastest run counts, after one that compiles.
"""

import argparse
import platform
import timeit
from functools import partial

import torch

import gplie
from gplie.distributions import LieAutoregressive, LieProcess
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel

STEP = 0.01


def priors(poses):
    """Each prior's name, a function that builds it, and its parameters."""
    group, axes = gplie.SO3(), torch.Size([3])
    kernel = IntegratedKernel(ScaleKernel(MaternKernel(nu=1.5, batch_shape=axes), batch_shape=axes))
    times = STEP * (0.5 + torch.rand(poses)).cumsum(0)
    free = [torch.tensor([1.5, -0.6], requires_grad=True), (1e-6 * torch.eye(3)).requires_grad_()]
    learned = list(kernel.parameters())
    return [
        ("LieAutoregressive, order 2", partial(LieAutoregressive, group, *free, poses), free),
        (
            "from_kernel, order 4",
            partial(LieAutoregressive.from_kernel, group, kernel, STEP, 4, poses),
            learned,
        ),
        ("LieProcess", partial(LieProcess, group, kernel, times), learned),
        ("LieProcess with noise", partial(LieProcess, group, kernel, times, 1e-6), learned),
    ]


def measure(build, parameters, repeats):
    """Seconds for the density, for the density with gradients, and for a sample. Each builds the prior."""
    path = build().sample().requires_grad_()
    tasks = [
        torch.no_grad()(lambda: build().log_prob(path)),
        lambda: torch.autograd.grad(build().log_prob(path), [path, *parameters]),
        lambda: build().sample(),
    ]
    return [min(timeit.repeat(task, number=1, repeat=repeats + 1)[1:]) for task in tasks]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--poses", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    print(f"µs a pose, {options.poses} poses, {platform.machine()}, {torch.get_num_threads()} thread(s)\n")
    print("| prior | log_prob | with gradients | sample |\n|---|---|---|---|")
    for name, build, parameters in priors(options.poses):
        cells = (
            f"{1e6 * seconds / options.poses:.2f}" for seconds in measure(build, parameters, options.repeats)
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
