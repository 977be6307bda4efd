import json
import math
import pickle

import mpmath
import numpy as np
import pytest
from scipy import integrate, special, stats

import widelimit as wl
from widelimit import layers
from widelimit._distance.one_input.stable_law import log_stable
from widelimit._networks.activations.base import BUILT_IN

X = np.array([[1.0, -2.0, 0.5]])
BOUNDED = {"tanh", "sigmoid", "erf", "hardtanh", "sign", "sin", "cos", "rbf", "gaussian"}
STEP = wl.custom_activation(lambda z: 1.0 * (z > 0), kinks=[0])


def power(growth):
    return wl.custom_activation(lambda z: np.sign(z) * np.abs(z) ** growth)


def moment(alpha, p):
    """E |S|^p, from the characteristic function."""
    return 2 / math.pi * math.gamma(1 - p / alpha) * math.gamma(p) * math.sin(p * math.pi / 2)


@pytest.mark.parametrize("alpha", [1.0001, 1.5, 1.9999])
def test_the_law_is_the_inverse_of_its_characteristic_function(alpha):
    law = log_stable(alpha)
    for x in (0.05, 1, 7, 20):
        with mpmath.workdps(20):
            below = mpmath.quad(
                lambda t, x=x: 2 / mpmath.pi * x * mpmath.sinc(x * t) * mpmath.exp(-(t**alpha)),
                np.linspace(0, 36 ** (1 / alpha), 30).tolist(),
            )
        t = np.array([math.log(x * x / 2)])
        assert law.log_tail(t, upper=False) == pytest.approx(float(mpmath.log(below)), abs=1e-10)
        assert law.quantile(np.log([float(1 - below)]), upper=True) == pytest.approx(t, abs=1e-8)


def stable_variates(alpha, shape, rng):
    """By Chambers, Mallows and Stuck (1976). SciPy's general form takes several times as long."""
    angle, wait = rng.uniform(-np.pi / 2, np.pi / 2, shape), rng.exponential(size=shape)
    tilt = (np.cos((1 - alpha) * angle) / wait) ** (1 - alpha) / np.cos(angle)
    return np.sin(alpha * angle) * tilt ** (1 / alpha)


def explicit_outputs(net, alpha, draws, rng):
    def parameters(variance, fan_in, *shape):
        scale = math.sqrt(variance / 2) / fan_in ** (1 / alpha)
        return scale * stable_variates(alpha, (draws, *shape), rng)

    values = np.tile(X, (draws, 1))
    for place, width in enumerate((*net.hidden, 1)):
        features = net.activation(values) if place else values
        fan_in = features.shape[1]
        weights = parameters(net.weight_variances[place], fan_in, fan_in, width)
        values = np.einsum("di,dij->dj", features, weights)
        values += parameters(net.bias_variances[place], 1, width)
    return values[:, 0]


@pytest.mark.parametrize(
    "net",
    [
        wl.MLP([1, 1], activation="tanh", weight_variance=0.5),
        wl.MLP([2, 3], activation="sin", weight_variance=[0.3, 0.5, 2], bias_variance=0.01),
        wl.MLP([2, 1], activation=wl.activation("hardtanh", low=0)),
        wl.MLP([2], activation=power(0.5)),
    ],
)
def test_it_is_the_distance_of_explicit_networks(net):
    # Near α = 2 the tails are light enough for a sample, and the outermost 1e-4 is left out.
    alpha, ranks = 1.8, (np.arange(5000) + 0.5) / 5000
    found = wl.stable_distance(net, X, alpha=alpha)
    limit = found.scale * np.sqrt(
        2 * np.exp(log_stable(alpha).quantile(np.log(ranks), upper=False))
    )
    outputs = abs(explicit_outputs(net, alpha, 400_000, np.random.default_rng(0)))
    # The absolute value of a noisy gap would be too large, so a separate sample gives its sign.
    pilot, rest = np.split(outputs, 2)
    signs = np.sign(np.quantile(pilot, ranks) - limit)
    values = [(signs * (np.quantile(each, ranks) - limit)).mean() for each in rest.reshape(8, -1)]
    assert abs(np.mean(values) - found.value) < 4 * stats.sem(values)
    assert stats.sem(values) < 0.04 * found.value


@pytest.mark.parametrize(("alpha", "p"), [(1.01, 1), (1.5, 1), (1.5, 1.45), (1.99, 1.5)])
def test_one_step_neuron_against_quantiles(alpha, p):
    """Half of the outputs are 0, and the others have 2^(1/α) times the limit's scale."""
    found, law = (
        wl.stable_distance(wl.MLP([1], activation=STEP), X, alpha=alpha, p=p),
        log_stable(alpha),
    )

    def size(log_above):
        return math.sqrt(2 * math.exp(law.quantile(np.array([log_above]), upper=True)[0]))

    def cost(log_above):
        alive = log_above < -math.log(2)
        finite = 2 ** (1 / alpha) * size(log_above + math.log(2)) if alive else 0
        return abs(finite - size(log_above)) ** p * math.exp(log_above)

    pieces = [(-25, -5), (-5, -math.log(2)), (-math.log(2), 0)]
    total = sum(integrate.quad(cost, *each, epsrel=1e-8, limit=200)[0] for each in pieces)
    assert found.scale == pytest.approx(2 ** (-1 / 2 - 1 / alpha), rel=1e-10)
    assert found.value == pytest.approx(found.scale * total ** (1 / p), rel=1e-6)
    assert found.limit_size == pytest.approx(found.scale * moment(alpha, p) ** (1 / p))


@pytest.mark.parametrize("growth", [0.3, 0.9, 0.99])
def test_the_scale_of_a_power_has_a_closed_form(growth):
    alpha, net = 1.3, wl.MLP([4], activation=power(growth), weight_variance=3, bias_variance=0.4)
    weight, bias = 1.5 ** (alpha / 2), 0.2 ** (alpha / 2)
    first = weight * np.mean(abs(X) ** alpha) + bias
    last = weight * first**growth * moment(alpha, alpha * growth) + bias
    assert wl.stable_distance(net, X, alpha=alpha).scale == pytest.approx(last ** (1 / alpha))


@pytest.mark.parametrize("size", [30, 300, 1e200])
def test_a_large_input_gives_a_wave_a_uniform_phase(size):
    found = wl.stable_distance(wl.MLP([16], activation="sin"), [[size]], alpha=1.5)
    mean = special.beta(0.5, 1.25) / math.pi
    assert found.scale == pytest.approx(mean ** (1 / 1.5) / math.sqrt(2), rel=1e-5)


@pytest.mark.parametrize(("activation", "p"), [("relu", 1), ("tanh", 2), ("gelu", 4)])
def test_at_alpha_2_it_is_the_gaussian_distance(activation, p):
    net = wl.MLP([8, 8], activation=activation, bias_variance=0.1)
    found = wl.stable_distance(net, X, alpha=2, p=p)
    assert found.value == pytest.approx(wl.distance(net, X, p=p).value, rel=1e-12)
    assert 2 * found.scale**2 == pytest.approx(wl.nngp(net, X)[0, 0], rel=1e-7)


@pytest.mark.parametrize("gap", [1e-6, 1e-14])
def test_it_is_continuous_at_alpha_2(gap):
    net = wl.MLP([16, 16], activation="tanh", bias_variance=0.1)
    found = wl.stable_distance(net, X, alpha=2 - gap)
    assert found.value == pytest.approx(wl.distance(net, X, p=1).value, rel=1e-5)


@pytest.mark.parametrize("name", sorted(BUILT_IN))
def test_bounded_activations_are_taken_and_the_others_refused(name):
    net = wl.MLP([4], activation=name)
    if name not in BOUNDED:
        with pytest.raises(wl.NotCoveredError, match="as fast as a line"):
            wl.stable_distance(net, X, alpha=1.5)
        return
    found = wl.stable_distance(net, X, alpha=1.5)
    outputs = explicit_outputs(wl.MLP([]), 1.5, 50_000, np.random.default_rng(0))
    terms = abs(net.activation(outputs)) ** 1.5
    assert abs(terms.mean() - (math.sqrt(2) * found.scale) ** 1.5) < 4 * stats.sem(terms) + 1e-12
    assert 0 <= found.lower <= found.value <= found.upper < found.value + 1e-5


@pytest.mark.parametrize("alpha", [1.0001, 1.5])
def test_the_rate_holds_up_to_a_width_of_a_billion(alpha):
    wide, wider = (
        wl.stable_distance(wl.MLP([n, n], activation="tanh"), X, alpha=alpha) for n in (1e6, 1e9)
    )
    assert 1000 * wider.value == pytest.approx(wide.value, rel=1e-4)


def test_a_deep_network_settles():
    deep, deeper = (
        wl.stable_distance(wl.MLP([256] * depth, activation="erf"), X, alpha=1.3)
        for depth in (30, 1000)
    )
    assert deeper.value == pytest.approx(deep.value, rel=1e-3)


def test_a_network_with_the_limits_law_is_at_0():
    zero = wl.stable_distance(wl.MLP([4], activation="tanh"), 0 * X, alpha=1.5)
    assert (zero.scale, zero.value, zero.relative, zero.relative_range) == (0, 0, 0, (0, 0))
    linear = wl.stable_distance(wl.MLP([], weight_variance=2), [[3, -3]], alpha=1.5)
    assert (linear.scale, linear.value) == (pytest.approx(3), 0)


def test_it_is_a_result_whichever_way_the_network_is_written():
    found = wl.stable_distance(wl.MLP([8], activation="tanh"), X, alpha=1.5)
    stack = layers.Sequential(layers.Dense(8), layers.Nonlinearity("tanh"), layers.Dense(3))
    assert found == wl.stable_distance(stack, X, alpha=1.5) == pickle.loads(pickle.dumps(found))
    assert b"widelimit._" not in pickle.dumps(found)
    fields = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert fields["kind"] == "exact"
    assert fields["relative_range"][0] < found.relative < fields["relative_range"][1]
    assert repr(found).startswith("StableDistance(value=")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"alpha": 1}, "no mean"),
        ({"alpha": 0.5}, "no mean"),
        ({"alpha": 0}, "above 0"),
        ({"alpha": 2.1}, "at most 2"),
        ({"alpha": 1.5, "p": 1.5}, "infinite"),
        ({"alpha": 1.5, "p": 0.5}, "at least 1"),
        ({"alpha": 1.5, "x": np.eye(2)}, "one row"),
        ({"alpha": 1.5, "net": wl.MLP([4], activation=power(1))}, "as fast as a line"),
        ({"alpha": 1.5, "net": wl.MLP([4], activation=wl.custom_activation(np.exp))}, "line"),
        ({"alpha": 1.5, "net": wl.MLP([4], activation="tanh", weights="uniform")}, "default law"),
    ],
)
def test_refusals_give_their_reasons(options, reason):
    with pytest.raises(wl.InputError, match=reason):
        wl.stable_distance(**({"net": wl.MLP([4], activation="tanh"), "x": X} | options))


def test_the_range_allows_for_variances_that_were_measured():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    first, last = torch.nn.Linear(3, 200, bias=False), torch.nn.Linear(200, 1, bias=False)
    torch.nn.init.normal_(first.weight, std=0.41)
    torch.nn.init.normal_(last.weight, std=0.3)
    net = wl.from_torch(torch.nn.Sequential(first, torch.nn.Tanh(), last))
    true = wl.MLP([200], activation="tanh", weight_variance=[3 * 0.41**2, 200 * 0.3**2])
    found = wl.stable_distance(net, X, alpha=1.5)
    lower, upper = found.relative_range
    assert found.kind == "sampled"
    assert lower < wl.stable_distance(true, X, alpha=1.5).relative < upper
