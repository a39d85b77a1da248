import pytest

from gplie.io import read_trajectory


@pytest.fixture
def read(tmp_path):
    """Saves text as a file, and reads it."""

    def read(text, name="poses.txt", **hints):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trajectory(tmp_path / name, **hints)

    return read
