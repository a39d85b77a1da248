"""
How do I fuse a gyroscope with slow poses?
==========================================

Build a ``LieGP`` on the poses, and give it the gyroscope with ``add_sensor``. Each sensor keeps its own times. The
gyroscope supplies the motion between poses, and the poses pin down its bias.
"""

import matplotlib.pyplot as plt
import torch

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel
from gplie.likelihoods import GyroscopeLikelihood, WrappedGaussianLikelihood
from gplie.plotting import plot_series

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

# %%
# A hand shakes a camera for 20 seconds. A tracker gives its rotation twice a second, and a biased gyroscope its
# angular velocity 50 times a second.

group, true_bias = gplie.SO3(), torch.tensor([0.05, -0.03, 0.02])


def spin(t):
    phases = t[:, None] * torch.tensor([1.1, 1.7, 0.8])
    return 0.5 * phases.sin() + (5.3 * phases + 1).sin() * (0.4 * phases).cos()


fine = 0.002 * torch.arange(10_001)
truth = group.develop(spin(fine[:-1] + 0.001) * 0.002)
pose_times, gyroscope_times = fine[::250], 0.007 + 0.02 * torch.arange(1000)
poses = group.retract(truth[::250], 0.005 * torch.randn(len(pose_times), 3))
rates = spin(gyroscope_times) + true_bias + 0.03 * torch.randn(len(gyroscope_times), 3)

# %%
# Two sensors, one path
# ---------------------
# The kernel goes on the velocity, so that the path has one for the gyroscope to read. ``gplie.fitting.train`` learns
# the kernel, both sensors' noise and the bias together. It climbs from the values that it is given, so start the noise
# near what the sensors' data sheets say, and the lengthscale on the short side.

velocity = ScaleKernel(MaternKernel(nu=2.5))
velocity.base_kernel.lengthscale, velocity.outputscale = 0.1, rates.var()
tracker, gyroscope = WrappedGaussianLikelihood(group), GyroscopeLikelihood(group)
tracker.noise, gyroscope.noise = 0.01**2, 0.05**2
fused = gplie.models.LieGP(pose_times, poses, tracker, IntegratedKernel(velocity))
fused.add_sensor(gyroscope_times, rates, gyroscope)
gplie.fitting.train(fused)
print("bias: learned", gyroscope.bias.detach().numpy().round(3), " made with", true_bias.numpy())

# %%
# What each sensor gives alone
# ----------------------------
# The poses miss the shaking between them. The integrated gyroscope follows it, but drifts.

alone = gplie.fit(pose_times, poses, group, progress=False)
times, true_poses = fine[::10], truth[::10]
posterior = fused.predict(times)
estimates = {
    "poses": alone.predict(times).mean,
    "gyroscope": group.develop(rates * 0.02, start=poses[0]),
    "both": posterior.mean,
}
errors = {name: group.difference(path, true_poses).norm(dim=-1).rad2deg() for name, path in estimates.items()}

figure, ax = plt.subplots(figsize=(9, 3.5), layout="constrained")
for name, error in errors.items():
    ax.semilogy(times, error, linewidth=1, label=name)
    print(f"{name}: {error.square().mean().sqrt():.2f}° rms")
ax.set(xlabel="time (s)", ylabel="error (°)")
figure.legend(loc="outside right center", frameon=False)

# %%
# These are the first five seconds of the fused path. Only the dots were seen as poses.

early = times <= 5
observed, true_path = (pose_times[:11], poses[:11]), (times[early], true_poses[early])
axes = plot_series(
    group, times[early], posterior.mean[early], posterior.covariance[early], observed, truth=true_path
)
for ax in axes:
    ax.lines[-1].set(markersize=8, color="k", zorder=5)
plt.show()

# %%
# With your own files
# -------------------
# The rates must be in rad/s, about the axes of the tracked body, and stamped by the same clock as the poses::
#
#     import pandas as pd
#
#     track, imu = gplie.io.read_trajectory("poses.txt"), pd.read_csv("imu.csv")
#     pose_times, poses, group = track.times, track.poses, track.group
#     gyroscope_times, rates = imu["t"].to_numpy(), imu[["wx", "wy", "wz"]].to_numpy()
#
# :doc:`/sensors` lists the other sensors.
