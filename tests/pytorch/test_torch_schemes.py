"""The initialisation that `from_torch` infers, and the errors that it leaves in every range."""

import dataclasses
import functools
import itertools
import json
import pickle

import numpy as np
import pytest

import widelimit as wl
from widelimit._finite import variance_errors
from widelimit._finite.subject import network_subject
from widelimit._networks.graph import lower
from widelimit._networks.graph.patterns import affine_nodes, has_default_biases
from widelimit._networks.graph.rescaling import with_variances
from widelimit._networks.variances import relative_error, variance_range, with_factors
from widelimit._support.parallel import SERIAL

torch = pytest.importorskip("torch")
nn, init = torch.nn, torch.nn.init

X, TESTS = np.split(np.random.default_rng(0).normal(size=(9, 10)), [6])
Y = np.sin(X[:, 0])
SEEDS = 20
MISSES = 2  # Of 20 ranges at 99%, more miss once in a thousand times.


def perceptron(seed, weights=None, biases=None, sizes=(10, 64, 64, 1), activation=nn.ReLU):
    torch.manual_seed(seed)
    linear = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
    for layer in linear:
        for draw, tensor in ((weights, layer.weight), (biases, layer.bias)):
            if draw:
                draw(tensor)
    return nn.Sequential(*[part for layer in linear for part in (layer, activation())][:-1])


def normal(deviation):
    return functools.partial(init.normal_, std=deviation)


def by_fan_in(variance):
    return lambda weight: init.normal_(weight, std=(variance / weight.shape[1]) ** 0.5)


def convert(module):
    return wl.from_torch(module, quiet=True)


def variances(net):
    dense = [node.op for node in affine_nodes(lower(net, (10,)))]
    return [each.weight_variance for each in dense] + [each.bias_variance for each in dense]


def covers(ends, truth):
    return ends[0] * (1 - 1e-12) <= truth <= ends[1] * (1 + 1e-12)


def unlisted(seed, sizes=(10, 32, 1), activation=nn.Tanh):
    return convert(perceptron(seed, by_fan_in(1.4), normal(0.3), sizes, activation))


SCHEMES = {
    "default": (None, None, [1 / 3] * 3 + [1 / 30, 1 / 192, 1 / 192]),
    "LeCun": (by_fan_in(1), init.zeros_, [1, 1, 1, 0, 0, 0]),
    "He": (init.kaiming_normal_, None, [2, 2, 2, 1 / 30, 1 / 192, 1 / 192]),
    "He by fan-out": (
        functools.partial(init.kaiming_uniform_, mode="fan_out"),
        init.zeros_,
        [20 / 64, 2, 128, 0, 0, 0],
    ),
    "Xavier for tanh": (
        functools.partial(init.xavier_normal_, gain=5 / 3),
        init.zeros_,
        [25 / 9 * each for each in (20 / 74, 1, 128 / 65, 0, 0, 0)],
    ),
    "fixed": (normal(0.02), normal(1), [0.004, 0.0256, 0.0256, 1, 1, 1]),
}


@pytest.mark.parametrize(("weights", "biases", "truth"), SCHEMES.values(), ids=SCHEMES)
def test_a_scheme_gives_its_exact_variances(weights, biases, truth):
    for seed in range(4):
        found = variances(convert(perceptron(seed, weights, biases)))
        assert found == pytest.approx(truth, rel=1e-15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_leaves_no_error(dtype):
    for seed in range(SEEDS // 2):
        found = variances(convert(perceptron(seed).to(dtype)))
        assert found == SCHEMES["default"][2] and not any(map(relative_error, found))


def test_a_transposed_convolution_has_pytorchs_fans():
    torch.manual_seed(0)
    (layer,) = convert(nn.ConvTranspose2d(8, 32, 3)).layers
    assert (layer.weight_variance, layer.bias_variance) == (8 / (3 * 32), 1 / (3 * 32 * 9))


def test_a_deliberate_variance_is_not_taken_for_a_scheme():
    misses = 0
    for seed in range(SEEDS):
        module = perceptron(seed, by_fan_in(1.7), init.zeros_)
        module[4].weight.data *= 0.1
        found = variances(convert(module))[:3]
        assert found[1] != 2 and found[2] < 0.05 and all(map(relative_error, found))
        # The head is measured alone, and a Gaussian mean square has the error √(2 / 64).
        assert 0.15 < relative_error(found[2]) < 0.3
        misses += 3 - sum(map(covers, map(variance_range, found), [1.7, 1.7, 0.017]))
    assert misses <= MISSES + 1


def test_known_laws_are_taken_for_weights_and_biases_separately():
    from widelimit._torch.reading.conversion import converted
    from widelimit._torch.reading.ownership import storage_of

    module = perceptron(0, by_fan_in(1.7), normal(0.3), (10, 64, 1))
    known = {
        storage_of(module[0].weight): ("uniform", 0.5),
        storage_of(module[2].bias): ("rademacher", 0.25),
    }
    found = converted(module, None, known=known)
    first, _, last = found.net.layers
    assert (first.weight_variance, first.weights) == (2.5, "uniform")
    assert (last.bias_variance, last.biases) == (0.0625, "rademacher")
    errors = [[each > 0 for each in pair] for pair in found.measured.errors.values()]
    assert errors == [[False, True], [True, False]]


def test_layers_that_differ_in_law_keep_their_own(caplog):
    module = perceptron(0, None, init.zeros_)
    init.kaiming_normal_(module[4].weight)
    net = wl.from_torch(module)
    assert [each.weights for each in net.layers[::2]] == ["uniform", "uniform", "gaussian"]
    assert "But module[4] (Linear) has gaussian weights" in caplog.text
    assert wl.signal_propagation(net).chi_1 == pytest.approx(1 / 6)


@pytest.mark.parametrize("slope", [0, 0.5])
def test_he_is_critical_for_every_seed(slope):
    he = functools.partial(init.kaiming_normal_, a=slope)
    leaky = functools.partial(nn.LeakyReLU, slope)
    for seed in range(SEEDS):
        net = convert(perceptron(seed, he, init.zeros_, (10, 32, 32, 32, 1), leaky))
        assert wl.signal_propagation(net).phase == "critical"


def test_signal_propagation_takes_layers_that_were_drawn_alike():
    equal = wl.signal_propagation(convert(perceptron(0, sizes=(10, 64, 64, 64, 1))))
    assert equal.fixed_variance == pytest.approx(1 / 192 / (1 - 1 / 6))
    tapered = wl.signal_propagation(convert(perceptron(0, sizes=(10, 64, 32, 16, 1))))
    assert tapered.bias_variance == pytest.approx((1 / 192 + 1 / 96) / 2)
    assert "their mean is taken" in tapered.method
    measured = wl.signal_propagation(unlisted(0, (10, 64, 64, 64, 1), nn.ReLU))
    low, high = map(float, measured.method.split("between ")[1].split(" and "))
    assert low < 0.7 < high < 1.1 * low
    module = perceptron(0, init.kaiming_normal_, init.zeros_, (10, 64, 64, 64, 1))
    module[2].weight.data *= 0.8
    with pytest.raises(wl.NotCoveredError, match="differ in their variances"):
        wl.signal_propagation(convert(module))


def test_default_biases_are_seen_where_all_fans_are_equal():
    net = convert(perceptron(0, sizes=(64, 64, 64, 1)))
    assert has_default_biases(lower(net, (64,)))


def test_errors_travel_with_the_variances_and_are_no_part_of_them():
    net = unlisted(0)
    ranges = [*map(variance_range, variances(net))]
    plain = variance_errors.without_variance_errors(network_subject(net, X, SERIAL)).net
    assert (net, hash(net), repr(net)) == (plain, hash(plain), repr(plain))
    assert json.dumps(net.to_dict()) == json.dumps(plain.to_dict())
    assert {type(each) for each in net.to_dict()["weight_variance"]} == {float}
    for each in (net, net._as_layers()):
        wider = network_subject(each, X, SERIAL).at_width(500).net
        for kept in (pickle.loads(pickle.dumps(each)), wider):
            assert [*map(variance_range, variances(kept))] == ranges
    given = dataclasses.replace(net, weight_variance=1.4, bias_variance=0.09)
    for other in (plain, given, with_variances(net, 2, 0.1), wl.tune(net, X, Y).net):
        assert not any(map(relative_error, variances(other)))


def test_equal_variances_keep_their_own_ranges():
    net = wl.MLP([4, 4, 4], weight_variance=[2, 2, with_factors(2, (0.5, 1)), 2])
    stack = network_subject(net._as_layers(), X, SERIAL).net
    assert [variance_range(each)[0] for each in stack.weight_variances] == [2, 2, 1, 2]


def test_a_network_without_errors_is_not_measured_again():
    subject = network_subject(convert(perceptron(0)), X, SERIAL)
    assert not variance_errors.spread_of(subject, lambda *_: 1 / 0, 1.0).matters


def test_relu_without_biases_stays_exact():
    net = convert(perceptron(0, by_fan_in(1.4), init.zeros_, (10, 32, 32, 1)))
    found, truth = wl.distance(net, X[:1]), wl.distance(wl.MLP([32, 32]), X[:1])
    assert relative_error(net.weight_variances[2]) and found.kind == "exact"
    assert found.relative_range == pytest.approx(truth.relative_range, rel=1e-6)


@pytest.mark.parametrize(
    ("weights", "biases"), [(1.4, 0.3), (2, 1)], ids=["unrecognised", "recognised"]
)
def test_the_distance_covers_that_of_the_true_network(weights, biases):
    true = wl.MLP([32], weight_variance=weights, bias_variance=biases**2)
    truth = wl.distance(true, X[:1]).relative
    modules = (perceptron(s, by_fan_in(weights), normal(biases), (10, 32, 1)) for s in range(SEEDS))
    found = [wl.distance(convert(each), X[:1]) for each in modules]
    assert sum(not covers(each.relative_range, truth) for each in found) <= MISSES
    assert all(each.kind == "sampled" for each in found if abs(each.relative / truth - 1) > 1e-6)
    assert np.median([each.relative / each.relative_range[0] for each in found]) < 10


def moved(factors):
    """A network whose first weights are uncertain, and the two at the ends of that range."""
    firsts = with_factors(1.4, factors), *(1.4 * each for each in factors)
    options = {"activation": "erf", "bias_variance": 0.1}
    return [wl.MLP([256], weight_variance=[each, 1.4], **options) for each in firsts]


def test_the_posterior_allows_for_the_errors():
    def measured(net):
        options = {"noise_variance": 0.1, "method": "first_order", "effort": 0.1, "rng": 0}
        return wl.finite_posterior(net, X, Y, **options).distance(TESTS)

    net, *ends = moved((0.25, 4))
    found = measured(net)
    plain = measured(dataclasses.replace(net, weight_variance=1.4))
    assert found.rms == plain.rms
    for true in map(measured, ends):
        assert covers(found.relative_range, true.rms)
        assert ((found.lower <= true.value) & (true.value <= found.upper)).all()
    assert not all(covers(plain.relative_range, measured(each).rms) for each in ends)


def test_training_allows_for_the_errors():
    options = {"steps": 5, "learning_rate": 0.5, "effort": 0.05, "rng": 0}
    net, *ends = (dataclasses.replace(each, hidden=[8]) for each in moved((0.25, 4)))
    found = wl.trained_distance(net, X, Y, TESTS, **options)
    plain = dataclasses.replace(net, weight_variance=1.4)
    plain = wl.trained_distance(plain, X, Y, TESTS, **options)
    assert found.relative == plain.relative and found.standard_error > plain.standard_error
    assert found.relative_range[0] < found.lower < plain.lower
    for true in (wl.trained_distance(each, X, Y, TESTS, **options) for each in ends):
        assert covers(found.relative_range, true.relative)


def test_a_range_of_widths_follows_the_rate_of_the_distance():
    def rough(subject, _):  # It meets 0.1 at the width 100 w².
        return subject.net.weight_variances[0] / subject.width**0.5

    subject = network_subject(moved((0.5, 2))[0], X, SERIAL)
    ends = variance_errors.widths_of(subject, 196, (196, 196), rough, 1.0)
    assert ends == pytest.approx((49, 784), abs=1)
