"""Idle threads take parts of a long task."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import widelimit as wl
from widelimit._support.parallel import Runner, checkpoint, in_parts

PATIENCE = 30  # Seconds. Only a failing test waits so long.


@pytest.mark.parametrize("tasks", [[4], [0, 4], [4, 0, 0]])
def test_an_idle_thread_takes_parts_and_no_more_threads_start(tasks):
    meeting, threads = threading.Barrier(2, timeout=PATIENCE), set()

    def part(number):
        threads.add(threading.get_ident())
        if number in (0, 3):  # The task's own thread cannot pass both.
            meeting.wait()
        return number**2

    found = list(Runner(2).map(lambda count: in_parts(part, range(count)), tasks, ""))
    assert found == [[0, 1, 4, 9][:count] for count in tasks]
    assert len(threads) == 2


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_each_part_runs_once_when_all_threads_are_busy_and_parts_have_parts(workers):
    seen = []

    def task(a):
        return in_parts(lambda b: in_parts(lambda c: seen.append((a, b, c)) or c, "xy"), range(3))

    assert list(Runner(workers).map(task, range(20), "")) == [[["x", "y"]] * 3] * 20
    assert len(seen) == len(set(seen)) == 120


def test_a_helper_has_the_error_state_of_its_task_and_passes_on_its_error():
    meeting = threading.Barrier(2, timeout=PATIENCE)

    def part(number):
        meeting.wait()
        return np.float64(1) / number

    def task(numbers):
        with np.errstate(divide="raise"):
            return in_parts(part, numbers)

    with pytest.raises(FloatingPointError):
        list(Runner(2).map(task, [(1, 0)], ""))


def test_an_interrupted_task_stops_its_helper():
    started, finished = threading.Event(), threading.Event()

    def part(is_helper):
        if not is_helper:
            started.wait(PATIENCE)
            raise KeyboardInterrupt
        started.set()
        for _ in range(100 * PATIENCE):
            checkpoint()
            finished.wait(0.01)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        list(Runner(2).map(lambda parts: in_parts(part, parts), [(False, True)], ""))
    assert started.is_set()
    assert not finished.is_set()


def test_a_thread_that_outlives_the_main_one_runs_all_parts_itself():
    program = """
import threading
from widelimit._support.parallel import Runner, in_parts
def work():
    print(*Runner(2).map(lambda parts: in_parts(abs, parts), [(-1, -2)], ""))
work()
threading.Thread(target=lambda: threading.main_thread().join() or work()).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"[1, 2]\n" * 2


def test_a_first_layer_is_shared_out_and_keeps_its_bits(rng):
    threads = set()

    def noting(z):
        threads.add(threading.get_ident())
        return np.maximum(z, 0)

    f = wl.custom_activation(noting, lambda z: 1.0 * (z > 0), kinks=[0])
    net, x = wl.MLP([8], activation=f, weights="uniform"), rng.normal(size=(9, 3))
    alone = wl.kernels(net, x, workers=1)
    assert len(threads) == 1
    helped = wl.kernels(net, x, workers=3)
    assert len(threads) > 1
    np.testing.assert_array_equal([alone.nngp, alone.ntk], [helped.nngp, helped.ntk])
