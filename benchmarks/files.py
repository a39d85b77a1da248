"""Reading a TUM file against evo, writing it, and the whole of `gplie smooth`.

python benchmarks/files.py --rows 1000000
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from evo.tools.file_interface import read_tum_trajectory_file
from scipy.spatial.transform import Rotation

import gplie

NOISE = 0.01


def write_recording(path, rows):
    """A body that sways, seen at 200 Hz with noise, printed with six decimals as loggers do."""
    rng, times = np.random.default_rng(0), np.arange(rows) / 200
    motion = np.sin(times[:, None] * rng.uniform(0.3, 2, 6)) + rng.normal(0, NOISE, (rows, 6))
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


def smooth(source, target):
    subprocess.run(
        [sys.executable, "-m", "gplie", "smooth", source, "-o", target], check=True, stdout=subprocess.DEVNULL
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="of reading and writing; smoothing runs once")
    parser.add_argument(
        "--smooth", action=argparse.BooleanOptionalAction, default=True, help="run the command"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.txt"), Path(folder, "out.txt")
        write_recording(source, options.rows)
        evo, theirs = best_of(options.repeats, lambda: read_tum_trajectory_file(source))
        reading, track = best_of(options.repeats, lambda: gplie.io.read_trajectory(source))
        assert torch.equal(track.times, torch.from_numpy(theirs.timestamps))
        np.testing.assert_allclose(track.poses[:, :3], theirs.positions_xyz, rtol=1e-14)
        del theirs
        writing, _ = best_of(options.repeats, lambda: gplie.io.write_trajectory(target, track))
        steps = {"read, evo": evo, "read, gplie": reading, "write, gplie": writing}
        if options.smooth:
            # A short run first, so that compiling is not timed.
            write_recording(short := Path(folder, "short.txt"), 2000)
            smooth(short, target)
            steps["`gplie smooth`"], _ = best_of(1, lambda: smooth(source, target))
            moved = (gplie.io.read_trajectory(target).poses - track.poses)[:, :3].std()
    print(f"{options.rows:,} rows of TUM\n\n| step | seconds |\n|---|---|")
    for name, seconds in steps.items():
        print(f"| {name} | {seconds:.3g} |")
    print(f"\nReading is {evo / reading:.1f}x as fast as evo.")
    if options.smooth:
        # Linux counts in kilobytes, and macOS in bytes.
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (
            1e9 if sys.platform == "darwin" else 1e6
        )
        print(
            f"The command's peak memory is {peak:.2g} GB. It moved positions by {moved:.2g}, of a noise of {NOISE}."
        )


if __name__ == "__main__":
    main()
