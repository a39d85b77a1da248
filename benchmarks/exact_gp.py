"""Times the stock ExactGP and loss with gplie's kernels, against celerite2, tinygp and GPyTorch's own.

    python benchmarks/exact_gp.py

Every library gets the same irregular times and the same model, and must give the same log-likelihood.
Contenders take turns, and each one's fastest run counts.
"""

import os

# This makes tinygp's loops over ten times faster on a CPU. XLA reads it once, when it is imported.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000000"
)

import argparse
import math
import multiprocessing
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gpytorch
import numpy as np
import torch

import gplie.kernels

LENGTHSCALE, VARIANCE, NOISE = 1.0, 1.0, 0.01


class Model(gpytorch.models.ExactGP):
    def __init__(self, kernels, nu, times, values):
        super().__init__(torch.tensor(times), torch.tensor(values), gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ZeroMean()
        self.covar_module = kernels.ScaleKernel(kernels.MaternKernel(nu=nu))
        self.double()
        chosen = torch.tensor([LENGTHSCALE, VARIANCE, NOISE], dtype=torch.float64)
        self.covar_module.base_kernel.lengthscale, self.covar_module.outputscale, self.likelihood.noise = (
            chosen
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def make_data(points):
    """Ten points to a lengthscale on average, with exponential gaps."""
    random = np.random.default_rng(0)
    times = random.exponential(0.1 * LENGTHSCALE, points).cumsum()
    return times, np.sin(times) + math.sqrt(NOISE) * random.standard_normal(points)


def with_gpytorch(kernels, nu, data, gradients):
    model = Model(kernels, nu, *data)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def run():
        with torch.set_grad_enabled(gradients):
            value = mll(model(*model.train_inputs), model.train_targets)
        if gradients:
            model.zero_grad()
            value.backward()
        return value.item() * len(data[0])

    return run


def with_celerite(data):
    import celerite2

    # Its Matérn 3/2 is a limit as eps goes to zero.
    term = celerite2.terms.Matern32Term(sigma=math.sqrt(VARIANCE), rho=LENGTHSCALE, eps=1e-5)
    process, noise = celerite2.GaussianProcess(term), np.full(len(data[0]), NOISE)

    def run():
        process.compute(data[0], diag=noise)
        return process.log_likelihood(data[1])

    return run


def with_tinygp(nu, data, gradients):
    import jax

    jax.config.update("jax_enable_x64", True)
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    def evidence(parameters, times, values):
        kernel = {1.5: quasisep.Matern32, 2.5: quasisep.Matern52}[nu](parameters[0], parameters[1])
        return GaussianProcess(kernel, times, diag=parameters[2], assume_sorted=True).log_probability(values)

    compiled = jax.jit(jax.value_and_grad(evidence) if gradients else evidence)
    arguments = [jax.numpy.asarray(part) for part in ([LENGTHSCALE, math.sqrt(VARIANCE), NOISE], *data)]

    def run():
        result = jax.block_until_ready(compiled(*arguments))
        return float(result[0] if gradients else result)

    return run


def race(label, ours, theirs, target, seconds, tolerance=1e-6):
    """Prints one row. `target` is the least ratio of their time to ours that passes."""
    # The first call compiles.
    values, fastest, rounds = (ours(), theirs()), [math.inf, math.inf], 0
    if tolerance is not None and not math.isclose(*values, rel_tol=tolerance):
        raise SystemExit(f"{label}: the log-likelihoods differ, {values[0]} against {values[1]}.")
    deadline = time.perf_counter() + seconds
    while rounds < 3 or time.perf_counter() < deadline:
        for i, run in enumerate((ours, theirs)):
            began = time.perf_counter()
            run()
            fastest[i] = min(fastest[i], time.perf_counter() - began)
        rounds += 1
    ratio = fastest[1] / fastest[0]
    verdict = "met" if ratio >= target else "MISSED"
    times = " | ".join(f"{1e3 * value:.2f}" for value in fastest)
    print(f"| {label} | {times} | {ratio:.2f}x | {target}x, {verdict} |", flush=True)


def train(points):
    """Five steps of Adam. Gives the seconds for the last, and the peak memory of the process in GiB."""
    model = Model(gplie.kernels, 1.5, *make_data(points))
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(5):
        began = time.perf_counter()
        optimiser.zero_grad()
        loss = -mll(model(*model.train_inputs), model.train_targets)
        loss.backward()
        optimiser.step()
    # Linux's ru_maxrss would include the parent's peak.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return time.perf_counter() - began, int(peak) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=10**6, help="against celerite2 and tinygp; 0 skips")
    parser.add_argument(
        "--stock-points", type=int, nargs="*", default=[100, 1000, 10_000], help="against GPyTorch"
    )
    parser.add_argument("--memory-points", type=int, default=10**7, help="for peak memory (Linux); 0 skips")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least time spent on each row")
    options = parser.parse_args()
    tasks = {False: "value", True: "value and gradients"}

    print(f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} torch threads\n")
    print("| comparison | gplie, ms | other, ms | speed-up | target |\n|---|---|---|---|---|")
    if options.points:
        data = make_data(options.points)
        for gradients, task in tasks.items():
            label = f"N = {options.points:,}, Matérn 3/2, {task}, against celerite2's value"
            ours = with_gpytorch(gplie.kernels, 1.5, data, gradients)
            race(label, ours, with_celerite(data), 1 if gradients else 2, options.seconds)
        for nu in (1.5, 2.5):
            for gradients, task in tasks.items():
                label = f"N = {options.points:,}, Matérn {2 * nu:.0f}/2, {task}, against tinygp"
                ours = with_gpytorch(gplie.kernels, nu, data, gradients)
                race(label, ours, with_tinygp(nu, data, gradients), 2, options.seconds)
    for points in options.stock_points:
        for gradients, task in tasks.items():
            pair = [
                with_gpytorch(k, 1.5, make_data(points), gradients) for k in (gplie.kernels, gpytorch.kernels)
            ]
            is_exact = points <= gpytorch.settings.max_cholesky_size.value()
            label = (
                f"N = {points:,}, Matérn 3/2, {task}, against GPyTorch{'' if is_exact else ' (approximate)'}"
            )
            race(label, *pair, 1, options.seconds, 1e-6 if is_exact else None)
    if options.memory_points:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(train, options.memory_points).result()
        verdict = "met" if peak < 4 else "MISSED"
        print(f"\nTraining on {options.memory_points:,} points: {seconds:.2f} s a step, ", end="")
        print(f"{peak:.2f} GiB at the peak (target 4 GiB, {verdict}).")


if __name__ == "__main__":
    main()
