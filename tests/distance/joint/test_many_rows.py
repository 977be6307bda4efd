"""The heat path and the block norms, against linear networks whose outputs' law is known."""

import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import widelimit as wl
from widelimit._distance.joint import block_norms, many_rows
from widelimit._distance.joint.eigenbasis import Eigenbasis
from widelimit._distance.joint.heat_bound import HeatPlan, free_squares, heat_bound, plan_heat
from widelimit._distance.joint.heat_path import EDGES, HeatPath, Schedule, lagged_products
from widelimit._finite.conditioning import likelihood
from widelimit._finite.conditioning.hidden import HiddenLayers
from widelimit._support.parallel import SERIAL

CHAINS = 0.11  # An effort just large enough for them.
BAND = int(np.searchsorted(EDGES, -1))


def linear(width, outputs=1):
    return wl.MLP([width], activation="identity", outputs=outputs)


def orthonormal_truth(width, rows):
    """A linear network on k orthonormal inputs has the law of one input with k outputs."""
    return wl.distance(linear(width, rows), np.eye(rows)[:1]).value


def heat_path(net, x, counts):
    roots = np.sqrt(counts)
    basis = Eigenbasis.of(wl.nngp(net, x) * np.outer(roots, roots))
    return HeatPath(HiddenLayers.on(net, x), roots, basis)


def squared_speed(width, dimension, s):
    """u(s) by quadrature, for a standard normal vector times √(χ²_width / width)."""
    scales, masses = special.roots_genlaguerre(100, width / 2 - 1)
    variances = 2 * scales / width + s
    squares = np.geomspace(1e-6, 1e3, 1000)[:, None] * (1 + s)
    densities = stats.chi2.pdf(squares / variances, dimension) / variances * masses / masses.sum()
    density = densities.sum(axis=1)
    gaps = densities @ (1 / variances) / np.maximum(density, 1e-300) - 1 / (1 + s)
    integrand = density * gaps**2 * squares[:, 0] ** 2
    return s**2 / 4 / (1 + s) * np.trapezoid(integrand, np.log(squares[:, 0]))


def band_mean(width, dimension, band):
    noises = np.exp(EDGES[band] + (np.arange(8) + 0.5) / 8)
    return np.mean([squared_speed(width, dimension, s) for s in noises])


COUNTS = np.array([1, 4, 1, 9, 2, 1])
SCALE_MIXTURES = {
    # Each row is shrunk so that, with its repeats, it counts as one of six orthonormal rows.
    "more rows than neurons": (linear(4), np.diag(COUNTS**-0.5), COUNTS, 6),
    "several outputs": (linear(4, 3), np.array([[1.0], [-2.0]]), [3, 1], 3),
}


@pytest.mark.parametrize("case", SCALE_MIXTURES)
def test_chains_that_mix_find_the_true_speed_and_others_overstate_it(case, rng):
    net, x, counts, dimension = SCALE_MIXTURES[case]
    path = heat_path(net, x, counts)
    truth = path.basis.values[0] * band_mean(4, dimension, BAND)
    mixed = path.with_chains(BAND, Schedule(0.3, 4, 30, 10), 3000, rng)
    assert abs(mixed.mean() - truth) < 4 * stats.sem(mixed) < 0.3 * truth
    free = free_squares(path, 500, np.random.SeedSequence(0), SERIAL)[:, BAND]
    assert free.mean() > 2 * truth
    for step in (1e-4, 1.5):  # Chains that hardly move, and chains that are mostly rejected.
        stuck = path.with_chains(BAND, Schedule(step, 2, 2, 2), 3000, rng)
        assert stuck.mean() - 4 * stats.sem(stuck) > truth
        if step < 1:
            error = math.hypot(stats.sem(stuck), stats.sem(free))
            assert abs(stuck.mean() - free.mean()) < 4 * error


def tanh_covariances(x, widths, weight, bias, count, rng):
    """The last covariances A of networks that are multiplied out by hand."""
    h = np.broadcast_to(x, (count, *x.shape))
    for width in widths:
        z = h @ rng.normal(size=(count, h.shape[2], width)) * math.sqrt(weight / h.shape[2])
        h = np.tanh(z + rng.normal(size=(count, 1, width)) * math.sqrt(bias))
    return weight * h @ h.mT / h.shape[2] + bias


@pytest.mark.slow
def test_chains_find_the_speed_that_weighted_networks_give(rng):
    """With tanh, biases, a reduced layer, two outputs, a repeated row and unequal eigenvalues."""
    x, counts = np.array([[1.0, 0.2], [0.5, -1.5], [-0.3, 0.4]]), [1, 2, 1]
    net = wl.MLP([12, 2], activation="tanh", weight_variance=2, bias_variance=0.1, outputs=2)
    path, band, repeated = heat_path(net, x, counts), BAND - 1, np.repeat(x, counts, axis=0)
    assert path.layers.reduced[1]

    kernel, draws = wl.nngp(net, repeated), 3000
    values, vectors = np.linalg.eigh(kernel)
    spectra, axes = np.linalg.eigh(tanh_covariances(repeated, net.hidden, 2, 0.1, draws, rng))
    averaged, single = np.empty((2, draws))
    for own in range(draws):
        s = values[-1] * math.exp(EDGES[band] + rng.random())
        y = axes[own] * np.sqrt(spectra[own] + s) @ rng.normal(size=(4, 2))
        rotated = np.tensordot(axes, y, (1, 0))
        solved = rotated / (spectra + s)[..., None]
        logs = -np.einsum("nij,nij->n", solved, rotated) / 2 - np.log(spectra + s).sum(axis=1)
        weights = special.softmax(logs)[:, None, None]
        mean = np.tensordot(axes, weights * solved, ((0, 2), (0, 1)))
        shrink = s / 2 * vectors * np.sqrt(np.abs(values) / (values + s)) @ vectors.T
        limit = np.linalg.solve(kernel + s * np.eye(4), y)
        averaged[own] = np.square(shrink @ (mean - limit)).sum()
        single[own] = np.square(shrink @ (axes[own] @ solved[own] - limit)).sum()

    mixed = path.with_chains(band, Schedule(0.2, 6, 24, 8), 1500, rng)
    free = free_squares(path, 1000, np.random.SeedSequence(0), SERIAL)[:, band]
    for found, truth in ((mixed, averaged), (free, single)):
        error = math.hypot(path.basis.unit**2 * stats.sem(found), stats.sem(truth))
        assert abs(path.basis.unit**2 * found.mean() - truth.mean()) < 4 * error < truth.mean() / 2


def test_chains_do_not_repeat_the_limits_quadratures(monkeypatch, rng):
    """For a smooth activation, those of one likelihood cost more than a whole chain."""
    moments = mock.Mock(wraps=likelihood.second_moment)
    monkeypatch.setattr(likelihood, "second_moment", moments)
    path = heat_path(wl.MLP([8, 8], activation="tanh"), rng.normal(size=(5, 3)), np.ones(5))
    stream = np.random.SeedSequence(0)
    plan = plan_heat(path, 0.3, 2e7, stream, SERIAL)
    heat_bound(path, plan, 0.01, stream, SERIAL)
    assert plan.chains and moments.call_count <= 2  # One for each layer.


def test_chains_ask_for_the_memory_that_many_outputs_take(monkeypatch, rng):
    path = heat_path(wl.MLP([4], outputs=64), rng.normal(size=(200, 5)), np.ones(200))
    path.with_chains(BAND, Schedule(0.1, 2, 2, 2), 1, rng)  # Compiles.
    monkeypatch.setattr("widelimit._distance.joint.heat_path.require_memory", asked := mock.Mock())
    tracemalloc.start()
    try:
        path.with_chains(BAND, Schedule(0.1, 2, 48, 8), 2, rng)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert asked.call_args.args[0] == pytest.approx(peak, rel=0.2)


def test_the_pieces_without_chains_are_their_limits_at_both_ends():
    """Far above the spectrum v is (K − A) y / 2s^(3/2), and far below it only the noise moves."""
    rows, width = 6, 4
    path = heat_path(linear(width), np.eye(rows), np.ones(rows))
    *_, start, end = free_squares(path, 1000, np.random.SeedSequence(0), SERIAL).T
    fluctuation = rows * (rows + 1) / width  # E ‖A − K‖²
    assert abs(start.mean() - rows * math.exp(EDGES[0])) < 4 * stats.sem(start)
    assert abs(end.mean() - fluctuation / 4 / math.exp(2 * EDGES[-1])) < 4 * stats.sem(end)


def test_with_equal_eigenvalues_the_path_is_barely_longer_than_the_distance():
    width, rows = 12, 30
    (bands,) = np.nonzero(EDGES[:-1] >= -8)  # Below these the speed falls as s.
    length = sum(math.sqrt(band_mean(width, rows, band)) for band in bands)
    assert 1 < length / math.sqrt(rows) / orthonormal_truth(width, rows) < 1.03


@pytest.mark.slow
def test_the_limit_misses_the_true_length_as_rarely_as_it_says():
    """The length is above the distance, so this asks more than the bracket's coverage does."""
    width, rows, risk, seeds = 4, 6, 0.25, 40
    path = heat_path(linear(width), np.eye(rows), np.ones(rows))
    free = free_squares(path, 200, np.random.SeedSequence(0), SERIAL).mean(axis=0)
    bands = range(BAND - 2, BAND + 3)
    lengths = np.sqrt(free)
    lengths[bands] = [math.sqrt(band_mean(width, rows, band)) for band in bands]
    plan = HeatPlan(dict.fromkeys(bands, (Schedule(0.25, 4, 12, 6), 32)), 12, free, 0.0)
    streams = np.random.SeedSequence(1).spawn(seeds)
    uppers = np.array([heat_bound(path, plan, risk, each, SERIAL) for each in streams])
    assert 0 < np.count_nonzero(uppers < lengths.sum()) <= stats.binom.ppf(0.995, seeds, risk)
    assert np.median(uppers) < 1.2 * lengths.sum()
    assert lengths.sum() * path.basis.unit > orthonormal_truth(width, rows)


@pytest.mark.parametrize(("width", "rows", "seeds"), [(12, 30, 6), (64, 50, 5)])
@pytest.mark.slow
def test_the_bracket_covers_the_truth_on_many_rows(width, rows, seeds):
    """Over seeds the upper end is 1.7 ± 0.3 times the truth, so 2.2 is 3 errors of a median."""
    truth, options = orthonormal_truth(width, rows), {"effort": 0.3, "workers": 1}
    runs = [wl.distance(linear(width), np.eye(rows), rng=seed, **options) for seed in range(seeds)]
    assert all("norms of blocks (sampled); upper: heat path" in run.method for run in runs)
    lower, upper = np.array([(run.lower, run.upper) for run in runs]).T / truth
    assert np.count_nonzero((lower > 1) | (upper < 1)) <= stats.binom.ppf(0.995, seeds, 0.01)
    assert np.median(lower) > 0.7 and np.median(upper) < 2.2


def test_repeated_rows_count_as_scaled_rows():
    counts = np.resize([1, 4, 2], 30)
    x = np.repeat(np.diag(counts**-0.5), counts, axis=0)
    found, truth = wl.distance(linear(12), x, effort=0.2, rng=0), orthonormal_truth(12, 30)
    assert "heat path" in found.method
    assert 0.7 * truth < found.lower < truth < found.upper < 2.2 * truth


@pytest.mark.slow
def test_chains_narrow_both_ends_whatever_the_workers(rng):
    net = wl.MLP([16, 16], activation="tanh", bias_variance=0.1, outputs=2)
    x = rng.normal(size=(50, 20))
    with ThreadPoolExecutor(3) as pool:
        first, second = (
            wl.distance(net, x, effort=CHAINS, rng=0, **how)
            for how in ({"workers": 1}, {"executor": pool})
        )
    without = wl.distance(net, x, effort=0.1, rng=0)
    assert first == second
    assert "heat path" in first.method and "heat path" not in without.method
    assert without.lower < first.lower < first.upper < without.upper


def test_a_tight_flow_keeps_the_work(monkeypatch):
    monkeypatch.setattr(many_rows, "plan_heat", None)
    assert "averaged flow" in wl.distance(wl.MLP([32, 32]), np.eye(3), effort=0.2, rng=0).method


def test_the_flow_takes_over_from_chains_that_fail(monkeypatch):
    monkeypatch.setattr(many_rows, "heat_bound", lambda *_: math.inf)
    found = wl.distance(linear(12), np.eye(30), effort=CHAINS, rng=0)
    assert "averaged flow" in found.method
    assert found.lower < orthonormal_truth(12, 30) < found.upper


@pytest.mark.parametrize(("values", "outputs"), [(1, 1), (7, 1), (5, 3), (2000, 2)])
def test_the_deviation_of_a_norm_is_that_of_chi(values, outputs):
    found = block_norms.norm_deviation(np.full(values, 4.0), outputs)
    assert found == pytest.approx(2 * stats.chi.std(values * outputs), rel=1e-7)


def test_block_norms_estimate_the_gap_between_deviations(rng):
    """Every factor is a multiple of one matrix, so a block's norm is a scaled χ."""
    rows, first, outputs, scales = 24, 4, 2, np.array([0.7, 1.2])
    basis = Eigenbasis(np.ones(rows), np.linalg.qr(rng.normal(size=(rows, rows))).Q, 3.0)

    def norms(count, edges):
        factors = basis.unit * rng.choice(scales, (count, 1, 1)) * np.eye(rows)
        return block_norms.squared_norms(basis, factors, edges, outputs, rng)

    edges = block_norms.candidate_edges(first, rows)
    blocks = block_norms.BlockNorms.fitted(basis.values, edges, norms(500, edges), outputs)
    assert blocks.edges == [first, rows]
    chi = stats.chi((rows - first) * outputs)
    deviation = math.sqrt(np.mean(scales**2) * chi.moment(2) - (scales.mean() * chi.mean()) ** 2)
    found = [blocks.squared_distance(norms(3, blocks.edges)) for _ in range(1500)]
    assert abs(np.mean(found) - (deviation - chi.std()) ** 2) < 4 * stats.sem(found)


@settings(max_examples=20)
@given(st.floats(-1, 1), st.integers(1, 4), st.integers(1, 6))
def test_lagged_products_of_a_reversible_mode_are_not_negative(eigenvalue, half_lag, extra):
    states = np.arange(2 * half_lag + extra)
    covariance = eigenvalue ** np.abs(states - states[:, None])
    values, vectors = np.linalg.eigh(covariance)
    factor = vectors * np.sqrt(np.maximum(values, 0))
    expected = covariance[np.triu_indices(len(states), 2 * half_lag)].mean()
    assert lagged_products(factor[None], 2 * half_lag) == pytest.approx([expected], abs=1e-9)
    assert expected >= -1e-15
