"""
How do I decode head direction from spikes?
===========================================

Give a ``LieGP`` on the circle a ``PoissonLikelihood`` with the cells' tuning curves. The prior pools spikes over time,
and the evidence chooses for how long. No angle is observed.
"""

import math

import matplotlib.pyplot as plt
import torch
from scipy.ndimage import gaussian_filter1d

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
group, bin_width = gplie.Circle(), 0.04


def velocity_kernel(lengthscale, variance):
    velocity = ScaleKernel(MaternKernel(nu=0.5))
    velocity.base_kernel.lengthscale, velocity.outputscale = lengthscale, variance
    return IntegratedKernel(velocity)


# %%
# The cells
# ---------
# Each of 16 cells fires at up to 21 spikes a second near its preferred direction. The tuning function maps angles
# ``(..., 1)`` to rates ``(..., cells)``, and must be differentiable.

preferred = torch.linspace(-math.pi, math.pi, 17)[:-1] + math.pi / 16


def tuning(angles):
    return 1 + 20 * (4 * ((angles - preferred).cos() - 1)).exp()


times = bin_width * torch.arange(1500)
truth = gplie.distributions.LieProcess(group, velocity_kernel(0.5, 3.0), times).sample()
counts = torch.poisson(tuning(truth) * bin_width)

# %%
# A first guess
# -------------
# Counts are not poses, so the model needs a path to start from. The population vector serves: the mean of the preferred
# directions, weighted by the spikes in a window.


def population_vector(seconds):
    smoothed = torch.tensor(gaussian_filter1d(counts.numpy(), seconds / bin_width, axis=0))
    return torch.atan2(smoothed @ preferred.sin(), smoothed @ preferred.cos())[:, None]


# %%
# Decoding
# --------
# Training sees only the spikes. It starts from a prior that is too slow and too smooth, and ends near enough to
# the true one to decode well.

likelihood = gplie.likelihoods.PoissonLikelihood(group, tuning, bin_width)
guess = population_vector(0.2)
model = gplie.models.LieGP(times, counts, likelihood, velocity_kernel(2.0, 1.0), initial_path=guess)
posterior = gplie.fitting.train(model).predict(times)
velocity = model.covar_module.base_kernel
print(f"lengthscale {velocity.base_kernel.lengthscale.item():.2f} s (made with 0.5)")
print(f"variance of the velocity {velocity.outputscale.item():.1f} (made with 3)")

# %%
# Even with its window chosen by looking at the truth, the population vector is the less accurate. It also has no error
# bars.


def rms(estimate):
    return group.difference(estimate, truth).square().mean().sqrt().rad2deg().item()


vector_error = min(
    rms(population_vector(seconds)) for seconds in (0.04, 0.06, 0.08, 0.1, 0.12, 0.15, 0.2, 0.3)
)
coverage = (group.difference(posterior.mean, truth).abs() < 1.96 * posterior.stddev).double().mean()
print(f"best population vector: {vector_error:.1f}° rms")
print(f"LieGP: {rms(posterior.mean):.1f}° rms, and its 95% intervals hold {coverage:.0%} of the true angles")

figure, (top, bottom) = plt.subplots(
    2, sharex=True, figsize=(9, 5), height_ratios=(2, 1), layout="constrained"
)
bins, cells = counts.nonzero().T
top.plot(times[bins], preferred[cells].rad2deg(), "|", color="0.6", markersize=5, label="spikes")
top.plot(times, truth.rad2deg(), ".", color="C1", markersize=3, label="truth")
top.plot(times, posterior.mean.rad2deg(), ".", color="C0", markersize=3, label="decoded")
top.set(ylabel="direction (°)", yticks=range(-180, 181, 90), xlim=(0, 20))
band = 1.96 * posterior.stddev[:, 0].rad2deg()
bottom.fill_between(times, -band, band, alpha=0.3, label="95% interval")
bottom.plot(times, group.difference(posterior.mean, truth).rad2deg(), color="C1", linewidth=1)
bottom.set(xlabel="time (s)", ylabel="truth − decoded (°)")
figure.legend(loc="outside upper center", ncols=4, frameon=False, markerscale=2)
plt.show()

# %%
# With your own file
# ------------------
# Load counts ``(bins, cells)``, and write ``tuning`` from your cells' measured curves::
#
#     import numpy as np
#
#     spikes = np.load("spikes.npz")
#     times, counts, preferred = (torch.tensor(spikes[name]).double() for name in ("t", "counts", "preferred"))
#
# If ``tuning`` is a ``torch.nn.Module``, its parameters are learned with the kernel's. The intervals here are honest
# because the spikes follow the model. Real cells that are correlated, or tuned otherwise, can make them too narrow.
# :doc:`/sensors` has more.
