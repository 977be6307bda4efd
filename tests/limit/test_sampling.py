"""`sample_limit`."""

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit._limit.sampling import pivoted_cholesky
from widelimit.layers import Dense, Nonlinearity, Sequential


def test_outputs_are_independent_with_the_kernel_as_covariance(rng):
    net, x = wl.MLP([4, 4], outputs=2, bias_variance=0.1), rng.normal(size=(3, 2))
    values = wl.sample_limit(net, x, 50_000, rng=rng).reshape(-1, 6)
    products = values[:, :, None] * values[:, None]
    error = products.mean(axis=0) - np.kron(wl.nngp(net, x), np.eye(2))
    assert (np.abs(error) < 4 * stats.sem(products)).all()
    assert stats.normaltest(values.sum(axis=1)).pvalue > 1e-3


def test_draws_stay_in_the_range_of_a_singular_kernel(rng):
    x = np.array([[1, 2], [0, 0], [3, 6], [1, 2], [1, 0]])
    values = wl.sample_limit(wl.MLP([8]), x, 100, rng=rng)
    np.testing.assert_array_equal(values[:, 0], values[:, 3])
    np.testing.assert_allclose(3 * values[:, 0], values[:, 2], rtol=0, atol=1e-13)
    assert not values[:, 1].any()
    assert not wl.sample_limit(wl.MLP([8]), np.zeros((2, 2)), 5, rng=rng).any()


@pytest.mark.parametrize(("count", "rank"), [(256, 256), (600, 600), (600, 256), (600, 300)])
def test_the_factor_finds_a_planted_rank(count, rank, rng):
    planted = rng.normal(size=(rank, count))
    planted /= np.linalg.norm(planted, axis=0)
    factor = pivoted_cholesky(planted.T @ planted)
    assert factor.shape == (rank, count)
    np.testing.assert_allclose(factor.T @ factor, planted.T @ planted, rtol=0, atol=1e-13)


def test_a_matrix_of_rounding_errors_has_no_rank():
    assert pivoted_cholesky(np.array([[1e-30, 1e-17], [1e-17, 0]])).shape == (0, 2)


def test_a_tiny_input_is_not_lost_beside_a_huge_one(rng):
    scales = np.array([[1e-150], [1e150]])
    values = wl.sample_limit(wl.MLP([], weight_variance=2), np.eye(2) * scales, 5000, rng=rng)
    assert stats.kstest((values / scales).ravel(), "norm").pvalue > 1e-3


def test_a_limit_that_is_not_gaussian_is_refused():
    with pytest.raises(wl.InputError, match="End net in a Dense"):
        wl.sample_limit(Sequential(Dense(3), Nonlinearity("relu")), [[1.0]], 5)
