"""Has the given `gplie` program smooth a noisy, steady turn, and checks that it came closer to the truth."""

import subprocess
import sys

import numpy as np
from scipy.spatial.transform import Rotation

times = np.arange(200) / 20
truth = Rotation.from_rotvec(times[:, None] * [0.1, 0.2, 0.5])
noisy = truth * Rotation.from_rotvec(np.random.default_rng(0).normal(0, 0.02, (len(times), 3)))
np.savetxt("turn.csv", np.c_[times, noisy.as_quat()], delimiter=",", header="t,qx,qy,qz,qw", comments="")

subprocess.run([sys.argv[1], "smooth", "turn.csv", "-o", "smooth.csv"], check=True)

smooth = Rotation.from_quat(np.loadtxt("smooth.csv", delimiter=",", skiprows=1)[:, 1:])
before, after = ((truth.inv() * rotations).magnitude().mean() for rotations in (noisy, smooth))
print(f"The mean error went from {before:.4f} to {after:.4f} rad.")
assert after < before / 3
