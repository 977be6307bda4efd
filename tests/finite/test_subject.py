"""What is asked of a network depends on what it is, and what is costly is computed once."""

import numpy as np
import pytest

import widelimit as wl
from widelimit._distance.bounds import spectra
from widelimit._distance.planning.posterior import posterior_width
from widelimit._finite import subject
from widelimit._finite.subject import subject_of
from widelimit._support.parallel import SERIAL
from widelimit._support.results import plain
from widelimit.layers import Concatenate, Dense, Flatten, Nonlinearity, Sequential

X, Y = np.sin(np.arange(1.0, 17) ** 2).reshape(4, 4), np.array([0.5, -1.0, 0.3])
RELU, SEEDED = Nonlinearity("relu"), {"effort": 0.003, "rng": 0}
CALLS = {
    "sample_kernels": lambda net, x: wl.sample_kernels(net, x, 2, kind="ntk", rng=0),
    "empirical_distance": lambda net, x: wl.empirical_distance(net, x, draws=20, rng=0),
    "distance": lambda net, x: wl.distance(net, x[:1]),
    "marginal_distance": lambda net, x: wl.marginal_distance(net, x, of="differences", **SEEDED),
    "required_width": lambda net, x: wl.required_width(net, x[:1], 0.05, of="outputs", **SEEDED),
    "sweep": lambda net, x: wl.sweep(net, x[:1], widths=[8], depths=[1], **SEEDED).points,
    "trained_distance": lambda net, x: wl.trained_distance(
        net, x[:3], Y, x[3:], steps=2, learning_rate=0.01, **SEEDED
    ),
}


def outcome(call, net, x):
    try:
        return plain(call(net, x))
    except wl.InputError as refusal:
        return type(refusal), str(refusal)


@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    "settings",
    [{"parameterization": "standard", "trainable": "weights"}, {"weights": "uniform"}],
    ids=["standard", "uniform"],
)
def test_equal_networks_get_equal_answers_and_refusals(call, settings):
    first, second, last = (Dense(width, weight_variance=2, **settings) for width in (8, 6, 1))
    spellings = [
        (wl.MLP([8, 6], weight_variance=[2, 2, 2], **settings), X),
        (Sequential(Flatten(), first, Sequential(RELU, second), RELU, last), X.reshape(4, 2, 2)),
    ]
    expected = outcome(call, wl.MLP([8, 6], weight_variance=2, **settings), X)
    assert [outcome(call, *each) for each in spellings] == [expected] * 2


def test_a_stack_with_two_parameterizations_keeps_both():
    net = Sequential(Dense(8, parameterization="standard"), RELU, Dense(1))
    tangents = wl.sample_kernels(net, X, 4000, kind="ntk", rng=0)
    errors = tangents.std(axis=0) / np.sqrt(len(tangents))
    assert (np.abs(tangents.mean(axis=0) - wl.ntk(net, X)) < 4.5 * errors).all()
    assert wl.distance(net, X[:1]) == wl.distance(wl.MLP([8]), X[:1])


def test_the_kernel_follows_a_change_of_rows_or_of_proportions():
    def joined(width):
        branches = Sequential(Dense(width), RELU), Sequential(Dense(4, weight_variance=9), RELU)
        return Sequential(Concatenate(*branches), Dense(1))

    whole, rows = subject_of(joined(4), X[[0, 1, 0, 2]], SERIAL), [3, 2, 0]
    assert whole.size > 0 and whole.spectrum.sum() == pytest.approx(1)
    assert whole.on_rows(rows).kernel_at([0, 1, 2]) == pytest.approx(
        wl.nngp(joined(4), X[[2, 0, 0]])
    )
    assert whole.resized(joined(8)).distinct_kernel == pytest.approx(wl.nngp(joined(8), X[:3]))


def test_a_report_computes_its_kernel_and_spectra_once_and_its_page_nothing(monkeypatch, tmp_path):
    calls = []
    for module, name in ((subject.networks, "kernel_matrices"), (spectra, "layer_spectra")):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=function: calls.append(f.__name__) or f(*a))
    found = wl.report(wl.MLP([16, 16]), X, **SEEDED)
    assert sorted(calls) == ["kernel_matrices", "layer_spectra"]
    for name in ("once", "draw"):
        monkeypatch.setattr(subject.NetworkSubject, name, pytest.fail)
    found.write_html(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count("data:image/png") == 8


def test_a_network_without_hidden_layers_keeps_its_activation_in_a_sweep():
    grid = {"widths": [16], "depths": [2], "rng": 0}
    flat, deep = (wl.sweep(wl.MLP(each, activation="tanh"), X[:1], **grid) for each in ([], [4, 4]))
    assert flat == deep and flat.settings["activation"] == "tanh"


def test_without_a_hidden_layer_any_width_serves_after_conditioning():
    fitted = wl.finite_posterior(wl.MLP([]), X[:3], Y, noise_variance=0.1)
    assert posterior_width(fitted, X[3:], 0.01, SERIAL).estimated == 1
