"""`tune`, and the defaults that the estimators and the command share."""

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit._networks.graph.rescaling import mean_variances, with_variances
from widelimit.layers import Conv, Dense, Flatten, Nonlinearity, Residual, Sequential
from widelimit.sklearn import NetworkClassifier, NetworkRegressor

TRUTH = wl.MLP([8] * 3, activation="erf", weight_variance=3, bias_variance=0.3, outputs=30)


def observed(net, x, noise, rng):
    values = wl.sample_limit(net, x, 1, rng=rng)[0]
    return values + noise**0.5 * rng.normal(size=values.shape)


def test_it_finds_the_variances_and_the_depth_that_drew_the_data(rng):
    x = rng.normal(size=(60, 2))
    y = observed(TRUTH, x, 0.02, rng)
    tuned = wl.tune(wl.MLP([8], activation="erf"), x, y, depths=[1, 3, 9])
    assert tuned.net.hidden == (8, 8, 8)
    fitted = wl.posterior(tuned.net, x, y, noise_variance=tuned.noise_variance)
    assert fitted.log_marginal_likelihood == pytest.approx(tuned.log_marginal_likelihood)
    truth = wl.posterior(TRUTH, x, y, noise_variance=0.02).log_marginal_likelihood
    # Wilks's theorem: twice the gain over the truth is χ² in the three tuned variances.
    assert 0 < 2 * (tuned.log_marginal_likelihood - truth) < stats.chi2(3).isf(1e-4)


def test_no_nearby_variances_are_likelier_for_images_with_known_noise(rng):
    net = Sequential(Conv(4, 2), Nonlinearity("relu"), Flatten(), Dense(3, weight_variance=3))
    x = rng.normal(size=(25, 2, 2, 1))
    y = observed(with_variances(net, 3, 0.5), x, 0.1, rng)
    tuned = wl.tune(net, x, y, kernel="ntk", noise_variance=0.1)
    assert tuned.noise_variance == 0.1
    for factors in [(1.1, 1), (0.9, 1), (1, 1.5), (1, 0.6)]:
        nearby = with_variances(net, *np.multiply(mean_variances(tuned.net), factors))
        fitted = wl.posterior(nearby, x, y, kernel="ntk", noise_variance=0.1)
        assert fitted.log_marginal_likelihood < tuned.log_marginal_likelihood


def test_layers_keep_their_proportions():
    net = with_variances(wl.MLP([4], weight_variance=[1, 3]), 4, 0.5)
    assert (net.weight_variances, net.bias_variances) == ((2, 6), (0.5, 0.5))
    nested = Sequential(Sequential(Conv(2, 3, stride=2)), Residual(Dense(2, bias_variance=1)))
    assert with_variances(nested, 2, 1) == Sequential(
        Conv(2, 3, stride=2, weight_variance=2),
        Residual(Dense(2, weight_variance=2, bias_variance=2)),
    )


@pytest.mark.parametrize("scale", [1e-4, 1e5])
def test_targets_in_any_units_are_not_taken_for_noise(scale, rng):
    truth, x = wl.MLP([8], weight_variance=scale), rng.normal(size=(30, 2))
    y = observed(truth, x, 0.01 * scale**2, rng)
    least = wl.posterior(truth, x, y, noise_variance=0.01 * scale**2).log_marginal_likelihood
    assert wl.tune(wl.MLP([8]), x, y).log_marginal_likelihood > least


def test_targets_beyond_the_searched_range_are_reported(rng):
    x = rng.normal(size=(10, 2))
    with pytest.warns(wl.AccuracyWarning, match="beyond the range"):
        wl.tune(wl.MLP([8]), x, 1e9 * x[:, 0])


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (wl.MLP([8]), {"depths": 3}, "depths must be a list"),
        (wl.MLP([8]), {"depths": [-1]}, "depths must be a whole number"),
        (wl.MLP([8], weight_variance=[1, 2]), {"depths": [2]}, "depths needs an MLP"),
        (wl.MLP([8]), {"noise_variance": 0}, "y is impossible"),
    ],
)
def test_refusals(net, options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.tune(net, [[1], [1]], [1, 2], **options)


def test_the_default_noise_and_scale_give_honest_intervals_despite_copied_rows(rng):
    net, x = wl.MLP([8], bias_variance=0.5), rng.normal(size=(1300, 3))
    y = 500 + 40 * observed(net, x, 0.04, rng)[:, 0]
    rows = np.r_[:300, :30]
    regressor = NetworkRegressor(net).fit(x[rows], y[rows])
    assert abs(regressor.noise_variance_ / 64 - 1) < 4 * (2 / 300) ** 0.5
    mean, deviation = regressor.predict(x[300:], return_std=True)
    squares = (y[300:] - mean) ** 2 / deviation**2
    assert abs(squares.mean() - 1) < 4 * (2 / 300 + 2 / 1000) ** 0.5


def test_a_label_is_sure_far_from_the_boundary_and_even_on_it():
    x = np.c_[np.linspace(-2, 2, 40)]
    classifier = NetworkClassifier(wl.MLP([8], bias_variance=1)).fit(x, np.repeat(["a", "b"], 20))
    found = classifier.predict_proba([[-1.5], [1.5], [0]])[:, 1]
    assert found[0] < 0.05 and found[1] > 0.95  # Forty rows do not justify certainty.
    assert found[2] == pytest.approx(0.5, abs=1e-3)
