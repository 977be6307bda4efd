import json
import math

import numpy as np
import pytest
import scipy.stats

import widelimit as wl
from widelimit import layers


@pytest.mark.parametrize(("p", "exact"), [(1, 0.22942085), (2, 0.27921474)])
def test_a_narrow_network_scores_its_exact_distance(p, exact):
    net, x = wl.MLP([2]), [[1, 1, 1]]
    results = [wl.empirical_distance(net, x, draws=100_000, p=p, rng=seed) for seed in range(8)]
    values = [result.value for result in results]
    assert abs(np.mean(values) - exact) < 5 * scipy.stats.sem(values)
    assert max(result.noise_floor for result in results) < exact / 20
    assert results[0].relative == pytest.approx(values[0] / math.sqrt(0.5))


def test_a_gaussian_network_scores_the_noise_floor(rng):
    net, x = wl.MLP([], outputs=2), rng.normal(size=(3, 4))
    results = [wl.empirical_distance(net, x, draws=100, rng=seed) for seed in range(30)]
    excess = [result.value - result.noise_floor for result in results]
    assert abs(np.mean(excess)) < 4 * scipy.stats.sem(excess)
    assert results[0].relative == pytest.approx(results[0].value / math.sqrt(2 * (x**2).sum() / 4))


@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (wl.MLP([8], weights="rademacher"), (2, 3)),
        (layers.Sequential(layers.Conv(3, 2), layers.Flatten(), layers.Dense(1)), (2, 3, 3, 1)),
    ],
)
def test_one_seed_gives_one_result_for_any_network(net, shape, rng):
    x = rng.normal(size=shape)
    one, two = (wl.empirical_distance(net, x, draws=50, rng=1, workers=n) for n in (1, 2))
    assert one == two
    assert set(json.loads(json.dumps(one.to_dict()))) == {
        "value",
        "noise_floor",
        "relative",
        "relative_range",
        "kind",
        "draws",
        "p",
    }
    assert one.value > 0


@pytest.mark.parametrize("scale", [0, 2.0**-500, 2.0**500])
def test_scale(scale):
    net, x = wl.MLP([4]), np.array([[1.0, 2], [3, -1]])
    scaled, plain = (wl.empirical_distance(net, each, draws=40, rng=0) for each in (scale * x, x))
    assert scaled.value == pytest.approx(scale * plain.value, rel=1e-9, abs=0)
    assert scaled.relative == pytest.approx(plain.relative if scale else 0)


def test_too_many_draws_are_refused_before_sampling():
    with pytest.raises(wl.InputError, match="fewer draws"):
        wl.empirical_distance(wl.MLP([4]), np.eye(3), draws=10**6)
