"""The search for a network, and the held-out scores that calibrate a classifier."""

import dataclasses

import numpy as np
import pytest
from cases import assert_agrees
from scipy import optimize

import widelimit as wl
from widelimit._limit.inference import choice
from widelimit._limit.inference.calibration import exactly_held_out
from widelimit._limit.inference.fitting import fit
from widelimit._limit.inference.training import checked_rows
from widelimit._support.parallel import SERIAL

NET = wl.MLP([8, 8], weight_variance=2, bias_variance=0.1)


def test_the_loss_is_that_of_refitting_without_each_row(rng):
    x, y = rng.normal(size=(12, 2)), rng.normal(size=(12, 1))
    kernel = wl.nngp(NET, x)
    noise = 0.2 * kernel.diagonal().mean()
    fits = (
        wl.posterior(NET, np.delete(x, row, 0), np.delete(y, row), noise_variance=noise)
        for row in range(12)
    )
    errors = [fit.predict(x).mean[row] - y[row] for row, fit in enumerate(fits)]
    loss = choice._leave_one_out(kernel, np.log(0.2), y, np.ones(12))[0]
    assert loss == pytest.approx(6 * np.log(np.mean(np.square(errors))), rel=1e-10)


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("activation", ["relu", "erf", "rbf"])
def test_the_gradient_against_differences_in_each_setting(kind, activation, rng):
    net = dataclasses.replace(NET, activation=activation)
    rows = checked_rows(net, rng.normal(size=(25, 4)), rng.normal(size=(25, 3)), rng.random(25))
    point = 0.3 * rng.normal(size=7)
    search = choice._LeaveOneOut(net, choice.Settings(kernel=kind), rows)
    expected = optimize.approx_fprime(point, lambda at: search.loss(at, rows.targets)[0], 1e-7)
    assert_agrees(search.loss(point, rows.targets)[1], expected, 1e-4)


@pytest.mark.parametrize("inducing", [None, 6])
def test_held_out_scores_are_those_of_refitting_without_one_copy(inducing, rng):
    x = rng.normal(size=(10, 2))[[*range(10), 0, 0, 1]]
    labels = np.array([0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 0, 2, 1])
    z = inducing and rng.normal(size=(inducing, 2))
    model = fit(NET, x, labels, choice.Settings(classify=True, inducing=z), SERIAL).model
    fitted, scale = model.scores.posterior, model.scores.scale[0]
    shares = np.bincount(labels) / len(labels)
    means, held_labels, weights = model.held_out or exactly_held_out(fitted, shares, scale, SERIAL)
    targets = (np.eye(3)[labels] - shares) / scale
    options = {"noise_variance": fitted.noise_variance, "inducing": z}
    expected = [
        wl.posterior(NET, np.delete(x, row, 0), np.delete(targets, row, 0), **options)
        .predict(x[[row]])
        .mean[0]
        for row in range(len(x))
    ]
    found = np.repeat(np.c_[held_labels, means], weights.round().astype(int), axis=0)
    tables = (each[np.argsort(each @ [9, 1, 2, 3])] for each in (found, np.c_[labels, expected]))
    assert_agrees(*tables, 1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_the_last_digits_of_the_data_do_not_steer_the_search(seed):
    """A straight line leaves the loss flat, and a grid has a feature that is 0 up to rounding."""
    rng = np.random.default_rng(seed)
    x = np.c_[np.linspace(-2, 2, 21), rng.normal(size=21)]
    y = x[:, 0] + 0.1 * rng.normal(size=21)
    first, second = (
        fit(NET, (x * unit + shift - shift) / unit, y * unit, choice.Settings(tune=True), SERIAL)
        for unit, shift in [(1, 0), (2.54, 1.3)]
    )
    assert first.choice.net == second.choice.net
    np.testing.assert_array_equal(first.choice.scales, second.choice.scales)


def test_rounding_keeps_ordinary_rows_among_tiny_ones():
    values = np.array([[1e-305], [-2e-305], [3e-305], [0.1], [-7.0]])
    np.testing.assert_array_equal(choice._rounded(values)[3:], values[3:])


def test_rounding_keeps_the_differences_between_rows_far_from_0(rng):
    values = 1e8 + rng.normal(size=(30, 2))
    assert np.abs(choice._rounded(values) - values).max() < 1e-6


def test_weights_round_the_targets_as_repeats_do():
    values, counts = np.array([[0.1], [0.7], [0.9]]), np.array([5, 1, 1])
    repeated = choice._rounded(values.repeat(counts, axis=0))
    assert (choice._rounded(values, counts * 1.0).repeat(counts, axis=0) == repeated).all()
    assert (choice._rounded(values).repeat(counts, axis=0) != repeated).any()
