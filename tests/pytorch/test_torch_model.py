"""`TorchModel`, with `sample` and `sample_kernels`."""

import functools
import json
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from bodies import assert_mean_is
from cases import assert_agrees

import widelimit as wl
from widelimit._support import forks
from widelimit._torch.running import draws

torch = pytest.importorskip("torch")
nn = torch.nn

X = np.array([[1.0, 0.5, -1.0], [0.3, 2.0, 0.1], [-1.0, 1.0, 1.0]])
CALLS = {
    "outputs": wl.sample,
    "nngp": wl.sample_kernels,
    "ntk": functools.partial(wl.sample_kernels, kind="ntk"),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def shallow(width, *middle):
    return nn.Sequential(nn.Linear(3, width), *middle, nn.ReLU(), nn.Linear(width, 2))


def noisy(width):
    return shallow(width, nn.BatchNorm1d(width), nn.Dropout(0.2))


def twin(width):
    """PyTorch draws weights and biases uniformly, with variance 1 / (3 fan-in)."""
    biases = [1 / 9, 1 / (3 * width)]
    options = {"weights": "uniform", "parameterization": "standard"}
    return wl.MLP([width], outputs=2, weight_variance=1 / 3, bias_variance=biases, **options)


def global_state():
    return (
        torch.get_rng_state().tolist(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        pickle.dumps(np.random.get_state()),  # noqa: NPY002
        random.getstate(),
    )


def test_it_is_plain_data():
    model = wl.TorchModel(shallow, width=8)
    assert repr(model) == "TorchModel(shallow, width=8)"
    assert json.dumps(model.to_dict()) == '{"type": "TorchModel", "make": "shallow", "width": 8}'
    assert model == wl.TorchModel(shallow, width=8.0) != wl.TorchModel(shallow, width=9)
    assert repr(wl.TorchModel(nn.PReLU, width=3)) == "TorchModel(PReLU, width=3)"
    with pytest.raises(AttributeError):
        model.width = 9
    for make, width in ((shallow(4), 4), (None, 4), (shallow, 0)):
        with pytest.raises(wl.InputError):
            wl.TorchModel(make, width=width)


def test_one_hidden_layer_has_the_limits_kernels_on_average():
    model, limit = wl.TorchModel(shallow, width=8), wl.kernels(twin(8), X)
    outputs = wl.sample(model, X, 1500, rng=0)
    assert outputs.shape == (1500, 3, 2) and outputs.dtype == np.float64
    assert_mean_is(outputs @ outputs.mT / 2, limit.nngp)
    assert_mean_is(wl.sample_kernels(model, X, 300, kind="ntk", rng=0), limit.ntk)
    # The draws of one call share their pooled variances, so the error is judged between calls.
    means = [wl.sample_kernels(model, X, 50, rng=seed).mean(axis=0) for seed in range(30)]
    assert_mean_is(np.array(means), limit.nngp)


def test_the_covariance_comes_from_the_input_of_the_last_linear(rng):
    def make(width):
        last = nn.Linear(3, width)
        with torch.no_grad():
            last.weight.sign_().mul_(2), last.bias.sign_().mul_(3)
        return nn.Sequential(nn.Tanh(), last, nn.Flatten())

    x = rng.normal(size=(4, 5, 3))
    expected = 4 * np.einsum("ipc,jpc->ij", np.tanh(x), np.tanh(x)) / 5 + 9
    assert_agrees(wl.sample_kernels(wl.TorchModel(make, width=2), x, 3), [expected] * 3, 1e-14)


def tied(width):
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight = module[0].weight
    return module


@pytest.mark.parametrize("make", [lambda n: nn.Sequential(shallow(n), nn.ReLU(inplace=True)), tied])
def test_otherwise_it_is_the_product_of_the_outputs(make):
    model = wl.TorchModel(make, width=4)
    outputs = wl.sample(model, X, 5, rng=0)
    expected = outputs @ outputs.mT / outputs.shape[2]
    assert_agrees(wl.sample_kernels(model, X, 5, rng=0), expected, 1e-14)


def test_modules_keep_their_mode():
    model = wl.TorchModel(lambda n: nn.Sequential(shallow(n), nn.BatchNorm1d(2)), width=8)
    assert abs(wl.sample(model, X, 5, rng=0).mean(axis=1)).max() < 1e-12
    outputs = wl.sample(wl.TorchModel(noisy, width=64), X[[0, 0, 1]], 5, rng=0)
    assert (outputs[:, 0] != outputs[:, 1]).all()


@every_call
def test_inputs_of_any_type_and_rank(call):
    embedding = wl.TorchModel(lambda n: nn.Sequential(nn.Embedding(9, 3), shallow(n)), width=4)
    lazy = wl.TorchModel(lambda n: nn.Sequential(nn.ReLU(True), nn.LazyLinear(n)), width=4)
    for model, x in ((embedding, [1, 8]), (embedding, [[1, 2], [8, 0]]), (lazy, [[1, -2], [3, 4]])):
        found, floats = call(model, x, 3, rng=0), np.array(x, dtype=float)
        for same in (floats, torch.tensor(x), torch.tensor(x).float()):
            assert (call(model, same, 3, rng=0) == found).all()
        assert found.shape[:2] == (3, 2) and (floats == x).all()


@every_call
def test_one_seed_gives_one_result_and_leaves_no_trace(call, monkeypatch):
    def make(width):
        module = noisy(width)
        module[0].bias.data += np.random.normal() + random.random()  # noqa: NPY002
        return module

    model, before = wl.TorchModel(make, width=6), global_state()
    found = call(model, X, 8, rng=3, workers=1)
    monkeypatch.setattr(draws.tasks, "task_size", lambda *_: 1)
    with ThreadPoolExecutor(3) as pool, torch.no_grad():
        results = [call(model, X, 8, rng=3, executor=pool)]
        results += pool.map(lambda n: call(model, X, 8, rng=3, workers=n), [1, 2, 3])
    assert all((each == found).all() for each in results)
    assert len(np.unique(found, axis=0)) == 8 and (call(model, X, 8, rng=4) != found).any()
    assert global_state() == before
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads()


def test_processes_give_the_same_result():
    model = wl.TorchModel(functools.partial(nn.Linear, 3), width=5)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for call in CALLS.values():
            assert (call(model, X, 6, rng=0, executor=pool) == call(model, X, 6, rng=0)).all()


@pytest.fixture
def forking(monkeypatch):
    """Two forks take single draws in turn, however little work there is."""
    if sys.platform != "linux":
        pytest.skip("forks")
    monkeypatch.setattr(forks, "_WORTH_A_FORK", 1e-9)
    monkeypatch.setattr(draws.tasks, "task_size", lambda *_: 1)
    monkeypatch.setattr(forks, "_has_stalled", threading.Event())
    others = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= others


@every_call
def test_forks_draw_the_same_modules(call, forking):
    made_here = []
    model = wl.TorchModel(lambda width: made_here.append(1) or noisy(width), width=6)
    alone, count = call(model, X, 9, rng=0, workers=1), len(made_here)
    assert (call(model, X, 9, rng=0, workers=2) == alone).all()
    assert len(made_here) == 2 * count - 7


@pytest.mark.parametrize("fault", ["raises", "exits", "warns", "stalls"])
def test_the_caller_takes_over_from_a_fork_that(fault, forking, monkeypatch):
    caller, made_there = os.getpid(), []
    act = {
        "raises": lambda: 1 / 0,
        "exits": lambda: os._exit(1),
        "warns": lambda: warnings.warn("From a fork.", stacklevel=1),
        "stalls": lambda: time.sleep(1000),
    }[fault]

    def make(width):
        if os.getpid() != caller and len(made_there.append(1) or made_there) == 3:
            act()
        return shallow(width)

    monkeypatch.setattr(forks, "_PATIENCE", 0.3)
    model = wl.TorchModel(make, width=6)
    alone = wl.sample(model, X, 9, rng=0, workers=1)
    assert (wl.sample(model, X, 9, rng=0, workers=2) == alone).all()
    assert forks.affordable_forks(2, 1) == (0 if fault == "stalls" else 2)


def test_one_fork_is_not_worth_its_memory(forking, monkeypatch):
    peak = 1024 * (resource := pytest.importorskip("resource")).getrusage(resource.RUSAGE_SELF)[2]
    for room, expected in ((1.5, 0), (3.5, 3)):
        monkeypatch.setattr(forks, "available_memory", lambda room=room: int(room * peak))
        assert forks.affordable_forks(8, 1) == expected


def test_forks_neither_lose_nor_repeat_what_is_printed_or_warned(forking, capfd):
    def make(width):
        print(number := torch.rand(()).item(), flush=True)
        print(-number, file=sys.stderr)
        if number < 0.2:
            warnings.warn(str(number), stacklevel=1)
        return shallow(width)

    def seen(workers):
        with warnings.catch_warnings(record=True, action="always") as caught:
            wl.sample(wl.TorchModel(make, width=6), X, 30, rng=0, workers=workers)
        return capfd.readouterr(), [str(each.message) for each in caught]

    assert seen(2) == seen(1)


def test_forks_work_on_after_a_warning_that_the_caller_has_shown(forking):
    def make(width):
        made_here.append(warnings.warn("Every time.", stacklevel=1))
        return shallow(width)

    made_here = []
    with warnings.catch_warnings(record=True, action="default"):
        wl.sample(wl.TorchModel(make, width=6), X, 40, rng=0, workers=2)
    assert len(made_here) < 20


def test_forks_do_not_run_the_callers_signal_handlers(forking, tmp_path):
    def make(width):
        if os.getpid() != caller:
            signal.raise_signal(signal.SIGUSR1)
        return shallow(width)

    caller, saved = os.getpid(), tmp_path / "checkpoint"
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.touch())
    try:
        wl.sample(wl.TorchModel(make, width=6), X, 9, rng=0, workers=2)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not saved.exists()


def test_an_error_ends_the_forks_although_its_traceback_is_kept(forking):
    others = multiprocessing.active_children()
    model = wl.TorchModel(lambda width: nn.Linear(3, width + (random.random() < 0.01)), width=2)
    with pytest.raises(wl.InputError) as kept:
        wl.sample(model, X, 5000, rng=0, workers=2)
    assert set(multiprocessing.active_children()) <= set(others)
    assert kept.match("one architecture")


def test_forks_do_not_repeat_a_generator_that_make_keeps(forking, rng):
    def make(width):
        module = nn.Linear(3, width, bias=False)
        module.weight.data = torch.tensor(rng.normal(size=(width, 3)))
        return module

    drawn = wl.sample(wl.TorchModel(make, width=2), X, 9, rng=0, workers=2)
    assert len(np.unique(drawn, axis=0)) == 9


def seeds_itself(width):
    torch.manual_seed(0)
    return shallow(width)


def constant(width):
    module = nn.Linear(3, width, bias=False)
    nn.init.ones_(module.weight)
    return module


OWN = nn.Linear(3, 3)
REFUSED = {
    "same module": (lambda n: OWN, wl.InputError, "same module"),
    "shared layer": (lambda n: nn.Sequential(OWN, shallow(n)), wl.InputError, "same parameters"),
    "seeded": (seeds_itself, wl.InputError, "same weights"),
    "partly seeded": (lambda n: nn.Sequential(tied(n), seeds_itself(n)), wl.InputError, "seed"),
    "constant": (constant, wl.InputError, "same weights"),
    "no module": (lambda n: wl.MLP([n]), wl.InputError, "must return"),
    "error": (lambda n: 1 / 0, wl.InputError, r"<lambda>\(4\) failed with ZeroDivisionError"),
    "layout": (lambda n: nn.Linear(7, n), wl.InputError, "own layout"),
    "rows lost": (lambda n: shallow(n).append(nn.Flatten(0)), wl.InputError, "first axis"),
    "nan": (lambda n: shallow(n, nn.Threshold(9, np.nan)), wl.FloatRangeError, "NaN"),
    "huge": (lambda n: nn.Linear(10**7, 10**7), wl.ResourceError, "memory"),
}


@every_call
@pytest.mark.parametrize(("make", "error", "words"), REFUSED.values(), ids=REFUSED)
def test_refusals_leave_no_trace(call, make, error, words):
    before = global_state()
    with pytest.raises(error, match=words):
        call(wl.TorchModel(make, width=4), X, 3, rng=0)
    assert global_state() == before and OWN.weight.dtype == torch.float32


@every_call
def test_too_many_draws_are_refused(call, monkeypatch):
    model = wl.TorchModel(shallow, width=4)
    with pytest.raises(wl.ResourceError, match="memory"):
        call(model, X, 10**14)
    monkeypatch.setattr("widelimit._support.budget._MOST_HOURS", 0)
    with pytest.raises(wl.ResourceError, match="core-hours"):
        call(model, X, 10)


def test_whatever_needs_a_network_says_what_takes_a_model():
    model = wl.TorchModel(shallow, width=4)
    functions = wl.distance, wl.bound, wl.to_torch
    for call in (
        *functions,
        functools.partial(wl.required_width, tolerance=0.1),
        functools.partial(wl.sweep, widths=[4]),
        lambda *both: wl.empirical_distance(*both, draws=50),
        lambda net, x: wl.sup_norm_bound(net, [0], [1]),
    ):
        with pytest.raises(wl.NotCoveredError, match="sample and sample_kernels"):
            call(model, X)
