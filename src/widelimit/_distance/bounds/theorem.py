"""Theorem 3.1 of Basteri and Trevisan, and its sharpened form: the layers' costs, added up."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bounds import layer_costs
from widelimit._distance.bounds.spectra import Spectra, layer_spectra
from widelimit._finite.subject import network_subject
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.parallel import Runner
from widelimit._support.phrases import option
from widelimit._support.results import Result

_METHODS = ("sharpest", "paper")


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
    squares = (layer_costs.sharpest if sharp else layer_costs.paper)(spectra, widths[:-1])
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
    constants = spectra.unit * np.sqrt(layer_costs.paper_constants(spectra)[0])
    return Bound(
        value=value,
        relative=per_unit[-1] / spectra.size if spectra.size else 0.0,
        terms=tuple((value * _shares(costs, gains)).tolist()),
        by_layer=tuple(by_layer),
        constants=None if sharp else tuple(constants.tolist()),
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
