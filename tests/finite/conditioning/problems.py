"""Regression problems, and the comparison in standard errors."""

import numpy as np

import widelimit as wl


def regression(rows, tests=3, features=8):
    """x, y and x_test."""
    generator = np.random.default_rng(rows)
    x = generator.standard_normal((rows + tests, features))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] / 2 + 0.3 * generator.standard_normal(len(x))
    return x[:rows], y[:rows], x[rows:]


def linear(*hidden):
    return wl.MLP(hidden, activation="identity", bias_variance=0.1)


def fit(net, x, y, **options):
    return wl.finite_posterior(
        net, x, y, **{"noise_variance": 0.1, "rng": 0, "workers": 1} | options
    )


def assert_within_errors(found, expected, *errors):
    scores = (np.asarray(found) - expected) / np.sqrt(sum(np.square(each) for each in errors))
    assert np.abs(scores).max() < 4, scores


def assert_same_posterior(found, mean, variance, mean_error=0, variance_error=0):
    assert_within_errors(found.mean, mean, found.mean_standard_error, mean_error)
    assert_within_errors(found.variance, variance, found.variance_standard_error, variance_error)
