"""The chain's parts: forces, the factorisation, invariance and the diagnostics."""

import numpy as np
import pytest
from finite.conditioning.problems import assert_within_errors, regression
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import widelimit as wl
from widelimit._finite.conditioning import diagnostics
from widelimit._finite.conditioning.chain import Sampler
from widelimit._finite.conditioning.hidden import HiddenLayers
from widelimit._finite.conditioning.likelihood import Likelihood, inverse_cholesky


@given(
    st.integers(1, 12),
    st.lists(st.sampled_from([1, 3, 50]), min_size=1, max_size=3),
    st.sampled_from(["tanh", "leaky_relu", "identity", "elu"]),
    st.integers(1, 3),
)
def test_the_likelihood_is_gaussian_and_the_force_is_its_gradient(
    rows, hidden, activation, targets
):
    generator = np.random.default_rng(rows)
    net = wl.MLP(hidden, activation=activation, weight_variance=1.5, bias_variance=0.1)
    layers = HiddenLayers.on(net, regression(rows)[0])
    y, noise = generator.standard_normal((2, rows, targets)), generator.uniform(0.1, 1, (2, rows))
    likelihood = Likelihood.of(layers, y, noise)
    weights, direction = layers.draw(2, generator), layers.draw(2, generator)
    features = layers.forward(weights).features[-1][1]
    law = stats.multivariate_normal(cov=features @ features.T + np.diag(noise[1]))
    constant = targets * np.log(2 * np.pi * noise[1]).sum() / 2
    found = likelihood.fit(weights)[0][1]
    assert found - constant == pytest.approx(law.logpdf(y[1].T[:, None]).sum())
    above, below = (likelihood.fit(weights + step * direction)[0] for step in (1e-6, -1e-6))
    slope = (above - below) / 2e-6
    for precision, tolerance in ((np.float64, 1e-5), (np.float32, 2e-3)):
        force = likelihood.force(weights.astype(precision), 0)
        assert force.dtype == precision
        assert np.vecdot(force, direction) == pytest.approx(slope, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("size", [1, 40, 41, 171])
def test_the_inverse_factor_is_accurate_and_fails_alone(size, rng):
    factor = rng.standard_normal((size, size // 2 + 1))
    matrix = 1e6 * factor @ factor.T + np.eye(size)
    good, bad = inverse_cholesky(np.array([matrix, -matrix]))
    np.testing.assert_allclose(good @ np.linalg.cholesky(matrix), np.eye(size), atol=1e-5)
    assert np.isnan(bad.diagonal()).all()


@pytest.mark.parametrize("hidden", [[3, 3], [16, 3]])
def test_chains_with_their_own_data_keep_the_joint_law(hidden, rng):
    """A network is a draw of the posterior given data that it made, and must remain one."""
    chains, net = 3000, wl.MLP(hidden, weight_variance=2.0, bias_variance=0.05)
    layers = HiddenLayers.on(net, regression(4, features=3)[0])
    weights, noise = layers.draw(chains, rng), np.exp(rng.uniform(-4, 0, (chains, 1)))
    y = layers.forward(weights).features[-1] @ rng.standard_normal((chains, 4, 2))
    y += np.sqrt(noise)[..., None] * rng.standard_normal(y.shape)
    sampler = Sampler(Likelihood.of(layers, y, noise), step=0.3)
    start = state = sampler.start(weights)
    for _ in range(6):
        state, probability = sampler.transition(state, rng)
    assert 0.1 < probability.mean() < 0.8  # The Metropolis test matters at this step.
    assert abs(np.mean(state.weights * start.weights)) < 0.5
    changes = state.log_likelihood - start.log_likelihood, np.mean(state.weights**2 - weights**2, 1)
    assert_within_errors(np.mean(changes, axis=1), 0, stats.sem(changes, axis=1))


def test_rounding_the_kinks_raises_the_acceptance(monkeypatch, rng):
    x, y, _ = regression(60)
    net = wl.MLP([64, 64], weight_variance=2.0, bias_variance=0.1)
    likelihood = Likelihood.of(HiddenLayers.on(net, x), y[:, None], 0.1)
    sampler = Sampler(likelihood)
    sampler, state = sampler.tuned(sampler.start(likelihood.layers.draw(12, rng)), 15, rng)

    def acceptance():
        chances = np.mean([sampler.transition(state, rng)[1] for _ in range(16)], axis=1)
        return chances.mean(), stats.sem(chances)

    rounded, error = acceptance()
    monkeypatch.setattr("widelimit._finite.conditioning.chain._ROUNDING", 0.0)
    sharp, other_error = acceptance()
    assert rounded > 0.55 and rounded - sharp > 4 * np.hypot(error, other_error)


def autoregression(chains, draws, correlation, rng):
    noise = rng.standard_normal((chains, draws + 100, 4))
    return signal.lfilter([1], [1, -correlation], noise, axis=1)[:, 100:]


@pytest.mark.parametrize("correlation", [-0.8, 0.0, 0.6, 0.99])
@pytest.mark.parametrize(("chains", "draws"), [(2, 24), (4, 101), (16, 400)])
def test_diagnostics_are_those_of_arviz(chains, draws, correlation, rng):
    arviz = pytest.importorskip("arviz_stats.base").array_stats
    values = autoregression(chains, draws, correlation, rng)
    values[0, :, 1] += 2  # A chain that is elsewhere, one that is wider, and ties with long tails.
    values[0, :, 2] *= 3
    values[..., 3] = np.round(values[..., 3] ** 3)
    axes = {"chain_axis": 0, "draw_axis": 1}
    assert diagnostics.r_hat(values) == pytest.approx(arviz.rhat(values, method="rank", **axes))
    assert diagnostics.bulk_ess(values) == pytest.approx(arviz.ess(values, method="bulk", **axes))
    errors = arviz.mcse(values, method="mean", **axes)
    assert diagnostics.mean_standard_error(values) == pytest.approx(errors)


def test_diagnostics_in_cases_with_known_answers(rng):
    values = autoregression(8, 4000, 0.6, rng)
    assert diagnostics.bulk_ess(values) == pytest.approx(32_000 * 0.4 / 1.6, rel=0.15)
    assert (diagnostics.r_hat(values) < 1.01).all()
    stuck, constant = np.repeat([[0.0], [1.0]], 24, axis=1), np.ones((2, 24))
    assert diagnostics.r_hat(stuck) > 1e6 and diagnostics.bulk_ess(stuck) < 5
    assert diagnostics.r_hat(constant) == 1 and diagnostics.mean_standard_error(constant) == 0
