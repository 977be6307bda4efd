"""What is chosen by default must hold on the whole table, and cover as often as it says."""

import numpy as np
import pytest
from cases import assert_agrees
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import widelimit as wl
from widelimit._limit.inference.subsets import neighbourhoods, with_rare_rows
from widelimit.sklearn import NetworkClassifier, NetworkRegressor

NET = wl.MLP([8, 8], weight_variance=2, bias_variance=0.5)


def assert_covers(errors, deviations):
    """Of 500 independent errors, 95% less four standard errors. Far wider bands fail too."""
    assert np.mean(abs(errors) < 1.96 * deviations) > 0.95 - 4 * (0.95 * 0.05 / 500) ** 0.5
    assert np.mean(deviations**2) < 2 * np.mean(errors**2)


def waves(rng, rows):
    """A function that a few inducing rows cannot follow, under noise of deviation 0.1."""
    x = rng.uniform(-1.7, 1.7, (rows, 2))
    function = np.sin(5 * x[:, 0]) * np.cos(4 * x[:, 1])
    return x, function + 0.1 * rng.normal(size=rows), function


@pytest.mark.parametrize("shape", [(40,), (40, 3)])
def test_the_posterior_takes_the_likeliest_noise(shape, rng):
    x = rng.uniform(-2, 2, (40, 1))
    x[:8] = x[8:16]
    functions = wl.sample_limit(NET, x, np.prod(shape) // 40, rng=rng)  # So its scale is kept.
    y = functions.T.reshape(shape) + 0.1 * rng.normal(size=shape)
    fitted, kernel = wl.posterior(NET, x, y), wl.nngp(NET, x)
    assert fitted.kernel_scale == 1

    def likelihood(noise):
        return stats.multivariate_normal(cov=kernel + noise * np.eye(40)).logpdf(y.T).sum()

    others = fitted.noise_variance * np.r_[0.99, 1.01, np.geomspace(1e-4, 1e4, 10)]
    assert likelihood(fitted.noise_variance) > max(map(likelihood, others))
    again = wl.posterior(NET, x, y, noise_variance=fitted.noise_variance)
    assert again.predict(x).to_dict() == fitted.predict(x).to_dict()


def test_the_default_posterior_covers_functions_of_its_prior(rng):
    scores = []
    for _ in range(40):
        x = rng.uniform(-2, 2, (41, 1))
        function = wl.sample_limit(NET, x, 1, rng=rng)[0, :, 0]
        found = wl.posterior(NET, x[1:], function[1:] + 0.1 * rng.normal(size=40)).predict(x[:1])
        scores.append((found.mean[0] - function[0]) ** 2 / found.variance[0])
    assert abs(np.mean(scores) - 1) < 4 * (2 / 40) ** 0.5


@pytest.mark.parametrize("activation", ["relu", "erf", "tanh"])
def test_the_default_band_covers_a_noisy_sine(activation, rng):
    net, covered = wl.MLP([8, 8], activation=activation, weight_variance=2, bias_variance=0.5), []
    for _ in range(25):
        x, tests = rng.uniform(-2, 2, (40, 1)), rng.uniform(-2, 2, (100, 1))
        found = wl.posterior(net, x, np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=40)).predict(tests)
        covered.append(
            np.mean((found.mean - np.sin(2 * tests[:, 0])) ** 2 < 1.96**2 * found.variance)
        )
    assert np.mean(covered) > max(0.95 - 4 * stats.sem(covered), 0.85)


def test_data_without_noise_are_still_interpolated(rng):
    x = rng.normal(size=(60, 2))
    y = wl.sample_limit(NET, x, 1, rng=rng)[0, :, 0]
    assert_agrees(wl.posterior(NET, x, y).predict(x).mean, y, 1e-2)


@pytest.mark.parametrize("inducing", [None, 100])
@pytest.mark.parametrize(
    ("frequency", "size", "noise"), [(6, 1, 0.1), (6, 1, 0), (2, 1000, 0.1), (2, 0.001, 0.1)]
)
def test_a_prior_of_the_wrong_scale_is_rescaled(frequency, size, noise, inducing, rng, caplog):
    x, tests = rng.uniform(-2, 2, (400, 1)), np.linspace(-2, 2, 500)[:, None]
    y = size * (np.sin(frequency * x[:, 0]) + noise * rng.normal(size=400))
    fitted = wl.posterior(NET, x, y, inducing=inducing)
    found = fitted.predict(tests)
    errors = found.mean - size * np.sin(frequency * tests[:, 0])
    assert np.std(errors) < 0.05 * size and np.mean(errors**2 < 1.96**2 * found.variance) > 0.8
    assert fitted.noise_variance**0.5 == pytest.approx(noise * size, abs=0.02 * size)
    assert ("multiplied the kernel" in caplog.text) == (fitted.kernel_scale != 1)


def test_a_rescaled_posterior_against_the_textbook(rng):
    x, tests = rng.normal(size=(30, 2)), rng.normal(size=(3, 2))
    y = 1000 * (np.sin(x) + 0.1 * rng.normal(size=(30, 2)))
    fitted = wl.posterior(NET, x, y)
    kernel = fitted.kernel_scale * wl.nngp(NET, np.r_[x, tests])
    noisy = kernel[:30, :30] + fitted.noise_variance * np.eye(30)
    weights, found = (
        np.linalg.solve(noisy, kernel[:30, 30:]).T,
        fitted.predict(tests, full_covariance=True),
    )
    assert fitted.kernel_scale > 1e4
    assert_agrees(found.mean, weights @ y, 1e-6)
    assert_agrees(found.covariance, kernel[30:, 30:] - weights @ kernel[:30, 30:], 1e-6)
    likelihood = stats.multivariate_normal(cov=noisy).logpdf(y.T).sum()
    assert fitted.log_marginal_likelihood == pytest.approx(likelihood, rel=1e-6)
    draws = fitted.sample(tests, 4000, rng=0)
    assert draws.var(axis=0)[:, 0] == pytest.approx(found.variance, rel=4 * (2 / 4000) ** 0.5)
    with pytest.raises(wl.FloatRangeError, match="Scale y down"):
        wl.posterior(NET, x, 1e200 * y)


@pytest.mark.parametrize("y", [0, 1e-200, 1])
@pytest.mark.parametrize("x", [0, 1])
@pytest.mark.parametrize("inducing", [None, np.ones((1, 2))])
def test_degenerate_data_give_finite_posteriors(x, y, inducing, rng):
    x = x * rng.normal(size=(6, 2))
    found = wl.posterior(wl.MLP([8]), x, np.full(6, y), inducing=inducing).predict(np.eye(2))
    assert np.isfinite([found.mean, found.variance]).all()


@pytest.mark.parametrize(
    ("rows", "values", "inducing"), [(2100, None, None), (20_000, 3, None), (20_000, None, 20)]
)
def test_six_unusual_targets_count_towards_the_noise(rows, values, inducing, rng):
    x = rng.integers(0, values, (rows, 3)) if values else rng.normal(size=(rows, 3))
    y = np.zeros(rows)
    y[rng.choice(rows, 6, replace=False)] = 10
    model = NetworkRegressor(inducing=inducing).fit(x, y)
    assert model.noise_variance_ == pytest.approx(y.var(), rel=0.05)


def test_detail_that_only_the_whole_table_resolves_is_not_noise(rng):
    x = rng.uniform(-1, 1, (2100, 1))
    y = np.sin(1500 * x[:, 0]) + 0.05 * rng.normal(size=2100)
    net = wl.MLP([8], activation="rbf", weight_variance=1e5)
    noise = NetworkRegressor(net).fit(x, y).noise_variance_
    assert noise == pytest.approx(0.05**2, rel=4 * (2 / 500) ** 0.5)


def test_tuning_sees_a_rare_class(rng):
    x = rng.normal(size=(50_000, 4))
    model = NetworkClassifier(tune=True, depth=1, activation="relu", inducing=20)
    scales = model.fit(x, x[:, 2] > 3.4).feature_scales_
    assert scales[2] > 1.5 * np.delete(scales, 2).max()


@pytest.mark.parametrize("noise", [None, 0.01])
def test_a_sparse_fit_tells_what_it_misses_from_the_noise(noise, rng):
    (x, y, _), (tests, observed, function) = waves(rng, 2000), waves(rng, 500)
    model = NetworkRegressor(inducing=30, noise_variance=noise).fit(x, y)
    assert model.noise_variance_ == pytest.approx(0.01, rel=0.3)
    mean, deviation = model.predict(tests, return_std=True, include_noise=False)
    assert np.std(mean - function) > 0.3
    assert_covers(mean - function, deviation)
    assert_covers(mean - observed, model.predict(tests, return_std=True)[1])
    covariance = model.predict(tests[[0, 0, 1]], return_cov=True, include_noise=False)[1]
    assert_agrees(covariance[[0, 0, 2], [0, 1, 2]], deviation[[0, 0, 1]] ** 2, 1e-10)
    again = NetworkRegressor(inducing=30, noise_variance=model.noise_variance_).fit(x, y)
    assert_agrees(
        again.predict(tests, return_std=True), model.predict(tests, return_std=True), 1e-9
    )


def test_a_sparse_posterior_does_so_too(rng):
    (x, y, _), (tests, _, function) = waves(rng, 2000), waves(rng, 500)
    fitted = wl.posterior(NET, x, y, inducing=30)
    found = fitted.predict(tests)
    assert fitted.noise_variance == pytest.approx(0.01, rel=0.3)
    assert_covers(found.mean - function, np.sqrt(found.variance))
    draws = fitted.sample(tests[[0, 0]], 4000, rng=0)
    assert (draws[:, 0] == draws[:, 1]).all()
    assert draws.var() == pytest.approx(found.variance[0], rel=4 * (2 / 4000) ** 0.5)


@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.parametrize("rate", [0.0004, 0.02])
def test_rare_large_targets_do_not_pass_for_missed_detail(rate, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(40_000, 3))
    y = np.exp(x[:, 0] / 2) * (np.arange(len(x)) < rate * len(x))
    model = NetworkRegressor(inducing=100).fit(x, y)
    assert model.noise_variance_ == pytest.approx(y.var(), rel=0.05)
    assert np.median(model.predict(x[:99], return_std=True, include_noise=False)[1]) < 0.1 * y.std()


def test_a_sparse_fit_that_misses_nothing_stays_sure(rng):
    x = rng.normal(size=(3000, 3))
    model = NetworkRegressor(inducing=60).fit(x, x[:, 0] + rng.normal(size=3000))
    assert model.noise_variance_ == pytest.approx(1, rel=4 * (2 / 3000) ** 0.5)
    assert np.median(model.predict(x, return_std=True, include_noise=False)[1]) < 0.15


LOGITS = {
    "two classes": lambda x: [0 * x[1], 1.5 * x[0] - 8],
    "beside overlapping classes": lambda x: [0 * x[1], x[1], 1.5 * x[0] - 7.2],
    "beside separate classes": lambda x: [-4 * x[1], 4 * x[1], 1.5 * x[0] - 8 + 4 * abs(x[1])],
    "separate": lambda x: [0 * x[1], 30 * (x[0] - 3.1)],
}


@pytest.mark.parametrize("logits", LOGITS.values(), ids=LOGITS)
def test_a_rare_class_gets_its_rate_and_its_risk(logits, rng):
    x = rng.normal(size=(100_000, 3))
    truth = special.softmax(np.transpose(logits(x.T)), axis=1)
    labels = rng.multinomial(1, truth).argmax(axis=1)
    model = NetworkClassifier(inducing=50).fit(x, labels)
    found, events = model.predict_proba(x), np.sum(labels == labels.max())
    assert (found.argmax(axis=1) == model.predict(x)).all()
    assert abs(found[:, -1].sum() - events) < 2 * events**0.5
    riskiest = found[:, -1] >= np.quantile(found[:, -1], 0.99)
    expected = truth[riskiest, -1].sum()
    assert abs(found[riskiest, -1].sum() - expected) < 4 * expected**0.5
    assert expected > 0.1 * events


@given(st.integers(0, 1000), st.integers(1, 5))
def test_a_sample_keeps_rare_rows_and_stands_for_the_table(seed, rare):
    rng = np.random.default_rng(seed)
    values = np.zeros((5000, 1))
    values[rng.choice(5000, rare, replace=False)] = 1
    rows, stands_for = with_rare_rows(values, np.ones(5000), 400)
    assert len(set(rows)) == 400 and stands_for @ values[rows, 0] == rare
    assert stands_for.sum() == pytest.approx(5000, rel=4 / 400**0.5)


@given(st.integers(1, 300), st.integers(4, 64))
def test_neighbourhoods_hold_every_row_once(rows, size):
    groups = neighbourhoods(np.random.default_rng(rows).integers(0, 5, (rows, 2)), size)
    assert sorted(np.concatenate(groups)) == list(range(rows))
    assert all(0 < len(group) <= size for group in groups)
