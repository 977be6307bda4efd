"""The interpolant that many nearly parallel pairs share, and the anchors that points share."""

import mpmath as mp
import numpy as np
import pytest
from cases import assert_agrees
from limit.kernels.oracles import polar_moment, precise_kernels
from scipy import special

import widelimit as wl
from widelimit._networks.activations import Tile, expansion, pair_grid, pair_interpolation


@pytest.fixture
def integrated_singly(monkeypatch):
    """The sizes of the groups of pairs that were not interpolated."""
    counts, integrate = [], pair_interpolation.integrate_pairs

    def counting(f, pairs, *options):
        counts.append(len(pairs.gap))
        return integrate(f, pairs, *options)

    monkeypatch.setattr(pair_interpolation, "integrate_pairs", counting)
    return counts


def fan(rng, count, angle, spread):
    """Rows in the plane, within `angle` of one direction and `spread` of length 1."""
    angles, lengths = rng.uniform(0, angle, count), np.exp(rng.uniform(-spread, spread, count))
    return lengths[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])


def custom(name):
    f = wl.activation(name)
    return wl.custom_activation(f, f.derivative, f.lipschitz, f.kinks)


@pytest.mark.parametrize(
    ("f", "deviation", "sign"),
    [
        (wl.activation("hardtanh"), 1, 1),
        (wl.activation("hardtanh", low=-0.3, high=2), 2, -1),
        (wl.activation("elu", alpha=1.7), 1, 1),
        (wl.activation("softplus"), 40, 1),
        (wl.custom_activation(lambda z: np.sin(z) * (z > 1) * (z < 3), kinks=[1, 3]), 1, 1),
    ],
    ids=str,
)
def test_interpolated_pairs_match_adaptive_quadrature(f, deviation, sign, integrated_singly, rng):
    x, x2 = deviation * fan(rng, 20, 0.05, 0.05), sign * deviation * fan(rng, 20, 0.05, 0.05)
    x2 = x2 @ [[1, 0.08], [-0.08, 1]]
    net = wl.MLP([8], activation=f, weight_variance=[2, 1])
    found = wl.kernels(net, x, x2)
    assert 0 < sum(integrated_singly) < 100
    u, v = x[7], x2[11]
    moment = polar_moment(f, f.kinks, u, v)
    assert abs(found.nngp[7, 11] - moment) < 1e-9 * wl.nngp(net, [u]).item()
    tangent = moment + u @ v * polar_moment(f.derivative, f.kinks, u, v)
    assert abs(found.ntk[7, 11] - tangent) < 1e-8 * wl.ntk(net, [u]).item()


@pytest.mark.parametrize("size", [1e-3, 1e-8, 1e-13])
def test_small_gaps_keep_their_relative_accuracy(size, integrated_singly, rng):
    f, gaps = custom("relu"), size * rng.uniform(0.1, 1, (1, 15, 15))
    variances = 1 + np.sqrt(size) * rng.uniform(0, 1, (2, 1, 15))
    tile = Tile(1 - gaps, gaps.copy(), np.ones(gaps.shape))
    f.map_correlations(tile, *(f.diagonal_moments(each, True).table for each in variances))
    assert sum(integrated_singly) < 10
    with mp.workdps(50):
        angles = [mp.acos(1 - mp.mpf(gap)) for gap in gaps.flat]
        duals = [(mp.sin(each) + (mp.pi - each) * mp.cos(each)) / mp.pi for each in angles]
        expected = np.array([[1 - dual for dual in duals], [1 - t / mp.pi for t in angles]], float)
    np.testing.assert_allclose(tile.gap.ravel(), expected[0], rtol=1e-10 + 1e-15 / np.sqrt(size))
    np.testing.assert_allclose(tile.tangent.ravel(), expected[1], rtol=1e-10)


def test_a_deep_network_with_a_kink_matches_its_closed_form(integrated_singly, rng):
    net = wl.MLP([8] * 30, activation=custom("abs"), weight_variance=0.7, bias_variance=0.3)
    x = rng.standard_normal((24, 3))
    found = wl.kernels(net, x)
    assert sum(integrated_singly) < 600  # Of 276 pairs in each of 30 layers.
    nngp, ntk = precise_kernels("abs", net, x[:6], digits=30)
    assert_agrees(found.nngp[:6, :6], nngp, 1e-11)
    assert_agrees(found.ntk[:6, :6], ntk, 1e-9)


def test_parallel_rows_of_different_lengths(integrated_singly):
    f, x = wl.activation("hardtanh"), np.linspace(0.8, 1.6, 30)[:, None] * [1, 0]
    found = wl.nngp(wl.MLP([8], activation=f, weight_variance=[2, 1]), x)
    assert sum(integrated_singly) < 50
    for i, j in ((3, 4), (5, 22)):
        assert found[i, j] == pytest.approx(polar_moment(f, f.kinks, x[i], x[j]), rel=1e-10)


def test_a_grid_that_is_too_coarse_is_not_believed(monkeypatch, rng):
    monkeypatch.setattr(pair_grid, "_ORDER", 4)
    net, x = wl.MLP([8], activation=custom("relu")), fan(rng, 12, 0.1, 0.05)
    assert_agrees(wl.ntk(net, x), precise_kernels("relu", net, x, digits=30)[1], 1e-10)


def test_an_oscillation_too_fast_for_two_dimensions_gets_a_longer_series():
    angles = np.append(np.linspace(0, 0.02, 30), np.linspace(0.08, 0.1, 30))
    x = 36 * np.column_stack([np.cos(angles), np.sin(angles)])
    net = wl.MLP([8], activation=custom("sin"), weight_variance=[2, 1])
    rows, columns = x[:30], x[30:]
    expected = np.exp(-np.sum((rows[:, None] - columns) ** 2, axis=2) / 2) / 2
    np.testing.assert_allclose(wl.nngp(net, rows, columns), expected, rtol=0, atol=1e-10)


def test_coefficients_from_an_anchor_match_their_closed_form():
    """hardtanh″ is two point masses, so its coefficients are values of Hermite functions."""
    deviation = np.linspace(1.0, 1.06, 7)  # Several to each anchor.
    f = wl.activation("hardtanh")
    fields, rms, _ = expansion.point_table(f, deviation[None], False)
    found = expansion.expand(f, fields, 1024, False)[0, expansion.FIELDS :] * rms
    np.testing.assert_allclose(found[1], deviation * special.erf(0.5**0.5 / deviation), rtol=1e-14)
    with mp.workdps(30):
        for m in (3, 101, 1023):
            for value, sigma in zip(found[m], map(mp.mpf, deviation), strict=True):
                hermite = mp.hermite(m - 2, 1 / sigma / mp.sqrt(2)) / mp.sqrt(2) ** (m - 2)
                expected = -2 * sigma * mp.npdf(1 / sigma) * hermite / mp.sqrt(mp.factorial(m))
                assert abs(value - expected) < 2e-15


@pytest.mark.parametrize("name", ["erf", "gelu"])
def test_a_tiny_gap_survives_different_anchors(name):
    f, variances = custom(name), np.linspace(1, 1.06, 7)
    left = f.diagonal_moments(variances[None], True)
    for point, variance in enumerate(variances):
        alone = f.diagonal_moments(np.array([[variance * (1 + 4e-16)]]), True)
        tile = Tile(np.ones((1, 1, 1)), np.full((1, 1, 1), 1e-20), np.ones((1, 1, 1)))
        f.map_correlations(tile, left.table[..., [point]], alone.table)
        gain = wl.activation(name).diagonal_moments(np.array([[variance]]), True).gain.item()
        assert tile.gap.item() == pytest.approx(gain * 1e-20, rel=1e-8, abs=0)


def test_a_variance_does_not_depend_on_the_other_rows(rng):
    """Otherwise a chaotic network would drive a row apart from its own copy."""
    f, variances = wl.activation("tanh"), rng.uniform(0.5, 2, (1, 200))
    together = f.diagonal_moments(variances, True).mean_square[0]
    for point in range(0, 200, 20):
        assert f.diagonal_moments(variances[:, [point]], True).mean_square.item() == together[point]


@pytest.mark.parametrize(("a", "b", "c"), [(1, 1, 0), (2, -0.5, 0.3)])
@pytest.mark.parametrize("deviation", [0.1, 1, 30])
def test_erf_keeps_the_gap_between_parallel_points_of_nearly_equal_length(a, b, c, deviation):
    f, variances = wl.activation("erf", a=a, b=b, c=c), deviation**2 * np.array([1, 1 + 1e-9])
    tile = Tile(np.ones((1, 1, 1)), np.zeros((1, 1, 1)), np.ones((1, 1, 1)))
    table = f.diagonal_moments(variances[None], True).table
    f.map_correlations(tile, table[..., :1], table[..., 1:])
    with mp.workdps(60):
        t, t2 = (mp.sqrt(1 - 1 / (1 + 2 * b**2 * mp.mpf(each))) for each in variances)
        own, own2, both = (a**2 * 2 / mp.pi * mp.asin(x) + c**2 for x in (t * t, t2 * t2, t * t2))
        expected = float(1 - both / mp.sqrt(own * own2))
    assert tile.gap.item() == pytest.approx(expected, rel=1e-5, abs=0)
