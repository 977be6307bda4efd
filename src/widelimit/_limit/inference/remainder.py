"""Tells the noise from the part of the function that a sparse fit misses.

Inducing inputs cannot express every detail, and Titsias's bound calls the rest noise. But what is
missed is smooth, so the residuals of neighbouring rows agree, whereas noise is independent.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from widelimit._limit.inference.prediction import Prediction
from widelimit._limit.inference.scale_and_noise import Modes, exact_modes, with_unknown_noise
from widelimit._limit.inference.sparse import Spectrum
from widelimit._limit.inference.subsets import neighbourhoods
from widelimit._limit.inference.training import Rows, merged
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.parallel import SERIAL, Runner

_NEIGHBOURHOODS = 16  # With fewer, noise that varies from place to place is misjudged.
_NEIGHBOURS = 500  # The rows in each.
# Residuals beyond this multiple of the neighbourhoods' come from a few outliers elsewhere.
_MOST_EXTRAPOLATION = 2.0
# A tuned kernel is often smoother than what it misses. These powers of its eigenvalues are rougher.
_POWERS = (1.0, 0.7, 0.5, 0.35)
_ROUGHNESS_PENALTY = 2.0  # In log likelihood, since a rougher process is more like noise.
# The likelihood takes the noise for Gaussian, so a few outliers can pass for a smooth bump. The
# products of neighbours' residuals make no such assumption, and must confirm what it finds.
_NEAREST = 12  # The neighbours of each row.
_SIGNIFICANT = 3.0  # The standard errors by which the products must exceed 0.
_MOST_SHORTFALL = 5.0  # In many dimensions they fell short of the truth by up to this factor.


def _residuals(spectrum: Spectrum, ridge: float) -> tuple[Array, float]:
    """Each target's residual variance at weight 1, and the effective number of parameters.

    Both are for all rows, in the fit that took `ridge` for the noise variance.
    """
    relative = ridge / spectrum.unit
    totals = spectrum.eigenvalues + relative
    explained = ((totals + relative) / totals) @ (np.square(spectrum.products) / totals[:, None])
    squares = np.maximum(spectrum.squares - explained, 0) * np.square(spectrum.sizes)
    freedom = float((spectrum.eigenvalues / totals).sum())
    return squares / max(spectrum.count - freedom, 1), freedom


def noise_variances(
    predict: Callable[..., Prediction], spectrum: Spectrum, ridge: float, runner: Runner
) -> Array:
    """Each target's true noise variance, for the sparse posterior that `predict` belongs to.

    Within a neighbourhood, the residuals are taken for noise plus a multiple of the posterior's own
    process, and their likelihood gives the share of each.
    """

    def examined(near: Rows) -> tuple[Modes, Array]:
        data = merged(spectrum.net, near)
        fit = predict(data.x, full_covariance=True, workers=1)
        assert fit.covariance is not None
        residuals = near.targets - fit.mean.reshape(len(data.x), -1)[data.copies]
        near = dataclasses.replace(near, targets=residuals)
        covariance = fit.covariance[np.ix_(data.copies, data.copies)]
        return exact_modes(fit.covariance, data, near, SERIAL), _agreement(covariance, near)

    groups, threads = neighbourhoods(spectrum.rows.x, _NEIGHBOURS), Runner(runner.workers)
    some = [spectrum.rows.take(each) for each in groups[:: max(len(groups) // _NEIGHBOURHOODS, 1)]]
    parts, sums = zip(*threads.map(examined, some, "Measuring the noise"), strict=True)
    modes, (products, squares, weight) = Modes.joined(list(parts)), np.sum(sums, axis=0)
    confirmed = ratio(products, weight) * (products > _SIGNIFICANT * np.sqrt(squares))
    everywhere, _ = _residuals(spectrum, ridge)
    nearby = modes.energies.sum(axis=0) / modes.counts.sum()
    smooth_share = 1 - np.minimum(ratio(_noise_nearby(modes), nearby), 1)
    smooth = smooth_share * np.minimum(everywhere, _MOST_EXTRAPOLATION * nearby)
    return np.minimum(everywhere - np.minimum(smooth, _MOST_SHORTFALL * confirmed), ridge)


def _agreement(covariance: Array, residuals: Rows) -> Array:
    """For each target, Σ c r r′, Σ (c r r′)² and Σ c², over near pairs of rows of correlation c.

    Whatever the law of independent noise, the first sum over the third estimates the variance of
    the smooth part, and without such a part the second estimates the first's variance.
    """
    inverse = ratio(1.0, np.sqrt(covariance.diagonal()))
    correlation = covariance * inverse * inverse[:, None]
    np.fill_diagonal(correlation, 0)
    is_near = np.zeros(correlation.shape, bool)
    np.put_along_axis(is_near, correlation.argsort(axis=1)[:, -_NEAREST:], True, axis=1)
    first, second = np.nonzero(np.triu(is_near | is_near.T, 1))
    values = residuals.targets * np.sqrt(residuals.weights)[:, None]
    near = correlation[first, second]
    terms = near[:, None] * values[first] * values[second]
    sums = terms.sum(axis=0), np.square(terms).sum(axis=0), near @ near
    return np.stack(np.broadcast_arrays(*sums))


def _noise_nearby(modes: Modes) -> Array:
    """Each target's noise variance, at the likeliest scale and roughness of the smooth part.

    In many dimensions the likelihood cannot tell a little noise from none, so a prior that is
    proportional to the noise's deviation keeps the estimate away from 0.
    """
    noises, scores = [], []
    for power in _POWERS:
        eigenvalues = modes.eigenvalues**power
        eigenvalues /= np.average(eigenvalues, weights=modes.counts) or 1
        with one_blas_thread():
            ratios, squares, score = with_unknown_noise(modes._replace(eigenvalues=eigenvalues))
        score += np.log(ratios / (1 + ratios))[:, None] / 2
        noises.append(ratios[:, None] * squares)
        scores.append(score - _ROUGHNESS_PENALTY if power < 1 else score)
    best = np.vstack(scores).argmax(axis=0)
    return np.vstack(noises)[best, np.arange(len(best))]


def missed_variances(spectrum: Spectrum, ridge: float, noise: Array | float) -> Array:
    """What must be added to the posterior's variance, for it and the `noise` to explain the errors.

    The errors are those at new rows, which exceed the residuals by the fit's own variance.
    """
    variance, freedom = _residuals(spectrum, ridge)
    errors = variance * (spectrum.count + freedom)
    stated = spectrum.unexplained * spectrum.unit + ridge * freedom
    return np.maximum(errors - spectrum.count * noise - stated, 0) / spectrum.rows.weights.sum()
