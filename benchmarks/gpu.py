"""Loss and gradients on SO(3): the scan on a GPU, beside the sweep on two CPU cores.

python benchmarks/gpu.py
"""

import argparse

import torch
from peers import best_time
from scaling import training_step

import gplie


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="where the scan runs")
    parser.add_argument("--clips", type=int, nargs="+", default=[1, 64, 4096])
    parser.add_argument("--poses", type=int, default=1000)
    arguments = parser.parse_args()
    is_cuda = arguments.device.startswith("cuda")
    if is_cuda and not torch.cuda.is_available():
        parser.exit(1, "There is no CUDA device. --device cpu runs the scan on the CPU.\n")
    torch.set_num_threads(2)
    print(f"Scan on {torch.cuda.get_device_name(arguments.device) if is_cuda else arguments.device}")
    print("| clips × poses | sweep (s) | scan (s) | ratio |\n|---|---|---|---|")
    for clips in arguments.clips:
        sweep = best_time(training_step(arguments.poses, (clips,)), 3)
        # A step ends by reading its loss, which waits for the device.
        with gplie.settings.schedule("scan"):
            scan = best_time(training_step(arguments.poses, (clips,), arguments.device), 3)
        print(
            f"| {clips:,} × {arguments.poses:,} | {sweep:.3f} | {scan:.3f} | {sweep / scan:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
