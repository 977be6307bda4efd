import math

import mpmath
import numpy as np
import pytest
from cases import reference_cases
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl


def by_mpmath(a, b):
    def root(matrix):
        values, vectors = mpmath.eigsy(matrix)
        return vectors * mpmath.diag([mpmath.sqrt(max(v, 0)) for v in values]) * vectors.T

    with mpmath.workdps(150):
        a, b = mpmath.matrix(a), mpmath.matrix(b)
        total = a + b - 2 * root(root(a) * b * root(a))
        return float(mpmath.sqrt(sum(total[i, i] for i in range(total.rows))))


def gram(rng, size, rank):
    factor = rng.integers(-5, 6, size=(size, rank)).astype(float)
    return factor @ factor.T


@pytest.mark.parametrize(
    "case",
    reference_cases("transport", "gaussian")
    + reference_cases("edge_cases", "gaussian_wasserstein"),
)
def test_reference_values(case):
    value = wl.gaussian_wasserstein(
        case["covariance"], case["covariance2"], mean=case.get("mean"), mean2=case.get("mean2")
    )
    assert value == pytest.approx(case.get("independent_distance") or case["value"], rel=1e-12)


@pytest.mark.parametrize("ranks", [(0, 3), (1, 1), (2, 5), (3, 4), (4, 4)])
@pytest.mark.parametrize("scale", [2.0**-1000, 1, 2.0**1000])
def test_singular_covariances(ranks, scale, rng):
    a, b = (gram(rng, 5, rank) for rank in ranks)
    value = wl.gaussian_wasserstein(scale * a, scale * b) / math.sqrt(scale)
    assert value == pytest.approx(by_mpmath(a, b), rel=1e-12)


@pytest.mark.parametrize("change", [1e-3, 1e-6, 1e-10, 1e-14])
def test_nearly_equal_covariances(change, rng):
    a = gram(rng, 5, 7)
    b = a + change * gram(rng, 5, 2)
    assert wl.gaussian_wasserstein(a, b) == pytest.approx(by_mpmath(a, b), rel=1e-11, abs=0)


def test_singular_and_nearly_equal(rng):
    a = gram(rng, 6, 2)
    expected = math.sqrt(a.trace()) * math.expm1(math.log1p(2.0**-30) / 2)
    assert wl.gaussian_wasserstein(a, a + a / 2**30) == pytest.approx(expected, rel=1e-9, abs=0)


def test_a_small_variance_is_not_rounding():
    value = wl.gaussian_wasserstein(np.diag([1, 1e-20]), np.diag([1, 9e-20]))
    assert value == pytest.approx(2e-10, rel=1e-12, abs=0)


def test_numbers_are_variances():
    assert wl.gaussian_wasserstein(1, 16, mean=4) == pytest.approx(5)


@given(st.integers(0, 999), st.lists(st.integers(0, 5), min_size=3, max_size=3))
def test_metric_axioms(seed, ranks):
    rng = np.random.default_rng(seed)
    a, b, c = (gram(rng, 4, rank) for rank in ranks)
    value = wl.gaussian_wasserstein(a, b)
    assert wl.gaussian_wasserstein(a, a) == 0
    assert wl.gaussian_wasserstein(b, a) == pytest.approx(value, rel=1e-12)
    assert value <= wl.gaussian_wasserstein(a, c) + wl.gaussian_wasserstein(c, b) + 1e-12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariance": [1, 2]}, "square"),
        ({"covariance": np.eye(3)}, "one size"),
        ({"covariance2": [[1, 1], [0, 1]]}, "covariance2 must be symmetric"),
        ({"covariance2": [[1, 2], [2, 1]]}, "covariance2 must be positive"),
        ({"covariance": -np.eye(2)}, "covariance must be positive"),
        ({"mean2": [1, 2, 3]}, "mean2 must have shape"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(wl.InputError, match=message):
        wl.gaussian_wasserstein(**{"covariance": np.eye(2), "covariance2": np.eye(2)} | arguments)
