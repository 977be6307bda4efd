"""The way to the limit of a family whose modules convert.

Its networks are sampled as any of ours. That gives their distance from the Gaussian process with
the variances of their own width. How far that process is from the limit follows from the kernels.
"""

import functools
import math

import numpy as np

from widelimit._distance.marginals.curve import VANISHING_BIASES, FamilyCurve, Trend
from widelimit._distance.marginals.measurement import Measurement
from widelimit._finite.subject import ModuleSubject, NetworkSubject, Rows
from widelimit._limit.kernels import kernel_diagonals, kernel_matrices
from widelimit._limit.kernels.diagonal import Errors
from widelimit._networks.graph import is_gaussian
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._networks.graph.rescaling import with_gaussian_laws
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.parallel import SERIAL

_RESOLVED = 1e-13  # A smaller variance of a difference, relative to K, is lost in K's rounding.
_CALIBRATED = 6  # Contrasts on which the kernels of laws that are not Gaussian are computed.
_LEAST_KERNEL_ERROR = 0.005  # Of a gap in variance that is calibrated in this way, relative.
_DRIFT = 0.04  # The relative error of what was sampled, for each factor e that variances change by.


def described_curve(subject: ModuleSubject, measured: Measurement) -> FamilyCurve | None:
    """None if the limit has no variance where the modules have, so that it is no guide."""
    trend = _DescribedTrend(subject, measured)
    if not trend.kept.any():
        return None
    # The width that was sampled is that of the narrowest layer, so it is turned into the model's.
    least = math.ceil(
        subject.width * measured.width / (_described(subject).width or measured.width)
    )
    method = f"sampled: {measured.method}; and the exact kernels of this width and of the limit"
    return FamilyCurve([trend], tuple(sorted({min(least, subject.width), subject.width})), method)


def _described(subject: ModuleSubject) -> NetworkSubject:
    assert subject.described
    return subject.described


class _DescribedTrend(Trend):
    def __init__(self, subject: ModuleSubject, measured: Measurement) -> None:
        assert subject.family and subject.limit
        self.subject, self.measured, self.exponent = subject, measured, subject.family.exponent
        self._gaps = functools.cache(self._gaps_at)
        self._rows, self._is_steady = measured.contrasts.rows, subject.steady is not None
        self._limit = (
            np.ones(len(self._rows)) if self._is_steady else self._variances(subject.limit)
        )
        self.kept = self._limit > 0  # Rows of zeros may vary only through vanishing biases.
        self.contrasts = measured.contrasts._replace(
            counts=measured.contrasts.counts * self.kept + 1e-300
        )
        last = subject.limit.graph.last
        self.kind = "gaussian"
        own, far = (affine_nodes(each.graph) for each in (_described(subject), subject.limit))
        if any(
            a.op.bias_variance and not b.op.bias_variance for a, b in zip(own, far, strict=True)
        ):
            self.cause = VANISHING_BIASES
        elif self._is_steady:
            self.cause = "hidden layers of finite width shift it, and more so in a deep model"
        if not last.input_is_random and not last.op._is_gaussian:
            self.kind, self.obstacle = "not gaussian", "The model has no hidden layer to widen."
        elif (law := last.op._laws.biases) != "gaussian" and not self.contrasts.are_pairs:
            self.kind = "not gaussian"
            self.obstacle = f"The last layer's bias is {law}, and keeps its share."

    def _variances(self, network: NetworkSubject, chosen: Rows | None = None) -> Array:
        """Of each contrast with Gaussian weights, or of those `chosen` with the network's own."""
        net = with_gaussian_laws(network.net) if chosen is None else network.net
        rows, x = self._rows if chosen is None else self._rows[chosen], network.x
        if rows.shape[1] == 1:
            return kernel_diagonals(net, x[rows[:, 0]], ("nngp",), SERIAL, Errors())[0]

        def kernel(some: Rows) -> Array:
            return kernel_matrices(net, x[some], None, ("nngp",), SERIAL, errors=Errors())[0]

        if x.ndim > 2:  # Pairs of images cost too much to compute any that are not needed.
            pairs = np.array(list(map(kernel, rows)))
        else:
            used, places = np.unique(rows, return_inverse=True)
            pairs = kernel(used)[places[:, :, None], places[:, None]]
        traces = pairs[:, 0, 0] + pairs[:, 1, 1]
        variances = traces - 2 * pairs[:, 0, 1]
        return np.where(variances > _RESOLVED * traces, variances, 0)

    def _gaps_at(self, width: int) -> Array:
        """The logarithm of the variance at this width over the limit's, with Gaussian weights."""
        if self._is_steady:
            return np.zeros(len(self._rows))
        network = _described(self.subject.at_width(width))
        if not (variances := self._variances(network))[self.kept].any():
            raise FloatRangeError(
                "The differences between these rows are lost in rounding, as when depth draws all "
                "inputs together."
            )
        ratios = np.divide(variances, self._limit, np.ones(len(variances)), where=self.kept)
        growth = 2 * self.exponent * math.log(width / self.subject.width)
        return np.where(self.kept & (ratios > 0), np.log(np.maximum(ratios, 1e-300)) - growth, 0)

    @functools.cached_property
    def _calibration(self) -> tuple[float, float]:
        """The gaps with the network's own laws over those with Gaussian ones, and its error."""
        own, limit = _described(self.subject), self.subject.limit
        assert limit
        gaps = self._gaps(self.subject.width)
        if is_gaussian(own.graph) or not gaps.any():
            return 1.0, 0.0
        order = np.flatnonzero(gaps)[np.argsort(gaps[gaps != 0])]
        chosen = np.unique(order[np.linspace(0, len(order) - 1, _CALIBRATED).astype(int)])
        tiny = np.finfo(float).tiny
        exact = np.log(
            (self._variances(own, chosen) + tiny) / (self._variances(limit, chosen) + tiny)
        )
        factor = float(exact @ gaps[chosen] / (gaps[chosen] @ gaps[chosen]))
        misfit = np.linalg.norm(exact - factor * gaps[chosen]) / np.linalg.norm(gaps[chosen])
        return factor, math.hypot(misfit, _LEAST_KERNEL_ERROR)

    def _narrowest(self, width: int) -> int:
        """The measurement counts widths by the narrowest hidden layer."""
        return max(_described(self.subject.at_width(width)).width or 1, self.measured.width)

    def _drift(self, width: int) -> float:
        """What was sampled had the variances of the model's own width."""
        change = np.abs(self._gaps(width) - self._gaps(self.subject.width)).max()
        return _DRIFT * min(4 * change, abs(math.log(width / self.subject.width)))

    def scale(self, width: int) -> tuple[Array, Array, float]:
        factor, error = self._calibration
        gaps = factor * self._gaps(width)
        sampled, left_out = self.measured.log_variances(self._narrowest(width))
        deviations = np.exp((gaps + sampled) / 2)
        doubts = error * np.abs(gaps) + 3 * (left_out + self._drift(width)) * np.abs(sampled[0])
        doubt = self.contrasts.root_mean(np.square(deviations[0] * doubts / 2))
        return deviations, np.zeros_like(deviations), doubt

    def shape(self, width: int) -> tuple[Array, float]:
        factor = None
        if self.measured.bias.any() and not self._is_steady:
            now, own = map(self._bias_ratio, (width, self.subject.width))
            factor = np.sqrt(now / own)
        costs, error = self.measured.shape(self._narrowest(width), factor)
        size = self.contrasts.root_mean(costs)
        return costs, math.hypot(error, self._drift(width) * size)

    def _bias_ratio(self, width: int) -> Array:
        """The last bias's variance over that from the weights."""
        network = _described(self.subject.at_width(width))
        bias = network.graph.last.op.bias_variance
        return bias / np.maximum(self._variances(network) - bias, 1e-12 * bias)
