"""The parts of the bracket, each against a plain computation of its own."""

import numpy as np
import pytest
from cases import assert_agrees
from scipy import optimize, stats

import widelimit as wl
from widelimit._distance.joint.eigenbasis import Eigenbasis, tilted_normals
from widelimit._distance.joint.estimates import estimate_distance
from widelimit._distance.joint.quartic import Quartic
from widelimit._finite.expansion.fluctuations import limit_kernels, sampled_fluctuations
from widelimit._finite.sampling import output_factors
from widelimit._finite.subject import subject_of
from widelimit._networks.activations import moment_matrix
from widelimit._networks.graph import lower
from widelimit._support.parallel import SERIAL

X = np.array([(1, 1, 1), (1, -1, 0.5), (-0.5, 2, 0), (0, 1, -1), (2, 0.5, -1), (-1, -1, 1.5)])


def estimated(net, x):
    subject = subject_of(net, x, SERIAL)
    return subject.size * estimate_distance(subject, 0)


@pytest.mark.parametrize(
    ("activation", "variance", "rows", "expected"),
    [("relu", 2, 3, 0.0476), ("relu", 2, 6, 0.0740), ("tanh", 1, 3, 0.00357)],
)
def test_the_estimate_is_the_first_order_value(activation, variance, rows, expected):
    """`expected` is for width 256, from moments integrated on a Sobol grid."""
    net = wl.MLP([256_000] * 3, activation=activation, weight_variance=variance)
    assert 1000 * estimated(net, X[:rows]) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("rows", [8, 300])
def test_the_estimate_sees_every_direction_of_many_rows(rows):
    net = wl.MLP([10**6], activation="identity")
    truth = wl.distance(wl.MLP([10**6], activation="identity", outputs=rows), np.eye(rows)[:1])
    assert estimated(net, np.eye(rows)) == pytest.approx(truth.value, rel=0.05)


def test_the_estimate_falls_smoothly_with_the_width():
    values = [estimated(wl.MLP([n, n]), X) for n in (1000, 1001, 1002)]
    assert np.diff(np.log(values)) == pytest.approx([-1e-3, -1e-3], rel=0.02)


@pytest.mark.parametrize("activation", ["erf", "relu"])
def test_the_mean_fluctuation_is_that_of_sampled_networks(activation, rng):
    options = {"activation": activation, "weight_variance": 3, "bias_variance": 0.1}
    below, net, x = wl.MLP([200], **options), wl.MLP([200, 200], **options), X[:2] * [[1], [3]]
    factors, kernel = output_factors(lower(below, X.shape[1:]), x, 20_000, rng), wl.nngp(net, x)
    covariances = factors.mT @ factors
    changes = 3 * moment_matrix(net.activation, covariances) + 0.1 - kernel
    # The first covariance is unbiased, so regressing on it removes noise and nothing else.
    design = np.column_stack([np.ones(20_000), (covariances - wl.nngp(below, x)).reshape(-1, 4)])
    mean = np.linalg.lstsq(design, changes.reshape(-1, 4))[0][0].reshape(2, 2)
    sizes = np.sqrt(np.outer(kernel.diagonal(), kernel.diagonal()))
    found, _ = sampled_fluctuations(net, limit_kernels(net, x), 50_000, rng)
    assert_agrees(found, mean / sizes, 0.05)


@pytest.mark.parametrize("width", [2, 20])
def test_the_tail_cost_is_a_regression_and_a_bures_distance(width, rng):
    net, rank = wl.MLP([width]), 1 if width == 2 else 3
    kernel, factors = wl.nngp(net, X), output_factors(lower(net, X.shape[1:]), X, 1, rng)
    basis, covariance = Eigenbasis.of(kernel), factors[0].T @ factors[0]
    whole = wl.gaussian_wasserstein(covariance, kernel)
    assert basis.unit**2 * basis.tail_costs(factors, 0) == pytest.approx(whole**2, rel=1e-6)

    rotated = basis.vectors.T @ covariance @ basis.vectors / basis.unit**2
    explained = rotated[rank:, :rank] @ np.linalg.solve(
        rotated[:rank, :rank], rotated[:rank, rank:]
    )
    rest = wl.gaussian_wasserstein(rotated[rank:, rank:] - explained, np.diag(basis.values[rank:]))
    assert basis.tail_costs(factors, rank) == pytest.approx(explained.trace() + rest**2, rel=1e-6)


@pytest.mark.parametrize("outputs", [1, 2, 1000])
def test_tilted_normals_have_wishart_moments(outputs, rng):
    z, weights = tilted_normals(np.array([3.0, 1.0]), outputs, 100_000, rng)
    gram = z @ z.mT
    for draws, mean in (
        (weights, 1),
        (weights * gram[:, 0, 1] ** 2, outputs),
        (weights * gram[:, 1, 1] ** 2, outputs * (outputs + 2)),
    ):
        assert abs(draws.mean() - mean) < 4 * stats.sem(draws)


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_gap_is_certified_from_above(outputs, rng):
    net = wl.MLP([8, 8])
    basis = Eigenbasis.of(wl.nngp(net, X[:3]))
    pilot = basis.triangles(output_factors(lower(net, X.shape[1:]), X[:3], 2000, rng), 3)
    quartic = Quartic.fitted(basis.values, pilot, outputs, rng)

    def potential(z):
        gram = (z @ z.T).ravel()
        shifted = gram - 2 * (outputs + 2) * np.eye(3).ravel()
        return gram @ quartic.quartic @ shifted + gram @ quartic.quadratic.ravel()

    def objective(flat, x):
        y = flat.reshape(x.shape)
        return potential(y) + basis.values @ np.square(y - x).sum(axis=1) / 2

    points = 3 * rng.normal(size=(5, 3, outputs))
    for x, gap in zip(points, quartic.gaps(points), strict=True):
        found = potential(x) - optimize.minimize(objective, x.ravel(), (x,)).fun
        assert found - 1e-12 <= gap < 1.01 * found
