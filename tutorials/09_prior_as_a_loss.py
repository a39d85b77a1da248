"""
How do I use the prior as a loss for a network?
===============================================

Add ``gplie.nn.PathPrior`` to the loss. It charges a sequence of outputs its negative log-density, and needs no labels.
Here a network that reads one frame at a time has few labelled frames, and learns from the others what to ignore.
"""

import matplotlib.pyplot as plt
import torch

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

# %%
# The data
# --------
# A frame has 32 features. They mix the body's rotation matrix with 12 sources of flicker that change at every frame.
# Six clips are for training, with a label on every 25th frame, and six more are for testing.

group, times = gplie.SO3(), 0.05 * torch.arange(100)
swing = ScaleKernel(MaternKernel(nu=2.5))
swing.base_kernel.lengthscale, swing.outputscale = 1.0, 0.1
truth = gplie.distributions.LieProcess(group, swing, times).sample((12,))
sources = torch.cat([group.to_matrix(truth).flatten(-2), 0.5 * torch.randn(12, len(times), 12)], -1)
features = sources @ torch.randn(21, 32) / 21**0.5
training, testing, labelled = slice(0, 6), slice(6, 12), slice(12, None, 25)

# %%
# The loss
# --------
# The kernel says how real bodies move, and ``noise`` is the variance of the jitter that goes unpunished. This kernel is
# a rough guess, and not the one that made the data. Freeze it: trained with the network, it would follow the outputs.

velocity = ScaleKernel(MaternKernel(nu=0.5))
velocity.base_kernel.lengthscale, velocity.outputscale = 0.5, 0.3
prior = gplie.nn.PathPrior(group, IntegratedKernel(velocity), noise=0.05**2).requires_grad_(False)
label_noise = 0.02


def train(weight):
    torch.manual_seed(1)
    network = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, group.dim))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(300):
        poses = group.exp(network(features[training]))
        # Both terms are in nats, so one is the natural weight.
        loss = (
            group.difference(poses[:, labelled], truth[training, labelled]) / label_noise
        ).square().sum() / 2
        if weight:
            loss = loss + weight * prior(times, poses).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return network.requires_grad_(False)


# %%
# The result
# ----------
# Both networks start from the same weights and see the same labels. Neither output is smoothed afterwards.

outputs = {
    name: group.exp(train(weight)(features[testing]))
    for name, weight in [("labels", 0), ("labels and prior", 1)]
}
errors = {}
figure, axes = plt.subplots(3, sharex=True, figsize=(9, 5), layout="constrained")
for (name, poses), colour in zip(outputs.items(), ["0.6", "C0"], strict=True):
    errors[name] = group.difference(poses, truth[testing]).square().sum(-1).mean().sqrt().rad2deg()
    print(f"{name}: {errors[name]:.1f}° rms on the test clips")
    for ax, angle in zip(axes, group.log(poses[0]).rad2deg().T, strict=True):
        ax.plot(times, angle, color=colour, label=name)
for ax, angle, name in zip(axes, group.log(truth[testing][0]).rad2deg().T, "xyz", strict=True):
    ax.plot(times, angle, "--", color="C1", label="truth")
    ax.set_ylabel(f"about {name} (°)")
axes[-1].set_xlabel("time (s)")
axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
plt.show()

# %%
# With your own file
# ------------------
# Fit the prior to a recording of real motion, in place of the guess::
#
#     track = gplie.io.read_trajectory("groundtruth.txt")
#     model = gplie.fit(track.times, track.poses, track.group)
#     prior = gplie.nn.PathPrior(model.prior_group, model.covar_module, noise=0.05**2).requires_grad_(False)
#
# ``prior(times, poses)`` takes any network's poses ``(..., N, width)``, and normalises their quaternions. See
# :doc:`/priors`.
