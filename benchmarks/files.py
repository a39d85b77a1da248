"""Reading a TUM file against evo, and reading and writing against smoothing.

python benchmarks/files.py --rows 1000000
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from evo.tools.file_interface import read_tum_trajectory_file
from scipy.spatial.transform import Rotation

import gplie


def write_recording(path, rows):
    """A body that sways, seen at 200 Hz with noise, printed with six decimals as loggers do."""
    rng, times = np.random.default_rng(0), np.arange(rows) / 200
    motion = np.sin(times[:, None] * rng.uniform(0.3, 2, 6)) + rng.normal(0, 0.01, (rows, 6))
    table = np.c_[1.7e9 + times, motion[:, :3], Rotation.from_rotvec(motion[:, 3:]).as_quat()]
    np.savetxt(path, table, "%.6f", header="timestamp tx ty tz qx qy qz qw")


def best_of(repeats, work):
    """The shortest time in seconds, and the result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def smooth(track):
    """What `gplie smooth` does between reading and writing."""
    return gplie.fit(track.times, track.poses, track.group, progress=False).predict(track.times).mean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="of reading and writing; smoothing runs once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.txt"), Path(folder, "out.txt")
        write_recording(source, options.rows)
        evo, theirs = best_of(options.repeats, lambda: read_tum_trajectory_file(source))
        reading, track = best_of(options.repeats, lambda: gplie.io.read_trajectory(source))
        assert torch.equal(track.times, torch.from_numpy(theirs.timestamps))
        np.testing.assert_allclose(track.poses[:, :3], theirs.positions_xyz, rtol=1e-14)
        del theirs
        # A short run first, so that compiling is not timed.
        smooth(replace(track, times=track.times[:2000], poses=track.poses[:2000]))
        smoothing, mean = best_of(1, lambda: smooth(track))
        writing, _ = best_of(
            options.repeats, lambda: gplie.io.write_trajectory(target, replace(track, poses=mean))
        )
    print(f"{options.rows:,} rows of TUM\n\n| step | seconds |\n|---|---|")
    steps = {"read, evo": evo, "read, gplie": reading, "write, gplie": writing, "fit and smooth": smoothing}
    for name, seconds in steps.items():
        print(f"| {name} | {seconds:.3g} |")
    print(f"\nReading is {evo / reading:.1f}x as fast as evo.")
    print(f"Reading and writing take {(reading + writing) / smoothing:.0%} of the time of smoothing.")


if __name__ == "__main__":
    main()
