"""The optimal map from the limit's law to the network's, for one output at one input.

Both laws are symmetric, so the map is odd, and it matches the ranks of the absolute values. Dead
networks take the lowest ranks. For the others, a table holds the logarithm of the factor by which
the map stretches, so that a wide network's small departure from the identity keeps its digits.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # It loads `interpolate`, which is slow, on first use.
from numpy.typing import ArrayLike
from scipy import special

from widelimit._distance.one_input.chain import output_law
from widelimit._distance.one_input.exact import POINTS, row_deviations, stack_on_one_row
from widelimit._distance.one_input.laws import Atoms, Resolution
from widelimit._distance.one_input.radial import Mixture
from widelimit._finite.subject import network_subject
from widelimit._networks import MLP, Network
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, InputError, ResourceError, warn_accuracy
from widelimit._support.parallel import SERIAL
from widelimit._support.results import Result

# Up to so many of the limit's deviations, a law that is fit for this order p of a distance serves.
# The first covers every probability that float64 can tell from 1, and the last from 0.
_ORDERS = {8.5: 8, 16.0: 40, 39.0: 250}
_FARTHEST = 1e100  # In the limit's deviations. The square must stay within float64.
_ZERO = -160.0  # A log(A/K) below this counts as dead: the output is under 1e-34 of the limit's.
_STEP = 1 / 64  # Of the table, in the logarithm of the squared output.
_LINEAR = 24.0  # This far below the least variance, the map is a line to within exp(-24).
_LEAST_RISE = 1e-12  # Between two entries of the table. Less is rounding.
_AIM, _WARN_ABOVE = 1e-6, 1e-3  # Errors, as `TransportMap.error` counts them.
_TABLE_ERROR = 1e-8  # Of interpolation. Every resolution has it, so no change shows it.
_SPARE_WORK = 2e7  # A further resolution is tried only after less work than this.


class _Table:
    """The map for z ≥ 0, in units of the limit's deviation, from one law of log(A/K)."""

    def __init__(self, law: Atoms, resolution: Resolution, reach: float) -> None:
        is_alive = law.value > _ZERO
        self.atom = min(float(np.exp(law.log_weight[~is_alive]).sum()), 1.0)
        self.log_alive = float(np.logaddexp.reduce(law.log_weight[is_alive])) if self.atom else 0.0
        if not is_alive.any():
            raise FloatRangeError(
                "Nearly every such network has an output too close to 0 to resolve. Use wider "
                "layers, or fewer of them."
            )
        law = law.take(is_alive)
        law = law._replace(log_weight=law.log_weight - law.log_mean())
        mixture = Mixture(law, resolution, windowed=False)
        # t is the log square of the network's output, and `source` that of a normal of equal rank.
        t = np.arange(law.value.min() - _LINEAR, law.value.max() + 2 * math.log(2 * reach), _STEP)
        source = mixture.transport(t)
        rises = source > np.maximum.accumulate(np.append(-np.inf, source[:-1])) + _LEAST_RISE
        t, source = t[rises], source[rises]
        slopes = np.exp(mixture.limit.log_density(source) - mixture.log_density(t))
        self.shift = scipy.interpolate.CubicHermiteSpline(source, t - source, slopes - 1)
        self.unshift = scipy.interpolate.CubicHermiteSpline(t, source - t, 1 / slopes - 1)

    def _among_living(self, z: Array) -> Array:
        """The point that has the rank of z once the dead networks are left out; 0 for those."""
        return _with_tail_scaled(z, -self.log_alive)

    def forward(self, z: Array) -> Array:
        living = self._among_living(z)
        return living * np.exp(_at_log_square(self.shift, living) / 2)

    def derivative(self, z: Array) -> Array:
        living = self._among_living(z)
        stretch = np.exp(_at_log_square(self.shift, living) / 2)
        slope = stretch * (1 + _at_log_square(self.shift, living, 1))
        if not self.log_alive:
            return slope
        densities = np.exp(np.minimum((living - z) * (living + z) / 2 - self.log_alive, 700))
        return np.where(living > 0, slope * densities, 0.0)

    def inverse(self, y: Array) -> Array:
        living = y * np.exp(_at_log_square(self.unshift, y) / 2)
        return _with_tail_scaled(living, self.log_alive)


def _at_log_square(spline: Any, z: Array, derivative: int = 0) -> Array:
    """Beyond its table, the spline goes on as a constant."""
    with np.errstate(divide="ignore"):
        t = 2 * np.log(z)
    inside = np.clip(t, spline.x[0], spline.x[-1])
    return spline(inside, derivative) * ((inside == t) if derivative else 1)


def _with_tail_scaled(z: Array, log_factor: float) -> Array:
    """The point beyond which |normal| has exp(`log_factor`) times the mass that it has beyond z."""
    if not log_factor:
        return z
    near = np.minimum(z, 1e9)  # Further out, the point moves by less than rounding.
    log_tail = np.minimum(special.log_ndtr(-near) + log_factor, math.log(0.5))
    return np.where(z > near, z, np.abs(special.ndtri_exp(log_tail)))


def _refined_table(net: MLP, deviations: tuple[float, ...], reach: float) -> tuple[_Table, float]:
    """The table, and an estimate of its error, from ever finer resolutions."""
    z = np.linspace(0, reach, 200)
    before = np.full(z.shape, np.inf)
    for points in POINTS:
        resolution = Resolution(points, _ORDERS[reach], outputs=1)
        with one_blas_thread():
            table = _Table(output_law(net, list(deviations), resolution), resolution, reach)
        images = table.forward(z)
        error, before = 3 * float((np.abs(images - before) / (1 + images)).max()), images
        if error <= _AIM or (error < math.inf and resolution.work > _SPARE_WORK):
            break
    if error > _WARN_ABOVE:
        warn_accuracy(
            f"Up to {reach:g} deviations, the transport map is known only to within {error:.1g} of "
            "its size: the network's variance has a law too rough to resolve further."
        )
    return table, error


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TransportMap(Result):
    """The increasing function T that carries the limit's law of an output onto the network's.

    Call it on an array of outputs of the Gaussian process, in their own units.

    Attributes
    ----------
    deviation
        The limit's standard deviation, √K.
    atom
        The probability that the network's output is 0, as when a whole ReLU layer is off and
        there are no biases. T is flat over that share of the limit's law. Outputs below 1e-34 of
        `deviation` count as 0.
    error
        An estimate of the numerical error of T(z), as a share of `deviation` + |T(z)|, up to 8.5
        deviations. Further out, T is computed when it is first needed, which can take seconds.
        The network's variances are taken as exact, even if `from_torch` measured them.
    """

    deviation: float
    atom: float
    error: float
    _net: MLP
    _deviations: tuple[float, ...]

    def __call__(self, z: ArrayLike) -> Array:
        """T(z), in the shape of `z`."""
        z = checks.finite_array(z, "z")
        return np.sign(z) * (self.deviation or 1.0) * self._evaluate(_Table.forward, z)

    def derivative(self, z: ArrayLike) -> Array:
        """T′(z): the limit's density at z over the network's at T(z), or 0 where T is flat."""
        return self._evaluate(_Table.derivative, checks.finite_array(z, "z"))[()]

    def inverse(self, y: ArrayLike) -> Array:
        """The z with T(z) = y. For y = 0 it is 0, the middle of the flat part."""
        y = checks.finite_array(y, "y")
        return np.sign(y) * (self.deviation or 1.0) * self._evaluate(_Table.inverse, y)

    def quantile(self, probability: ArrayLike) -> Array:
        """The value below which the finite network's output lies with this probability."""
        probability = checks.finite_array(probability, "probability")
        if ((probability <= 0) | (probability >= 1)).any():
            raise InputError("probability must be above 0 and below 1, such as 0.999.")
        return self(self.deviation * special.ndtri(probability))

    @functools.cached_property
    def _tables(self) -> dict[float, _Table]:
        return {}

    def _evaluate(self, method: Callable[[_Table, Array], Array], values: Array) -> Array:
        """Each value takes the first table that reaches it, whatever the other values are."""
        if float(np.abs(values).max(initial=0)) > _FARTHEST * (self.deviation or math.inf):
            raise FloatRangeError(
                f"A value is over {_FARTHEST:g} of the limit's deviations, which are "
                f"{self.deviation:g}. Give values in the units of the network's outputs."
            )
        sizes = np.abs(values).ravel() / (self.deviation or 1.0)
        if not self.error:  # The network has the limit's law.
            found = np.ones(len(sizes)) if method is _Table.derivative else sizes
            return found.reshape(values.shape)
        found, pending, reached = np.empty(len(sizes)), np.arange(len(sizes)), 0.0
        for reach in _ORDERS:
            if reach not in self._tables:
                try:
                    self._tables[reach] = _refined_table(self._net, self._deviations, reach)[0]
                except (ResourceError, FloatRangeError):
                    break
            found[pending], reached = method(self._tables[reach], sizes[pending]), reach
            pending = pending[(found if method is _Table.inverse else sizes)[pending] > reach]
            if not len(pending):
                return found.reshape(values.shape)
        warn_accuracy(
            f"The transport map is resolved up to {reached:g} of the limit's deviations. Beyond "
            "that it is extrapolated, and may understate the network's tail."
        )
        return found.reshape(values.shape)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tables"}

    def __repr__(self) -> str:
        return (
            f"TransportMap(deviation={self.deviation:.4g}, atom={self.atom:.3g}, "
            f"error={self.error:.1g})"
        )


def transport_map(net: Network, x: ArrayLike) -> TransportMap:
    """The optimal transport map from the Gaussian limit to the finite network, on one row.

    It is T = F⁻¹ ∘ Φ, for the distribution functions F of the network's output and Φ of the
    limit's, and is optimal for every order p ≥ 1. It turns a quantile of the Gaussian process into
    that of the network. Nothing is sampled. All outputs have the same law, and so the same map.

    Parameters
    ----------
    net
        An `MLP` with Gaussian weights and biases, or a `Sequential` that is such a plain stack.
    x
        One row: shape (1, features).
    """
    subject = network_subject(net, x, SERIAL)
    stack = stack_on_one_row(subject, "transport_map")
    deviations = tuple(row_deviations(stack, subject.flat[0]))
    known: dict[str, Any] = {"deviation": deviations[-1], "_net": stack, "_deviations": deviations}
    if not (stack.hidden and deviations[-1] and stack.weight_variances[-1]):
        return TransportMap(atom=float(not deviations[-1]), error=0.0, **known)
    table, error = _refined_table(stack, deviations, reach := min(_ORDERS))
    found = TransportMap(atom=table.atom, error=error + _TABLE_ERROR, **known)
    found._tables[reach] = table
    return found
