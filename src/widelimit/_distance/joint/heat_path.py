"""The heat path: an upper bound on an MLP's distance that holds in any dimension.

Add noise of variance s to the outputs, and rescale them to the limit's covariance. As s runs from 0
to ∞ this leads from the network to its limit, with the velocity E[v | y] in log s, where

    v = (s/2) M ((A + s)⁻¹ − (K + s)⁻¹) y,    M = (K (K + s)⁻¹)^½,

and y is the noisy output. Its root mean square, integrated over log s, bounds W₂ (Benamou and
Brenier, 2000). All variances are in the eigenbasis's unit. See docs/methods/heat-path.md.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.joint.eigenbasis import Eigenbasis
from widelimit._finite.conditioning.chain import TEST_FORCES, Sampler
from widelimit._finite.conditioning.hidden import HiddenLayers
from widelimit._finite.conditioning.likelihood import Likelihood
from widelimit._networks.graph import costs
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import checkpoint

# Band j holds the noise variances from λ₁·exp(EDGES[j]) to λ₁·exp(EDGES[j + 1]).
EDGES = np.arange(-30.0, 8.0)
BANDS = len(EDGES) - 1
MIDDLES = EDGES[:-1] + 0.5

# The Metropolis test is in float64, so forces may be coarser than a posterior's: they stay in
# float32 while tr K / s is below this. Acceptance did not suffer on wine.
_SINGLE_CONDITION = 9e6
_WIDENING = 4.0  # Of the leading coordinate, where it carries all of v.
_USUAL_FORCES = 10  # In a transition.
_VELOCITY_COPIES = 4  # Of a chain's velocities, that are held at once.
_TOGETHER_NANOSECONDS = 1.5e6  # The force of the chains that run as one array.
_MOST_ENTRIES = 2**16  # In their velocities at one state.
_MOST_TOGETHER = 32


class Schedule(NamedTuple):
    """How the chains of one band run, and which of their pairs of states are used."""

    step: float
    steps: int  # In each transition.
    transitions: int
    least_lag: int  # Even.


@dataclasses.dataclass(frozen=True, eq=False)
class HeatPath:
    layers: HiddenLayers
    roots: Array  # Of the number of times that each row counts.
    basis: Eigenbasis

    @property
    def outputs(self) -> int:
        return self.layers.net.outputs

    @functools.cached_property
    def together(self) -> int:
        """How many chains run as one array."""
        fitting = _MOST_ENTRIES / (self.layers.rows * self.outputs)
        most = min(_TOGETHER_NANOSECONDS / self._arithmetic(BANDS - 1), fitting, _MOST_TOGETHER)
        return max(int(most), 1)

    @property
    def free_nanoseconds(self) -> float:
        """The rough cost of `without_chains`."""
        speeds = costs.heat_speeds(self.layers.rows, self._terms, self.outputs, BANDS + 1)
        return self._arithmetic(BANDS - 1) + speeds

    def force_nanoseconds(self, band: int = BANDS - 1) -> float:
        """With its share of rotating a state's further outputs into the eigenbasis."""
        rotation = costs.product(self.layers.rows, self.layers.rows, self.outputs - 1, variate=0)
        return self._arithmetic(band) + costs.CHAIN_CALL / self.together + rotation / _USUAL_FORCES

    def transition_nanoseconds(self, band: int, steps: int) -> float:
        return (steps + TEST_FORCES) * self.force_nanoseconds(band)

    def directions(self, band: int) -> float:
        """About how many independent entries v has. With few, its products are noisy."""
        variances = self._velocity_variances(band)
        return float(self.outputs * variances.sum() ** 2 / (variances @ variances))

    def without_chains(self, generator: np.random.Generator) -> Array:
        """From one network, an estimate for each piece whose mean is at least its squared length.

        The pieces are the bands, then the path's start below them, then its end above them.
        """
        values, vectors = self.basis.values, self.basis.vectors
        features = self._features(self.layers.draw(1, generator))[0]
        left, singular, _ = np.linalg.svd(features, full_matrices=False)
        left, spectrum = vectors.T @ left, singular**2
        shape = len(values), self.outputs
        output = left @ (singular[:, None] * generator.standard_normal((len(singular), shape[1])))
        noise = generator.standard_normal(shape)

        def squared_speed(s: float) -> float:
            checkpoint()
            y = output + math.sqrt(s) * noise
            fit = left @ ((spectrum / (spectrum + s))[:, None] * (left.T @ y))
            gains = (values / (values + s))[:, None]
            return float((gains * np.square(gains * y - fit)).sum() / 4)

        least, greatest = values[0] * np.exp(EDGES[[0, -1]])
        start = np.sqrt(values / (values + least))[:, None] * (output + math.sqrt(least) * noise)
        share = 1 - generator.random()  # greatest / s, in which the speed is bounded at s = ∞.
        return np.array(
            [
                *map(squared_speed, self._noises(np.arange(BANDS), generator)),
                np.square(start - output).sum(),
                squared_speed(greatest / share) / share**2,
            ]
        )

    def with_chains(
        self, band: int, chain: Schedule, count: int, generator: np.random.Generator
    ) -> Array:
        """`count` independent estimates whose mean is at least the band's squared length."""
        self._require_memory(count, states=chain.transitions + 2)
        noises = self._noises(np.full(count, band), generator)[:, None, None]
        variances = self._velocity_variances(band)
        widening = _WIDENING * variances[0] / variances.sum() / self.outputs
        likelihood, weights, importance = self._posteriors(noises, widening, generator)
        sampler = Sampler(likelihood, chain.step, chain.step * chain.steps)
        state = sampler.start(weights)
        visited = [state.residuals]
        for _ in range(chain.transitions):
            state, _ = sampler.transition(state, generator)
            visited.append(state.residuals)

        # The likelihood's rows are divided by √s, so its residuals are √s (A + s)⁻¹ y.
        values, vectors = self.basis.values, self.basis.vectors
        stacked = np.stack([likelihood.targets, *visited], axis=1)
        rotated = interruptibly(np.tensordot, stacked, vectors, (2, 0))  # Rows are now last.
        s, v = noises[..., None], rotated[:, 1:]
        v -= s / (values + s) * rotated[:, :1]
        v *= np.sqrt(s * values / (values + s)) / 2
        return importance * lagged_products(v.reshape(count, len(visited), -1), chain.least_lag)

    def tuned_step(
        self, band: int, chain: Schedule, count: int, generator: np.random.Generator
    ) -> float:
        """Starts from the step of `chain`. These chains adapt, so nothing else of them is used."""
        self._require_memory(count, states=1)
        noises = np.full((count, 1, 1), self._middle(band))
        likelihood, weights, _ = self._posteriors(noises, 0.0, generator)
        sampler = Sampler(likelihood, chain.step, most_steps=chain.steps)
        return sampler.tuned(sampler.start(weights), chain.transitions, generator)[0].step

    def _posteriors(
        self, noises: Array, widening: float, generator: np.random.Generator
    ) -> tuple[Likelihood, Array, Array]:
        """For each of `noises` (count, 1, 1): an output, the network that drew it, its importance.

        The squared speed grows like the sixth power of the output's leading coordinate, so that is
        drawn with 1 + `widening` times its variance. Under the importance weights, the network is
        an exact draw from the posterior given the output.
        """
        weights = self.layers.draw(len(noises), generator)
        features = self._features(weights)
        count, rows, terms = features.shape
        y = features @ generator.standard_normal((count, terms, self.outputs))
        y += np.sqrt(noises) * generator.standard_normal((count, rows, self.outputs))
        leading = self.basis.vectors[:, :1]
        covariances = features @ (features.mT @ leading) + noises * leading
        variances, coordinates = leading.T @ covariances, leading.T @ y
        y += (math.sqrt(1 + widening) - 1) * covariances / variances * coordinates
        exponents = math.log1p(widening) - widening * coordinates**2 / variances
        return self._likelihood(y, noises), weights, np.exp(exponents.sum(axis=(1, 2)) / 2)

    def _likelihood(self, y: Array, noises: Array) -> Likelihood:
        """A row that counts m times is scaled by √m, which leaves it 1/m of the noise."""
        deviations = np.sqrt(noises)
        scales = (self.roots / self.basis.unit)[:, None] / deviations
        is_conditioned = self.basis.values.sum() < _SINGLE_CONDITION * noises.min()
        precision = self._coarsest_precision if is_conditioned else np.float64
        return Likelihood(self.layers, scales, y / deviations, precision)

    @functools.cached_property
    def _coarsest_precision(self) -> type[np.floating]:
        """What the layers' sizes allow. Finding it can take a quadrature for each row and layer."""
        noise = self.basis.unit**2 * self.basis.values.sum()
        return Likelihood.of(self.layers, np.zeros((self.layers.rows, 1)), noise).precision

    def _typical_likelihood(self, band: int) -> Likelihood:
        noise = np.full((1, 1, 1), self._middle(band))
        return self._likelihood(np.zeros((self.layers.rows, 1)), noise)

    def _arithmetic(self, band: int) -> float:
        """The nanoseconds of one force."""
        further = costs.regression(self.layers.rows, self._terms, self.outputs - 1)
        return self._typical_likelihood(band).nanoseconds + further

    def _require_memory(self, count: int, states: int) -> None:
        velocities = _VELOCITY_COPIES * states * self.layers.rows * self.outputs
        entries = self._typical_likelihood(0).entries + velocities
        require_memory(8.0 * count * entries, "The heat path's chains", "Lower the effort.")

    @property
    def _terms(self) -> int:
        return min(self.layers.rows, self.layers.net.hidden[-1] + 1)

    def _velocity_variances(self, band: int) -> Array:
        """Of v in each eigen-direction, up to a factor, to first order in 1/width."""
        gains = self.basis.values / (self.basis.values + self._middle(band))
        return gains**2 * (1 - gains)

    def _middle(self, band: int) -> float:
        return float(self.basis.values[0] * math.exp(MIDDLES[band]))

    def _features(self, weights: Array) -> Array:
        return self.layers.forward(weights).features[-1] * (self.roots / self.basis.unit)[:, None]

    def _noises(self, bands: NDArray[np.intp], generator: np.random.Generator) -> Array:
        """Uniform in log s within each band, so that the integral has no error of quadrature."""
        return self.basis.values[0] * np.exp(EDGES[bands] + generator.random(len(bands)))


def lagged_products(velocities: Array, least_lag: int) -> Array:
    """For each chain, the mean of ⟨v_i, v_j⟩ over all j − i ≥ `least_lag`.

    For a reversible chain and an even `least_lag`, its expectation is at least E ‖E[v | y]‖².
    """
    earlier = velocities[:, : velocities.shape[1] - least_lag].cumsum(axis=1)
    pairs = math.comb(earlier.shape[1] + 1, 2)
    return np.einsum("cij,cij->c", earlier, velocities[:, least_lag:]) / pairs
