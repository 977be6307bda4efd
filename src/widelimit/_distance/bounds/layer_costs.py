"""What each hidden layer adds: e² ≥ E‖√Mₙ − √M‖², where Mₙ estimates M from n neurons.

docs/methods/bounds.md proves each cost. All are in the units of `Spectra`, for all layers at once,
and take the worst case within its numerical errors.
"""

import numpy as np

from widelimit._distance.bounds.spectra import Spectra
from widelimit._support.checks import Array
from widelimit._support.floats import ratio

_WORST = 5**0.5 - 2  # The λ/τ at which an eigenvalue costs most, in `gap_free`.


def paper_constants(spectra: Spectra) -> tuple[Array, Array]:
    """C² = v/λ⁺ (Basteri and Trevisan, 2022), and the cost of eigenvalues within error of 0."""
    eigenvalues, error = spectra.eigenvalues[:, 0], spectra.error[:, None]
    positive = eigenvalues > error
    smallest = np.where(positive, eigenvalues, np.inf).min(axis=1)
    unresolved = 2 * np.where(positive, 0, eigenvalues + error).sum(axis=1)
    return _variance(spectra) / smallest, unresolved


def paper(spectra: Spectra, widths: Array) -> Array:
    squares, unresolved = paper_constants(spectra)
    return squares / widths + unresolved


def sharpest(spectra: Spectra, widths: Array) -> Array:
    costs = gap_free(spectra, widths)
    if spectra.directional is not None:
        costs = np.minimum(costs, per_direction(spectra, spectra.directional, widths))
    return np.minimum(costs.min(axis=1), paper(spectra, widths))


def per_direction(spectra: Spectra, directional: Array, widths: Array) -> Array:
    """Σ 2λ(1 − λ/√(λ² + d/n)), for M = K⁰ and M = K."""
    error = _eigenvalue_error(spectra)
    low = np.maximum(spectra.eigenvalues - error, 0)
    spread = (directional + _variance_error(spectra)[:, None, None]) / widths[:, None, None]
    root = np.sqrt(low**2 + spread)
    return (2 * (spectra.eigenvalues + error) * spread / (root * (root + low))).sum(axis=2)


def gap_free(spectra: Spectra, widths: Array) -> Array:
    """v/(nτ) + Σ λ(1−y)²(2+y) over λ < τ, with y³ = λ/τ, at the best τ, for M = K⁰ and M = K."""
    error = _eigenvalue_error(spectra)
    high = spectra.eigenvalues + error
    spread = (_variance(spectra) / widths)[:, None, None]
    # The best τ solves Σ (λ^(4/3) τ^(2/3) − λ²)₊ = v/n, which is piecewise linear in τ^(2/3).
    roots = ratio(spread + np.cumsum(high**2, axis=2), np.cumsum(high ** (4 / 3), axis=2))
    tau = np.where(roots > 0, roots, 1).min(axis=2, keepdims=True) ** 1.5
    worst = np.clip(_WORST * tau, spectra.eigenvalues - error, high)
    y = np.cbrt(np.minimum(worst / tau, 1))
    return (spread / tau)[..., 0] + (worst * (1 - y) ** 2 * (2 + y)).sum(axis=2)


def _eigenvalue_error(spectra: Spectra) -> Array:
    return spectra.error[:, None, None] * np.maximum(spectra.eigenvalues.sum(2, keepdims=True), 1)


def _variance_error(spectra: Spectra) -> Array:
    return spectra.error * (spectra.variance + 2)  # v = E|s|⁴ − ‖K⁰‖², and ‖K⁰‖ ≤ 1 here.


def _variance(spectra: Spectra) -> Array:
    return spectra.variance + _variance_error(spectra)
