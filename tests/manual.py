"""Runs the manual's code as a reader would: in a process of its own, away from the checkout."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import matplotlib

ROOT = Path(__file__).parents[1]

# The slow imports are made once. gplie is not among them, so a page must import what it uses.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["gpytorch", "matplotlib.pyplot", "numba", "pandas", "scipy.stats"])


def run_apart(folder, function, *arguments):
    """A new process keeps a page from leaning on the tests' float64 default, or changing another's settings."""
    with ProcessPoolExecutor(1, _PROCESSES, _start_in, (folder,)) as process:
        return process.submit(function, *arguments).result()


def _start_in(folder):
    matplotlib.use("Agg")
    os.chdir(folder)
