"""
How do I fit lengthscales to pose data?
=======================================

Put the poses in a ``LieGP`` and maximise its evidence, with a GPyTorch training loop or with ``gplie.fit``. Here a
body's angular velocity changes at a different pace about each axis, and both ways recover the three lengthscales.
"""

import matplotlib.pyplot as plt
import torch

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel
from gplie.plotting import plot_series

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
group = gplie.SO3()


def velocity_kernel(lengthscales, variance):
    """A Matérn 3/2 velocity. The batch axis gives each tangent axis its own hyperparameters."""
    axes = torch.Size([len(lengthscales)])
    velocity = ScaleKernel(MaternKernel(nu=1.5, batch_shape=axes), batch_shape=axes)
    velocity.base_kernel.lengthscale, velocity.outputscale = lengthscales[:, None, None], variance
    return IntegratedKernel(velocity)


def lengthscales_of(model):
    return model.covar_module.base_kernel.base_kernel.lengthscale.detach().flatten()


# %%
# The data are 100 seconds of rotations at 20 Hz, with 0.01 rad of noise and a dropout of a second and a half.

true_lengthscales = torch.tensor([0.3, 0.8, 2.0])
times = 0.05 * torch.arange(2000)
truth = gplie.distributions.LieProcess(group, velocity_kernel(true_lengthscales, 0.25), times).sample()
poses = group.retract(truth, 0.01 * torch.randn(len(times), group.dim))
poses[100:130] = torch.nan

# %%
# With a training loop
# --------------------
# Lengthscales are in seconds, whatever the sampling rate. The loop learns them with the speeds and the noise.

likelihood = gplie.likelihoods.WrappedGaussianLikelihood(group)
likelihood.noise = 0.03**2
model = gplie.models.LieGP(times, poses, likelihood, velocity_kernel(torch.ones(group.dim), 1.0))
mll = gplie.mlls.LieMarginalLogLikelihood(likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.15)
history = []
for _ in range(120):
    history.append(lengthscales_of(model))
    optimiser.zero_grad()
    (-mll(model(times), poses)).backward()
    optimiser.step()

figure, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
lines = ax.plot(torch.stack(history), label=[f"axis {axis}" for axis in range(group.dim)])
ax.hlines(true_lengthscales, 0, len(history), [line.get_color() for line in lines], "dashed", label="truth")
ax.set(xlabel="step", ylabel="lengthscale (s)")
figure.legend(loc="outside right center", frameon=False)

# %%
# With one call
# -------------
# ``gplie.fit`` takes its starting values from the data and needs no learning rate. Without ``kernel=`` it chooses the
# kernel too. A slow axis is the least certain, since the recording holds the fewest of its swings.

fitted = gplie.fit(times, poses, group, kernel=velocity_kernel(torch.ones(group.dim), 1.0), progress=False)
print("loop:", lengthscales_of(model).numpy().round(2), " fit:", lengthscales_of(fitted).numpy().round(2))
print(fitted.summary())

# %%
# The fitted prior decides how the dropout is filled, and how wide the band is there.

shown = slice(60, 170)
posterior = fitted.predict(times[shown])
plot_series(group, times[shown], posterior.mean, posterior.covariance, (times[shown], poses[shown]))
plt.show()

# %%
# With your own file
# ------------------
# Replace the data by these lines, and drop the dashed lines of the truth::
#
#     track = gplie.io.read_trajectory("groundtruth.txt")
#     times, poses, group = track.times, track.poses, track.group
#
# :doc:`/files` lists the formats, and :doc:`/fitting` says how ``fit`` works.
