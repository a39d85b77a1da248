"""
How do I swap a kernel into my GPyTorch model?
==============================================

Take the kernel from ``gplie.kernels`` and change nothing else. Over one input dimension, the model then gives the
answers of a Cholesky factorisation in time and memory that grow linearly with the data.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch

import gplie

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def signal(x):
    return x.sin() + 0.5 * (2.3 * x).sin()


x = 1000 * torch.rand(50_000)
x = x[(x < 8) | (x > 10)]
y = signal(x) + 0.2 * torch.randn_like(x)

# %%
# An ordinary ``ExactGP``
# -----------------------
# The model takes its kernel as an argument, so that one class serves for both libraries.


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


stock = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu=2.5))
kernel = gplie.kernels.ScaleKernel(gplie.kernels.MaternKernel(nu=2.5))  # or gplie.kernels.convert(stock)

# %%
# The same answers
# ----------------
# On 500 points GPyTorch is exact too, and the two posteriors agree to rounding.

grid = torch.linspace(0, 20, 600)
with torch.no_grad():
    dense, linear = (Model(x[:500], y[:500], each).eval()(grid) for each in (stock, kernel))
    difference = max((dense.mean - linear.mean).abs().max(), (dense.variance - linear.variance).abs().max())
print(f"largest difference in a mean or a variance: {difference:.1e}")

# %%
# All the data
# ------------
# The dense covariance of all 50,000 points would fill 20 GB. The training loop is GPyTorch's usual one.

model = Model(x, y, kernel)
mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.2)
for _ in range(80):
    optimiser.zero_grad()
    (-mll(model(x), y)).backward()
    optimiser.step()
noise = model.likelihood.noise.sqrt().item()
print(f"lengthscale {kernel.base_kernel.lengthscale.item():.2f}, noise {noise:.3f} (made with 0.2)")

with torch.no_grad():
    posterior = model.eval()(grid)
    mean, (low, high) = posterior.mean, posterior.confidence_region()

shown = x < grid[-1]
figure, ax = plt.subplots(figsize=(9, 3.5), layout="constrained")
ax.plot(x[shown], y[shown], ".", color="0.6", markersize=2.5, label="observed")
ax.fill_between(grid, low, high, alpha=0.3, label="±2σ")
ax.plot(grid, mean, label="mean")
ax.plot(grid, signal(grid), "--", label="truth")
ax.set(xlabel="x", ylabel="y", title="The first fiftieth of the data")
figure.legend(loc="outside right center", frameon=False)
plt.show()

# %%
# With your own file
# ------------------
# Replace ``x`` and ``y``, and set ``grid`` to the inputs that you want. They need not be sorted or evenly spaced::
#
#     import pandas as pd
#
#     table = pd.read_csv("series.csv")
#     x, y = (torch.tensor(table[name].to_numpy(float)) for name in ("time", "value"))
#
# :doc:`/exact-gp` lists what stays linear, and :doc:`/kernels` the kernels to choose from.
