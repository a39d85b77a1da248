"""
How do I train a variational GPyTorch model on poses?
=====================================================

Give it ``WrappedGaussianLikelihood``. The model's outputs f are then a body velocity, and each pose is the one before
it times Exp(f · dt), with noise. The inputs need not be time: here a model learns how a cart answers its steering.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch
from gpytorch import variational

import gplie

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

# %%
# The cart slows down and slides outwards in a bend, and its wheels slip a little at each step.

group, step = gplie.SE2(), 0.1
slip = torch.tensor([0.01, 0.005, 0.01])


def response(steering):
    return torch.cat([2 - steering**2, -0.3 * steering**3, 1.5 * (2 * steering).tanh()], -1)


times = step * torch.arange(301)
steering = 0.6 * (0.7 * times[:-1, None]).sin() + 0.4 * (1.9 * times[:-1, None]).sin()
poses = group.develop(response(steering) * step + slip * torch.randn(len(steering), group.dim))

# %%
# The model
# ---------
# This is GPyTorch's usual model with several outputs, one for each tangent axis. It uses nothing from gplie.


class Model(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, outputs):
        axes = torch.Size([outputs])
        q = variational.NaturalVariationalDistribution(len(inducing), batch_shape=axes)
        strategy = variational.VariationalStrategy(self, inducing, q, learn_inducing_locations=False)
        super().__init__(variational.IndependentMultitaskVariationalStrategy(strategy, outputs))
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=axes)
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(), batch_shape=axes)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


# %%
# Training
# --------
# ``base=`` and ``dt=`` pass through GPyTorch's loss to the likelihood.

model = Model(torch.linspace(-1, 1, 10)[:, None], group.dim)
likelihood = gplie.likelihoods.WrappedGaussianLikelihood(group)
likelihood.noise = 0.03**2
elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(steering))
optimisers = [
    gpytorch.optim.NGD(model.variational_parameters(), num_data=len(steering), lr=0.2),
    torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()], lr=0.05, betas=(0.9, 0.9)),
]
for _ in range(150):
    elbo.zero_grad()
    (-elbo(model(steering), poses[1:], base=poses[:-1], dt=times.diff())).backward()
    for optimiser in optimisers:
        optimiser.step()
learned_slip = likelihood.noise.detach().sqrt()
print("slip: learned", learned_slip.numpy().round(4), " made with", slip.numpy())

model.eval().requires_grad_(False)
grid = torch.linspace(-1.5, 1.5, 100)[:, None]
velocity = model(grid)
low, high = velocity.confidence_region()
figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained")
for k, (ax, name) in enumerate(zip(axes, ["forwards (m/s)", "sideways (m/s)", "turn (rad/s)"], strict=True)):
    ax.plot(steering, group.difference(poses[:-1], poses[1:])[:, k] / step, ".", color="0.6", markersize=2.5)
    ax.fill_between(grid[:, 0], low[:, k], high[:, k], alpha=0.3, label="±2σ")
    ax.plot(grid, velocity.mean[:, k], label="mean")
    ax.plot(grid, response(grid)[:, k], "--", label="truth")
    ax.set(xlabel="steering", ylabel=name)
axes[0].legend(frameon=False)

# %%
# Where will a plan lead?
# -----------------------
# ``develop`` turns sampled velocities into paths. The cloud holds both the doubt about the response and the slip.

plan = 0.5 * torch.linspace(0, 6, 60)[:, None].cos()
increments = model(plan).sample(torch.Size([60])) * step
paths = group.develop(increments + learned_slip * torch.randn_like(increments))
expected = group.develop(response(plan) * step)

figure, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
ax.plot(paths[..., 0].T, paths[..., 1].T, color="C0", alpha=0.25, linewidth=0.8)
ax.plot(expected[:, 0], expected[:, 1], "--", color="C1", label="the true cart, with no slip")
ax.set(xlabel="x (m)", ylabel="y (m)", aspect="equal")
ax.legend(frameon=False)
plt.show()

# %%
# With your own file
# ------------------
# For a table with the columns ``t, x, y, yaw, steering``, with the steering scaled to about ±1::
#
#     import pandas as pd
#
#     track = gplie.io.read_trajectory("drive.csv")
#     times, poses, group = track.times, track.poses, track.group
#     steering = torch.tensor(pd.read_csv("drive.csv")[["steering"]].to_numpy())[:-1]
#
# This model takes each ``base`` as exact. If your poses carry a sensor's noise, the learned variance holds it twice:
# see :doc:`/variational`.
