import math

import numpy as np
import pytest
from cases import reference_cases

import widelimit as wl


@pytest.mark.parametrize("case", reference_cases("transport", "sinkhorn"))
def test_reference_divergences(case):
    options = {name: case.get(name) for name in ("regularization", "weights", "weights2")}
    value = wl.sinkhorn_divergence(case["points"], case["points2"], **options)
    assert value == pytest.approx(case["divergence_of_regularized_costs"], rel=case["rtol"])


@pytest.mark.parametrize("regularization", [1e-9, 1e-4, 1e-2, 1, 1e6, 1e15, 1e300])
def test_a_shift_costs_its_square_at_any_regularization(regularization, rng):
    x = rng.normal(size=(60, 2))
    shifted = rng.permutation(x) + np.array([0.3, 0.4])
    value = wl.sinkhorn_divergence(x, shifted, regularization=regularization)
    assert value == pytest.approx(0.25, rel=1e-9)


@pytest.mark.parametrize("regularization", [1e-2, 1e-5, 1e-30])
def test_the_divergence_tends_to_the_squared_distance(regularization, rng):
    x, y, weights = rng.normal(size=(40, 3)), rng.normal(size=(25, 3)), rng.dirichlet([1] * 40)
    value = wl.sinkhorn_divergence(x, y, regularization=regularization, weights=weights)
    entropy = regularization * math.log(40)
    assert abs(value - wl.wasserstein(x, y, weights=weights) ** 2) < entropy + 1e-9


def test_the_divergence_is_symmetric_and_zero_on_equal_samples(rng):
    x, y = rng.normal(size=(30, 2)), rng.normal(size=(20, 2))
    assert wl.sinkhorn_divergence(x, x, regularization=0.1) == 0
    assert 0 <= wl.sinkhorn_divergence(x, x[::-1], regularization=0.1) < 1e-12
    there = wl.sinkhorn_divergence(x, y, regularization=0.1)
    assert wl.sinkhorn_divergence(y, x, regularization=0.1) == pytest.approx(there, rel=1e-10)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_scale(scale, rng):
    x, y = rng.normal(size=(2, 15, 2))
    divergence = wl.sinkhorn_divergence(scale * x, scale * y, regularization=scale**2) / scale**2
    assert divergence == pytest.approx(wl.sinkhorn_divergence(x, y, regularization=1), rel=1e-10)
    sliced = wl.sliced_wasserstein(scale * x, scale * y, p=8, rng=0) / scale
    assert sliced == pytest.approx(wl.sliced_wasserstein(x, y, p=8, rng=0), rel=1e-12)


@pytest.mark.parametrize("outlier", [1e3, 1e8])
def test_a_shared_outlier_only_dilutes_the_divergence(outlier, rng):
    x, y = rng.normal(size=(2, 9, 2))
    far = [[outlier, 0]]
    value = wl.sinkhorn_divergence(np.vstack([x, far]), np.vstack([far, y]), regularization=0.5)
    assert value == pytest.approx(0.9 * wl.sinkhorn_divergence(x, y, regularization=0.5), rel=1e-8)


def test_sliced_distance_of_a_shift(rng):
    """In three dimensions, the cosine with a random direction is uniform on [-1, 1]."""
    x, count = rng.normal(size=(30, 3)), 4000
    value = wl.sliced_wasserstein(x, x + np.array([0, 2, 0]), p=1, projections=count, rng=1)
    assert abs(value - 1) < 4 * (2 / math.sqrt(12)) / math.sqrt(count)


def test_sliced_distance_counts_weights_as_repeats(rng):
    x, y = rng.normal(size=(3, 4)), rng.normal(size=(5, 4))
    weighted = wl.sliced_wasserstein(x, y, weights=[0.5, 0.25, 0.25], rng=3)
    assert weighted == pytest.approx(wl.sliced_wasserstein(x[[0, 0, 1, 2]], y, rng=3), rel=1e-12)
    assert weighted < wl.wasserstein(x[[0, 0, 1, 2]], y)
    assert wl.sliced_wasserstein(x, x, rng=3) == 0
    assert wl.sliced_wasserstein(x[:, 0], y[:, 0]) == wl.wasserstein(x[:, 0], y[:, 0])


def test_refusals():
    with pytest.raises(wl.InputError, match="regularization must be above 0"):
        wl.sinkhorn_divergence([0], [1], regularization=0)
    with pytest.raises(wl.InputError, match="of memory"):
        wl.sinkhorn_divergence(np.zeros(10**6), [1], regularization=1)
    with pytest.raises(wl.InputError, match="projections"):
        wl.sliced_wasserstein([0], [1], projections=0)
