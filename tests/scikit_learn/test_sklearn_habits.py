"""Probabilities, weights, covariances, searches and large tables in the estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from cases import assert_agrees
from scipy import special
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import widelimit as wl
from widelimit._support import memory
from widelimit.layers import Conv, Dense, Flatten, Nonlinearity, Sequential
from widelimit.sklearn import NetworkClassifier, NetworkKernel, NetworkRegressor

NET = wl.MLP([256, 256], weight_variance=2, bias_variance=0.1)
IMAGE_NET = Sequential(Conv(4, 2, bias_variance=0.1), Nonlinearity("relu"), Flatten(), Dense(1))


def curve(rng, rows, features=2):
    x = rng.normal(size=(rows, features))
    return x, 5 + np.sin(2 * x[:, 0]) + 0.3 * rng.normal(size=rows)


@pytest.mark.slow
@parametrize_with_checks(
    [kind(tune=True, activation="erf", depth=1) for kind in (NetworkRegressor, NetworkClassifier)]
)
def test_scikit_learns_own_checks_with_tuning(estimator, check):
    check(estimator)


@pytest.mark.parametrize("inducing", [None, 40])
@pytest.mark.parametrize(
    ("slopes", "offsets"),
    [([0, 1], [0, 0]), ([0, 6], [0, 0]), ([0, 1], [0, -2.5]), ([-2, 0, 2], [0, 1, 0])],
    ids=["overlapping", "nearly separate", "rare", "three"],
)
def test_probabilities_come_close_to_the_true_ones(slopes, offsets, inducing, rng):
    x = rng.normal(size=(3000, 2))
    truth = special.softmax(x[:, :1] * slopes + offsets, axis=1)
    labels = rng.multinomial(1, truth).argmax(axis=1)
    model = NetworkClassifier(inducing=inducing).fit(x[:1000], labels[:1000])
    found = model.predict_proba(x[1000:])
    assert (found.argmax(axis=1) == model.predict(x[1000:])).all()
    np.testing.assert_allclose(found.sum(axis=1), 1, rtol=1e-14)
    excess_log_loss = special.rel_entr(truth[1000:], found).sum(axis=1).mean()
    assert excess_log_loss < 0.02


def test_labels_that_the_inputs_do_not_predict_get_their_base_rate(rng):
    x, labels = rng.normal(size=(600, 30)), rng.random(600) < 0.2
    found = NetworkClassifier().fit(x, labels).predict_proba(rng.normal(size=(300, 30)))[:, 1]
    assert abs(found.mean() - 0.2) < 3 * (0.2 * 0.8 / 600) ** 0.5


def test_inputs_that_repeat_are_predicted_with_confidence():
    """Without its own corner, each corner of exclusive-or would be predicted wrongly."""
    x, labels = np.tile([[1, 1], [1, -1], [-1, 1], [-1, -1]], (25, 1)), np.tile([0, 1, 1, 0], 25)
    found = NetworkClassifier().fit(x, labels).predict_proba(x[:4])
    assert found[range(4), labels[:4]] == pytest.approx(101 / 102, abs=0.005)  # Laplace's rule.


@pytest.mark.parametrize("options", [{}, {"noise_variance": 0.1}, {"inducing": np.eye(2) - 0.2}])
@pytest.mark.parametrize("kind", [NetworkRegressor, NetworkClassifier])
def test_whole_weights_are_copies(kind, options, rng):
    (x, y), counts = curve(rng, 50), rng.integers(0, 4, 50)
    y, method = (y, "predict") if kind is NetworkRegressor else (y.round(), "predict_proba")
    weighted = kind(**options).fit(x, y, sample_weight=counts)
    copied = kind(**options).fit(x.repeat(counts, axis=0), y.repeat(counts))
    assert_agrees(getattr(weighted, method)(x), getattr(copied, method)(x), 1e-7)


@pytest.mark.parametrize("targets", [lambda y: y, lambda y: np.c_[y, 100 * np.sin(9 * y)]])
def test_weights_and_covariances_against_scikit_learns_process(targets, rng):
    (x, y), weights, tests = curve(rng, 40), rng.uniform(0.1, 3, 40), rng.normal(size=(5, 2))
    model = NetworkRegressor().fit(x, targets(y), sample_weight=weights)
    mean, covariance = model.predict(tests, return_cov=True, include_noise=False)
    assert covariance.shape == (5, 5, *targets(y).shape[1:])
    parts = getattr(model._model, "parts", [model._model])
    noise, scale = np.ravel(model.noise_variance_)[0], np.ravel(parts[0].scale)[0]
    kernel, offset = ConstantKernel(scale**2) * NetworkKernel(NET), np.average(y, weights=weights)
    process = GaussianProcessRegressor(kernel, alpha=noise / weights, optimizer=None)
    theirs = process.fit(x, y - offset).predict(tests, return_cov=True)
    assert_agrees(mean.reshape(5, -1)[:, 0], theirs[0] + offset, 1e-10)
    assert_agrees(covariance.reshape(5, 5, -1)[..., 0], theirs[1], 1e-10)
    for noisy in (False, True):
        deviation = model.predict(tests, return_std=True, include_noise=noisy)[1]
        found = model.predict(tests, return_cov=True, include_noise=noisy)[1]
        assert_agrees(found[range(5), range(5)], deviation**2, 1e-10)
        assert (found[0, 1] == covariance[0, 1]).all()


@pytest.mark.parametrize("inducing", [None, 30])
def test_small_weights_mute_outliers_and_their_unit_is_free(inducing, rng):
    x, y = curve(rng, 300)
    weights = np.where(np.arange(300) < 30, 1e-6, 1)
    clean = NetworkRegressor(inducing=inducing).fit(x, y).predict(x)
    fits = (
        NetworkRegressor(inducing=inducing).fit(x, y + 100 * (weights < 1), unit * weights)
        for unit in (1, 1e-4)
    )
    first, second = (fit.predict(x) for fit in fits)
    assert np.std(first - clean) < 0.1
    assert_agrees(second, first, 1e-8)


def test_large_weights_warn_and_the_advice_helps(rng):
    (x, y), (tests, truth) = curve(rng, 150), curve(rng, 500)
    weights = rng.uniform(500, 2000, 150)
    with pytest.warns(wl.AccuracyWarning, match="divide them by their mean"):
        heavy = NetworkRegressor().fit(x, y, weights)
    advised = NetworkRegressor().fit(x, y, weights / weights.mean())
    assert advised.score(tests, truth) > heavy.score(tests, truth)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 1], "one for each"), ([1, -1, 1], "from -1"), ([0] * 3, "zero"), ([1, np.nan, 1], "NaN")],
)
def test_bad_weights(weights, message):
    for kind in (NetworkRegressor, NetworkClassifier):
        with pytest.raises(wl.InputError, match=message):
            kind().fit(np.eye(3), [0, 1, 1], sample_weight=weights)


@pytest.mark.parametrize(("rows", "inducing"), [(1000, None), (10_000, 400)])
def test_intervals_with_the_noise_cover_new_observations(rows, inducing, rng):
    model = NetworkRegressor(inducing=inducing).fit(*curve(rng, rows))
    tests, truth = curve(rng, 2000)
    mean, deviation = model.predict(tests, return_std=True)
    assert model.noise_variance_ == pytest.approx(0.09, rel=4 * (2 / 1000) ** 0.5)
    assert abs(np.mean(abs(truth - mean) < 1.96 * deviation) - 0.95) < 4 * (0.0475 / 1000) ** 0.5
    with pytest.raises(wl.InputError, match="not for both"):
        model.predict(tests, return_std=True, return_cov=True)


def test_a_grid_search_over_the_settings_of_the_network(rng):
    x = rng.uniform(-2, 2, (60, 1))
    grid = {
        "depth": [0, 2],
        "activation": ["relu", wl.activation("erf")],
        "weight_variance": [1.5],
        "bias_variance": [0, 1],
    }
    search = GridSearchCV(NetworkRegressor(), grid, cv=2, error_score="raise")
    search.fit(x, x[:, 0] ** 2 + 0.05 * rng.normal(size=60))
    best = search.best_params_
    assert (best["depth"], best["bias_variance"]) == (2, 1)
    expected = wl.MLP(
        [256] * 2, activation=best["activation"], weight_variance=1.5, bias_variance=1
    )
    assert search.best_estimator_.net_ == expected
    assert clone(NetworkKernel(**best)).network == expected
    with pytest.raises(wl.InputError, match="need an MLP"):
        NetworkRegressor(IMAGE_NET, depth=2).fit(np.ones((2, 2, 2, 1)), [1, 2])


def test_tuning_finds_the_features_that_matter(rng):
    (x, y), (tests, truth) = curve(rng, 150, 6), curve(rng, 500, 6)
    tuned = NetworkRegressor(tune=True).fit(x, y)
    assert tuned.feature_scales_[0] > 2 * tuned.feature_scales_[1:].max()
    assert tuned.score(tests, truth) > 0.7 > NetworkRegressor().fit(x, y).score(tests, truth)
    alone = NetworkRegressor(tune=True, workers=1).fit(x, y)
    assert (alone.predict(tests) == tuned.predict(tests)).all()


@pytest.mark.parametrize("tune", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_discrete_features_keep_their_frequencies(tune, rng):
    x = rng.integers(0, 2, (400, 3))
    chance, options = 0.15 + 0.7 * x[:, 0], {"tune": tune, "depth": 2}
    y = rng.random(400) < chance
    found = NetworkClassifier(**options).fit(x, y).predict_proba(x)[:, 1]
    assert np.abs(found - chance).max() < 4 * (0.15 * 0.85 / 50) ** 0.5
    noise = NetworkRegressor(**options).fit(x, y).noise_variance_
    assert noise == pytest.approx(0.15 * 0.85, abs=4 * 0.25 / 400**0.5)
    parity = x.sum(axis=1) % 2
    assert NetworkClassifier(**options).fit(x, parity).score(x, parity) == 1


@pytest.mark.slow
def test_tuning_keeps_the_probabilities_of_a_rare_separate_class(rng):
    x = rng.normal(size=(4000, 3))
    labels = x[:, 0] > 2.5
    plain, tuned = (
        log_loss(labels[2000:], model.fit(x[:2000], labels[:2000]).predict_proba(x[2000:]))
        for model in (NetworkClassifier(), NetworkClassifier(tune=True))
    )
    assert tuned < plain


def test_tuning_keeps_what_is_given(rng):
    x, y = curve(rng, 30, 4)
    net = NetworkRegressor(tune=True, depth=2, bias_variance=0.7).fit(x, y).net_
    assert (len(net.hidden), net.bias_variance) == (2, 0.7)
    net = NetworkRegressor(wl.MLP([5], activation="sin"), tune=True).fit(x, y).net_
    assert (net.hidden, net.activation.name) == ((5,), "sin") and net.bias_variance > 0
    images = NetworkRegressor(IMAGE_NET, tune=True, image_shape=(2, 2, 1)).fit(x, y)
    assert images.feature_scales_ is None and images.net_ != IMAGE_NET


def test_inducing_inputs_take_the_tuned_scales_and_must_keep_their_order(rng):
    x, y = curve(rng, 30)
    frame, options = pd.DataFrame(x, columns=["a", "b"]), {"tune": True, "depth": 1}
    assert NetworkRegressor(inducing=frame, **options).fit(frame, y).inducing_ is None
    with pytest.raises(wl.InputError, match="same order"):
        NetworkRegressor(inducing=frame[["b", "a"]]).fit(frame, y)


@pytest.mark.parametrize("kind", [NetworkRegressor, NetworkClassifier])
def test_where_an_exact_fit_would_be_refused_it_is_sparse_and_says_so(kind, rng, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 0)  # Small requests still pass.
    x, y = curve(rng, 4000)
    y = y if kind is NetworkRegressor else y > 5
    with pytest.warns(wl.AccuracyWarning, match="sparse approximation, with 500 inducing rows"):
        model = kind(workers=2).fit(x, y)
    assert model.inducing_ == 500 and model.score(x, y) > 0.8
    assert (kind(inducing=500).fit(x, y).predict(x) == model.predict(x)).all()


def test_each_target_of_a_sparse_fit_is_as_it_would_be_alone_and_they_share_memory(rng):
    x = rng.normal(size=(500, 3))
    y = np.sin(x[:, :1]) + [1, 0.01, 0] * rng.normal(size=(500, 3))
    y[:, 2] = 7
    together = NetworkRegressor(inducing=100).fit(x, y)
    for column in range(3):
        alone = NetworkRegressor(inducing=100).fit(x, y[:, column])
        found = np.array(together.predict(x[:5], True))[..., column]
        assert_agrees(found, alone.predict(x[:5], True), 1e-9)
    assert len(pickle.dumps(together)) < 1.3 * len(pickle.dumps(alone))


def test_dask_tells_two_fits_apart():
    tokenize = pytest.importorskip("dask.base").tokenize
    first, second = (NetworkRegressor().fit(np.eye(3), y) for y in ([1, 2, 3], [3, 1, 0]))
    assert tokenize(first) != tokenize(second)
