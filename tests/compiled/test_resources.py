"""Compiled code on disk, threads across a fork, and the memory of a dropped model."""

import gc
import multiprocessing
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gplie
from gplie.compiled import launch

from ..paths import lie_gp


@pytest.fixture
def restart(monkeypatch):
    """Forgets the programs in memory, as a new process would. Gives a list of those traced since."""
    traced, trace = [], launch._trace
    monkeypatch.setattr(launch, "_trace", lambda *arguments: traced.append(arguments) or trace(*arguments))

    def forget():
        monkeypatch.setattr(launch, "_programs", {})
        traced.clear()
        return traced

    return forget


def test_a_second_run_traces_nothing(restart):
    times, poses = torch.arange(9.0), gplie.SO3().exp(0.1 * torch.randn(9, 3))
    restart()
    first = lie_gp(gplie.SO3(), times, poses).predict([2.5, 12.0]).covariance
    traced = restart()
    assert_close(lie_gp(gplie.SO3(), times, poses).predict([2.5, 12.0]).covariance, first)
    assert not traced


def test_compiled_code_keeps_no_tensor_alive(restart):
    restart()
    memory = np.ones((5, 3))
    alive = weakref.ref(memory)
    gplie.SO3().exp(torch.from_numpy(memory))
    del memory
    gc.collect()
    assert alive() is None


def test_a_users_group_that_changed_is_compiled_again(restart):
    for factor in (2.0, 3.0):

        @dataclass(frozen=True)
        class Stretched(gplie.Euclidean):
            def exp_formula(self, v, factor=factor):
                return [factor * entry for entry in v]

        restart()
        assert Stretched(1).exp(torch.ones(1)) == factor


def check_turns():
    assert gplie.Circle().exp(torch.full((20_000, 1), 0.5)).numpy().min() == 0.5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_threads_of_its_own(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    check_turns()
    child = multiprocessing.get_context("fork").Process(target=check_turns, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_dropped_model_is_freed_at_once():
    model = lie_gp(gplie.SO3(), torch.arange(9.0), gplie.SO3().identity(9))
    solution = weakref.ref(model.predict(2.5)._solution)
    gc.disable()
    try:
        assert solution() is not None
        del model
        assert solution() is None
    finally:
        gc.enable()


def test_a_stream_opens_from_the_solution_at_hand(monkeypatch):
    group, times = gplie.SO3(), 0.1 * torch.arange(81.0)
    poses = group.exp(times[:, None].sin() + 0.01 * torch.randn(81, 3))
    expected = lie_gp(group, times, poses).predict(times[-1:]).mean
    model = lie_gp(group, times[:-1], poses[:-1])
    model.predict([1.0])
    monkeypatch.setattr("gplie.models.record.solve", None)
    model.update(times[-1], poses[-1])
    assert_close(model.predict(times[-1:]).mean, expected, rtol=0, atol=1e-6)
