"""The kernel and the estimators inside scikit-learn."""

import pickle

import numpy as np
import pytest
from cases import assert_agrees
from sklearn import datasets
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import widelimit as wl
from widelimit.layers import Conv, Dense, Flatten, Nonlinearity, Sequential
from widelimit.sklearn import NetworkClassifier, NetworkKernel, NetworkRegressor

NET = wl.MLP([64, 64], weight_variance=2, bias_variance=0.1)


@pytest.fixture
def data(rng):
    x = rng.normal(size=(40, 3))
    return x, 2 + np.sin(2 * x[:, 0]) + 0.3 * rng.normal(size=40), rng.normal(size=(5, 3))


@parametrize_with_checks([NetworkRegressor(NET), NetworkClassifier()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_the_kernel_gives_our_posterior_in_other_estimators(data):
    x, y, tests = data
    ours = wl.posterior(NET, x, y, kernel="ntk", noise_variance=0.1).predict(tests)
    kernel = NetworkKernel(NET, kernel="ntk")
    process = GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None).fit(x, y)
    mean, deviation = process.predict(tests, return_std=True)
    assert_agrees(mean, ours.mean, 1e-10)
    assert_agrees(deviation**2, ours.variance, 1e-10)
    assert_agrees(KernelRidge(0.1, kernel=kernel).fit(x, y).predict(tests), ours.mean, 1e-10)
    assert cross_val_score(SVC(kernel=kernel), *datasets.load_iris(return_X_y=True)).mean() > 0.93


def test_the_gradient_for_a_linear_network(data):
    x = data[0]
    kernel = NetworkKernel(wl.MLP([4], activation="identity", weight_variance=3, bias_variance=0.5))
    _, gradient = kernel(x, eval_gradient=True)  # Of w (w x·x′ / 3 + b) + b, in log b and log w.
    assert_agrees(gradient, np.dstack([np.full((40, 40), 2), 6 * x @ x.T + 1.5]), 1e-8)
    assert NetworkKernel(wl.MLP([4]))(x, eval_gradient=True)[1].shape == (40, 40, 1)
    assert NetworkKernel(NET, bias_variance_bounds="fixed").theta == pytest.approx([np.log(2)])


def test_scikit_learn_tunes_the_kernel_to_the_optimum_that_tune_finds(data):
    x, y, _ = data
    process = GaussianProcessRegressor(NetworkKernel(NET) + WhiteKernel(0.1)).fit(x, y)
    tuned = wl.tune(NET, x, y)
    likelihood = process.log_marginal_likelihood_value_
    assert likelihood == pytest.approx(tuned.log_marginal_likelihood, abs=0.01)
    weight_variance = process.kernel_.k1.network.weight_variance
    assert weight_variance == pytest.approx(tuned.net.weight_variance, rel=0.1)


@pytest.mark.parametrize("noise", [0, 1e-6, 0.2])
def test_a_given_noise_is_absolute_and_the_scale_is_the_likeliest(data, noise):
    x, y, tests = data
    model = NetworkRegressor(NET, noise_variance=noise).fit(x, y)
    mean, deviation = model.predict(tests, return_std=True, include_noise=False)
    kernel = ConstantKernel(1, (1e-6, 1e9)) * NetworkKernel(
        NET, weight_variance_bounds="fixed", bias_variance_bounds="fixed"
    )
    process = GaussianProcessRegressor(kernel, alpha=noise).fit(x, y - y.mean())
    theirs, their_deviation = process.predict(tests, return_std=True)
    # The squared scale is chosen on a grid with ten steps a decade.
    np.testing.assert_allclose(deviation, their_deviation, rtol=10 ** (1 / 40) - 1)
    assert_agrees(mean - y.mean(), theirs, 0.05)


@pytest.mark.parametrize("targets", [lambda y: 800 * y, lambda y: np.c_[1e-5 * y, y**3], np.round])
def test_giving_back_the_fitted_noise_changes_nothing(data, targets):
    x, y, tests = data
    kind = NetworkClassifier if targets is np.round else NetworkRegressor
    first = kind().fit(x, targets(y))
    second = kind(noise_variance=first.noise_variance_).fit(x, targets(y))
    np.testing.assert_allclose(second.noise_variance_, first.noise_variance_, rtol=1e-12)
    scores = (getattr(each, "decision_function", each.predict)(tests) for each in (first, second))
    np.testing.assert_allclose(*scores, rtol=1e-8)


def test_each_target_is_fitted_as_it_would_be_alone(data, rng, monkeypatch):
    x, _, tests = data
    y = np.sin(x[:, :1]) + [1, 0.001, 1, 0.1] * rng.normal(size=(40, 4))
    y[:, 2] = 7
    together = np.array(NetworkRegressor().fit(x, y).predict(tests, return_std=True))
    for column in range(4):
        alone = NetworkRegressor().fit(x, y[:, column]).predict(tests, return_std=True)
        assert_agrees(together[..., column], alone, 1e-7)
    monkeypatch.setattr("widelimit._limit.inference.scale_and_noise._FACTOR_ENTRIES", 1)
    with pytest.warns(wl.AccuracyWarning, match="one at a time"):
        NetworkRegressor().fit(x, y)


@pytest.mark.parametrize("y", [np.full(40, 0.1), np.diff(np.arange(41) * 0.1), np.full(40, 1e17)])
def test_targets_that_are_constant_up_to_rounding(data, y):
    x, _, tests = data
    mean, deviation = NetworkRegressor().fit(x, y).predict(tests, return_std=True)
    np.testing.assert_allclose(mean, y[0], rtol=1e-13)
    assert (deviation == NetworkRegressor().fit(x, 0 * y).predict(tests, True)[1]).all()


@pytest.mark.parametrize("scale", [1e-200, 1e200, 1e307])
def test_targets_whose_squares_leave_float64(data, scale):
    x, y, tests = data
    with pytest.warns(wl.AccuracyWarning, match="noise_variance_"):
        found = NetworkRegressor().fit(x, scale * y).predict(tests, return_std=True)
    assert_agrees(np.divide(found, scale), NetworkRegressor().fit(x, y).predict(tests, True), 1e-10)


@pytest.mark.parametrize("kind", [NetworkRegressor, NetworkClassifier])
def test_masked_values_are_refused_and_a_failed_fit_leaves_no_model(data, kind):
    x, y = data[0], data[1].round()
    masked = np.ma.masked_greater(x, 1)
    estimator = kind().fit(x, y)
    with pytest.raises(wl.InputError, match="X has masked"):
        estimator.predict(list(masked))
    for arguments in ((masked, y), (x, np.ma.masked_greater(y, 2))):
        with pytest.raises(wl.InputError, match="masked"):
            estimator.fit(*arguments)
    with pytest.raises(wl.InputError, match="Unknown kernel"):
        estimator.set_params(kernel="rbf").fit(x, y)
    with pytest.raises(NotFittedError):
        estimator.predict(x)


def test_the_kernel_and_tune_keep_the_check_of_channels():
    net = Sequential(Conv(2, 1), Flatten(), Dense(1), input_channels=3)
    images = np.sin(np.arange(24)).reshape(2, 2, 2, 3)
    assert NetworkKernel(net).network == net
    assert wl.tune(net, images, [1, -1]).net.input_channels == 3


def test_by_default_each_target_may_have_its_own_units(data):
    x, y, tests = data
    regressor = NetworkRegressor().fit(x, np.column_stack([y, 1e150 * y - 3e150]))
    mean, deviation = regressor.predict(tests, return_std=True)
    assert_agrees(mean[:, 1], 1e150 * (mean[:, 0] - 3), 1e-10)
    assert_agrees(deviation[:, 1], 1e150 * deviation[:, 0], 1e-10)


@pytest.mark.parametrize(
    ("estimator", "load", "least"),
    [
        (NetworkRegressor(), datasets.load_diabetes, 0.45),  # Linear regression scores 0.48.
        (NetworkClassifier(), datasets.load_iris, 0.94),
    ],
)
def test_the_defaults_work_on_ordinary_data(estimator, load, least):
    assert cross_val_score(estimator, *load(return_X_y=True), cv=3).mean() > least


def test_the_defaults_beat_those_of_svc_on_columns_from_a_thousandth_to_thousands():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    ours, theirs = (cross_val_score(each, x, y, cv=3) for each in (NetworkClassifier(), SVC()))
    assert ours.mean() > theirs.mean()


def test_in_a_pipeline_a_grid_search_and_a_pickle():
    x, y = datasets.load_wine(return_X_y=True)
    grid = {"networkclassifier__net": [wl.MLP([8], weight_variance=0), NET]}
    search = GridSearchCV(make_pipeline(StandardScaler(), NetworkClassifier()), grid).fit(x, y)
    assert search.best_params_ == {"networkclassifier__net": NET}
    assert search.best_score_ > 0.95
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(x), search.predict(x))


def test_images_as_they_are_or_as_rows():
    net = Sequential(Conv(8, 3, bias_variance=0.1), Nonlinearity("relu"), Flatten(), Dense(1))
    rows, labels = (each[:200] for each in datasets.load_digits(return_X_y=True))
    images = rows.reshape(-1, 8, 8, 1)
    direct = NetworkClassifier(net).fit(images[:150], labels[:150])
    reshaped = NetworkClassifier(net, image_shape=(8, 8, 1)).fit(rows[:150], labels[:150])
    assert direct.score(images[150:], labels[150:]) > 0.9
    assert_agrees(reshaped.decision_function(rows), direct.decision_function(images), 0)
    assert_agrees(NetworkKernel(net, image_shape=(8, 8, 1))(rows[:3]), wl.nngp(net, images[:3]), 0)
    with pytest.raises(wl.InputError, match="image_shape must be"):
        NetworkClassifier(net, image_shape=(8, 8)).fit(rows, labels)


def test_a_small_signal_on_a_large_offset_is_not_a_constant():
    x = np.random.default_rng(0).normal(size=(1500, 2))
    y = 1.7e9 + 3e-4 * x[:, 0]
    assert NetworkRegressor().fit(x, y).score(x, y) > 0.999


@pytest.mark.filterwarnings("ignore:The squares of y")
@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_the_score_does_not_depend_on_the_unit(unit):
    x, noise = np.split(np.random.default_rng(0).normal(size=(40, 3)), [2], axis=1)
    y = x[:, 0] + noise[:, 0]
    expected = r2_score(y, NetworkRegressor().fit(x, y).predict(x))
    assert NetworkRegressor().fit(x, unit * y).score(x, unit * y) == pytest.approx(expected)


@pytest.mark.parametrize("estimator", [NetworkRegressor, NetworkClassifier])
def test_scores_refuse_masked_targets_and_a_given_noise_is_kept(estimator):
    x, y = np.eye(4), np.array([0, 1, 0, 1])
    fitted = estimator(noise_variance=0.1).fit(x, y)
    assert fitted.noise_variance_ == 0.1
    with pytest.raises(wl.InputError, match="masked"):
        fitted.score(x, np.ma.masked_equal(y, 1))
