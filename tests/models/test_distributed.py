import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

EXAMPLE = Path(__file__).parents[2] / "examples/distributed.py"


def test_two_processes_get_the_gradients_of_one(tmp_path):
    torch.set_default_dtype(torch.float32)
    example = runpy.run_path(str(EXAMPLE))
    whole = example["Shard"](range(example["CLIPS"]))
    (whole() / whole.count).backward()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    options = ["--steps=1", f"--save-gradients={tmp_path / 'gradients.pt'}"]
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": interface}
    subprocess.run([*launcher, *loopback, EXAMPLE, *options], env=environment, check=True, timeout=300)
    assert_close(torch.load(tmp_path / "gradients.pt"), [parameter.grad for parameter in whole.parameters()])
