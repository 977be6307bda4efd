"""The limit's posterior with its correction of order 1/width, and how far to trust that."""

import dataclasses
import functools
import math

import numpy as np

from widelimit._finite.conditioning.estimates import Diagnostics, Evidence, Moments, Tests
from widelimit._finite.conditioning.expansion import Expansion, Terms
from widelimit._networks import MLP
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.ratios import ratio
from widelimit.stored import stored_by_name

LARGEST_PARAMETER = 1.0  # Beyond it, the terms left out may be as large as those kept.
_BATCHES = 16
_NEURONS, _NANOSECONDS = 2**19, 6e9  # The most for one block of tests, at effort 1.
_LEAST_NEURONS = 2**12
# Nanoseconds for a neuron, for each row and for each entry of the kernel, with one target.
_PER_ROW, _PER_ENTRY = 45.0, 0.6
_KERNELS_PER_LAYER, _KERNELS_PER_TASK = 12, 20
# The terms left out, as a standard error, over the correction times the expansion parameter.
_TRUNCATION = 1 / 3


def is_expandable(net: MLP) -> bool:
    """A jump in the activation gives the kernel map an infinite slope at ρ = 1."""
    return len(net.hidden) < 2 or not net.activation._jumps


def require_expandable(net: MLP, remedy: str) -> None:
    if not is_expandable(net):
        raise NotCoveredError(
            f"The activation {net.activation} jumps, so two or more hidden layers have no "
            f"correction of order 1/width. {remedy}"
        )


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class FirstOrder:
    net: MLP
    x: Array
    y: Array
    noise: Array  # Each row's variance.
    effort: float
    seed: int
    parameter: float = 0.0  # Roughly, the second correction over the first.
    chains = _BATCHES
    networks = 0

    def with_parameter(self, runner: Runner) -> "FirstOrder":
        """The parameter adds up how far the kernel fluctuates and how far the data pull on it."""
        terms, signal = self._terms(self.x[:0], 0.0, runner)
        fluctuation = float(terms.fluctuation.mean()) / signal if signal else 0.0
        inverse_width = sum(1 / width for width in self.net.hidden)
        pull = math.sqrt(terms.likelihood_variance.mean() * inverse_width)
        return dataclasses.replace(self, parameter=max(fluctuation, 2 * inverse_width) + 2 * pull)

    def least_parameter(self, kernel: Array) -> float:
        """With no sampling: the last hidden layer alone adds at least about (tr PK − 2) / n."""
        inverse = interruptibly(np.linalg.inv, kernel + np.diag(self.noise))
        return (len(kernel) - float(inverse.diagonal() @ self.noise) - 2) / self.net.hidden[-1]

    @property
    def block(self) -> int:
        return min(max(64, len(self.x)), 256)

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(expansion_parameter=self.parameter)

    def moments(self, tests: Tests, runner: Runner) -> tuple[Moments, Diagnostics]:
        terms, _ = self._terms(tests.x, self.effort, runner)
        size = np.linalg.norm(_displacements(terms, tests).mean(axis=2), axis=-1)
        left_out = _TRUNCATION * self.parameter * size * tests.deviation
        (mean, mean_error), (variance, variance_error) = map(_average, (terms.mean, terms.variance))
        found = Moments(
            tests.mean + mean,
            np.maximum(tests.deviation**2 + variance, 0),
            np.hypot(mean_error, left_out),
            np.hypot(variance_error, 2 * tests.deviation * left_out),
        )
        return found, self.diagnostics

    def displacements(self, tests: Tests, runner: Runner) -> tuple[Array, Diagnostics]:
        return _displacements(self._terms(tests.x, self.effort, runner)[0], tests), self.diagnostics

    def evidence(self, effort: float, runner: Runner) -> Evidence:
        terms, _ = self._terms(self.x[:0], effort, runner)
        shift, error = _average(terms.log_evidence)
        # The shift may be small by cancellation while the next term is not.
        size = max(abs(float(shift)), math.sqrt(terms.likelihood_variance.mean()) / 4)
        left_out = _TRUNCATION * self.parameter * size
        return Evidence(float(shift), math.hypot(error, left_out), self.caveat(self.diagnostics))

    def caveat(self, diagnostics: Diagnostics) -> str | None:
        if self.parameter <= LARGEST_PARAMETER:
            return None
        return (
            f"The expansion parameter is {self.parameter:.2g}, and the first-order correction "
            f'needs at most {LARGEST_PARAMETER:g}. The results may be far off. Use method="hmc".'
        )

    def _terms(self, x_test: Array, effort: float, runner: Runner) -> tuple[Terms, float]:
        """Terms with a leading axis of batches, and tr PKPK."""
        rows, depth = len(self.x) + len(x_test), len(self.net.hidden)
        kernels = _KERNELS_PER_LAYER * depth + _KERNELS_PER_TASK * min(runner.threads, _BATCHES)
        require_memory(8.0 * kernels * rows**2, "The first-order correction", "Use fewer rows.")
        cost = max(depth, 1) * rows * (_PER_ROW + _PER_ENTRY * rows) * (2 + self.y.shape[1]) / 3
        neurons = max(_LEAST_NEURONS, int(effort * min(_NEURONS, _NANOSECONDS / cost)))
        expansion = interruptibly(Expansion.about, self.net, self.x, self.y, self.noise, x_test)
        seeds = np.random.SeedSequence(self.seed).spawn(_BATCHES)
        sample = functools.partial(_sample, expansion, neurons // _BATCHES)
        terms = Terms(*map(np.array, zip(*runner.map(sample, seeds, "Neurons"), strict=True)))
        if not all(np.isfinite(each).all() for each in terms):
            raise FloatRangeError(
                "The first-order correction overflows float64. Standardise x and y."
            )
        return terms, expansion.signal


def widened(distance: Array, parameter: float) -> Array:
    """An estimate and its two limits, with those moved to allow for the terms left out."""
    estimate, lower, upper = distance
    return np.array([estimate, lower / (1 + parameter), upper * (1 + parameter / 2)])


def _sample(expansion: Expansion, neurons: int, seed: np.random.SeedSequence) -> Terms:
    with np.errstate(all="ignore"):  # The caller checks the results.
        return expansion.sample(neurons, seed)


def _average(batches: Array) -> tuple[Array, Array]:
    return np.mean(batches, axis=0), np.std(batches, axis=0, ddof=1) / math.sqrt(_BATCHES)


def _displacements(terms: Terms, tests: Tests) -> Array:
    """The Hermite coefficients of the gap between the quantile functions (Cornish–Fisher)."""
    inverse = ratio(1.0, tests.deviation)
    cumulants = terms.mean, terms.variance, terms.third_cumulant, terms.fourth_cumulant
    scaled = [
        cumulant * inverse**order / math.sqrt(order * math.factorial(order))
        for order, cumulant in enumerate(cumulants, 1)
    ]
    return np.stack(scaled, axis=-1).transpose(1, 2, 0, 3)
