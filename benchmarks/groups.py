"""Exp and Log with gradients, beside RoMa and PyPose: python benchmarks/groups.py

Each call takes plain tensors to plain tensors and back-propagates their sum. RoMa has no Exp on SE(3).
"""

import argparse
from functools import partial

import pypose
import roma
import torch
from peers import best_time

import gplie

SO3, SE3 = gplie.SO3(), gplie.SE3()
#: For each map: ours, and the peers'.
MAPS = {
    "SO(3) Exp": (SO3.exp, roma.rotvec_to_unitquat, lambda v: pypose.so3(v).Exp().tensor()),
    "SO(3) Log": (SO3.log, roma.unitquat_to_rotvec, lambda g: pypose.SO3(g).Log().tensor()),
    "SE(3) Exp": (SE3.exp, None, lambda v: pypose.se3(v).Exp().tensor()),
    "SE(3) Log": (SE3.log, None, lambda g: pypose.SE3(g).Log().tensor()),
}


def with_gradient(function, argument):
    function(argument.detach().requires_grad_()).sum().backward()


def row(name, dtype, count):
    ours, *peers = MAPS[name]
    tangent = 2 * torch.rand(count, ours.__self__.dim, dtype=dtype) - 1
    argument = tangent if name.endswith("Exp") else ours.__self__.exp(tangent)
    for peer in filter(None, peers):
        torch.testing.assert_close(ours(argument), peer(argument), atol=1e-3, rtol=0)
    repeats = 5 if count > 10_000 else 100
    seconds = [f and best_time(partial(with_gradient, f, argument), repeats) for f in (ours, *peers)]
    cells = [f"{1e3 * own:.3g}" if own else "" for own in seconds]
    ratio = min(filter(None, seconds[1:])) / seconds[0]
    return f"| {name} | {str(dtype).removeprefix('torch.')} | {count:,} | {' | '.join(cells)} | {ratio:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, nargs="+", default=[1, 100, 10_000, 1_000_000])
    counts = parser.parse_args().elements
    print(
        "| map | dtype | elements | gplie (ms) | RoMa | PyPose | ratio to the faster |\n" + "|---" * 7 + "|"
    )
    for name in MAPS:
        for dtype in (torch.float32, torch.float64):
            print("\n".join(row(name, dtype, count) for count in counts), flush=True)


if __name__ == "__main__":
    main()
