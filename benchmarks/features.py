"""Times every feature through the interface that users call, on each group, with its peak memory.

    python benchmarks/features.py [--poses 100 10000 1000000] [--groups SO3 SE3] [--features fit sample]

Each group and size has a process of its own, which first runs every feature on 300 poses, to compile it.
A cell gives seconds, and the process's peak GiB during that feature, which needs Linux. For a command it is not
the command's own.
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from pathlib import Path

import gpytorch
import pandas as pd
import torch
from linear_operator.operators import DiagLinearOperator
from peers import swaying_poses

import gplie
from gplie.distributions import LieAutoregressive, LieProcess
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel

GROUPS = {
    "R3": gplie.Euclidean(3),
    "Circle": gplie.Circle(),
    "Torus12": gplie.Torus(12),
    "S3": gplie.S3(),
    "SO3": gplie.SO3(),
    "SE2": gplie.SE2(),
    "SE3": gplie.SE3(),
    "Sim3": gplie.Sim3(),
    "SO3xR3": gplie.Product(gplie.SO3(), gplie.Euclidean(3)),
}
NOISE, SEED, WARM_UP_POSES, ENOUGH_SECONDS = 0.02, 7, 300, 0.5
FEATURES = {}


def feature(name, groups=GROUPS):
    """Registers a function that prepares the work, and returns it."""

    def register(prepare):
        FEATURES[name] = prepare, groups
        return prepare

    return register


class Case:
    """One recording, with Matérn 3/2 on the velocity wherever the prior is given."""

    def __init__(self, group, count, folder):
        self.group, self.folder = group, Path(folder)
        self.times, self.poses = swaying_poses(group, count, noise=NOISE, seed=SEED)
        if group.scales:
            # A scale that wandered for hours would leave the range of float64.
            path = torch.sin(self.times[:, None] * torch.linspace(0.3, 2, group.dim))
            self.poses = group.retract(group.exp(path), NOISE * torch.randn_like(path))
        self.between = (self.times[1:] + self.times[:-1]) / 2

    def kernel(self):
        axes = torch.Size([self.group.dim])
        return IntegratedKernel(ScaleKernel(MaternKernel(1.5, batch_shape=axes), batch_shape=axes))

    def model(self):
        likelihood = gplie.likelihoods.WrappedGaussianLikelihood(self.group)
        likelihood.noise = NOISE**2
        return gplie.models.LieGP(self.times, self.poses, likelihood, self.kernel())

    @cached_property
    def smoothed(self):
        model = self.model()
        assert model.predict(self.times[:1]).covariance.isfinite().all()
        return model

    def file(self):
        gplie.io.write_trajectory(path := self.folder / "poses.csv", self.track())
        return path

    def track(self):
        return gplie.io.Trajectory(self.times, self.poses, self.group)


def moments(posterior):
    return posterior.mean, posterior.covariance


@feature("smooth")
def smooth(case):
    return lambda: moments(case.model().predict(case.times))


@feature("queries")
def queries(case):
    model = case.smoothed
    return lambda: moments(model.predict(case.between))


@feature("velocities")
def velocities(case):
    model = case.smoothed
    return lambda: model.predict(case.between).velocity


@feature("forecast")
def forecast(case):
    model = case.smoothed
    return lambda: moments(model.predict(case.times[-1] + torch.linspace(0.05, 5, 100)))


@feature("sample")
def sample(case):
    model = case.smoothed
    return lambda: model.predict(case.between).rsample()


@feature("relative")
def relative(case):
    model = case.smoothed
    return lambda: model.relative(case.between[:-10], case.between[10:])


@feature("stream")
def stream(case):
    model, clock = case.smoothed, [case.times[-1]]

    def run():
        clock[0] = clock[0] + 0.05
        model.update(clock[0], case.poses[-1])
        return model.predict(clock[0]).mean

    run()
    del case.smoothed
    return run


@feature("training step")
def training_step(case):
    model = case.model()
    mll = gplie.mlls.LieMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)

    def run():
        optimiser.zero_grad()
        (-mll(model(case.times), case.poses)).backward()
        optimiser.step()

    return run


@feature("fit, kernel given")
def fit_given(case):
    return lambda: gplie.fit(case.times, case.poses, case.group, kernel=case.kernel(), progress=False)


@feature("fit")
def fit(case):
    return lambda: gplie.fit(case.times, case.poses, case.group, progress=False)


@feature("summary")
def summary(case):
    return case.model().summary


@feature("compare")
def compare(case):
    return lambda: gplie.compare(case.times, case.poses, case.group, progress=False)


@feature("save and load")
def save_and_load(case):
    model, path = case.model(), case.folder / "model.gplie"
    return lambda: (gplie.save(model, path), gplie.load(path))


@feature("write", ["R3", "Circle", "SO3", "SE2", "SE3"])
def write(case):
    return case.file


@feature("read", ["R3", "Circle", "SO3", "SE2", "SE3"])
def read(case):
    path = case.file()
    return lambda: gplie.io.read_trajectory(path)


@feature("gplie smooth", ["R3", "Circle", "SO3", "SE2", "SE3"])
def command_line(case):
    command = [sys.executable, "-m", "gplie", "smooth", case.file(), "-o", case.folder / "smooth.csv"]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def with_gradients(build, poses):
    return lambda: build().log_prob(poses.detach().requires_grad_()).backward()


@feature("LieProcess, gradients")
def process_density(case):
    return with_gradients(lambda: LieProcess(case.group, case.kernel(), case.times), case.poses)


@feature("LieProcess, sample")
def process_sample(case):
    return LieProcess(case.group, case.kernel(), case.times).sample


def autoregression(case):
    return LieAutoregressive.from_kernel(case.group, case.kernel(), 0.05, 3, len(case.times))


@feature("AR(3), gradients")
def autoregression_density(case):
    return with_gradients(lambda: autoregression(case), case.poses)


@feature("AR(3), sample")
def autoregression_sample(case):
    return autoregression(case).sample


@feature("variational likelihood")
def variational(case):
    likelihood, steps = gplie.likelihoods.WrappedGaussianLikelihood(case.group), case.times.diff()
    mean = torch.zeros(case.group.dim, len(steps), requires_grad=True)

    def run():
        axes = torch.distributions.Normal(mean, 0.1 + mean.square())
        outputs = gpytorch.distributions.MultitaskMultivariateNormal.from_batch_mvn(
            gpytorch.distributions.MultivariateNormal(axes.mean, DiagLinearOperator(axes.variance))
        )
        likelihood.expected_log_prob(case.poses[1:], outputs, base=case.poses[:-1], dt=steps).sum().backward()

    return run


class Exact(gpytorch.models.ExactGP):
    def __init__(self, case):
        super().__init__(case.times, case.poses[:, 0], gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), ScaleKernel(MaternKernel(1.5))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


@feature("ExactGP, training step", ["R3"])
def exact_step(case):
    model = Exact(case)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return lambda: mll(model(*model.train_inputs), model.train_targets).backward()


@feature("ExactGP, queries", ["R3"])
def exact_queries(case):
    model = Exact(case).eval()
    return torch.no_grad()(lambda: model(case.between).variance)


@feature("ExactGP, sample", ["R3"])
def exact_sample(case):
    model = Exact(case).eval()
    return torch.no_grad()(lambda: model(case.between).sample())


def timed(work):
    """The best time of the runs that fit in half a second, or of one, and the peak GiB of resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
    seconds = []
    while sum(seconds) < ENOUGH_SECONDS and len(seconds) < 10:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds), int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def column(name, count, features):
    torch.set_default_dtype(torch.float64)
    cells = {}
    with tempfile.TemporaryDirectory() as folder:
        small, case = (Case(GROUPS[name], size, folder) for size in (WARM_UP_POSES, count))
        for label in features:
            prepare, groups = FEATURES[label]
            if name in groups:
                prepare(small)()
                cells[label] = "{:.3g} ({:.1f})".format(*timed(prepare(case)))
                print(f"{name}, {count:,} poses, {label}: {cells[label]}", file=sys.stderr, flush=True)
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--poses", type=int, nargs="+", default=[100, 10_000, 1_000_000])
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES), metavar="NAME")
    parser.add_argument("--skip", nargs="+", choices=FEATURES, default=[], metavar="NAME")
    options = parser.parse_args()
    features = [label for label in options.features if label not in options.skip]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for count in options.poses:
            table = {name: pool.submit(column, name, count, features).result() for name in options.groups}
            print(
                f"\n{count:,} poses: seconds (GiB)\n{pd.DataFrame(table).fillna('').to_string()}", flush=True
            )


if __name__ == "__main__":
    main()
