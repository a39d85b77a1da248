"""
How do I fit many clips at once, and on a GPU?
==============================================

Stack them along a leading axis with ``gplie.pad``. A model works on the device that its poses are on, so this file
uses a GPU if there is one, and otherwise the CPU.
"""

import matplotlib.pyplot as plt
import torch

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
device = "cuda" if torch.cuda.is_available() else "cpu"

# %%
# Clips of different lengths
# --------------------------
# Each of 16 clips has its own irregular times and its own level of noise. ``pad`` fills the short ones with missing
# poses.

group = gplie.SO3()
kernel = IntegratedKernel(ScaleKernel(MaternKernel(nu=1.5)))
true_noise = torch.logspace(-2.5, -1.3, 16)
clip_times = [(0.02 + 0.04 * torch.rand(length)).cumsum(0) for length in torch.randint(150, 300, (16,))]
clips = [
    gplie.distributions.LieProcess(group, kernel, own, noise=noise**2).sample()
    for own, noise in zip(clip_times, true_noise, strict=True)
]
times, poses = (each.to(device) for each in gplie.pad(clip_times, clips))
print("times", tuple(times.shape), " poses", tuple(poses.shape), " on", poses.device)

# %%
# One fit for each clip, or one for all
# -------------------------------------
# By default each clip gets its own hyperparameters. ``share=True`` learns one set, which suits clips from one sensor.
# These clips differ in noise, and a shared value is wrong for most of them.

separate = gplie.fit(times, poses, group, kernel=kernel, progress=False)
shared = gplie.fit(times, poses, group, kernel=kernel, share=True, progress=False)
each_noise, one_noise = (
    model.likelihood.noise.detach().mean(-1).sqrt().cpu() for model in (separate, shared)
)

figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
ax.axline((0, 0), slope=1, linestyle="--", color="0.5", label="truth")
ax.plot(true_noise, each_noise, "o", label="a fit for each clip")
ax.axhline(one_noise, color="C1", label="share=True")
ax.set(xlabel="a clip's noise (rad)", ylabel="fitted noise (rad)")
ax.legend(frameon=False)

# %%
# Queries
# -------
# One row of times serves every clip. Times of shape ``(16, M)`` would give each clip its own. Past the end of a clip,
# the answer is a forecast.

grid = torch.linspace(0, 12, 240, device=device)
posterior = separate.predict(grid)
print("mean", tuple(posterior.mean.shape), " covariance", tuple(posterior.covariance.shape))

figure, ax = plt.subplots(figsize=(8, 4), layout="constrained")
spread = posterior.stddev.norm(dim=-1).rad2deg().cpu()
image = ax.pcolormesh(grid.cpu(), range(len(clips)), spread, norm="log")
ax.plot([own[-1] for own in clip_times], range(len(clips)), "w|", markersize=11)
ax.set(xlabel="time (s)", ylabel="clip", title="White marks are the clips' last poses")
figure.colorbar(image, label="standard deviation (°)")
plt.show()

# %%
# What a GPU runs
# ---------------
# A CPU sweeps along time in compiled loops. Other devices use a parallel scan. The scan also runs on a CPU, so you
# can check it without a GPU.

means = {}
for schedule in ("scan", "sweep"):
    with gplie.settings.schedule(schedule):
        likelihood = gplie.likelihoods.WrappedGaussianLikelihood(group)
        model = gplie.models.LieGP(times.cpu(), poses.cpu(), likelihood, kernel)
        means[schedule] = model.predict(grid[:60].cpu()).mean
difference = group.difference(means["scan"], means["sweep"]).abs().max()
print(f"the schedules differ by at most {difference:.1e} rad")

# %%
# With your own files
# -------------------
# The clips must be on one group::
#
#     from pathlib import Path
#
#     tracks = [gplie.io.read_trajectory(path) for path in sorted(Path("clips").glob("*.txt"))]
#     clip_times = [track.times - track.times[0] for track in tracks]
#     clips, group = [track.poses for track in tracks], tracks[0].group
#
# :doc:`/batches` gives the rules for shapes.
