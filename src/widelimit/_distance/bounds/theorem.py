"""Theorem 3.1 of Basteri and Trevisan, and its sharpened form: the layers' costs, added up.

A hidden layer costs e² ≥ E‖√Mₙ − √M‖², where Mₙ estimates M from n neurons. docs/methods/bounds.md
proves each cost. They are computed in the units of `Spectra`, for all layers at once, and take the
worst case within its numerical errors.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bounds.spectra import Spectra, layer_spectra
from widelimit._finite.subject import network_subject
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.floats import ratio
from widelimit._support.parallel import Runner
from widelimit._support.phrases import option
from widelimit._support.results import Result

_METHODS = ("sharpest", "paper")
_WORST = 5**0.5 - 2  # The λ/τ at which an eigenvalue costs most, in `_gap_free`.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Bound(Result):
    """A proven upper bound on W₂ between a network's outputs and their Gaussian limit.

    Attributes
    ----------
    value
        The bound.
    relative
        `value` over √(outputs · tr K), the size of the limit.
    terms
        Each hidden layer's share, first layer first. They sum to `value`: where the trivial
        bound has cut the sum short, they are scaled down in proportion.
    by_layer
        The bound on all units of each affine layer, before its activation. The first entry is 0,
        as that layer is Gaussian, and the last is `value`.
    constants
        The paper's C⁽²⁾, …, C⁽ᴸ⁾, one for each hidden layer; None unless `method` is "paper".
        They pass over eigenvalues that rounding cannot tell from 0; `value` allows for those.
    trivial
        √(E|F|² + E|G|²), or a ceiling on it: the cost of drawing network and limit independently.
    informative
        False if `value` is no better than `trivial`.
    method
        "sharpest" or "paper".
    """

    value: float
    relative: float
    terms: tuple[float, ...]
    by_layer: tuple[float, ...]
    constants: tuple[float, ...] | None
    trivial: float
    informative: bool
    method: str

    def __repr__(self) -> str:
        remark = "" if self.informative else f"; no better than the trivial {self.trivial:.4g}"
        return (
            f"Bound(value={self.value:.4g}, relative={self.relative:.4g}, "
            f"method={self.method!r}{remark})"
        )


def bound(
    net: Network,
    x: ArrayLike,
    *,
    method: str = "sharpest",
    measure: ArrayLike | None = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Bound:
    """A proven upper bound on W₂ between the network's outputs on `x` and their limit.

    W₂ ≤ √outputs · Σₗ eₗ · Πⱼ (Lip σ · √c_wʲ), where l runs over the hidden layers and j over
    the later ones. Nothing is sampled.

    Parameters
    ----------
    net
        An `MLP`, or a `Sequential` that is one, with Gaussian weights and a Lipschitz activation.
    x
        Inputs, as (inputs, features): at most 4000 distinct rows.
    method
        "paper" is Theorem 3.1 of Basteri and Trevisan (2022), with eₗ = C⁽ˡ⁺¹⁾/√nₗ. Its constants
        blow up as two inputs approach each other. "sharpest" has a smaller eₗ that does not, and a
        smaller Lipschitz constant. It is never above the paper's bound, or the trivial one.
    measure
        A probability for each row. The distance is then in L²(μ), with cost Σ μᵢ|Fᵢ − Gᵢ|²,
        and the sharpest bound stays finite as a grid is refined.
    workers, executor, progress
        The number of threads, an executor to use instead, and whether to show a progress bar.

    Raises
    ------
    NotCoveredError
        If the theorem does not cover `net`.
    FloatRangeError
        If a variance or the bound leaves float64's range.
    """
    checks.one_of(method, "method", _METHODS)
    subject = network_subject(net, x, Runner(workers, executor, progress))
    return bound_from(layer_spectra(subject, measure), method)


def bound_from(
    spectra: Spectra, method: str = "sharpest", hidden: Sequence[int] | None = None
) -> Bound:
    """The cheap step of `bound`, for the network's own widths or others of the same number."""
    net, sharp = spectra.net, method == "sharpest"
    widths = np.array([*(net.hidden if hidden is None else hidden), net.outputs], dtype=float)
    constants, unresolved = _paper_constants(spectra)
    squares = constants / widths[:-1] + unresolved
    if sharp:
        squares = np.minimum(squares, _gap_free(spectra, widths[:-1]).min(axis=1))
        squares = np.minimum(squares, _per_direction(spectra, widths[:-1]).min(axis=1))
    costs = spectra.unit * np.sqrt(squares)
    slope = (net.activation.symmetric_lipschitz if sharp else net.activation.lipschitz) or 0.0
    gains = slope * np.sqrt(net.weight_variances[1:])

    per_unit = [0.0]
    ceilings = spectra.trivial[1:].tolist() if sharp else [math.inf] * len(costs)
    for cost, gain, ceiling in zip(costs.tolist(), gains.tolist(), ceilings, strict=True):
        per_unit.append(min(gain * per_unit[-1] + cost, ceiling))
    by_layer = [math.sqrt(width) * each for width, each in zip(widths, per_unit, strict=True)]
    if math.inf in by_layer:
        shrink = f"a lower {option('weight_variance')} or fewer layers"
        remedy = shrink if sharp else 'method="sharpest"'
        raise FloatRangeError(
            f"The bound overflows float64 at layer {by_layer.index(math.inf) + 1}, since every "
            f"layer multiplies it by Lip σ · √weight_variance. Use {remedy}."
        )

    value, trivial = by_layer[-1], math.sqrt(net.outputs) * float(spectra.trivial[-1])
    return Bound(
        value=value,
        relative=per_unit[-1] / spectra.size if spectra.size else 0.0,
        terms=tuple((value * _shares(costs, gains)).tolist()),
        by_layer=tuple(by_layer),
        constants=None if sharp else tuple((spectra.unit * np.sqrt(constants)).tolist()),
        trivial=trivial,
        informative=value < trivial or not value,
        method=method,
    )


def _shares(costs: Array, gains: Array) -> Array:
    """Each cost times all later gains, over their sum; in logarithms, for deep networks."""
    with np.errstate(divide="ignore"):
        logs = np.log(costs)
        logs[:-1] += np.cumsum(np.log(gains[:0:-1]))[::-1]
    if not np.isfinite(logs).any():
        return np.zeros(len(costs))
    shares = np.exp(logs - logs.max())
    return shares / shares.sum()


def _paper_constants(spectra: Spectra) -> tuple[Array, Array]:
    """C² = v/λ⁺ (Basteri and Trevisan, 2022), and the cost of eigenvalues within error of 0."""
    eigenvalues, error = spectra.eigenvalues[:, 0], spectra.error[:, None]
    positive = eigenvalues > error
    smallest = np.where(positive, eigenvalues, np.inf).min(axis=1)
    unresolved = 2 * np.where(positive, 0, eigenvalues + error).sum(axis=1)
    return _variance(spectra) / smallest, unresolved


def _per_direction(spectra: Spectra, widths: Array) -> Array:
    """Σ 2λ(1 − λ/√(λ² + d/n)), for M = K⁰ and M = K. It is infinite where d is not known."""
    if (directional := spectra.directional) is None:
        return np.full((len(widths), 2), np.inf)
    error = _eigenvalue_error(spectra)
    low = np.maximum(spectra.eigenvalues - error, 0)
    spread = (directional + _variance_error(spectra)[:, None, None]) / widths[:, None, None]
    root = np.sqrt(low**2 + spread)
    return (2 * (spectra.eigenvalues + error) * spread / (root * (root + low))).sum(axis=2)


def _gap_free(spectra: Spectra, widths: Array) -> Array:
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
