"""
How do I get from a Matérn kernel to AR coefficients, and to paths on SO(3)?
============================================================================

``to_arma`` and ``to_ar`` turn a kernel into a recursion on evenly spaced numbers.
``LieAutoregressive.from_kernel`` does the same for the displacements between rotations.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter

import gplie
from gplie.distributions import LieAutoregressive, LieProcess
from gplie.kernels import IntegratedKernel, MaternKernel
from gplie.plotting import plot_path

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
group, step = gplie.SO3(), 0.1
matern = MaternKernel(nu=1.5).requires_grad_(False)
matern.lengthscale = 1.0

# %%
# From the kernel to coefficients
# -------------------------------
# Samples of a Matérn 3/2 process are exactly ARMA(2, 1), and no pure autoregression is exact. The best AR(p) matches
# the first p lags. Keeping the ARMA's two AR coefficients and dropping its moving average gets the variance wrong.

exact = matern.to_arma(step)
print("ar", exact.ar.numpy().round(4), " ma", exact.ma.numpy().round(4), f" variance {exact.variance:.5f}")


def autocovariance(ar, ma, variance, lags=40):
    """Of a recursion, from its response to one impulse."""
    response = lfilter([1, *ma], [1, *-ar], np.eye(1, 1000)[0])
    return float(variance) * np.correlate(response, response, "full")[len(response) - 1 :][:lags]


lags = step * torch.arange(40)
wanted = matern(lags[:1], lags).to_dense()[0].numpy()
curves = {
    "ARMA(2, 1)": autocovariance(*exact),
    "its AR part alone": autocovariance(exact.ar, [], exact.variance),
    "best AR(2)": autocovariance(*matern.to_ar(step, 2)),
    "best AR(4)": autocovariance(*matern.to_ar(step, 4)),
}
figure, ax = plt.subplots(figsize=(7, 3.8), layout="constrained")
ax.plot(lags, wanted, "k.", zorder=3, label="the kernel")
for name, curve in curves.items():
    ax.plot(lags, curve, label=name)
    print(f"{name}: off by at most {np.abs(curve - wanted).max():.1e}")
ax.set(xlabel="lag (s)", ylabel="autocovariance")
ax.legend(frameon=False)

# %%
# From coefficients to rotations
# ------------------------------
# On a group the recursion runs on the displacements dₜ = gₜ₋₁⁻¹ gₜ:
#
# .. math:: d_t = \mathrm{Exp}(a_1 \mathrm{Log}\, d_{t-1}) \cdots \mathrm{Exp}(a_p \mathrm{Log}\, d_{t-p})\, e_t
#
# So its coefficients are those of a kernel's *increments*, which ``from_kernel`` works out. With the Matérn kernel on
# the velocity, order 0 is a random walk with steps of the right size, and higher orders remember their direction.

kernel, length = IntegratedKernel(matern), 100
figure, axes = plt.subplots(1, 3, figsize=(10, 3.8), subplot_kw={"projection": "3d"}, layout="constrained")
for ax, order in zip(axes, (0, 1, 4), strict=True):
    path = LieAutoregressive.from_kernel(group, kernel, step, order, length).sample()
    plot_path(group, path, frames=0, ax=ax).set_title(f"AR({order})")
figure.supxlabel("The tip of the body's z axis over ten seconds")
plt.show()

# %%
# How high an order?
# ------------------
# Score paths from the continuous-time process under each autoregression. The shortfall in log-density estimates the
# Kullback-Leibler divergence. On a vector space it falls towards zero with the order. On SO(3) it levels off, because
# rotations do not commute, and a shorter step lowers that floor.


def shortfall(space, step, order):
    """In nats a step."""
    process = LieProcess(space, kernel, step * torch.arange(length))
    paths = process.sample((100,))
    prior = LieAutoregressive.from_kernel(space, kernel, step, order, length)
    return (process.log_prob(paths) - prior.log_prob(paths)).mean().item() / (length - 1)


cases = [(gplie.Euclidean(3), step), (group, step), (group, step / 10)]
shortfalls = pd.DataFrame(
    {
        f"{space}, {dt:g} s": {f"AR({p})": shortfall(space, dt, p) for p in (0, 1, 2, 4, 8)}
        for space, dt in cases
    }
)
print(shortfalls.round(3))

# %%
# With your own file
# ------------------
# For evenly spaced poses, take the kernel from a fit, or learn the coefficients directly::
#
#     track = gplie.io.read_trajectory("groundtruth.txt")
#     model, step = gplie.fit(track.times, track.poses, track.group), track.times.diff().median().item()
#     derived = LieAutoregressive.from_kernel(model.prior_group, model.covar_module, step, order=4, length=100)
#     learned = LieAutoregressive.fit(track.group, track.poses, order=4)
#
# The first describes the motion, and the second the motion with the sensor's noise in it. :doc:`/kernels` and
# :doc:`/priors` have the details.
