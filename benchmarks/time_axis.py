"""Times models with several outputs, `MarkovGP` and dense cross-covariances, against GPyTorch's own.

    python benchmarks/time_axis.py [outputs] [memory] [labels] [dense]

The first three compare one training step, its peak memory, and a whole training run. All data are float64.
"""

import argparse
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from peers import best_time

import gplie

TASKS = 5
torch.set_default_dtype(torch.float64)
warnings.filterwarnings("ignore", "A state-space covariance is being written out")


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, MultitaskGaussianLikelihood(TASKS) if y.ndim > 1 else GaussianLikelihood())
        self.covar_module = kernel

    def forward(self, x):
        covariance = self.covar_module(x)
        if covariance.ndim > 2:
            return MultitaskMultivariateNormal.from_batch_mvn(
                MultivariateNormal(x.new_zeros(TASKS, len(x)), covariance)
            )
        if self.train_targets.ndim > 1:
            return MultitaskMultivariateNormal(x.new_zeros(len(x), TASKS), covariance)
        return MultivariateNormal(x.new_zeros(len(x)), covariance)

    def step(self):
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        mll(self(*self.train_inputs), self.train_targets).backward()


def models_of_outputs(k, count):
    """Ten times to a lengthscale, at each of which every output is seen."""
    torch.manual_seed(0)
    x = (0.07 * torch.empty(count).exponential_()).cumsum(0)
    y = (x[:, None] + torch.arange(TASKS)).sin() + 0.1 * torch.randn(count, TASKS)
    pairs, batch = torch.cartesian_prod(x, torch.arange(float(TASKS))), torch.Size([TASKS])
    return {
        "separate series": [Exact(x, column.contiguous(), k.ScaleKernel(k.MaternKernel())) for column in y.T],
        "MultitaskKernel": [Exact(x, y, k.MultitaskKernel(k.MaternKernel(), TASKS))],
        "independent batch": [
            Exact(x, y, k.ScaleKernel(k.MaternKernel(batch_shape=batch), batch_shape=batch))
        ],
        "IndexKernel": [
            Exact(pairs, y.flatten(), k.MaternKernel(active_dims=[0]) * k.IndexKernel(TASKS, active_dims=[1]))
        ],
        "sites": [
            Exact(
                pairs,
                y.flatten(),
                k.MaternKernel(active_dims=[0]) * gpytorch.kernels.RBFKernel(active_dims=[1]),
            )
        ],
        "LCMKernel of two": [Exact(x, y, k.LCMKernel([k.MaternKernel(), k.MaternKernel(0.5)], TASKS))],
    }


def step_time(models, repeats=5):
    return best_time(lambda: [model.step() for model in models], repeats)


def outputs():
    print(f"A training step with {TASKS} outputs and a Matérn 5/2, in ms (and against separate series)")
    for count in (2000, 100_000):
        seconds = {
            name: step_time(models, 2) for name, models in models_of_outputs(gplie.kernels, count).items()
        }
        for name, own in seconds.items():
            print(
                f"  {count:>7,} times  {name:18} {1e3 * own:8.1f}  ({own / seconds['separate series']:.2f})"
            )
    ours, stock = (
        step_time(models_of_outputs(k, 2000)["MultitaskKernel"], 1) for k in (gplie.kernels, gpytorch.kernels)
    )
    print(
        f"  GPyTorch's MultitaskKernel at 2,000 times: {1e3 * stock:.0f}, which is {stock / ours:.0f} times as long"
    )


def peak_gibibytes(name):
    (model,) = models_of_outputs(gplie.kernels, 100_000)[name]
    model.step()
    with torch.no_grad():
        assert model.eval()(model.train_inputs[0] + 0.01).variance.isfinite().all()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def memory():
    print("The peak of a process that takes a step on 100,000 times and predicts at as many, in GiB")
    for name in ("MultitaskKernel", "LCMKernel of two"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"  {name:18} {pool.submit(peak_gibibytes, name).result():.2f}")


class Sparse(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, kernel):
        law = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, law))
        self.likelihood, self.covar_module = BernoulliLikelihood(), kernel

    def forward(self, x):
        return MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))


def train(model, mll, batches, rate):
    optimiser, start = torch.optim.Adam(model.parameters(), lr=rate), time.perf_counter()
    for x, y in batches:
        optimiser.zero_grad()
        (-mll(model(x), y)).backward()
        optimiser.step()
    return time.perf_counter() - start


def labels(count=100_000, held_out=10_000, steps=10, epochs=4):
    print(
        f"{count:,} labels of a Matérn 3/2 path 1,000 lengthscales long: seconds to train, held-out log-density"
    )
    torch.manual_seed(0)
    truth = gplie.kernels.ScaleKernel(gplie.kernels.MaternKernel(1.5))
    truth.base_kernel.lengthscale, truth.outputscale = 1.0, 2.0
    x = 1000 * torch.rand(count + held_out)
    y = (truth(x).zero_mean_mvn_samples(1)[0].detach() + torch.randn_like(x) > 0).double()

    def markov(size, steps):
        model = gplie.models.MarkovGP(
            x[:size],
            y[:size],
            BernoulliLikelihood(),
            gplie.kernels.ScaleKernel(gplie.kernels.MaternKernel(1.5)),
        )
        return model, train(
            model, gplie.mlls.MarkovELBO(model.likelihood, model), [(x[:size], y[:size])] * steps, 0.3
        )

    def report(name, model, seconds):
        with torch.no_grad():
            score = model.likelihood.log_marginal(y[count:], model.eval()(x[count:])).mean()
        print(f"  {name:38} {seconds:6.1f}  {score:.4f}")

    markov(100, 1)  # Compiles.
    report(f"MarkovGP, {steps} steps", *markov(count, steps))
    sparse = Sparse(
        torch.linspace(0, 1000, 512), gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(1.5))
    )
    batches = [(x[rows], y[rows]) for _ in range(epochs) for rows in torch.randperm(count).split(1024)]
    seconds = train(sparse, gpytorch.mlls.VariationalELBO(sparse.likelihood, sparse, count), batches, 0.03)
    report(f"SVGP, 512 points, {epochs} epochs", sparse, seconds)


def dense():
    print("A dense 512 x 2,048 cross-covariance and its gradient, as a share of GPyTorch's time")
    for name in ("RBFKernel", "MaternKernel", "PeriodicKernel"):
        for moves in (False, True):
            x1, x2 = torch.rand(512, requires_grad=moves), torch.rand(2048)
            ours, stock = (
                best_time(lambda kernel=kernel, x1=x1, x2=x2: kernel(x1, x2).to_dense().sum().backward())
                for kernel in (k.ScaleKernel(getattr(k, name)()) for k in (gplie.kernels, gpytorch.kernels))
            )
            print(
                f"  {name:15} {'to the inputs too' if moves else 'to the parameters':18} {ours / stock:.2f}"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (outputs, memory, labels, dense)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for chosen in parser.parse_args().parts:
        parts[chosen]()
