"""The limit of make(width) where its modules convert, and the laws that are read from its draws."""

import functools
import math

import numpy as np
import pytest

import widelimit as wl

torch = pytest.importorskip("torch")
nn = torch.nn

from families import (  # noqa: E402
    Opaque,
    Scaled,
    X,
    default_outputs,
    default_variances,
    he,
    mlp,
    sorted_distance,
)

from widelimit._torch.running.global_state import borrowed  # noqa: E402
from widelimit._torch.running.initialisation import drawn_laws  # noqa: E402

fixed = functools.partial(nn.init.normal_, std=0.02)


def law_of(fill, shape=(40, 30)):
    def build():
        module = nn.Module()
        module.weight = nn.Parameter(fill(torch.empty(shape)))
        return module

    with borrowed():
        return drawn_laws(build)[1].get("weight")


@pytest.mark.parametrize("shape", [(40, 30), (1, 1)])
@pytest.mark.parametrize(
    ("fill", "law", "deviation"),
    [
        (lambda w: nn.init.normal_(w, std=0.37), "gaussian", 0.37),
        (lambda w: torch.randn(w.shape) / 7, "gaussian", 1 / 7),
        (lambda w: nn.init.uniform_(w, -2, 2).mul_(0.1), "uniform", 0.2 / math.sqrt(3)),
        (lambda w: torch.rand(w.shape) * 6 - 3, "uniform", math.sqrt(3)),
        (lambda w: nn.init.trunc_normal_(w, std=0.02), "gaussian", 0.02),
        (lambda w: nn.init.constant_(w, 3), "gaussian", 0),
    ],
)
def test_a_law_is_read_exactly_even_from_one_number(fill, law, deviation, shape):
    assert law_of(fill, shape) == (law, pytest.approx(deviation, rel=1e-5))


def test_one_random_sign_is_not_taken_for_a_constant():
    for bit in range(8):  # Some of these are equal in the first two modules.
        found = law_of(lambda w, bit=bit: 2 * torch.randn(8)[bit].sign().reshape(1), (1,))
        assert found == ("rademacher", 2)


@pytest.mark.parametrize(("cut", "law"), [(2, "truncated_normal"), (100, "gaussian")])
def test_a_normal_is_also_read_from_the_quantiles_of_uniform_variates(cut, law):
    reach = math.erf(cut / math.sqrt(2))
    found = law_of(lambda w: w.uniform_(-reach, reach).erfinv_().mul_(math.sqrt(2)))
    assert found == (law, pytest.approx(0.87962566 if cut == 2 else 1, rel=1e-5))


def test_a_normal_that_is_cut_at_two_deviations_is_told_from_one_that_is_not():
    found = law_of(lambda w: nn.init.trunc_normal_(w, std=0.5, a=-1, b=1))
    assert found == ("truncated_normal", pytest.approx(0.5 * 0.87962566, rel=1e-5))


@pytest.mark.parametrize(
    "fill",
    [
        nn.init.orthogonal_,
        lambda w: nn.init.normal_(w, mean=0.1),
        lambda w: nn.init.normal_(w) * torch.linspace(1, 2, 30),
        lambda w: nn.init.normal_(w) ** 3,
        lambda w: (w := nn.init.normal_(w)) - w.mean(1, keepdim=True),
    ],
)
def test_no_law_is_given_to_values_that_are_no_multiple_of_their_variates(fill):
    assert law_of(fill) is None


def test_default_biases_put_a_model_far_from_its_limit_and_near_a_gaussian():
    found = wl.marginal_distance(wl.TorchModel(mlp, width=64), X, effort=0.3, rng=0)
    outputs = default_outputs(64, X, 20_000, seed=0)
    plain, error = sorted_distance(outputs, default_variances(X))
    assert abs(found.relative - plain) < 4 * math.hypot(error, found.standard_error) < 0.1 * plain
    own = wl.MLP(
        [64, 64], weight_variance=1 / 3, bias_variance=[1 / 30, 1 / 192, 1 / 192], weights="uniform"
    )
    shape = wl.marginal_distance(own, X, effort=0.1, rng=1)
    assert (
        found.shape_range[0] < shape.shape_range[1] and shape.shape_range[0] < found.shape_range[1]
    )
    assert (found.limit_kind, found.exponent) == ("gaussian", 0) and found.shape < plain / 10


def test_a_model_with_constant_variances_gets_the_exact_answers_of_its_network():
    model, net = wl.TorchModel(he, width=64), wl.MLP([64, 64], weight_variance=2)
    ours, theirs = (wl.marginal_distance(each, X) for each in (model, net))
    assert ours.kind == "exact" and ours.relative == pytest.approx(theirs.relative, rel=1e-9)
    widths = {wl.required_width(each, X, 0.02, of="outputs").estimated for each in (model, net)}
    assert len(widths) == 1


@pytest.mark.parametrize(
    ("make", "kind", "exponent"),
    [
        (lambda n: Scaled(he(n), 64 / n), "vanishes", -1),  # The factor is 1 at its own width.
        (lambda n: mlp(n, weights=fixed), "diverges", 1),
    ],
)
def test_a_power_of_the_width_is_named_and_divided_out(make, kind, exponent):
    found = wl.marginal_distance(wl.TorchModel(make, width=64), X)
    assert (found.limit_kind, found.exponent) == (kind, exponent)
    assert found.relative == pytest.approx(wl.marginal_distance(wl.MLP([64, 64]), X).relative)


def test_the_ntk_parameterisation_gets_the_answers_of_a_plain_stack():
    class Layer(nn.Module):
        def __init__(self, fan_in, width):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(width, fan_in))
            self.bias = nn.Parameter(torch.randn(width))

        def forward(self, x):
            return nn.functional.linear(x, self.weight / x.shape[1] ** 0.5, 0.5 * self.bias)

    model = wl.TorchModel(lambda n: nn.Sequential(Layer(10, n), nn.ReLU(), Layer(n, 1)), width=32)
    net = wl.MLP([32], weight_variance=1, bias_variance=0.25)
    ours, theirs = (wl.report(each, X[:1], effort=0.02, rng=0) for each in (model, net))
    assert ours.distance.value == pytest.approx(theirs.distance.value, rel=1e-6)
    assert ours.bound.value == pytest.approx(theirs.bound.value, rel=1e-6)


def test_an_activation_becomes_its_asymptote_if_its_input_grows_or_vanishes():
    saturating = functools.partial(mlp, activation=nn.Tanh, weights=nn.init.normal_)
    first = wl.nngp(wl.MLP([8], activation="tanh", weight_variance=[10, 1]), X)
    correlation = first / np.sqrt(np.outer(first.diagonal(), first.diagonal()))
    signs = 2 / np.pi * np.arcsin(correlation.clip(-1, 1))
    assert wl.nngp(wl.TorchModel(saturating, width=32), X) == pytest.approx(32 * signs, rel=1e-6)
    linear = functools.partial(mlp, activation=nn.Tanh, weights=nn.init.xavier_normal_)
    assert wl.nngp(wl.TorchModel(linear, width=32), X) == pytest.approx(4 / 32 * X @ X.T, rel=1e-6)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda n: nn.Sequential(mlp(n)[:2], nn.Linear(n, 3), nn.Tanh(), nn.Linear(3, 1)), "widen"),
        (lambda n: mlp(min(n, 100)), "does not follow the rule"),
        (lambda n: Scaled(he(n), math.log(n)), "not a power"),
        (lambda n: mlp(n, depth=1 + (n > 50)), "are not those"),
        (lambda n: Opaque(he(n)), "Cannot convert"),
    ],
)
def test_a_family_that_follows_no_rule_is_not_given_a_kernel(make, reason):
    with pytest.raises(wl.NotCoveredError, match=reason):
        wl.nngp(wl.TorchModel(make, width=64), X)


def test_signal_propagation_takes_the_limit_of_a_model():
    assert wl.signal_propagation(wl.TorchModel(he, width=16)).phase == "critical"


def test_a_bias_that_keeps_its_share_leaves_a_floor():
    make = functools.partial(
        mlp, weights=nn.init.kaiming_normal_, biases=lambda b: b.data.uniform_(-9, 9)
    )
    model, options = wl.TorchModel(make, width=32), {"effort": 0.05, "rng": 0}
    assert wl.marginal_distance(model, X, **options).limit_kind == "not gaussian"
    assert wl.marginal_distance(model, X, of="differences", **options).limit_kind == "gaussian"
    found = wl.required_width(model, X, 0.001, of="outputs", **options)
    assert found.estimated is None and "levels off" in found.estimated_method


@pytest.mark.parametrize("make", [mlp, he])
def test_a_width_keeps_to_the_multiples_that_make_takes(make):
    model = wl.TorchModel(make, width=48, multiple_of=24)
    found = wl.required_width(model, X, 0.02, of="outputs", effort=0.02, rng=0)
    assert found.estimated % 24 == found.estimated_range[1] % 24 == 0


@pytest.mark.parametrize(
    ("make", "has_width"),
    [(he, True), (lambda n: he(2 * n), False), (lambda n: Scaled(he(n), 1 / n), False)],
)
def test_all_rows_together_get_a_width_only_if_the_network_widens_as_the_model_does(
    make, has_width
):
    joint = wl.report(wl.TorchModel(make, width=16), X[:2], effort=0.01, rng=0).answers["joint"]
    assert joint.relative > 0 and bool(joint.width) == has_width


def test_the_width_is_what_make_takes_and_not_that_of_a_layer():
    options = {"of": "differences", "effort": 0.05, "rng": 0}
    ours = wl.required_width(wl.TorchModel(lambda n: he(4 * n), width=16), X, 0.01, **options)
    low, high = wl.required_width(wl.MLP([64, 64]), X, 0.01, **options).estimated_range
    assert low <= 4 * ours.estimated <= high


@pytest.mark.slow
def test_a_width_below_the_models_own_is_measured():
    options = {"of": "outputs", "effort": 0.1, "rng": 0}
    found = wl.required_width(wl.TorchModel(mlp, width=2048), X, 0.5, **options)
    low, high = found.estimated_range
    distances = [
        sorted_distance(default_outputs(n, X, 20_000, seed=n), default_variances(X))
        for n in (low - 1, high)
    ]
    assert distances[0][0] + 4 * distances[0][1] > 0.5 > distances[1][0] - 4 * distances[1][1]
    assert high < 1.3 * low
