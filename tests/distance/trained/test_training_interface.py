"""What `trained_distance` refuses, warns of and returns, its range of widths, and its plot."""

import json
import math
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import safe_learning_rate
from matplotlib.figure import Figure

import widelimit as wl
from widelimit.layers import Dense, Nonlinearity, Sequential
from widelimit.plots import training_curves

X = np.array([[1.0, 1.0, 1.0], [1.0, -1.0, 0.5], [-0.5, 2.0, 0.0], [0.0, 1.0, -1.0]])
Y, TESTS = np.array([1.5, -1.0, 0.5, 2.0]), np.array([[2.0, 0.5, -1.0], [-1.0, -1.0, 1.5]])
NET = wl.MLP([16, 16], weight_variance=2.0, bias_variance=0.1)


def train(net=NET, x=X, y=Y, x_test=TESTS, **options):
    defaults = {"steps": 5, "learning_rate": 0.05, "effort": 0.01, "rng": 0, "workers": 1}
    return wl.trained_distance(net, x, y, x_test, **defaults | options)


def test_one_seed_gives_one_result_that_pickles_and_is_strict_json():
    options = {"effort": 0.08, "tolerance": 0.2}
    found = train(**options)
    expected = json.dumps(found.to_dict(), allow_nan=False)
    with ThreadPoolExecutor(2) as pool:
        others = [train(workers=3, progress=True, **options), train(executor=pool, **options)]
    for other in (*others, pickle.loads(pickle.dumps(found))):
        assert json.dumps(other.to_dict()) == expected
    assert train(rng=1, effort=0.08).relative != train(effort=0.08).relative == found.relative
    assert re.fullmatch(r"TrainedDistance\(relative=0\.\d+ ± .*WidthRange\(lower=.*", repr(found))


def test_an_mlp_needs_no_pytorch():
    code = (
        "import sys; sys.modules['torch'] = None; import widelimit as wl; wl.trained_distance("
        "wl.MLP([4]), [[1]], [1], [[2]], steps=1, learning_rate=0.1, effort=0.001, rng=0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_diverging_rate_is_refused_with_the_largest_that_will_do():
    net = wl.MLP([256], activation="erf", outputs=2)
    options = {"net": net, "y": np.c_[Y, Y], "steps": 20}
    with pytest.raises(wl.InputError, match="diverges at learning_rate=99") as refusal:
        train(learning_rate=99, **options)
    largest, advised = map(float, re.findall(r"(?:is|try) ([\d.]+\d)", str(refusal.value)))
    threshold = 2 * 8 / np.linalg.eigvalsh(wl.ntk(net, X))[-1]
    assert 0.99 * threshold < largest < threshold
    assert advised == safe_learning_rate(net, X) and 0.9 < advised / (threshold / 4) <= 1
    edge = train(learning_rate=largest, **options)
    assert (np.diff(edge.limit_loss) < 0).all() and "taken as fitted" in edge.method
    assert (np.diff(train(learning_rate=advised, **options).loss_curves) < 0).all()
    with pytest.raises(wl.InputError, match="diverges"):
        train(learning_rate=1.011 * largest, **options)


@pytest.mark.filterwarnings("ignore:.*slow networks")
@pytest.mark.parametrize("activation", ["identity", wl.custom_activation(lambda z: z)])
def test_networks_that_diverge_are_counted_and_warned_of(activation):
    net = wl.MLP([4, 4], activation=activation)
    rate = 3.6 * safe_learning_rate(net, X)
    with pytest.warns(wl.AccuracyWarning, match=r"\d+ of 96 networks diverged"):
        found = train(net, learning_rate=rate, steps=30, tolerance=10)
    assert f"leaves out {found.diverged} network" in found.method and "diverged=" in repr(found)
    assert found.width.lower > 4 and "diverged at 4" in found.width.method
    assert found.loss[-1] < found.loss[0]
    json.dumps(found.to_dict(), allow_nan=False)
    assert not train(net, learning_rate=rate / 10, steps=30).diverged


def test_it_is_an_error_if_nearly_all_diverge():
    with pytest.raises(wl.ConvergenceError, match="96 of 96 networks diverged"):
        train(wl.MLP([4, 4], activation="identity"), y=1e4 * Y, steps=20)


def test_a_fitted_row_has_no_deviation_to_divide_by():
    with pytest.warns(wl.AccuracyWarning, match="At 1 test row training leaves no variance"):
        found = train(
            wl.MLP([32], activation="erf"), X[:1], Y[:1], X[:2], steps=80, learning_rate=1
        )
    assert abs(found.mean[0] - Y[0]) < 1e-9 and found.upper < 0.5


def test_outputs_that_are_always_zero_are_at_no_distance():
    found = train(wl.MLP([8]), x_test=0 * TESTS)
    assert found.upper == found.coupling == 0 < found.ntk_error


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": -1}, wl.InputError, "steps must be a whole number"),
        ({"learning_rate": 0}, wl.InputError, "learning_rate must be above 0"),
        ({"effort": 0}, wl.InputError, "effort must be above 0"),
        ({"tolerance": math.nan}, wl.InputError, "tolerance must be a finite number"),
        ({"y": Y[:3]}, wl.InputError, "x has 4 inputs"),
        ({"y": np.c_[Y, Y]}, wl.InputError, "y has 2 columns, but net has 1 output"),
        ({"x_test": TESTS[:, :2]}, wl.InputError, "x_test has 2 features"),
        ({"net": X}, wl.InputError, "net must be an MLP"),
        ({"net": Sequential(Dense(1), Nonlinearity("relu"))}, wl.NotCoveredError, "End net in"),
        ({"y": 1e200 * Y}, wl.FloatRangeError, "Scale x and y down"),
        ({"steps": 10**12}, wl.ResourceError, "core-hours"),
        ({"net": wl.MLP([10**7] * 2)}, wl.ResourceError, "narrow the network"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        train(**options)


@pytest.mark.parametrize("width", [6, 40, 400])
def test_the_range_holds_the_exact_width(width):
    """Without steps and at one input, the distance at every width is known."""
    tolerance = wl.distance(wl.MLP([width]), TESTS[:1]).relative
    options = {"x_test": TESTS[:1], "steps": 0, "effort": 0.2}
    found = train(wl.MLP([16]), tolerance=tolerance, **options).width
    assert found.lower <= width <= found.upper < 20 * found.lower
    assert 16 in found.widths and len(found.widths) > 2


def test_the_rate_follows_the_standard_parameterization_to_other_widths():
    net = wl.MLP([16], activation="erf", parameterization="standard")
    rate = safe_learning_rate(net, X)
    found = train(net, learning_rate=rate, steps=20, tolerance=1e-3, effort=0.1).width
    assert found.widths[-1] >= 256 and found.distances[-1] < found.distances[0]


def test_without_a_hidden_layer_the_width_cannot_matter():
    assert train(wl.MLP([]), tolerance=0.01).width.upper == 1
    assert train(wl.MLP([], weights="rademacher"), tolerance=0.01).width.upper is None


def test_plot():
    found, figure = train(), Figure()
    *singles, mean, limit = training_curves(found, figure.subplots()).lines
    figure.draw_without_rendering()
    assert np.array_equal([line.get_ydata() for line in singles], found.loss_curves)
    assert np.array_equal([mean.get_ydata(), limit.get_ydata()], [found.loss, found.limit_loss])
    with pytest.raises(wl.InputError, match="result of trained_distance"):
        training_curves(NET)


@pytest.mark.parametrize("seed", range(3))
def test_a_uniform_bias_that_training_takes_out_leaves_the_range_its_upper_end(seed):
    net = wl.MLP([32], weight_variance=2, bias_variance=[0, 1], biases="uniform")
    found = train(net, steps=20, learning_rate=safe_learning_rate(net, X), tolerance=0.3, rng=seed)
    assert found.upper < 0.3 and found.width.upper <= 32
