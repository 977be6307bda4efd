"""Widths, sweeps and refusals for marginal distances."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import widelimit as wl
from widelimit.layers import Conv, Dense, Dropout, GlobalAvgPool, Nonlinearity, Sequential

PAIR = np.array([[1.0, 0.3], [0.2, 1.0]])
UNIFORM = wl.MLP([16, 16], weights="uniform", weight_variance=2)


def default(width):
    """What PyTorch's default initialisation draws, for two features."""
    variances = [1 / 6, 1 / (3 * width), 1 / (3 * width)]
    return wl.MLP([width] * 2, weights="uniform", weight_variance=1 / 3, bias_variance=variances)


def convolutional(width):
    relu = Nonlinearity("relu")
    return Sequential(Conv(width, (2,)), relu, Dense(2 * width), relu, GlobalAvgPool(), Dense(1))


def test_one_seed_gives_one_result():
    options = {"of": "differences", "effort": 0.005, "rng": 3}
    found = wl.marginal_distance(UNIFORM, PAIR, workers=1, **options)
    with ThreadPoolExecutor(3) as pool:
        assert wl.marginal_distance(UNIFORM, PAIR, executor=pool, **options) == found
    assert pickle.loads(pickle.dumps(found)) == found and found.to_dict()["of"] == "differences"


def test_rows_without_variance_are_left_out():
    x = np.vstack([np.zeros((5000, 2)), PAIR])
    for net in (UNIFORM, wl.MLP([16])):
        found, alone = (wl.marginal_distance(net, each, effort=0.005, rng=0) for each in (x, PAIR))
        assert found == alone and found.relative > 0
    parallel = [[1.0, 2.0], [3.0, 6.0]]
    signs = wl.MLP([8, 8], activation="sign")
    with pytest.warns(wl.AccuracyWarning, match="33% of the differences are left out"):
        found = wl.marginal_distance(signs, [*parallel, [1, 0]], of="differences", effort=0.005)
    assert found.relative > 0


def test_differences_that_rounding_erases_are_not_called_gaussian():
    net = wl.MLP([16] * 60, weight_variance=1 / 3, bias_variance=0.01)
    with pytest.raises(wl.FloatRangeError, match="lost in rounding"):
        wl.marginal_distance(net, PAIR, of="differences", effort=0.005, rng=0)


def test_a_few_unusual_rows_are_not_missed(rng):
    net = Sequential(Dense(16), Nonlinearity("relu"), Dropout(0.1), Dense(1, bias_variance=1))
    x = 0.01 * rng.normal(size=(2000, 3))
    x[:6] *= 1000
    found, rare = (wl.marginal_distance(net, each, effort=0.2, rng=0) for each in (x, x[:6]))
    assert abs(found.relative - rare.relative * (6 / 2000) ** 0.5) < 4 * found.standard_error
    assert found.standard_error < 0.3 * found.relative


def test_a_linear_layer_with_another_law_has_no_width_to_gain():
    net = wl.MLP([], weights="uniform")
    found = wl.marginal_distance(net, [[2.0]], effort=0.02, rng=0)
    assert found.relative == pytest.approx((2 - 2 * (3 / np.pi) ** 0.5) ** 0.5, rel=0.01)
    assert wl.required_width(net, [[2.0]], 0.1, of="outputs", effort=0.02).estimated is None


def test_differences_that_the_kernel_cannot_resolve_are_still_measured():
    net = wl.MLP([16, 16], activation="tanh")
    near, nearer = (
        wl.marginal_distance(net, [[1, 0], [1, step]], of="differences", effort=0.03, rng=0)
        for step in (1e-3, 1e-9)
    )
    assert abs(near.relative - nearer.relative) < 4 * np.hypot(
        near.standard_error, nearer.standard_error
    )
    assert nearer.standard_error < 0.1 * nearer.relative


def test_heavy_tails_warn():
    net = wl.MLP([4] * 40, activation="abs", weights="uniform")
    with pytest.warns(wl.AccuracyWarning, match="far from Gaussian"):
        wl.marginal_distance(net, PAIR, effort=0.01, rng=0)


@pytest.mark.parametrize(
    ("net", "x", "options", "message"),
    [
        (UNIFORM, PAIR, {"of": "output"}, "Did you mean 'outputs'"),
        (UNIFORM, PAIR[[0, 0]], {"of": "differences"}, "two different rows"),
        (Sequential(Dense(4), Nonlinearity("relu")), PAIR, {}, "ends in a Dense"),
        (wl.MLP([4, 10**12], weights="uniform"), PAIR, {}, "too large to sample"),
    ],
)
def test_refusals(net, x, options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.marginal_distance(net, x, **options)


def test_the_width_for_one_output_does_not_depend_on_the_rows(rng):
    net, x = wl.MLP([64, 64]), rng.normal(size=(300, 5))
    exact = wl.required_width(net, x[:1], 0.01).estimated
    assert wl.required_width(net, x[:1], 0.01, of="outputs").estimated_range == (exact, exact)
    low, high = wl.required_width(net, x, 0.01, of="outputs").estimated_range
    assert low <= exact <= high < 1.01 * exact
    joint = wl.required_width(net, x, 0.01, rng=0)
    assert 0.95 * exact < joint.estimated_range[0] < 0.8 * joint.estimated
    assert joint.estimated_range[1] == joint.guaranteed


@pytest.mark.parametrize(
    ("make", "x", "of", "tolerance"),
    [
        (lambda width: dataclasses.replace(UNIFORM, hidden=[width] * 2), PAIR, "differences", 0.01),
        (lambda width: dataclasses.replace(UNIFORM, hidden=[width] * 2), PAIR, "outputs", 0.2),
        (convolutional, PAIR[..., None], "differences", 0.03),
        (default, PAIR, "outputs", 0.002),
    ],
)
def test_the_range_of_a_width_holds_the_width_that_meets_the_tolerance(make, x, of, tolerance):
    found = wl.required_width(make(16), x, tolerance, of=of, effort=0.05, rng=0)
    low, high = found.estimated_range
    assert low <= found.estimated <= high < 2 * low and found.guaranteed is None
    narrow, wide = (
        wl.marginal_distance(make(n), x, of=of, effort=0.05, rng=1) for n in (low - 1, high)
    )
    assert narrow.relative + 3 * narrow.standard_error > tolerance
    assert wide.relative - 3 * wide.standard_error < tolerance


def test_a_bias_that_is_not_gaussian_leaves_a_floor():
    net = wl.MLP([16], weights="uniform", bias_variance=1)
    found = wl.required_width(net, PAIR, 0.001, of="outputs", effort=0.02, rng=0)
    assert found.estimated is None and "bias is uniform" in found.estimated_method
    advised = dataclasses.replace(net, biases="gaussian")
    assert wl.required_width(advised, PAIR, 0.001, of="outputs", effort=0.02, rng=0).estimated


def test_a_sweep_of_differences_is_kept_apart_from_others(tmp_path):
    net, path = wl.MLP([8], weights="uniform"), tmp_path / "runs.jsonl"
    options = {"widths": [64, 256, 1024], "effort": 0.02, "output": path, "rng": 0}
    found = wl.sweep(net, PAIR, of="differences", **options)
    (curve,) = found.curves
    assert curve.slope.value == pytest.approx(-1, abs=0.03) and curve.slope.fitted_to == "sampled"
    assert wl.sweep(net, PAIR, of="differences", **options) == found
    assert {record["of"] for record in found.to_records()} == {"differences"}
    for other, of in ((net, "outputs"), (wl.MLP([8]), "differences"), (wl.MLP([8]), "joint")):
        with pytest.raises(wl.InputError, match="was made with"):
            wl.sweep(other, PAIR, of=of, **options)
    with pytest.raises(wl.InputError, match='need of="joint"'):
        wl.sweep(net, PAIR, of="outputs", widths=[8], draws=10)


def test_a_slope_through_widths_that_were_not_sampled_is_an_estimates():
    found = wl.sweep(UNIFORM, PAIR, of="outputs", widths=[10**5, 10**6], effort=0.005, rng=0)
    assert found.curves[0].slope.brief() == "true slope unknown"
