import os
from pathlib import Path

import pytest
import torch

from gplie import settings


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def recordings():
    """The folder of real recordings. Tests that need it are skipped without one."""
    if not os.environ.get("GPLIE_DATA"):
        pytest.skip("GPLIE_DATA is not set")
    return Path(os.environ["GPLIE_DATA"])


@pytest.fixture(params=["sweep", "scan"])
def schedule(request):
    with settings.schedule(request.param):
        yield request.param
