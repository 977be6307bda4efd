"""The limit's posterior with its correction of order 1/width, and how far to trust that.

The letters are those of docs/methods/finite-posterior.md: P = (K + noise)⁻¹, α = P y, and r is a
test row less its regression on the training rows. X is one neuron's effect on the last covariance.
It is never formed, so memory is that of a few kernels for each layer.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
import scipy  # It loads `stats`, which is slow, on first use.
from scipy import linalg

from widelimit._finite.conditioning.results import Diagnostics, Evidence, Moments, Tests
from widelimit._finite.expansion import fluctuations
from widelimit._networks import MLP
from widelimit._support.budget import Budget
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError
from widelimit._support.floats import ratio
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import Runner, checkpoint, spans
from widelimit.stored import stored_by_name

LARGEST_PARAMETER = 1.0  # Beyond it, the terms left out may be as large as those kept.
_BATCHES = 16
_NEURONS = Budget(nanoseconds=6e9, least=2**12, most=2**19)  # For one block of tests.
_PER_ROW = 45.0  # Nanoseconds for a neuron and a row, with one target.
_PER_ENTRY = 0.6  # The same for an entry of the kernel.
_KERNELS_PER_LAYER = 12  # Matrices of the kernel's size that a layer holds.
_KERNELS_PER_TASK = 20  # The same for a batch that is running.
_ENTRIES_AT_ONCE = 2**16
_CUMULANT_TESTS = 8  # With more tests, a share of the neurons serves for rᵀXr, which is costly.
# The terms left out, as a standard error, over the correction times the expansion parameter.
_TRUNCATION = 1 / 3


class _Terms(NamedTuple):
    """One batch's estimates: three numbers, and arrays that broadcast to (tests, targets)."""

    log_evidence: Array
    likelihood_variance: Array  # Var ℓ
    fluctuation: Array  # ⟨tr XPXP⟩
    mean: Array
    variance: Array
    third_cumulant: Array
    fourth_cumulant: Array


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
        found = Moments(
            tests.mean + terms.mean.mean(axis=0),
            np.maximum(tests.deviation**2 + terms.variance.mean(axis=0), 0),
            np.hypot(scipy.stats.sem(terms.mean), left_out),
            np.hypot(scipy.stats.sem(terms.variance), 2 * tests.deviation * left_out),
        )
        return found, self.diagnostics

    def displacements(self, tests: Tests, runner: Runner) -> tuple[Array, Diagnostics]:
        return _displacements(self._terms(tests.x, self.effort, runner)[0], tests), self.diagnostics

    def evidence(self, effort: float, runner: Runner) -> Evidence:
        terms, _ = self._terms(self.x[:0], effort, runner)
        shift, error = float(terms.log_evidence.mean()), scipy.stats.sem(terms.log_evidence)
        # The shift may be small by cancellation while the next term is not.
        size = max(abs(shift), math.sqrt(terms.likelihood_variance.mean()) / 4)
        left_out = _TRUNCATION * self.parameter * size
        return Evidence(shift, math.hypot(error, left_out), self.caveat(self.diagnostics))

    def caveat(self, diagnostics: Diagnostics) -> str | None:
        if self.parameter <= LARGEST_PARAMETER:
            return None
        return (
            f"The expansion parameter is {self.parameter:.2g}, and the first-order correction "
            f'needs at most {LARGEST_PARAMETER:g}. The results may be far off. Use method="hmc".'
        )

    def _terms(self, x_test: Array, effort: float, runner: Runner) -> tuple[_Terms, float]:
        """The terms with a leading axis of batches, and tr PKPK."""
        rows, depth = len(self.x) + len(x_test), len(self.net.hidden)
        kernels = _KERNELS_PER_LAYER * depth + _KERNELS_PER_TASK * min(runner.threads, _BATCHES)
        require_memory(8.0 * kernels * rows**2, "The first-order correction", "Use fewer rows.")
        cost = max(depth, 1) * rows * (_PER_ROW + _PER_ENTRY * rows) * (2 + self.y.shape[1]) / 3
        correction = interruptibly(_Correction, self, x_test)
        sample = functools.partial(correction.sample, _NEURONS.draws(cost, effort) // _BATCHES)
        seeds = np.random.SeedSequence(self.seed).spawn(_BATCHES)
        terms = _Terms(*map(np.array, zip(*runner.map(sample, seeds, "Neurons"), strict=True)))
        if not all(np.isfinite(each).all() for each in terms):
            raise FloatRangeError(
                "The first-order correction overflows float64. Standardise x and y."
            )
        return terms, correction.signal


def widened(distance: Array, parameter: float) -> Array:
    """An estimate and its two limits, with those moved to allow for the terms left out."""
    estimate, lower, upper = distance
    return np.array([estimate, lower / (1 + parameter), upper * (1 + parameter / 2)])


def _displacements(terms: _Terms, tests: Tests) -> Array:
    """The Hermite coefficients of the gap between the quantile functions (Cornish–Fisher)."""
    inverse = ratio(1.0, tests.deviation)
    cumulants = terms.mean, terms.variance, terms.third_cumulant, terms.fourth_cumulant
    scaled = [
        cumulant * inverse**order / math.sqrt(order * math.factorial(order))
        for order, cumulant in enumerate(cumulants, 1)
    ]
    return np.stack(scaled, axis=-1).transpose(1, 2, 0, 3)


class _Effect(NamedTuple):
    """X = J s sᵀ − centre, for the neurons s of one layer."""

    layer: fluctuations.HiddenLayer
    onward: fluctuations.KernelSlope | None  # J. None for the identity.
    centre: Array

    def times(self, s: Array, vectors: Array) -> Array:
        """X w for each neuron. `s` has a row for each, and `vectors` one for each or for all."""
        if self.onward is None:
            return s * np.vecdot(s, vectors)[:, None] - vectors @ self.centre
        (entry, row), squares = self.onward, s * s
        through_rows = squares * (vectors @ row.T) + (squares * vectors) @ row
        return s * ((s * vectors) @ entry) + through_rows - vectors @ self.centre

    def traces(self, s: Array, matrix: Array) -> Array:
        """tr(X·matrix) for each neuron."""
        entry, row = self.onward or (1.0, 0.0)
        uncentred = np.vecdot(s @ (entry * matrix), s) + (s * s) @ (2 * row * matrix).sum(axis=1)
        return uncentred - np.vdot(self.centre, matrix)

    def forms(self, s: Array, vectors: Array) -> Array:
        """wᵀXw for each neuron and each column w of `vectors`."""
        centre = _forms(self.centre, vectors)
        if self.onward is None:
            return np.square(s @ vectors) - centre
        entry, row = self.onward
        forms = (s * s) @ (2 * vectors * (row @ vectors)) - centre
        for column, vector in enumerate(vectors.T):
            used = np.flatnonzero(vector)
            scaled = s[:, used] * vector[used]
            forms[:, column] += np.vecdot(scaled @ entry[np.ix_(used, used)], scaled)
        return forms

    def weighted_sum(self, s: Array, weights: Array) -> Array:
        """Σ weights·X over the neurons."""
        total = (s.T * weights) @ s
        return (self.onward(total) if self.onward else total) - weights.sum() * self.centre


class _Correction:
    """Everything is over the training rows and then the tests, padded with zeros where needed.

    X is a fluctuation, so P, α and r are multiplied by the limit's deviation at each row.
    """

    def __init__(self, problem: FirstOrder, x_test: Array) -> None:
        net, rows = problem.net, len(problem.x)
        kernels = fluctuations.limit_kernels(net, np.concatenate([problem.x, x_test]))
        kernel, deviation = kernels[-1], np.sqrt(kernels[-1].diagonal())
        factor = np.linalg.cholesky(kernel[:rows, :rows] + np.diag(problem.noise))
        root = linalg.solve_triangular(factor, np.eye(rows, len(kernel)), lower=True)
        whitened = root @ kernel
        self.activation = net.activation
        self.signal = float(np.square(whitened @ root.T).sum())  # tr PKPK
        self.precision_root = root * deviation  # (training rows, all rows)
        self.precision = self.precision_root.T @ self.precision_root
        self.alpha = (root[:, :rows] @ problem.y).T @ self.precision_root  # (targets, rows)
        self.r = np.diag(deviation)[:, rows:] - self.precision_root.T @ whitened[:, rows:]
        layers, self.effects = list(fluctuations.hidden_layers(net, kernels, _thin_root)), []
        for depth, onward in enumerate(fluctuations.onward_slopes(layers)):
            layer, made = layers[depth], kernels[depth + 1]
            inverse = ratio(1.0, np.sqrt(made.diagonal()))
            mean = (made - net.bias_variances[depth + 1]) * np.outer(inverse, inverse)
            self.effects.append(_Effect(layer, onward, onward(mean) if onward else mean))

    @np.errstate(all="ignore")  # The caller checks the results.
    def sample(self, neurons: int, seed: np.random.SeedSequence) -> _Terms:
        """From so many neurons of each layer."""
        generator, rows = np.random.default_rng(seed), len(self.precision)
        alpha, r, shift = self.alpha, self.r, np.zeros((rows, rows))
        moments = fluctuations.PairMoments(shift, shift, shift)
        totals = _Terms(*np.zeros(3), *np.zeros((4, r.shape[1], len(alpha))))
        for effect in self.effects:
            layer, powers = effect.layer, np.zeros((3, rows, rows))
            if layer.kernel_map:
                shift = layer.kernel_map.next_mean(shift, moments)
            for span in spans(neurons, max(256, _ENTRIES_AT_ONCE // rows)):
                checkpoint()
                count = span.stop - span.start
                fields = standard_normal(generator, (count, len(layer.root))) @ layer.root
                s, share = layer.gain * self.activation(fields), count / neurons / layer.width
                terms = zip(totals, self._neuron_terms(effect, s, generator), strict=True)
                totals = _Terms(*(total + share * term for total, term in terms))
                if effect.onward:  # Only later layers need the moments.
                    powers += fluctuations.neuron_powers(s, 1 / neurons)
            if effect.onward:
                moments = layer.next_moments(moments, powers)
        trace = np.vdot(alpha @ shift, alpha) - len(alpha) * np.vdot(shift, self.precision)
        return totals._replace(
            log_evidence=totals.log_evidence + trace / 2,
            mean=totals.mean + r.T @ shift @ alpha.T,
            variance=totals.variance + _forms(shift, r)[:, None],
        )

    def _neuron_terms(self, effect: _Effect, s: Array, generator: np.random.Generator) -> _Terms:
        """Averages over the neurons `s`. Each has a probe ξ ~ N(0, P), so that E XξξᵀX = XPX."""
        count, r, targets = len(s), self.r, len(self.alpha)
        probes = standard_normal(generator, (count, len(self.precision_root))) @ self.precision_root
        probed = effect.times(s, probes)
        fluctuation = np.square(probed @ self.precision_root.T).sum() / count
        a, quadratic = -targets * effect.traces(s, self.precision), 0.0
        b, mean = np.empty((count, r.shape[1], targets)), np.zeros((r.shape[1], targets))
        for target, alpha in enumerate(self.alpha):
            pushed = effect.times(s, alpha)
            solved = pushed @ self.precision
            a += pushed @ alpha
            quadratic += np.vdot(pushed, solved) / count
            b[..., target] = pushed @ r
            if r.size:
                mean[:, target] -= effect.times(s, solved).mean(axis=0) @ r
        ac = _forms(effect.weighted_sum(s, a / count), r)
        variance = ac / 2 - np.square(probed @ r).mean(axis=0)
        some = math.ceil(count * _CUMULANT_TESTS / max(r.shape[1], 1)) if effect.onward else count
        c = effect.forms(s[:some], r)[..., None]
        return _Terms(
            log_evidence=(a @ a / count - 4 * quadratic + 2 * targets * fluctuation) / 8,
            likelihood_variance=a @ a / count / 4,
            fluctuation=fluctuation,
            mean=mean + np.tensordot(a, b, 1) / (2 * count),
            variance=variance[:, None] + np.square(b).mean(axis=0),
            third_cumulant=3 * (b[:some] * c).mean(axis=0),
            fourth_cumulant=3 * np.square(c).mean(axis=0),
        )


def _thin_root(kernel: Array) -> Array:
    """Few features leave most of a kernel's directions empty, and those need no normals."""
    values, vectors = np.linalg.eigh(kernel)
    used = values > np.finfo(float).eps * values[-1]
    return (vectors[:, used] * np.sqrt(values[used])).T


def _forms(matrix: Array, vectors: Array) -> Array:
    return (vectors * (matrix @ vectors)).sum(axis=0)
