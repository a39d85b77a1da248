"""
Is a Lie prior better than a Euclidean one on my data?
======================================================

Ask ``gplie.compare``. It hides some poses, fits each prior to the rest, and scores the predictions. The Euclidean
priors are Gaussian processes on a rotation's coordinates, and get the same automatic fit as the Lie prior does.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.integrate import solve_ivp

import gplie
from gplie.plotting import plot_comparison

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

# %%
# A tumbling body
# ---------------
# The motion comes from Euler's equations for a free rigid body, so none of the priors is the true model.

group, times, inertia = gplie.SO3(), 0.05 * torch.arange(800), np.array([1.0, 1.15, 1.3])


def euler_equations(_, spin):
    return np.cross(inertia * spin, spin) / inertia


middles = ((times[1:] + times[:-1]) / 2).numpy()
spin = torch.tensor(solve_ivp(euler_equations, (0, 40), [1.5, 3.0, 1.5], t_eval=middles, rtol=1e-8).y.T)
truth = group.develop(spin * times.diff()[:, None])
poses = group.retract(truth, 0.02 * torch.randn(len(times), group.dim))

# %%
# A Euclidean prior has to follow the curves at the top. A Lie prior on the velocity follows those at the bottom,
# which change more slowly for a body as nearly round as this one.

figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(9, 4.5), layout="constrained")
top.plot(times, truth)
top.set(ylabel="quaternion", xlim=(0, 20))
bottom.plot(middles, spin)
bottom.set(xlabel="time (s)", ylabel="body velocity (rad/s)")

# %%
# The comparison
# --------------
# Leave ``priors`` out to get every row.

priors = ["automatic", "geodesic", "quaternion", "Euler angles"]
table = gplie.compare(times, poses, group, gap=0.5, horizon=1.0, priors=priors, progress=False)
errors = np.degrees(table[[f"{task}_rotation_error" for task in ("interpolation", "gap", "forecast")]])
print(errors.rename(columns=lambda name: name.split("_")[0] + " (°)").round(1))
plot_comparison(table)
plt.show()

# %%
# Between neighbouring poses, the Gaussian process on quaternions is about as accurate as the Lie prior
# (``automatic``): both are near the floor that the noise of the held-out poses sets. In forecasts the Lie prior has
# the lowest error. So short a recording holds few of them, and a filled mark is one that cannot be told from the best.
# This motion suits the Lie prior, and other motion can rank the priors otherwise: run the comparison on yours.
#
# With your own file
# ------------------
# Choose a gap and a horizon, in seconds, that matter to your use::
#
#     track = gplie.io.read_trajectory("groundtruth.txt")
#     table = gplie.compare(track.times, track.poses, track.group, gap=0.5, horizon=1.0)
#
# ``gplie compare groundtruth.txt`` does this from the terminal. :doc:`/compare` defines the rows and the scores.
