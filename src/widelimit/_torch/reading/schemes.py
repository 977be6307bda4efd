"""Which initialisation drew a module's parameters, by Bayes' rule over all its layers together.

A hypothesis is a law, and a variance of gain / fan. It is a usual scheme, or has any other gain,
from a fine grid. The module has one hypothesis for its weights and one for its biases. Each layer
follows that, or with a small probability has one of its own. So a small layer takes the scheme of
the large ones, unless its values speak against it.

A layer's variance is its posterior median, and its range the central interval. Where one scheme
holds nearly all of the posterior, the variance is that scheme's exactly, and the range is a point.
"""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import special

from widelimit._networks import layers
from widelimit._networks.laws import CUT_DEVIATION
from widelimit._networks.variances import variance_range, with_factors
from widelimit._support.checks import Array
from widelimit._support.estimate import CONFIDENCE
from widelimit._torch.reading.parameters import resolution
from widelimit._torch.reading.steps import TracedStep

# The law and the deviation of parameters that need no measuring, by their `Parameters.storage`.
KnownLaws: TypeAlias = Mapping[Any, tuple[str, float]]

# The priors are rough odds of meeting each in practice. That of PyTorch's default is 1.
_LAWS = {"gaussian": 0.7, "uniform": 0.25, "rademacher": 0.02, "truncated_normal": 0.01}
_FAN_IN, _FAN_OUT, _FAN_MEAN, _NO_FAN = range(4)
# Of all gains together that are no scheme's, for each fan. Biases seldom depend on one.
_WEIGHT_FANS = {_FAN_IN: 0.25, _FAN_OUT: 0.05, _FAN_MEAN: 0.05, _NO_FAN: 0.15}
_BIAS_FANS = {_FAN_IN: 0.02, _NO_FAN: 0.5}
_LOG_GAINS = 20.0  # Those gains are spread evenly over so many factors of e.
_DEVIATIONS = "0.001", "0.01", "0.02", "0.05", "0.1", "0.5", "1"
# The probability that a layer has a hypothesis of its own. Heads often do, but seldom for biases.
_OWN_WEIGHTS, _OWN_BIASES = 0.1, 0.005
_DEFAULT_BIASES = 300  # Beside default weights, default biases are this many times likelier.
_FAN_BIASES = 0.02  # Other biases follow a scheme by fan-in so much less often than weights do.
_OTHER_LAW = 0.003  # A law is this much less likely where the other parameters have another.
_GRID = 301  # Points, a tenth of their distance from the best fit apart.
_SIGN_EVIDENCE = 10.0  # The log likelihood of each value, where all have exactly one size.
# The density at 0 of a normal that is cut at two deviations, over the uniform's on that interval.
_CUT_HEIGHT = math.sqrt(8 / math.pi) / math.erf(math.sqrt(2))


class Drawn(NamedTuple):
    """How a layer's weights, or its biases, were drawn."""

    variance: float  # As the layer takes it, and with its range.
    law: str = "gaussian"
    scheme: str = ""

    def __str__(self) -> str:
        low, high = variance_range(self.variance)
        if low < high:
            source = f"probably {self.scheme}" if self.scheme else "measured"
            return f"{self.variance:.4g} ({source}; between {low:.4g} and {high:.4g})"
        return f"{self.variance:.4g}" + (f" ({self.scheme})" if self.scheme else "")


class _Scheme(NamedTuple):
    name: str
    gain: Fraction
    fan: int
    law: str
    prior: float


_DEFAULT = _Scheme("PyTorch's default", Fraction(1, 3), _FAN_IN, "uniform", 1.0)


def _schemes(steps: list[TracedStep]) -> list[_Scheme]:
    """The gains are the squares of `calculate_gain`, also for the module's own leaky ReLUs."""
    gains = {Fraction(1): 0.3, Fraction(2): 0.3, Fraction(25, 9): 0.03, Fraction(9, 16): 0.005}
    for step in steps:
        if isinstance(step.layer, layers.Nonlinearity) and (slopes := step.layer.activation.slopes):
            gains.setdefault(Fraction(2 / (slopes[0] ** 2 + slopes[1] ** 2)), 0.1)
    rules = []
    for gain, prior in gains.items():
        name = {1.0: "LeCun", 2.0: "He"}.get(float(gain), f"He with gain {math.sqrt(gain):.4g}")
        xavier = "Xavier" if gain == 1 else f"Xavier with gain {math.sqrt(gain):.4g}"
        rules += [(name, gain, _FAN_IN, prior), (f"{name}, by fan-out", gain, _FAN_OUT, prior / 4)]
        rules.append((xavier, gain, _FAN_MEAN, prior if gain == 1 else prior / 4))
    rules += [(f"deviation {each}", Fraction(each) ** 2, _NO_FAN, 0.05) for each in _DEVIATIONS]
    found = []
    for (name, gain, fan, prior), law in itertools.product(rules, _LAWS):
        if fan == _NO_FAN and law == "uniform":  # `uniform_` takes a bound, not a deviation.
            name, gain = name.replace("deviation", "bound"), gain / 3
        if law == "truncated_normal":  # `trunc_normal_` does not make up for the cut, as JAX does.
            cut = gain * Fraction(CUT_DEVIATION**2)
            found.append(_Scheme(f"{name}, before the cut", cut, fan, law, prior))
        found.append(_Scheme(name, gain, fan, law, prior))
    return found


class _Prior(NamedTuple):
    schemes: list[_Scheme]
    laws: dict[str, float]  # The odds of each. PyTorch's default is always uniform.
    fans: dict[int, float]  # Those of the other gains.
    own: float  # The probability that a layer has a hypothesis of its own.


class _Hypotheses(NamedTuple):
    log_gains: Array
    fans: NDArray[np.intp]
    laws: NDArray[np.intp]  # Places in `_LAWS`.
    cells: Array  # The length of the interval of log gains that each stands for. 0 for a scheme.
    priors: Array


class _Sample:
    """What the likelihoods need of one array that is not all 0."""

    def __init__(self, values: Array, fans: list[Fraction], unit: int) -> None:
        """The layer's variance is `unit` times that of one value."""
        self.size, self.fans, self.unit = values.size, fans, unit
        self.log_fans = np.log(np.array(fans, dtype=float))
        peak = float(np.abs(values).max())
        squares = np.square(values / peak)
        self.log_peak, self.share = math.log(peak), float(squares.mean())
        self.are_signs = values.size > 1 and squares.min() == 1
        # Tails that are heavier than a Gaussian's make the mean square less certain.
        self.inflation = max((np.square(squares).mean() / self.share**2 - 1) / 2, 1)
        self.rounding = 4 * max(resolution(values), 2.0**-23)  # Of a log variance.
        # The log variance that fits best, under each law. A bounded one has its bound at the peak.
        self.fits = 2 * self.log_peak + np.log([self.share, 1 / 3, 1, CUT_DEVIATION**2 / 4])

    def log_variances(self, given: _Hypotheses) -> Array:
        return given.log_gains - self.log_fans[given.fans]

    def log_likelihoods(self, given: _Hypotheses) -> Array:
        excess = (self.log_variances(given) - self.fits[given.laws]).clip(-200, 200)
        excess -= excess.clip(-self.rounding, self.rounding)
        misfit = (excess + np.expm1(-excess)) / self.inflation
        gaussian = -(math.log(2 * math.pi * math.e * self.share) + misfit) / 2
        uniform = np.where(excess < 0, -math.inf, -math.log(2) - excess / 2)
        signs = np.where((excess == 0) & self.are_signs, _SIGN_EVIDENCE, -math.inf)
        truncated = uniform + math.log(_CUT_HEIGHT) - 2 * self.share * np.exp(-excess)
        return self.size * np.choose(given.laws, [gaussian, uniform, signs, truncated])


def _hypotheses(prior: _Prior, samples: list[_Sample]) -> _Hypotheses:
    """The schemes, and then for each law and fan a grid of gains around those that fit."""
    columns = [
        (math.log(gain), fan, list(_LAWS).index(law), 0.0, odds * share)
        for name, gain, fan, law, odds in prior.schemes
        for share in [1 if name == _DEFAULT.name else prior.laws[law]]
    ]
    parts, sizes = [list(map(np.array, zip(*columns, strict=True)))], [s.size for s in samples]
    # A bounded law's likelihood falls by a factor of e within 2 / size of its best fit.
    finest = 0.2 / sum(sizes)
    offsets = finest * np.sinh(np.linspace(-1, 1, _GRID) * math.asinh(_LOG_GAINS / 2 / finest))
    cells = np.gradient(offsets)
    for fan, (law, share) in itertools.product(prior.fans, enumerate(prior.laws.values())):
        fits = [each.fits[law] + each.log_fans[fan] for each in samples]
        centre = np.quantile(fits, 0.5, weights=sizes, method="inverted_cdf")
        priors = prior.fans[fan] * share * cells / _LOG_GAINS
        parts.append([centre + offsets, np.full(_GRID, fan), np.full(_GRID, law), cells, priors])
    found = _Hypotheses._make(map(np.concatenate, zip(*parts, strict=True)))
    return found._replace(priors=found.priors / found.priors.sum())


def _beside(used: set[str]) -> dict[str, float]:
    return {law: share * (1 if law in used else _OTHER_LAW) for law, share in _LAWS.items()}


def _inferred(samples: list[_Sample], prior: _Prior) -> list[Drawn]:
    shared, schemes, chance = _hypotheses(prior, samples), prior.schemes, prior.own
    largest = max(samples, key=lambda each: each.size)
    common = shared.laws[np.argmax(np.log(shared.priors) + largest.log_likelihoods(shared))]
    # For one layer alone, the fans are only other names for the gain.
    laws, fans = _beside({list(_LAWS)[common]}), {_NO_FAN: sum(prior.fans.values())}
    pairs = [(each, _hypotheses(prior._replace(laws=laws, fans=fans), [each])) for each in samples]
    if_own = [np.log(chance * own.priors) + each.log_likelihoods(own) for each, own in pairs]
    if_shared = [math.log1p(-chance) + each.log_likelihoods(shared) for each in samples]
    either = np.logaddexp(if_shared, special.logsumexp(if_own, axis=1, keepdims=True))
    posterior, found = np.log(shared.priors) + either.sum(axis=0), []
    for place, (sample, own) in enumerate(pairs):
        others = posterior - either[place]  # Given the other samples only.
        logs = np.append(others + if_shared[place], special.logsumexp(others) + if_own[place])
        both = _Hypotheses._make(map(np.append, shared, own))
        names = dict(enumerate(schemes)) | dict(enumerate(schemes, len(shared.laws)))
        found.append(_summary(sample, both, special.softmax(logs), names))
    return found


def _summary(
    sample: _Sample, given: _Hypotheses, masses: Array, schemes: dict[int, _Scheme]
) -> Drawn:
    logs, law = sample.log_variances(given), np.bincount(given.laws, masses).argmax()
    of_law, tail = masses * (given.laws == law), (1 - CONFIDENCE) / 2
    median = np.quantile(logs, 0.5, weights=of_law, method="inverted_cdf")
    low = np.quantile(logs - given.cells / 2, tail, weights=masses, method="inverted_cdf")
    high = np.quantile(logs + given.cells / 2, 1 - tail, weights=masses, method="inverted_cdf")
    # On a square layer several schemes are one, but for the rounding of their logarithms.
    low, high = np.exp(np.round([min(low - median, 0), max(high - median, 0)], 12)).tolist()
    variance, name = sample.unit * float(np.exp(median)), ""
    if scheme := schemes.get(int(np.argmax(of_law * np.isclose(logs, median, 0, 1e-12)))):
        variance, name = float(scheme.gain * sample.unit / sample.fans[scheme.fan]), scheme.name
    return Drawn(with_factors(variance, (low, high)), list(_LAWS)[law], name)


def initialisation(steps: list[TracedStep], known: KnownLaws) -> list[tuple[Drawn, Drawn]]:
    """Of the weights and the biases of each affine step."""
    affine, usual = [step for step in steps if step.is_affine], _schemes(steps)
    prior = _Prior([_DEFAULT, *usual], _LAWS, _WEIGHT_FANS, _OWN_WEIGHTS)
    weights = _of_kind(affine, "weights", known, prior)
    is_default = any(each.scheme == _DEFAULT.name for each in weights)
    schemes = [
        _DEFAULT._replace(prior=_DEFAULT_BIASES) if is_default else _DEFAULT,
        *(each for each in usual if each.fan == _NO_FAN),
        *(each._replace(prior=_FAN_BIASES * each.prior) for each in usual if each.fan == _FAN_IN),
    ]
    laws = _beside({each.law for each in weights})
    biases = _of_kind(affine, "biases", known, _Prior(schemes, laws, _BIAS_FANS, _OWN_BIASES))
    return list(zip(weights, biases, strict=True))


def _of_kind(affine: list[TracedStep], kind: str, known: KnownLaws, prior: _Prior) -> list[Drawn]:
    found, samples = dict.fromkeys(affine, Drawn(0.0)), {}
    for step in (each for each in affine if kind in each.parameters):
        drawn, weights = step.parameters[kind], step.parameters["weights"].values
        fans = [weights[0].size, weights[..., 0].size]
        unit = fans[0] if kind == "weights" else 1
        if isinstance(step.layer, layers.ConvTranspose):  # PyTorch swaps its fans.
            fans.reverse()
        if exact := known.get(drawn.storage):
            found[step] = Drawn(unit * exact[1] ** 2, exact[0])
        elif drawn.values.any():
            all_fans = [*map(Fraction, fans), Fraction(sum(fans), 2), Fraction(1)]
            samples[step] = _Sample(drawn.values, all_fans, unit)
    if samples:
        found.update(zip(samples, _inferred([*samples.values()], prior), strict=True))
    return list(found.values())
