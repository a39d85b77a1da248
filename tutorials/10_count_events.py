"""
How do I count events along a long series?
==========================================

Give ``MarkovGP`` the counts and a Poisson likelihood. It finds the rate behind them, with error bars, in time that
grows linearly with the series and with no inducing points to place. Labels work the same way, with a Bernoulli
likelihood.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch

import gplie
from gplie.kernels import MaternKernel, ScaleKernel

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

# %%
# Events in each hour of two years
# --------------------------------
# The logarithm of the true rate wanders over about a day. The counter was off for the third day: those hours are NaN.

hours = torch.arange(2 * 365 * 24.0)
wander = MaternKernel(nu=1.5)
wander.lengthscale = 24.0
log_rate = gpytorch.distributions.MultivariateNormal(torch.full_like(hours, 0.5), wander(hours)).sample()
counts = torch.poisson(log_rate.exp())
counts[48:72] = torch.nan

# %%
# A likelihood is one method
# --------------------------
# GPyTorch has none for counts. Given values of the function, ``forward`` returns the law of the targets.


class Poisson(gpytorch.likelihoods.Likelihood):
    def forward(self, function_samples):
        return torch.distributions.Poisson(function_samples.exp())


kernel = ScaleKernel(MaternKernel(nu=1.5))
days = hours / 24
model = gplie.models.MarkovGP(days, counts, Poisson(), kernel, gpytorch.means.ConstantMean())

# %%
# An ordinary training loop
# -------------------------
# The optimiser moves the hyperparameters. The model keeps its posterior up to date by itself.

mll = gplie.mlls.MarkovELBO(model.likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(40):
    optimiser.zero_grad()
    (-mll(model(days), counts)).backward()
    optimiser.step()
print(f"lengthscale {kernel.base_kernel.lengthscale.item():.2f} days (made with 1)")

with torch.no_grad():
    posterior = model.eval()(days)
    mean, (low, high) = posterior.mean, posterior.confidence_region()
coverage = ((low < log_rate) & (log_rate < high)).double().mean()
error, spread = (mean - log_rate).std(), log_rate.std()
print(
    f"the log-rate varies by {spread:.2f} and is found to {error:.2f}; the band holds it {coverage:.0%} of the time"
)

shown = days < 14
figure, ax = plt.subplots(figsize=(9, 3.5), layout="constrained")
ax.plot(days[shown], counts[shown], ".", color="0.6", markersize=3, label="counts")
ax.fill_between(days[shown], low[shown].exp(), high[shown].exp(), alpha=0.3, label="±2σ")
ax.plot(days[shown], mean[shown].exp(), label="median rate")
ax.plot(days[shown], log_rate[shown].exp(), "--", label="truth")
ax.set(xlabel="day", ylabel="events an hour", title="The first two weeks")
figure.legend(loc="outside right center", frameon=False)
plt.show()

# %%
# With your own file
# ------------------
# Count the events in equal bins, and replace ``days`` and ``counts``::
#
#     import pandas as pd
#
#     stamps = pd.to_datetime(pd.read_csv("events.csv")["time"])
#     counts = torch.tensor(pd.Series(1, stamps).resample("h").sum().to_numpy(float))
#     days = torch.arange(len(counts)) / 24
#
# :doc:`/markov-gp` lists the likelihoods and kernels that the model takes.
