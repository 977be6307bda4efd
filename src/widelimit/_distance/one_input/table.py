"""A layer's law, tabulated over the incoming deviation, for chains that need it many times."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from widelimit._distance.one_input.laws import Atoms, Indices, compress, one_law, ranges
from widelimit._distance.one_input.layer import DEAD, Neurons, layer_ratios, neuron_squares
from widelimit._distance.one_input.resolution import Resolution
from widelimit._networks.activations import Activation
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.parallel import spans

LOG_RANGE = 620.0  # Of a deviation. Stencils reach further, and must stay within float64.
_STENCIL = np.arange(-4, 6)
_BARYCENTRIC = (-1.0) ** _STENCIL * special.comb(len(_STENCIL) - 1, _STENCIL + 4)
_KNEE = 8.0  # Beyond this log deviation an activation hardly changes, and the grid thins out.


class LayerTable:
    """Interpolates E σ² through ten grid points (Berrut and Trefethen, 2004). The law around that
    mean is a mixture of the two neighbours' laws, stretched to the interpolated variance."""

    def __init__(self, f: Activation, width: int, resolution: Resolution) -> None:
        self.f, self.width, self.resolution = f, width, resolution
        self.density = 2 * resolution.points * _KNEE
        self.origin = int(self.density * np.arcsinh(LOG_RANGE / _KNEE)) + len(_STENCIL)
        # For each grid point: log(root mean square / deviation), and the relative variance of σ².
        self.moments = np.full((2, 2 * self.origin + 1), np.nan)
        self.starts, self.sizes = np.zeros((2, 2 * self.origin + 1), np.intp)
        self.values, self.log_weights = np.empty((2, 0))

    def step(self, law: Atoms, deviation: float) -> tuple[Atoms, float] | None:
        """As `VarianceChain.step`; None where the activation vanishes, and has no logarithm."""
        wanted = np.append(law.value, 0) / 2  # The last is the limit itself.
        shifts = np.clip(wanted, -LOG_RANGE - np.log(deviation), LOG_RANGE - np.log(deviation))
        place = self.density * np.arcsinh((np.log(deviation) + shifts) / _KNEE)
        left = np.floor(place).astype(np.intp) + self.origin
        stencils = left[:, None] + _STENCIL
        self._fill_moments(stencils)
        moments = self.moments[:, stencils]
        if not np.isfinite(moments).all():
            return None
        fraction = np.clip(place - np.floor(place), 1e-16, 1 - 1e-16)
        weights = _BARYCENTRIC / (fraction[:, None] - _STENCIL)
        log_ratio, variance = (moments * weights).sum(axis=2) / weights.sum(axis=1)

        centres = 2 * (shifts + log_ratio - log_ratio[-1])
        if wanted.min() <= DEAD / 2 and not self.f(np.zeros(1))[0]:
            centres[wanted <= DEAD / 2] = DEAD
        ratios = self._mixtures(left[:-1], fraction[:-1], variance[:-1])
        values = ratios.value + centres[ratios.segment]
        log_weights = ratios.log_weight + law.log_weight[ratios.segment]
        return one_law(values, log_weights), deviation * np.exp(log_ratio[-1])

    def _mixtures(self, left: Indices, fraction: Array, variance: Array) -> Atoms:
        """Laws of log ratios between grid points, stretched to mean 1 and this `variance`."""
        neighbours = np.column_stack([left, left + 1]).ravel()
        self._fill_laws(neighbours)
        shares = np.column_stack([1 - fraction, fraction])
        self.resolution.spend(2 * self.sizes[neighbours].sum())
        i, j = ranges(self.starts[neighbours], self.sizes[neighbours])
        mixed = (shares * self.moments[1, neighbours].reshape(-1, 2)).sum(axis=1)
        stretch = np.sqrt(np.clip(ratio(variance, mixed, 1.0), 0.8, 1.25))
        segment, log_weight = i // 2, np.log(shares.ravel())[i] + self.log_weights[j]
        value = self.values[j] * stretch[segment]
        return Atoms(segment, value, log_weight).centred(np.expm1(value))

    def _neurons(self, missing: Indices) -> Iterator[tuple[Indices, Array, Neurons]]:
        missing = np.unique(missing)
        for span in spans(len(missing), 8):
            deviations = np.exp(_KNEE * np.sinh((missing[span] - self.origin) / self.density))
            neurons = neuron_squares(self.f, deviations, self.width, self.resolution)
            yield missing[span], deviations, neurons

    def _fill_moments(self, wanted: Indices) -> None:
        for index, deviations, neurons in self._neurons(wanted[np.isnan(self.moments[0, wanted])]):
            with np.errstate(divide="ignore"):
                self.moments[:, index] = np.log(neurons.rms / deviations), neurons.relative_variance

    def _fill_laws(self, wanted: Indices) -> None:
        for index, _, neurons in self._neurons(wanted[self.sizes[wanted] == 0]):
            ratios = layer_ratios(neurons, self.width, self.resolution)
            spread = np.sqrt(neurons.relative_variance.max() / self.width)
            panel = self.resolution.panels(ratios.value, spread)
            ratios = compress(ratios, panel, self.resolution.points)
            self.sizes[index] = np.bincount(ratios.segment)
            self.starts[index] = len(self.values) + np.cumsum(self.sizes[index]) - self.sizes[index]
            self.values = np.concatenate([self.values, ratios.value])
            self.log_weights = np.concatenate([self.log_weights, ratios.log_weight])
