"""The vectorised normal variates: their bits, their arithmetic and their law."""

import numpy as np
import pytest
from scipy import stats

from widelimit._support import normals
from widelimit._support.normals import standard_normal


@pytest.fixture(scope="module")
def variates():
    return standard_normal(np.random.default_rng(1), 2**22)


def box_muller(radial, angular):
    """With NumPy's own logarithm and sines."""
    u, v = (((words >> np.uint64(12)) + 0.5) / 2**52 for words in (radial, angular))
    radius, angle = np.sqrt(-2 * np.log(u)), np.pi * (v - 0.5)
    return radius * np.cos(angle) * np.where(angular % 2, -1, 1), radius * np.sin(angle)


def test_each_lane_is_numpys_sfc64_through_box_muller():
    lanes = [np.random.SFC64(seed) for seed in range(128)]
    state = np.array([lane.state["state"]["state"] for lane in lanes]).T.ravel()
    values = np.empty((500, 2, 128))
    normals._fill(state, values.reshape(-1))
    words = np.array([lane.random_raw(1000) for lane in lanes]).T
    expected = np.stack(box_muller(words[::2], words[1::2]), axis=1)
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-14)


def test_the_extreme_words_give_the_far_tail_and_the_centre():
    shifted = np.uint64(2**64 - 1) >> np.arange(64, dtype=np.uint64)
    words = np.concatenate([shifted, ~shifted])
    state = np.concatenate([words, np.zeros(3 * 128, np.uint64)])  # The first word is then `a`.
    values = np.empty((2, 128))
    normals._fill(state, values.reshape(-1))
    radii = np.hypot(*values)
    np.testing.assert_allclose(radii, np.hypot(*box_muller(words, words)), rtol=1e-14)
    assert radii.max() > 8.57


def test_the_distribution_function_and_the_moments(variates):
    assert stats.kstest(variates[: 2**20], "norm").pvalue > 1e-3
    powers = np.ones_like(variates)
    for moment in (0, 1, 0, 3, 0, 15):
        powers *= variates
        assert abs(powers.mean() - moment) < 4 * stats.sem(powers)


def test_both_tails_out_to_five_deviations(rng):
    edges = np.array([-9, -5, -4.5, -4, -3.5, -3, 3, 3.5, 4, 4.5, 5, 9])
    batches = (standard_normal(rng, 10**6) for _ in range(100))
    counts = sum(np.histogram(batch[np.abs(batch) > 3], edges)[0] for batch in batches)
    expected = 1e8 * np.diff(stats.norm.cdf(edges))
    assert np.delete(np.abs(counts - expected) / np.sqrt(expected), 5).max() < 4


@pytest.mark.parametrize("lag", [1, 2, 127, 128, 129, 256])
def test_neighbours_pairs_and_rounds_are_independent(variates, lag):
    for values in (variates, variates**2 - 1):
        products = values[lag:] * values[:-lag]
        assert abs(products.mean()) < 4 * stats.sem(products)


@pytest.mark.parametrize("shape", [5, (3, 0), (7, 1001)])
def test_a_generator_advances_and_a_seed_repeats(shape):
    generator = np.random.default_rng(3)
    first, second = standard_normal(generator, shape), standard_normal(generator, shape)
    assert first.shape == np.empty(shape).shape
    assert not np.isin(first, second).any()
    np.testing.assert_array_equal(first, standard_normal(np.random.default_rng(3), shape))
