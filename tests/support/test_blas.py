import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import widelimit as wl
from widelimit._support import blas
from widelimit._support.blas import one_blas_thread
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import Runner


def counts():
    found = threadpoolctl.threadpool_info()
    return {each["num_threads"] for each in found if each["user_api"] == "blas"}


@pytest.fixture
def other():
    """Calls a function in one other thread, which stays alive."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture
def two_threads():
    """BLAS on two threads, with no thread owning the setting in threadpoolctl."""
    libraries = blas._libraries()
    before = [library.get() for library in libraries]
    for library in libraries:
        library.set(2)
    assert counts() == {2}
    yield
    for library, count in zip(libraries, before, strict=True):
        library.set(count)


@pytest.fixture(params=["process", "thread"])
def count(request, monkeypatch):
    """Reads the count of a mock BLAS, which keeps it for the process or for each thread."""
    state = threading.local() if request.param == "thread" else type("Shared", (), {})
    library = blas._Library(lambda: getattr(state, "n", 4), lambda n: setattr(state, "n", n))
    monkeypatch.setattr(blas, "_libraries", lambda: [library])
    return library.get


def test_overlapping_calls_are_both_limited_and_the_count_returns(count, other):
    with contextlib.ExitStack() as second:
        with one_blas_thread(), one_blas_thread():
            other(second.enter_context, one_blas_thread())
            assert (count(), other(count)) == (1, 1)
        assert other(count) == 1
        other(second.close)
    assert (count(), other(count)) == (4, 4)


def test_every_thread_that_computes_is_limited(count):
    assert interruptibly(count) == 1
    assert set(Runner(2).map(lambda _: count(), range(8), "")) == {1}
    assert count() == 4


def test_the_real_count_returns_when_the_first_caller_leaves_first(two_threads, other):
    with contextlib.ExitStack() as second:
        with one_blas_thread():
            other(second.enter_context, one_blas_thread())
        assert other(counts) == {1}
        other(second.close)
    assert counts() == other(counts) == {2}


def test_a_users_limit_in_another_thread_still_works(two_threads, other):
    def limited():
        with threadpoolctl.threadpool_limits(1):
            return counts()

    with one_blas_thread():
        pass
    assert other(limited) == {1}


def test_a_users_limit_that_ends_during_a_call_is_not_brought_back(two_threads, other):
    with contextlib.ExitStack() as call:
        with threadpoolctl.threadpool_limits(1):
            other(call.enter_context, one_blas_thread())
        other(call.close)
    assert counts() == {2}


def test_one_seed_gives_the_same_bits_from_any_thread(two_threads, other, rng):
    x = rng.standard_normal((300, 400))

    def draw():
        return wl.sample(wl.MLP([400]), x, 2, rng=0)

    with threadpoolctl.threadpool_limits(2):
        assert other(interruptibly, counts) == {1}
        np.testing.assert_array_equal(other(draw), draw())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_free_of_other_threads_limits(count, other):
    with contextlib.ExitStack() as call:
        other(call.enter_context, one_blas_thread())
        if not (child := os.fork()):
            try:
                os._exit([count(), interruptibly(count), count()] != [4, 1, 4])
            finally:
                os._exit(2)
        other(call.close)
    assert os.waitpid(child, 0)[1] == 0
