"""Learns one prior from clips that are spread over several processes or machines.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Each process holds only its own clips. The hyperparameters are the only thing that they share.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel

GROUP, CLIPS = gplie.SO3(), 25


def load_clip(index):
    """Stands for reading a file: a swaying body seen with 20 mrad of noise."""
    options = {"generator": torch.Generator().manual_seed(index), "dtype": torch.float64}
    times = torch.arange(60 + 7 * index, dtype=torch.float64) / 30
    truth = GROUP.exp((times[:, None] * (1 + torch.rand(3, **options))).sin())
    return times, GROUP.retract(truth, 0.02 * torch.randn(len(times), 3, **options))


class Shard(torch.nn.Module):
    """The negative log-evidence of some clips. DistributedDataParallel needs the loss to come from `forward`."""

    def __init__(self, indices):
        super().__init__()
        times, poses = gplie.pad(*zip(*map(load_clip, indices), strict=True))
        kernel = IntegratedKernel(ScaleKernel(MaternKernel(nu=1.5)))
        self.model = gplie.models.LieGP(
            times, poses, gplie.likelihoods.WrappedGaussianLikelihood(GROUP), kernel
        )
        self.count = (~poses.isnan().any(-1)).sum()

    def forward(self):
        return -self.model.log_evidence()[0].sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-gradients", help="a file for the last step's gradients")
    arguments = parser.parse_args()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    shard = Shard(range(rank, CLIPS, size)).to(device)
    count = shard.count.to(device)
    dist.all_reduce(count)
    parallel = DistributedDataParallel(shard, broadcast_buffers=False)
    optimiser = torch.optim.Adam(parallel.parameters(), lr=0.2)
    for _ in range(arguments.steps):
        optimiser.zero_grad()
        # Gradients are averaged over processes. This scale weighs every pose alike, however uneven the shards.
        (parallel() * size / count).backward()
        optimiser.step()
    if rank == 0:
        print("noise (rad):", shard.model.likelihood.noise.detach().sqrt().tolist())
        if arguments.save_gradients:
            torch.save([parameter.grad.cpu() for parameter in shard.parameters()], arguments.save_gradients)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
