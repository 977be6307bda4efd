"""From the histograms at one width to the distance at that width and at wider ones, with its error.

For a law of variance σ² whose shape costs w², the squared distance to the standard normal is
(σ − 1)² + σ w². Sampling noise biases any square upwards, and the jackknife takes that out.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from widelimit._distance.marginals.contrasts import Contrasts
from widelimit._distance.marginals.histograms import (
    Histograms,
    histogram_cost,
    inverted_cost,
)
from widelimit._networks.affine import Laws
from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array
from widelimit._support.errors import warn_accuracy
from widelimit._support.estimate import Estimate, Kind
from widelimit._support.floats import ratio
from widelimit._support.jackknife import BATCHES, debiased, replicated_sums, standard_error
from widelimit._support.parallel import checkpoint

_SIGNIFICANT = 4.0  # Standard errors.
_PRECISE = 0.02  # A relative error of w² that leaves the series nothing to gain.
_LEAST_EFFECTIVE_DRAWS = 100
_MOST_TERMS = 1e7  # With more, rounding would show in the inversion, and w is as 1 / terms.


class VarianceGap(NamedTuple):
    """n · log(Var u at width n / Var u in the limit), which tends to a constant."""

    replicates: Array  # (replicates, contrasts)
    width: int  # Where it was measured.
    reference: float  # The width that stood for the limit, or infinity.
    spread: float  # Var(v) / E(v)² at `width`. Terms of second order are in proportion to it.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Measurement:
    histograms: Histograms  # A stack of batches.
    contrasts: Contrasts
    width: int  # Of the sampled networks.
    laws: Laws | None  # Of the last layer. None if only the outputs could be read.
    bias: Array  # Its deviation, for each contrast.
    depth: int  # The number of hidden layers that make v fluctuate.
    method: str = ""  # A phrase on what was sampled.
    by_channel: bool = False  # The moments are those of single channels, which are independent.
    variance_gap: VarianceGap | None = None  # None where the variance is the limit's at any width.
    biases_shrink_from: int | None = None  # From this width on, its variance falls as 1 / width.

    def value_at(self, width: int) -> float:
        """The value of `at`, sooner."""
        whole = float(self.contrasts.mean(np.add(*self._squares(width, slice(1)))[0]))
        return math.sqrt(max(whole, 0.0)) * self._debiasing

    def at(self, width: int) -> Estimate:
        """For a `width` that is at least the sampled one."""
        of_scale, of_shape = self._squares(width, slice(None))
        squares = self.contrasts.mean(of_scale + of_shape)
        variance = standard_error(squares) ** 2
        variance += self.contrasts.sampling_variance((of_scale + of_shape)[0])
        # Each squared term has twice the relative error of its root.
        scale_error, shape_error = self._model_errors(width)
        left_out = self.contrasts.mean(scale_error * of_scale[0] + shape_error * of_shape[0])
        variance += 4 * left_out**2
        value, error = _rooted(float(debiased(squares)), math.sqrt(variance))
        kind: Kind = "sampled" if width == self.width or self.by_channel else "extrapolated"
        return Estimate.sampled(value, error, BATCHES, kind)

    def shape(
        self, width: int, bias_factor: Array | None = None, lasting: float = 0.0
    ) -> tuple[Array, float]:
        """w² for each contrast, and the standard error of the root of their mean.

        At this `width` the bias's deviation is `bias_factor` times as large beside the weights',
        and a `lasting` share of the sampled fluctuation has not averaged out.
        """
        sampled, fraction = self.mean_costs, self._fraction(width, lasting)
        own, error = _rooted(float(debiased(sampled)), float(standard_error(sampled)))
        costs = self._costs(width, slice(1), bias_factor, lasting)[0]
        costs = costs - (sampled[0] - debiased(sampled)) * fraction**2
        root = self.contrasts.root_mean(costs)
        # The noise falls with the fluctuation, unless a bias keeps the distance up.
        error *= max(fraction, min(root / own, 1) if own else 0)
        return costs, math.hypot(error, self._model_errors(width)[1] * root)

    def shape_at(self, width: int) -> Estimate:
        """The distance from the Gaussian of the network's own variance."""
        costs, error = self.shape(width)
        of_rows = math.sqrt(self.contrasts.sampling_variance(costs))
        value, of_rows = _rooted(float(self.contrasts.mean(costs)), of_rows)
        return Estimate.sampled(value, math.hypot(error, of_rows), BATCHES)

    def log_variances(self, width: int) -> tuple[Array, float]:
        """The replicates of log σ², and the relative error that the change of width leaves."""
        if self.variance_gap is None:
            return np.zeros((BATCHES + 1, len(self.bias))), 0.0
        return self.variance_gap.replicates / width, self._model_errors(width)[0]

    @property
    def mean_costs(self) -> Array:
        """The replicates of w² at the sampled width."""
        return self.contrasts.mean(self._inverted + self._missed)

    def warn_of_heavy_tails(self) -> None:
        draws = self.histograms.moments[..., 0].sum(axis=(0, 2))
        effective = draws / (1 + self.histograms.spreads())
        if (effective < np.minimum(_LEAST_EFFECTIVE_DRAWS, draws / 20)).mean() > 0.25:
            warn_accuracy(
                "A few of the sampled networks carry most of the variance, so the distance and "
                "its standard error may both be too small. The network is far from Gaussian."
            )

    @functools.cached_property
    def _debiasing(self) -> float:
        """The jackknife's estimate over the plain one, which hardly varies with the width."""
        squares = self.contrasts.mean(np.add(*self._squares(self.width, slice(None))))
        return math.sqrt(max(float(ratio(debiased(squares), squares[0])), 0.0))

    def _squares(self, width: int, chosen: slice) -> tuple[Array, Array]:
        """The two terms of the squared distance, for these replicates of each contrast."""
        costs = self._costs(width, chosen)
        if self.variance_gap is None:
            return np.zeros_like(costs), costs
        growth = np.expm1(self.variance_gap.replicates[chosen] / (2 * width))
        return growth**2, (1 + growth) * costs

    def _fraction(self, width: int, lasting: float) -> float:
        return lasting + (1 - lasting) * self.width / width

    def _costs(
        self, width: int, chosen: slice, bias_factor: Array | None = None, lasting: float = 0.0
    ) -> Array:
        if width == self.width and (bias_factor is None or np.allclose(bias_factor, 1)):
            costs = self._inverted[chosen]
        else:
            costs = self._inversion(width, chosen, bias_factor, lasting)
        # What the series misses falls fast with the width, except for a lattice's 1 / √width.
        is_slow = self.laws is not None and self.laws.weights == "rademacher"
        power = 1 if is_slow else 3 if self.laws else 2
        return costs + self._missed[chosen] * self._fraction(width, lasting) ** power

    @functools.cached_property
    def _moments(self) -> Array:
        return replicated_sums(self.histograms.moments)

    @functools.cached_property
    def _spread(self) -> float:
        return 0.0 if self.by_channel else float(np.median(self.histograms.spreads()))

    def _inversion(
        self, width: int, chosen: slice, bias_factor: Array | None = None, lasting: float = 0.0
    ) -> Array:
        moments, terms = self._moments[chosen], width / self.width
        if self.laws is None:
            return np.zeros(moments.shape[:2])
        thinning = 1.0
        if self.by_channel:
            terms = width
        elif lasting:
            terms = 1 / self._fraction(width, lasting)
            thinning = width / self.width / terms
        elif self._spread > 1e-9:
            # Layers multiply their fluctuations, so 1 + spread is about (1 + c / width)^depth.
            each = math.expm1(math.log1p(self._spread) / self.depth) / terms
            terms = max(self._spread / math.expm1(self.depth * math.log1p(each)), 1.0)
        costs = np.empty(moments.shape[:2])
        biases = self.bias * math.sqrt(min((self.biases_shrink_from or width) / width, 1))
        biases, law = biases * (1 if bias_factor is None else bias_factor), LAWS[self.laws.biases]
        for contrast, bias in enumerate(biases):
            checkpoint()
            leaves_floor = law.excess_kurtosis and bias**4 * _MOST_TERMS > 1
            most = terms if leaves_floor else min(terms, _MOST_TERMS)
            shrunk = bias if most == terms or not law.excess_kurtosis else 0.0
            costs[:, contrast] = inverted_cost(moments[:, contrast], shrunk, law, most, thinning)
            costs[:, contrast] *= (most / terms) ** 2
        return costs

    @functools.cached_property
    def _inverted(self) -> Array:
        return self._inversion(self.width, slice(None))

    @functools.cached_property
    def _missed(self) -> Array:
        """What the histograms add to the inversion, where they are precise or plainly differ.

        The inversion has no noise floor, but rests on series that fail in very narrow layers.
        """
        by_contrast = self.histograms.counts.swapaxes(0, 1)
        direct = np.column_stack([histogram_cost(replicated_sums(each)) for each in by_contrast])
        missed = direct - self._inverted
        value, gap = self.contrasts.mean(direct), self.contrasts.mean(missed)
        is_precise = standard_error(value) < _PRECISE * debiased(value)
        is_better = is_precise or abs(debiased(gap)) > _SIGNIFICANT * standard_error(gap)
        return missed if is_better or self.laws is None else np.zeros_like(missed)

    def _model_errors(self, width: int) -> tuple[float, float]:
        """The relative size of the terms of second order that a change of width leaves out."""
        of_scale = of_shape = 0.0
        if not self.by_channel:
            of_shape += min(self._spread / 4 + 1 / self.width, 1) * (1 - self.width / width)
        if gap := self.variance_gap:
            reach = abs(1 - gap.width / width) + gap.width / gap.reference
            of_scale = min(gap.spread / 2 + 1 / gap.width, 1) * reach
        return of_scale, of_shape


def _rooted(square: float, error: float) -> tuple[float, float]:
    """The root and its error, which is the larger of its two sides."""
    square = max(square, 0.0)
    root, above, below = (math.sqrt(max(square + each, 0.0)) for each in (0, error, -error))
    return root, max(above - root, root - below)
