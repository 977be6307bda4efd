"""The way to the limit of a family that is known only by sampling.

The variance at each width is a series in 1/width, after a power is divided out. So is the
fluctuation of the variance between modules, and the limit is Gaussian only if that dies away.
"""

import functools
import math

import numpy as np

from widelimit._distance.marginals.contrasts import Contrasts
from widelimit._distance.marginals.curve import VANISHING_BIASES, FamilyCurve, LimitKind, Trend
from widelimit._distance.marginals.histograms import Histograms
from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.survey import NO_VARIANCE, Sums, Survey
from widelimit._finite.families.extrapolation import (
    FAR,
    FITTED_WIDTHS,
    BridgedSeries,
    Series,
    exact_power,
    powers,
)
from widelimit._finite.families.rungs import Ladder
from widelimit._finite.families.saturation import STRANDED
from widelimit._support.checks import Array, Flags
from widelimit._support.estimate import student_reach
from widelimit._support.jackknife import BATCHES, debiased, standard_error
from widelimit._support.phrases import option

_SPREAD_TO_DISTANCE = 3 / math.sqrt(96)  # w over Var v / (E v)², where both are small.
_UNFITTED = 0.1  # Of the widest modules' fluctuation: what the fit of its limit may miss.
_NEGLIGIBLE = 2e-4  # A floor that is lower, such as that from the eps of a LayerNorm.
_DOUBTFUL = 0.1  # A distance. If this much could remain unseen, the limit is undecided.
_WITHOUT_READOUT = (
    "Small distances are resolved only for outputs of a linear layer with independent weights."
)


def sampled_curve(found: Survey, of: str, rows: int) -> FamilyCurve | None:
    """None if nothing varies. `rows` were given."""
    parts = [
        (chosen.contrasts, sums, np.all([each.varies for each in sums], axis=0))
        for chosen, sums in zip(found.chosen, found.sums, strict=True)
        if chosen.of == of
    ]
    trends = [
        _SampledTrend(found.ladder, contrasts.kept(varies), sums, varies)
        for contrasts, sums, varies in parts
        if varies.any()
    ]
    if not trends and of == "differences":
        parts[0][0].kept(parts[0][2])  # It refuses differences that are all lost.
    if not trends:
        return None
    widths = tuple(each.width for each in found.ladder.real)
    return FamilyCurve(list(trends), widths, _method(found, trends, rows))


def _method(found: Survey, trends: list["_SampledTrend"], rows: int) -> str:
    readouts = [each.sums[0].source.readout for each in trends]
    what = "the last layer's input" if all(readouts) else "the outputs themselves"
    batch = f"one random batch of {found.rows}" if found.rows < rows else "all"
    text = f"sampled: {what} in {found.ladder}, on {batch} of the {rows:,} rows"
    if any(each.is_tied for each in filter(None, readouts)):
        text += ". The readout is tied, so these are the logits of tokens that a row does not hold"
    if not all(readouts):
        text += (
            ". Some outputs are not those of a linear layer with independent weights of a known "
            "law, so a small distance is not resolved"
        )
    return text


class _SampledTrend(Trend):
    """The contrasts of one source that vary, which are those `kept` of its `sums`."""

    def __init__(self, ladder: Ladder, contrasts: Contrasts, sums: list[Sums], kept: Flags) -> None:
        self.ladder, self.contrasts, self.sums, self._kept = ladder, contrasts, sums, kept
        self.outputs, self._readout = sums[0].source.outputs, sums[0].source.readout
        # These are (widths, replicates, contrasts). Variances leave out the readout's bias.
        means, log_variances, spreads = np.stack([each.moments() for each in sums], 1)[..., kept]
        widths, self._biases = ladder.widths, np.array([each.bias**2 for each in sums])

        # The powers of the width, for the two parts of the variance and for their sum.
        self._of_weights = powers(widths[ladder.start :], log_variances[ladder.start :])
        self._of_biases = exact_power(widths, self._biases)
        self._of_weights[log_variances[-1, 0] == NO_VARIANCE] = self._of_biases - 1
        self._powers = np.maximum(self._of_weights, self._of_biases)
        self.exponent, self.is_power_known = float(self._powers.max()) / 2, not ladder.is_stranded
        self._logs = self.ladder.series(
            log_variances - np.log(widths)[:, None, None] * self._of_weights
        )

        self._means = None if self._readout else self._series_of_means(means)
        if self._readout:
            fluctuations = contrasts.mean(np.log1p(spreads))  # Layers multiply their 1 + spread.
        else:
            costs = (each.mean_costs for each in self.measurements)
            fluctuations = np.array([each - each[0] + debiased(each) for each in costs])
        self._fluctuations = self.ladder.series(fluctuations[..., None])
        self.kind, self.obstacle = self._judged()
        if self._biases.any() and (self._of_biases < self._powers).any():
            self.cause = VANISHING_BIASES

    def _series_of_means(self, means: Array) -> Series:
        """In deviations of the widest modules."""
        # Outputs may settle around a constant, as after a sigmoid, while their spread vanishes.
        # A mean does so if it is plainly not 0, and falls less than halfway as fast as the spread.
        widths, (narrowest, widest) = self.ladder.widths, np.abs(means[[0, -1], 0])
        is_plain = widest > student_reach(BATCHES) * standard_error(means[-1])
        is_slow = widest > narrowest * (widths[-1] / widths[0]) ** (self._powers / 4)
        stays = (self._powers < 0) & is_plain & is_slow
        self._of_means = np.where(stays, 0, self._powers / 2)
        scaled = means / widths[:, None, None] ** self._of_means
        return self.ladder.series(scaled / np.exp(self._logs.replicates[-1, 0] / 2))

    @functools.cached_property
    def measurements(self) -> list[Measurement]:
        kept = self._kept
        return [
            Measurement(
                histograms=Histograms(s.histograms.moments[:, kept], s.histograms.counts[:, kept]),
                contrasts=self.contrasts,
                width=rung.model.model.width,
                laws=s.source.readout and s.source.readout.laws,
                bias=s.bias / s.units[kept],
                depth=1,
            )
            for rung, s in zip(self.ladder.rungs, self.sums, strict=True)
        ]

    def _variances(self, width: int) -> tuple[Array, Array]:
        """From the weights, as replicates, and from the bias; without the power of the width."""
        widths = self.ladder.widths
        nearest = int(np.abs(np.log(widths / width)).argmin())
        of_biases = self._of_biases if self._biases.any() else 0.0
        biases = self._biases[nearest] * (width / widths[nearest]) ** of_biases
        weights = np.exp(self._logs.at(width)) * float(width) ** (self._of_weights - self._powers)
        return weights, biases / float(width) ** self._powers

    @functools.cached_property
    def _limit(self) -> Array:
        weights = np.exp(self._logs.limit) * (self._of_weights == self._powers)
        return weights + self._variances(FAR)[1] * (self._of_biases == self._powers)

    def scale(self, width: int) -> tuple[Array, Array, float]:
        deviations = np.sqrt(np.add(*self._variances(width)) / self._limit)
        doubt, means = self._logs.doubt(width) / 2 * deviations[0].max(), np.zeros_like(deviations)
        if self._means:
            shifts = self._means.at(width) - self._means.limit
            unit = np.exp((self._logs.replicates[-1, 0] - self._logs.limit) / 2)
            means = shifts * unit * float(width) ** (self._of_means - self._powers / 2)
            doubt = math.hypot(doubt, self._means.doubt(width))
        return deviations, means, doubt if self.is_power_known else math.inf

    def shape(self, width: int) -> tuple[Array, float]:
        series, real = self._fluctuations, self.ladder.real
        place = sum(each.width <= width for each in real) - 1
        own = series.at(real[place].width)[0, 0]
        if not isinstance(series, BridgedSeries):
            return self._carried(place, own, width, *self._floor)
        # The floor is that of the saturated modules, and arises as they saturate.
        near, near_error = self._carried(place, own, width, 0.0, 0.0)
        if not (share := series.progress(width)):
            return near, near_error
        place, own = len(real) + len(self.ladder.far) - 1, series.replicates[-1, 0, 0]
        far, far_error = self._carried(place, own, width, *self._floor)
        near, far = np.sqrt(np.maximum([near, far], 0))
        gap = self.contrasts.root_mean((far - near) ** 2) / student_reach(BATCHES)
        errors = (1 - share) * near_error, share * far_error, math.sqrt(share * (1 - share)) * gap
        return (near + share * (far - near)) ** 2, math.hypot(*errors)

    def _carried(
        self, place: int, fluctuation: float, width: int, floor: float, most: float
    ) -> tuple[Array, float]:
        """The shape at `width`, from the rung at `place`, which has that `fluctuation`."""
        measured, own = self.measurements[place], self._distance(fluctuation)
        weights, biases = self._variances(width)
        before, bias = self._variances(self.ladder.rungs[place].width)
        factor = np.sqrt(biases / bias * before[0] / weights[0]) if self._biases.all() else None
        costs, error = measured.shape(width, factor, min(floor / own, 1) if own else 0.0)
        gone = 1 - measured.width / width
        return costs, math.hypot(
            error, gone * (most - floor) / student_reach(BATCHES) if gone else 0
        )

    def _distance(self, fluctuation: float) -> float:
        fluctuation = max(fluctuation, 0)
        return _SPREAD_TO_DISTANCE * fluctuation if self._readout else math.sqrt(fluctuation)

    @functools.cached_property
    def _floor(self) -> tuple[float, float]:
        """The distance that lasting fluctuations leave, or 0 if it is not plain; and its most."""
        series = self._fluctuations
        if len(series.widths) - series.start < FITTED_WIDTHS:
            return 0.0, math.inf
        lasting, widest = series.limit[:, 0], max(series.replicates[-1, 0, 0], 0)
        reach, growth = student_reach(BATCHES), np.diff(series.replicates[-2:, :, 0], axis=0)[0]
        margin = reach * float(standard_error(lasting)) + _UNFITTED * abs(widest - lasting[0])
        margin += 0 if series.is_settled else series.error
        # One that still grows at the widest modules is there to stay.
        is_plain = lasting[0] > margin or growth[0] > reach * standard_error(growth)
        floor = self._distance(lasting[0]) if is_plain else 0.0
        return floor, self._distance(max(lasting[0], 0) + margin)

    def _judged(self) -> tuple[LimitKind, str]:
        (floor, most), widest = self._floor, self.ladder.real[-1].width
        if math.isinf(most):
            return "undecided", "The limit is not known, since make fails at other widths."
        if self.ladder.is_stranded:
            return "undecided", STRANDED
        if not self._logs.is_settled and self._logs.error > 20 * _NEGLIGIBLE:
            return "undecided", (
                f"The variance may still be changing at width {widest:,}. The limit may lie far "
                "beyond what these widths show."
            )
        if floor > _NEGLIGIBLE and not self._readout:
            return "not gaussian", (
                "The outputs keep another law, as they do after a softmax or an activation. If the "
                "model ends in one, ask about the values before it."
            )
        if floor > _NEGLIGIBLE:
            return "not gaussian", (
                "Some part of the model does not widen, such as an embedding, a bottleneck or the "
                "number of attention heads, so its randomness never averages out."
            )
        law = self._readout.laws.biases if self._readout else "gaussian"
        if law != "gaussian" and np.any(self._powers == self._of_biases):
            return "not gaussian", f"The last layer's bias is {law}, and keeps its share."
        if max(most, self._logs.error / 2) > _DOUBTFUL:
            remedy = f"Raise {option('effort')}." if self._readout else _WITHOUT_READOUT
            return "undecided", f"Modules up to width {widest:,} do not show the limit. {remedy}"
        return "gaussian", ""
